//! Sampling that never waits: it changes no rollout, and rewards can run beside it.

use serde_json::json;

use crate::folder::wait_until;
use crate::lottery::project;
use crate::support::python;

const TOKENS: &str = "select rollout_id, turn, sampled_ids, logprobs from turns order by rollout_id, turn";

#[test]
fn sets_that_overlap_have_the_tokens_of_one_batch_that_goes_turn_by_turn() {
    let folder = project();
    let flags = "p.toml --set rollout.tasks_per_step=7 --set rollout.max_tokens_per_turn=200";
    let rollouts = [("whole", "continuous_batching=false"), ("sets", "max_concurrency=8")].map(|(name, key)| {
        for stage in ["prepare", "rollout"] {
            folder.ok(&format!("{stage} {flags} --set rollout.{key} --store {}", folder.store(name)));
        }
        folder.rows_in(name, TOKENS)
    });
    assert_eq!(rollouts[0], rollouts[1]);
    assert_eq!(
        folder.rows_in("sets", "select count(*), min(sampled_tokens) < max(sampled_tokens) from rollouts"),
        json!([[28, true]])
    );
}

#[test]
#[ignore = "needs Python"]
fn a_program_that_scores_while_others_sample_is_asked_once_about_each_input() {
    // It notes how many groups of its step were stored when it was asked, until the step is trained.
    let note = r#"glob.glob("rollbook-store/policies/p/rl-*") or print(len(glob.glob("rollbook-store/tables/rollouts/p/rl-0001-train*")), file=open("asked", "a"), flush=True)"#;
    for (program, rollouts_in_input) in [
        (format!("import glob\ndef reward(rollout):\n    {note}\n    return len(str(rollout['messages']))"), 1),
        (
            format!(
                "import glob\ndef reward(completions, **_):\n    {note}\n    return [len(str(one)) for one in completions]"
            ),
            4,
        ),
    ] {
        let folder = project();
        folder.write("mine.py", program);
        folder.write("p.toml", folder.read("p.toml").replace("lottery.sql", "mine.py"));
        let flags = "p.toml --set train.steps=1 --set rollout.tasks_per_step=16 --set rollout.max_concurrency=4 --set rollout.max_tokens_per_turn=200";
        folder.ok(&format!("prepare {flags}"));
        folder.ok(&format!("eval {flags}"));
        folder.write("asked", "");
        folder.ok(&format!("run {flags} --set score.while_sampling=true"));
        let stored_then = Vec::from_iter(folder.read("asked").lines().map(|line| line.parse::<usize>().unwrap()));
        let inputs = "select count(distinct input_hash) from verdicts where rollout_id like 'p/rl-0001-train%'";
        assert!(stored_then[0] < 16, "{stored_then:?}");
        assert_eq!((stored_then.len() * rollouts_in_input) as f64, folder.number(inputs));
        assert_eq!(
            folder.number(
                "select count(reward) from rewards where rollout_id like 'p/rl-0001-train%' and kind = 'training'"
            ),
            64.0
        );
    }
}

#[test]
#[ignore = "needs Python"]
fn once_sampling_has_failed_the_groups_that_wait_are_not_asked_about() {
    let program = r#"
import os, time
def reward(rollout):
    if not os.path.exists("asked"):
        return 1
    while os.path.exists("held"):
        time.sleep(0.1)
    print(file=open("asked", "a"), flush=True)
    time.sleep(1)
    return 1
"#;
    let folder = project();
    folder.write("mine.py", program);
    folder.edit("p.toml", |text| text.replace("lottery.sql", "mine.py"));
    let flags =
        "p.toml --set rollout.tasks_per_step=2000 --set rollout.max_concurrency=4 --set score.while_sampling=true";
    folder.ok(&format!("prepare {flags}"));
    folder.ok(&format!("eval {flags}"));
    folder.write("asked", "");
    folder.write("held", "");
    let mut run = folder.start(&format!("run {flags}"), "log");
    let stored_files = || folder.path("rollbook-store/tables/rollouts/p").read_dir().unwrap().count();
    let before = stored_files();
    wait_until(|| stored_files() >= before + 25);

    let attempts = folder.path("rollbook-store/_attempts");
    wait_until(|| {
        std::fs::remove_dir_all(&attempts).ok();
        std::fs::write(&attempts, "").is_ok()
    });
    std::fs::remove_file(folder.path("held")).unwrap();
    assert_eq!(run.exit_code(), Some(1), "{}", folder.read("log"));
    // At least a hundred rollouts had ended.
    assert!(folder.read("asked").len() < 50);
}

#[test]
#[ignore = "needs Python"]
fn an_agent_that_dies_is_started_again_before_any_further_group_begins() {
    // The first two groups hold their places, so the next ones begin one at a time, and the fifth ends the agent.
    let agent = r#"
import http.server, json, os, time, urllib.request
class Agent(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        task = json.loads(self.rfile.read(int(self.headers["content-length"])))
        group = int(task["rollout_id"].split("/")[2][1:])
        time.sleep(600 * (group < 2))
        if group == 4:
            time.sleep(2)
            os._exit(9)
        body = json.dumps({"model": "default", "messages": task["messages"]}).encode()
        headers = {"authorization": "Bearer " + task["api_key"], "content-type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(task["base_url"] + "/chat/completions", body, headers))
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()
http.server.ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Agent).serve_forever()
"#;
    let folder = project();
    folder.write("agent.py", agent);
    let table = format!("agent = {{ command = [{:?}, 'agent.py'], persistent = true }}", python());
    folder.write("p.toml", folder.read("p.toml") + &table);
    let flags = "p.toml --set rollout.tasks_per_step=6 --set rollout.group_size=2 --set rollout.max_concurrency=6";
    folder.ok(&format!("prepare {flags}"));
    folder.ok(&format!("rollout {flags}"));
    let failed =
        "select right(group_id, 1), count(*) from rollouts where stop_reason = 'agent_error' group by 1 order by 1";
    assert_eq!(folder.rows(failed), json!([["0", 2], ["1", 2], ["4", 2]]));
    assert_eq!(folder.number("select count(*) from rollouts"), 12.0);
}
