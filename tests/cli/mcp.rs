//! Tools from an MCP server that is written with the official Python SDK.

use serde_json::json;

use crate::crossing::Crossing;
use crate::folder::{Running, assert_says, finish, wait_until};
use crate::server::free_port;
use crate::support::{processes_with, python, repository};

fn script() -> String {
    repository().join("tests/peers/mcp_server.py").display().to_string()
}

#[test]
#[ignore = "needs Python with the MCP SDK"]
fn a_server_over_http_serves_a_training_run() {
    let port = free_port();
    let mut server = std::process::Command::new(python());
    let _server = Running(
        server
            .arg(script())
            .arg(port.to_string())
            .stdout(std::process::Stdio::null())
            .stderr(std::process::Stdio::null())
            .spawn()
            .unwrap(),
    );
    wait_until(|| std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    let sections = format!("[environment]\nmcp.road.url = 'http://127.0.0.1:{port}/mcp'\ntools.look.busy_rate = 0.3");
    let crossing = Crossing::new().with_environment(&sections);
    crossing.ok("run crossing.toml --steps 16 --set eval.group_size=2");
    assert!(crossing.success("test", "rl") > crossing.success("test", "sft") + 0.15);
    let results = "select distinct status, result from tool_calls where run_id = 'crossing' and status in ('ok', 'error') and seconds is not null";
    assert_eq!(crossing.rows(results), json!([["ok", r#"{"road":"clear"}"#]]));
}

#[test]
#[ignore = "needs Python with the MCP SDK"]
fn each_episode_has_its_own_process_and_none_is_left_however_it_ends() {
    let crossing = Crossing::new();
    let marker = crossing.path("marker").display().to_string();
    let crossing = crossing
        .with_environment(&format!("[environment.mcp.road]\ncommand = {:?}", [python(), script(), marker.clone()]));
    std::fs::create_dir(crossing.path("tmp")).unwrap();
    crossing.stages("prepare sft", "");
    let rollout = |mood: &str, flags: &str| {
        let mut command = crossing.command(&format!("rollout crossing.toml --set rollout.tasks_per_step=1 --set rollout.group_size=3 --set train.steps=9 {flags}"));
        command.env("MOOD", mood).env("ROAD_KEY", "hush-hush-hush").env("TMPDIR", crossing.path("tmp"));
        command
    };
    let is_clean = || processes_with(&marker) == 0 && crossing.path("tmp").read_dir().unwrap().count() == 0;

    let mut killed = Running(rollout("hangs", "").spawn().unwrap());
    wait_until(|| processes_with(&marker) >= 2);
    killed.0.kill().unwrap();
    wait_until(is_clean);

    let error = finish(&mut rollout("dies", ""), 1).1;
    assert_says(&error, &["all 3 episodes failed", "the MCP server `road`", "the key was [redacted]"]);
    for (step, mood, flags, told) in [
        (1, "counts", "", "1"),
        (2, "raises", "", r#"{"error":"Error executing tool"#),
        (3, "hangs", "--set environment.max_call_seconds=0.5", r#"{"error":"out of time"}"#),
    ] {
        finish(&mut rollout(mood, flags), 0);
        let firsts = crossing.rows(&format!("select distinct result from tool_calls where rollout_id like '%000{step}-train%' and turn = 0 and name = 'look'"));
        assert!(
            firsts[1].is_null() && firsts[0][0].as_str().unwrap().starts_with(told) && is_clean(),
            "{mood}: {firsts}"
        );
    }
}
