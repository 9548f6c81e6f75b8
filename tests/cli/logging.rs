//! What `-v` and `RUST_LOG` print.

use serde_json::json;

use crate::crossing::Crossing;
use crate::folder::{assert_says, finish};
use crate::judges::write_judge;
use crate::logs::counting;
use crate::server::{Answer, serve};

#[test]
fn logs_go_to_standard_error_and_only_when_they_are_asked_for() {
    let crossing = Crossing::quick();
    assert!(!crossing.ok("prepare crossing.toml").1.contains("DEBUG"));
    let (printed, said) = crossing.ok("run crossing.toml --steps 1 -v");
    assert_says(&said, &["stage=rollout", "sampled round=rl-0001-train", "updated step=1", r#"work="rl-0001""#]);
    assert!(!said.contains("TRACE") && !printed.contains("DEBUG"));

    let query = |level: &str| finish(crossing.command("sql pass_rates").env("RUST_LOG", level), 0).1;
    assert_says(&query("rollbook_query=trace"), &["TRACE", "pass_rates"]);
    assert_eq!(query("rollbook_journal=trace"), "");
    assert_says(&query("other=loud"), &["RUST_LOG is ignored"]);
}

#[test]
fn the_most_verbose_logs_hold_no_key_and_nothing_of_a_library() {
    let url = serve(|_| Answer::json(500, json!({"error": "sk-secret is busy"})));
    let folder = counting(1);
    write_judge(&folder, &url, "api_key_env = 'JUDGE_KEY'\nmax_retries = 1");
    let mut rescore = folder.command("rescore --reward judge.toml");
    let said = finish(rescore.env("JUDGE_KEY", "sk-secret").env("RUST_LOG", "trace"), 1).1;
    assert_says(&said, &["will be sent again"]);
    let is_log = |line: &&str| line.starts_with(|c: char| c.is_ascii_digit());
    assert!(
        !said.contains("sk-secret") && said.lines().filter(is_log).all(|line| line.contains(" rollbook_")),
        "{said}"
    );
}
