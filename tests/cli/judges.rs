//! Rewards from a model behind an endpoint, which is a mock that fails in every way.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

use crate::folder::{Folder, assert_says, finish};
use crate::logs::{counting, episode, imported, scores};
use crate::server::{Answer, Request, serve};

fn prompt(request: &Request) -> String {
    serde_json::from_slice::<Value>(&request.body).unwrap()["messages"][0]["content"].as_str().unwrap().to_owned()
}

/// The judge says whatever it is shown.
fn echo(request: &Request) -> Option<Answer> {
    Answer::json(200, json!({"choices": [{"message": {"content": format!("So. <score>{}</score>", prompt(request))}}]}))
}

pub(crate) fn write_judge(folder: &Folder, url: &str, more: &str) {
    folder.write(
        "judge.toml",
        format!("url = '{url}/v1'\nmodel = 'm'\nprompt = '{{{{ final_text }}}}'\nscale = [0, 10]\n{more}"),
    );
}

#[test]
fn a_judge_is_retried_within_its_limit_on_concurrency_and_is_asked_nothing_twice() {
    let [requests, busy, most_busy] = [0; 3].map(|count| Arc::new(AtomicUsize::new(count)));
    let count = requests.clone();
    let most = most_busy.clone();
    let url = serve(move |request| {
        assert_eq!(request.path, "/v1/chat/completions");
        most.fetch_max(busy.fetch_add(1, SeqCst) + 1, SeqCst);
        std::thread::sleep(Duration::from_millis(30));
        busy.fetch_sub(1, SeqCst);
        match count.fetch_add(1, SeqCst) {
            0 => Answer::json(429, json!({})),
            2 => Answer::json(500, json!({})),
            4 => None,
            _ => echo(&request),
        }
    });
    let folder = imported(["0", "5", "10", "11", "good", "5"].map(|text| episode("a", text)));
    write_judge(&folder, &url, "max_concurrency = 2");
    assert_eq!(folder.rescore("--reward judge.toml")["scores"]["missing"], json!({"unreadable": 2}));
    assert_eq!(scores(&folder, "judge", "reward"), json!([0.0, 0.5, 1.0, null, null, 0.5]));
    assert_eq!(folder.rows("select reason from verdicts where reward = 1"), json!([["So. <score>10</score>"]]));
    folder.rescore("--evaluation judge.toml");
    assert!(requests.load(SeqCst) == 8 && most_busy.load(SeqCst) <= 2);

    folder.edit("judge.toml", |text| text.replace("'m'", "'better'"));
    folder.rescore("--reward judge.toml");
    assert_eq!(requests.load(SeqCst), 13);
}

#[test]
fn a_judge_that_times_out_leaves_the_work_pending() {
    let is_slow = Arc::new(Mutex::new(true));
    let switch = is_slow.clone();
    let url = serve(move |request| {
        if prompt(&request) == "1" && *is_slow.lock().unwrap() {
            std::thread::sleep(Duration::from_secs(60));
        }
        echo(&request)
    });
    let folder = counting(3);
    write_judge(&folder, &url, "max_seconds = 3\nmax_retries = 0");
    assert_says(&folder.fails("rescore --reward judge.toml", 1), &["timeout", "2 of 3 verdicts are stored"]);
    assert_eq!(scores(&folder, "judge", "reward"), Value::Null);
    *switch.lock().unwrap() = false;
    folder.rescore("--reward judge.toml");
    assert_eq!(scores(&folder, "judge", "reward"), json!([0.0, 0.1, 0.2]));
}

#[test]
fn a_reward_model_gets_the_messages_and_its_key_reaches_no_log_or_table() {
    let url = serve(|request| {
        let key = request.headers.iter().find_map(|line| line.strip_prefix("authorization: bearer ")).unwrap();
        let messages = serde_json::from_slice::<Value>(&request.body).unwrap()["messages"].take();
        let score: f64 = messages[1]["content"].as_str().unwrap().parse().unwrap();
        match key {
            "sk-right" => Answer::json(200, json!({"data": [{"data": [[9.0], [-score]]}]})),
            _ => Answer::json(401, json!({"error": format!("{key} is no key")})),
        }
    });
    let folder = counting(3);
    folder.write("critic.toml", format!("url = '{url}/pooling'\nmodel = 'm'\napi_key_env = 'CRITIC_KEY'"));
    let rescore = |key, code| finish(folder.command("rescore --reward critic.toml").env("CRITIC_KEY", key), code).1;
    assert_says(&rescore("", 2), &["`api_key_env` names is not set"]);
    assert_says(&rescore("sk-wrong", 2), &["401", "[redacted] is no key"]);
    rescore("sk-right", 0);
    assert_eq!(scores(&folder, "critic", "reward"), json!([0.0, -1.0, -2.0]));
    assert!(!folder.rows("select * from reward_versions").to_string().contains("sk-"));
}
