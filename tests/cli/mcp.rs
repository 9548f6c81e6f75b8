//! Tools from MCP servers: one that is written with the official Python SDK, and broken ones.

use serde_json::json;

use crate::crossing::Crossing;
use crate::folder::{Running, assert_says, finish, wait_until};
use crate::server::{Answer, free_port, serve};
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

#[test]
fn a_reply_that_is_broken_is_the_servers_failure_and_only_a_refusal_is_the_policys() {
    let folder = crate::lottery::project();
    let chat = serve(|_| {
        let call = json!({"id": "c", "type": "function", "function": {"name": "t", "arguments": "{}"}});
        Answer::json(200, json!({"choices": [{"message": {"role": "assistant", "tool_calls": [call]}}]}))
    });
    folder.write(
        "server.py",
        r#"
import json, sys
for line in sys.stdin:
    asked = json.loads(line)
    print("a line of its log")
    if "id" in asked:
        print(open(asked["method"].replace("/", "-")).read().replace("ID", json.dumps(asked["id"])), flush=True)
"#,
    );
    let reply = |body: &str| format!(r#"{{"jsonrpc": "2.0", "id": ID, {body}}}"#);
    let welcome = reply(
        r#""result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "m", "version": "1"}}"#,
    );
    folder.write("initialize", &welcome);
    let tools = reply(r#""result": {"tools": [{"name": "t", "inputSchema": {"type": "object"}}]}"#);
    folder.write("tools-list", &tools);
    let sections = format!(
        "sampler = {{ kind = 'chat', model = 'x', url = '{chat}/v1' }}\nenvironment.mcp.m = {{ command = ['python3', 'server.py'], stateful = false }}"
    );
    folder.edit("p.toml", |text| text.replace("max_turns = 1", "max_turns = 2") + &sections);
    folder.ok("prepare p.toml");
    for (body, cause) in [
        (r#""result": {"content": [], "structuredContent": {"mean": NaN}}"#, "its reply is not valid JSON-RPC"),
        (r#""error": {"code": -32603, "message": "no database"}"#, "no database"),
    ] {
        folder.write("tools-call", reply(body));
        assert_says(&folder.fails("rollout p.toml", 1), &["episodes failed", cause]);
    }
    folder.write("tools-call", reply(r#""error": {"code": -32602, "message": "no such order"}"#));
    folder.ok("rollout p.toml");
    assert_eq!(
        folder.rows("select distinct result from tool_calls where turn = 0"),
        json!([[r#"{"error":"no such order"}"#]])
    );

    let sessionless = serve(move |request| {
        let asked: serde_json::Value = serde_json::from_slice(&request.body).ok()?;
        let body = if asked["method"] == "tools/list" { &tools } else { &welcome };
        Some(Answer {
            status: 200,
            header: "content-type: application/json".into(),
            body: body.replace("ID", &asked["id"].to_string()).into(),
        })
    });
    folder.edit("p.toml", |text| {
        text.replace("command = ['python3', 'server.py'], stateful = false", &format!("url = '{sessionless}'"))
    });
    let warning = ["`m` keeps no sessions", "stateful = false"];
    assert_says(&folder.fails("prepare p.toml --set name=other --set environment.mcp.m.stateful=true", 2), &warning);
    assert_says(&folder.ok("prepare p.toml --set name=other").1, &warning);
}
