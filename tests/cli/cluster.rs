//! A scheduler and two executors, each a process.

use std::net::{TcpListener, TcpStream};
use std::process::Command;

use serde_json::Value;

use crate::folder::{Folder, Running, assert_says, finish, wait_until};
use crate::scale::{DIGEST, PIPELINE, generated};
use crate::server::free_port;

fn start(folder: &Folder, role: &str) -> (Running, u16) {
    // An executor takes the next port too.
    let port =
        std::iter::repeat_with(free_port).find(|port| TcpListener::bind(("127.0.0.1", port + 1)).is_ok()).unwrap();
    let mut process = folder.start(&format!("cluster {role} --listen 127.0.0.1:{port}"), &port.to_string());
    wait_until(|| {
        assert!(process.0.try_wait().unwrap().is_none(), "{}", folder.read(&port.to_string()));
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    (process, port)
}

fn derived(folder: &Folder) -> [Value; 2] {
    let order = "order by rollout_id, reward_name";
    ["rewards", "advantages"].map(|table| folder.rows(&format!("select * from {table} {order}")))
}

#[test]
fn a_cluster_gives_the_rows_of_one_process_and_losing_an_executor_commits_all_or_nothing() {
    let [alone, folder] = [(); 2].map(|()| generated("12x4"));
    let (_scheduler, port) = start(&folder, "scheduler");
    let url = format!("http://127.0.0.1:{port}");
    let [mut first, second] = [(); 2].map(|()| start(&folder, &format!("executor --scheduler {url}")).0);
    let ask =
        |flags: &str, sql: &str, code| finish(folder.command(&format!("sql --format json {flags}")).arg(sql), code);
    for sql in [
        DIGEST,
        "select expected ->> 'action' as action, count(*) from tasks group by 1 order by 1",
        "select count(*) from findings",
        "select count(*) from rollouts where step = (select max(step) from draws)",
    ] {
        assert_eq!(ask(&format!("--cluster {url}"), sql, 0).0, ask("", sql, 0).0);
    }
    assert_says(
        &ask(&format!("--cluster {url}"), "select require(step < 3, 'too late') from rollouts", 1).1,
        &["too late"],
    );
    for command in ["score generated.toml", "advantage generated.toml", "rescore --reward dense --against strict"] {
        [&alone, &folder].iter().for_each(|own| own.write("generated.toml", PIPELINE));
        assert_eq!(folder.ok(&format!("{command} --cluster {url}")).0, alone.ok(command).0);
    }
    let before = derived(&alone);
    assert_eq!(derived(&folder), before);

    // While both executors are paused, the rescoring can begin and cannot end.
    let signal = |name: &str, process: &Running| {
        finish(Command::new("sh").args(["-c", &format!("kill {name} {}", process.0.id())]), 0)
    };
    signal("-STOP", &first);
    signal("-STOP", &second);
    let mut rescoring = folder.start(&format!("-vv rescore --reward costs --cluster {url}"), "log");
    wait_until(|| folder.read("log").lines().any(|line| line.contains("costs.sql") && !line.contains("files=0")));
    first.0.kill().unwrap();
    signal("-CONT", &second);
    alone.ok("rescore --reward costs");
    let code = rescoring.exit_code();
    println!("with one executor killed, it ended with {code:?}: {}", folder.read("log"));
    assert_eq!(derived(&folder), if code == Some(0) { derived(&alone) } else { before });
    assert!(code == Some(0) || code == Some(1) && folder.read("log").contains("on the cluster"));

    drop(second);
    assert_says(
        &folder.fails(&format!("rescore --reward annealed --param steps=9 --cluster {url}"), 1),
        &["on the cluster", "has no executor"],
    );
    assert_eq!(folder.number("select count(*) from rewards where reward_name = 'annealed'"), 0.0);
    folder.ok("verify");
}
