//! `rollbook ui` and the report, over HTTP and in a real browser.

use std::process::Command;

use serde_json::{Value, json};

use crate::crossing::Crossing;
use crate::folder::{Folder, Running, STORE, assert_says, finish, wait_until};
use crate::logs::{episode, imported};
use crate::support::{items, python_with, repository};

const MARKUP: &str = "</script><img src=x onerror=\"document.title='run'\"><b>bold</b> /* data */ /* connect */";

struct Viewer {
    /// It has the token.
    address: String,
    _server: Running,
}

impl Viewer {
    fn start(folder: &Folder, flags: &str) -> Self {
        let server = folder.start(&format!("ui --port 0 {flags}"), "ui.log");
        wait_until(|| folder.read("ui.log").ends_with('\n'));
        Self { address: folder.read("ui.log").split_whitespace().last().unwrap().to_owned(), _server: server }
    }

    fn post(&self, headers: &[(&str, &str)], question: &Value) -> (u16, String) {
        let url = format!("{}api", self.address.split('#').next().unwrap());
        let request = ureq::post(url).config().http_status_as_error(false).proxy(None).build();
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let mut response = request.send(question.to_string()).unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    fn bearer(&self) -> String {
        format!("Bearer {}", self.address.split('=').next_back().unwrap())
    }

    fn ask(&self, question: Value) -> (u16, String) {
        self.post(&[("authorization", &self.bearer())], &question)
    }

    fn answer(&self, question: Value) -> Value {
        let (status, text) = self.ask(question);
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }
}

#[test]
fn only_the_viewers_own_page_with_its_token_is_answered() {
    let folder = imported([episode("a", "fine")]);
    let viewer = Viewer::start(&folder, "");
    assert!(viewer.address.starts_with("http://127.0.0.1:"));
    let own = viewer.address.split("/#").next().unwrap();
    let bearer = viewer.bearer();
    let token = ("authorization", bearer.as_str());
    for (headers, status) in [
        (vec![], 401),
        (vec![("authorization", "Bearer guess")], 401),
        (vec![token, ("host", "rebound.example")], 403),
        (vec![token, ("host", "localhost.example:80")], 403),
        (vec![token, ("origin", "http://other.example")], 403),
        (vec![token, ("origin", "http://127.0.0.1:1")], 403),
        (vec![token, ("origin", own)], 200),
    ] {
        assert_eq!(viewer.post(&headers, &json!({"ask": "overview"})).0, status, "{headers:?}");
    }
}

#[test]
fn what_is_typed_only_reads_runs_no_program_and_is_bounded() {
    let folder = imported([episode("a", "fine")]);
    folder.write("program.py", "open('ran', 'w')\ndef reward(rollout): return 1");
    let program = folder.path("program.py").display().to_string();
    let run = folder.rows("select run_id from rollouts")[0][0].take();
    let viewer = Viewer::start(&folder, "--max-query-time 5s");
    let sql = |text: &str| json!({"ask": "sql", "text": text});
    let reward = "select rollout_id, 1 as reward from rollouts";
    for (question, cause) in [
        (sql("copy (select 1) to 'out.csv'"), ""),
        (sql("drop table rollouts"), ""),
        (sql("select 1; select 2"), "one query at a time"),
        (
            sql("select sum(a.value % 7 * b.value) from range(1000000) as a, range(1000000) as b"),
            "takes over 5 seconds",
        ),
        (
            json!({"ask": "rescore", "run": run, "text": format!("-- rollbook: uses = [{program:?}]\n{reward}")}),
            "no file",
        ),
        (json!({"ask": "rescore", "run": run, "text": reward, "against": program}), "no such reward"),
        (json!({"ask": "rollouts", "listing": {"sort": "1; drop table rollouts"}}), "can be sorted by"),
        (json!({"ask": "mark", "id": format!("{}/none", run.as_str().unwrap()), "is_right": true}), "no rollout"),
        (json!({"ask": "run", "name": "../.."}), "no run"),
    ] {
        let (status, text) = viewer.ask(question);
        assert!(status == 400 && text.contains(cause), "{status}: {text}");
    }
    let many = viewer.answer(sql("select value from range(1000000000000) order by value"));
    assert_eq!(serde_json::from_str::<Vec<Value>>(many["json"].as_str().unwrap()).unwrap().len(), 1001);
}

#[test]
fn a_damaged_run_is_named_and_hides_no_other() {
    let folder = imported([episode("a", "fine")]);
    folder.write_lines("more.jsonl", [episode("b", "fine")]);
    folder.ok("import more.jsonl --run broken");
    let local = folder.local_store(STORE);
    std::fs::write(local.join("_commits/broken/0000000001.json"), "{").unwrap();
    let viewer = Viewer::start(&folder, &format!("--store {}", local.display()));
    let runs = viewer.answer(json!({"ask": "overview"}));
    assert_eq!(Vec::from_iter(items(&runs).iter().map(|run| run["damage"].is_string())), [true, false]);
    assert_eq!(viewer.answer(json!({"ask": "rollouts", "listing": {}}))["total"], 1);
}

#[test]
fn a_lost_mark_hides_no_episode() {
    let folder = imported([episode("a", "fine")]);
    let id = folder.rows("select rollout_id from rollouts")[0][0].take();
    let local = folder.local_store(STORE);
    let viewer = Viewer::start(&folder, &format!("--store {}", local.display()));
    viewer.answer(json!({"ask": "mark", "id": id, "is_right": true}));
    std::fs::remove_dir_all(local.join("tables/marks")).unwrap();
    assert_eq!(viewer.answer(json!({"ask": "episode", "id": id}))["marks"], json!([]));
    assert_eq!(viewer.answer(json!({"ask": "overview"}))[0]["findings"][0]["severity"], "warning");
}

#[test]
fn a_step_with_no_call_of_a_tool_counts_zero_and_rollouts_show_before_they_are_trained_on() {
    let crossing = Crossing::quick();
    crossing.write(
        "metrics.sql",
        "select 1.0 as \"rollout/turns/mean\", case when min(step) = 2 then 0.5 end as \"rollout/tool_calls/fly\" from rollouts",
    );
    crossing.stages("run", "--set train.metrics=metrics.sql");
    crossing.stages("rollout", "--set train.steps=4");
    let viewer = Viewer::start(&crossing, "");
    let run = viewer.answer(json!({"ask": "run", "name": "crossing"}));
    assert_eq!(run["details"]["series"]["rollout/tool_calls/fly"], json!([[1, 0.0], [2, 0.5], [3, 0.0]]));
    let waiting = json!({"step": 4, "split": "train", "verdict": "unscored"});
    assert_eq!(viewer.answer(json!({"ask": "rollouts", "listing": waiting}))["total"], 12);
}

#[test]
fn the_report_of_a_large_run_holds_a_sample_with_its_disagreements() {
    let folder = imported((0..3000).map(|number| {
        let mut record =
            episode(&(number / 2).to_string(), &format!("<final_output>{}</final_output>{MARKUP}", number % 2));
        record["reward"] = json!(number % 2 == 1 || number == 1776);
        record["expected"] = json!(1);
        record
    }));
    folder.rescore("--evaluation exact_match");
    folder.ok("report");
    let page = folder.read("report.html");
    let data = page.split(r#"type="application/json">"#).nth(1).unwrap().split("</script>").next().unwrap();
    let run = serde_json::from_str::<Value>(data).unwrap()["runs"][0].take();
    let paid = Vec::from_iter(items(&run["rollouts"]).iter().filter(|row| row["is_overpaid"] == true));
    assert_eq!(
        (&run["summary"]["totals"]["rollouts"], items(&run["rollouts"]).len(), paid.len()),
        (&json!(3000), 2000, 1)
    );
    assert_eq!(run["episodes"][paid[0]["rollout_id"].as_str().unwrap()]["messages"][0]["content"], "Do 888.");
}

/// A group whose openings differ, markup, and an episode that is long in every way.
fn odd_logs() -> [Value; 3] {
    let say = |role: &str, content: &str| json!({"role": role, "content": content});
    let record = |task: &str, messages: Vec<Value>| json!({"task_id": task, "reward": 1, "messages": ([vec![say("system", "The house rules.")], messages].concat())});
    let turns = (0..40).flat_map(|turn| {
        [
            say("user", &format!("Question {turn}")),
            say("assistant", &"All work. ".repeat(if turn == 20 { 600 } else { 2 })),
        ]
    });
    [
        record("shared", vec![say("user", "First opening."), say("assistant", "It is 100%_sure.")]),
        record("shared", vec![say("user", "Second opening."), say("assistant", MARKUP)]),
        record("long-task", turns.collect()),
    ]
}

#[test]
#[ignore = "needs Chromium, and Python with Playwright"]
fn in_chromium_the_viewer_and_the_report_show_what_sql_gives() {
    let crossing = Crossing::new();
    crossing.write("odd.sql", format!("select '{}' as summary, 'note' as severity", MARKUP.replace('\'', "''")));
    assert_says(
        &crossing.ok("run crossing.toml --set name=healthy --set diagnose.rules=['odd.sql']").0,
        &["healthy.html"],
    );
    crossing.ok("run crossing.toml --set name=fork --from healthy@2 --steps 4");
    crossing.write_lines("logs.jsonl", odd_logs());
    crossing.ok("import logs.jsonl --run logs");
    let trl = repository().join("data/trl-run");
    crossing.ok(&format!("import {} --run trl", trl.join("completions").display()));
    crossing.ok(&format!("rescore --run trl --evaluation {}", trl.join("one-team.sql").display()));
    crossing.ok("diagnose --run trl");
    crossing.ok("report");

    let viewer = Viewer::start(&crossing, "");
    let mut browser = Command::new(python_with("REPORT"));
    browser
        .arg(repository().join("tests/peers/browse_viewer.py"))
        .arg(&viewer.address)
        .arg(crossing.path("report.html"));
    browser.args([env!("CARGO_BIN_EXE_rollbook"), MARKUP]).current_dir(crossing.path(""));
    finish(browser.env("ROLLBOOK_STORE", crossing.store(STORE)).env("NO_PROXY", "127.0.0.1"), 0);
}
