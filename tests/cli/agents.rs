//! Outside agents, and a stored policy behind the gateway.

use serde_json::{Value, json};

use crate::crossing::{Crossing, STEP};
use crate::folder::{Running, assert_says, wait_until};
use crate::support::{processes_with, python, repository};

fn with_agent(crossing: Crossing, command: &[&str]) -> Crossing {
    crossing
        .with_environment(&format!("[environment.tools.look]\ndescription = 'Looks.'\n[agent]\ncommand = {command:?}"))
}

#[test]
#[ignore = "needs Python with the openai package"]
fn an_agent_on_the_openai_package_is_trained_on_its_own_reward() {
    let script = repository().join("tests/peers/openai_agent.py").display().to_string();
    let crossing = with_agent(Crossing::new(), &[&python(), &script]);
    let flags = "--set score.reward=reported";
    crossing.stages("run", &format!("{flags} --steps 16 --set agent.persistent=true --set eval.group_size=2"));
    let [before, after] = ["sft", "rl"].map(|phase| crossing.success("test", phase));
    assert!(after > 0.85 && after > before + 0.15, "{before} to {after}");
    let kinds = "select components, bool_or(excluded_reason is null), max(reward) from rewards join batches using (rollout_id) where components is not null group by 1 order by 1";
    assert_eq!(crossing.rows(kinds), json!([[r#"{"streamed":0.0}"#, true, 1.0], [r#"{"streamed":1.0}"#, true, 1.0]]));

    // The same file, started once for each episode, finds the gateway by the client's own variables.
    crossing.stages(
        STEP,
        &format!("{flags} --set train.steps=17 --set rollout.tasks_per_step=2 --set rollout.group_size=2"),
    );
    assert_eq!(crossing.number("select count(agent_report) from rollouts where step = 17"), 4.0);
    assert_eq!(crossing.number("select count(*) from rollouts where stop_reason = 'agent_error'"), 0.0);
    assert!(crossing.number("select max(value) from metrics where name = 'training/mismatch/max'") < 1e-3);
    assert!(crossing.number("select avg(value) from metrics where name = 'training/datums_per_trajectory'") < 1.05);
}

#[test]
fn an_agent_that_crashes_or_hangs_or_loses_rollbook_leaves_nothing_behind() {
    let crossing = with_agent(Crossing::quick(), &["sh", "agent.sh"]);
    let marker = format!("{}/lingers", crossing.path("tmp").display());
    let script = format!(
        "touch $TMPDIR/mess; sh -c 'sleep 600; :' {marker} & echo \"bad key $OPENAI_API_KEY\" >&2; [ -z \"$HANG\" ] || wait; exit 7"
    );
    crossing.write("agent.sh", &script);
    std::fs::create_dir(crossing.path("tmp")).unwrap();
    crossing.stages("prepare sft", "");
    let is_clean = || processes_with(&marker) == 0 && crossing.path("tmp").read_dir().unwrap().count() == 0;
    let rollout = |hang: &str, seconds: u32| {
        let mut command = crossing.command(&format!("rollout crossing.toml --set rollout.max_seconds={seconds}"));
        command.env("TMPDIR", crossing.path("tmp")).env("HANG", hang);
        command
    };
    for (hang, seconds, cause) in
        [("", 600, "exit status: 7: bad key [redacted]"), ("yes", 1, "never called the model")]
    {
        assert_says(&crate::folder::finish(&mut rollout(hang, seconds), 1).1, &["all 6 episodes failed", cause]);
        wait_until(is_clean);
    }
    let mut killed = Running(rollout("yes", 600).stderr(std::process::Stdio::null()).spawn().unwrap());
    wait_until(|| processes_with(&marker) == 6);
    killed.0.kill().unwrap();
    wait_until(is_clean);

    crossing.write("agent.sh", script + " ");
    assert_says(&crossing.fails("rollout crossing.toml", 2), &["tools or fixtures changed"]);
}

#[test]
fn serve_answers_as_a_stored_policy_to_those_with_its_key() {
    let crossing = Crossing::warmed_up();
    assert_says(&crossing.fails("serve crossing.toml", 2), &["has no [agent]"]);
    let mut server = crossing.start("serve --policy crossing@sft --listen 127.0.0.1:0", "log");
    wait_until(|| crossing.read("log").contains("OPENAI_API_KEY="));
    let log = crossing.read("log");
    let [url, key] = ["OPENAI_BASE_URL=", "OPENAI_API_KEY="]
        .map(|name| log.split(name).nth(1).unwrap().split_whitespace().next().unwrap());
    let ask = |key: &str, messages: &[Value]| {
        let body = json!({"messages": messages, "temperature": 0, "tools": [{"type": "function", "function": {"name": "look"}}]});
        let request = ureq::post(format!("{url}/chat/completions"))
            .config()
            .proxy(None)
            .build()
            .header("authorization", format!("Bearer {key}"));
        let text = request.send(body.to_string())?.body_mut().read_to_string()?;
        Ok(serde_json::from_str::<Value>(&text).unwrap()["choices"][0]["message"].take())
    };
    let mut messages = vec![json!({"role": "user", "content": "120 red"})];
    assert!(matches!(ask("guess", &messages), Err(ureq::Error::StatusCode(401))));
    messages.extend([ask(key, &messages).unwrap(), json!({"role": "tool", "content": r#"{"road":"clear"}"#})]);
    assert_eq!(messages[1]["tool_calls"][0]["function"]["name"], "look");
    assert_eq!(ask(key, &messages).unwrap()["content"], "<final_output>stop</final_output>");
    assert_eq!(server.terminate(), Some(0));
}

#[test]
#[ignore = "needs Python with the openai package"]
fn serve_samples_a_pipelines_agent_at_a_fixed_address_while_others_train() {
    let script = repository().join("tests/peers/openai_agent.py").display().to_string();
    let crossing = with_agent(Crossing::quick(), &[&python(), &script]);
    let port = crate::server::free_port();
    let mut gateway =
        crossing.start(&format!("serve crossing.toml --listen 127.0.0.1:{port} --set agent.persistent=true"), "log");
    crossing.ok("schedule crossing.toml --stages prepare,sft,score,advantage,train,diagnose");
    assert_eq!(gateway.exit_code(), Some(0));
    assert_says(&crossing.read("log"), &[&format!("gateway: at http://127.0.0.1:{port}"), "Run crossing: 3 RL steps"]);
    assert_says(&crossing.ok("status").0, &["it is finished"]);
}

#[test]
#[ignore = "needs Python"]
fn an_agent_that_dies_in_the_background_fails_its_episodes() {
    let crossing = with_agent(Crossing::quick(), &[&python(), "agent.py"]);
    crossing.write(
        "agent.py",
        "
import http.server, os, threading
class Accept(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers['content-length']))
        self.send_response(202)
        self.end_headers()
        threading.Timer(0.5, os._exit, [9]).start()
http.server.HTTPServer(('127.0.0.1', int(os.environ['PORT'])), Accept).serve_forever()",
    );
    crossing.stages("prepare sft", "");
    assert_says(
        &crossing.fails("rollout crossing.toml --set agent.persistent=true", 1),
        &["all 6 episodes failed", "exit status: 9"],
    );
}
