//! From imported logs to a trained policy.

use serde_json::{Value, json};

use crate::crossing::{Crossing, STEP};
use crate::folder::assert_says;

/// The crossing with its demonstrations imported as the run `logs`, and no files of its own.
fn logged() -> Crossing {
    let crossing = Crossing::new();
    let demonstrations = crossing.read("demonstrations.jsonl");
    let records = demonstrations.lines().map(|line| {
        let mut record: Value = serde_json::from_str(line).unwrap();
        let expected = if record["messages"][0]["content"].to_string().contains("red") { "stop" } else { "go" };
        record["expected"] = expected.into();
        record
    });
    crossing.write_lines("logs.jsonl", records);
    crossing.ok("import logs.jsonl --run logs");
    crossing.edit("crossing.toml", |text| {
        text.replace(
            "path = \"tasks.csv\"\nprompt = \"{{ id }} {{ light }}\"",
            "query = \"select * from tasks where run_id = 'logs'\"",
        )
        .replace(
            "demonstrations = \"demonstrations.jsonl\"",
            "query = \"select rollout_id from current_rewards where reward = 1\"",
        )
    });
    crossing
}

#[test]
fn logs_supply_the_tasks_and_the_warm_up_and_none_of_a_held_out_task_is_imitated() {
    let crossing = logged();
    crossing.rescore("--reward strict");
    crossing.stages(&format!("prepare sft {STEP} eval"), "");
    assert_eq!(crossing.rows("select count(*), count(distinct split) from splits"), json!([[128, 3]]));
    let reasons =
        "select distinct split, excluded_reason from batches join splits using (rollout_id) where step = 0 order by 1";
    assert_eq!(crossing.rows(reasons), json!([["test", "held_out"], ["train", null], ["val", "held_out"]]));
    assert_eq!(crossing.number("select count(*) from batches where step = 0"), 96.0);
    assert!(crossing.number("select value from metrics where phase = 'sft' and name = 'test/success_rate'") > 0.7);

    // A query that selects everything still lets in no held-out rollout of any run.
    crossing.write("all.sql", "select rollout_id from rollouts");
    crossing.stages("prepare sft", "--set name=second --set sft.query=all.sql --set sft.steps=1");
    let sampled = "select distinct excluded_reason from batches join rollouts using (rollout_id) where batches.run_id = 'second' and split <> 'train'";
    assert_eq!(crossing.rows(sampled), json!([["held_out"]]));
}

#[test]
fn rl_on_rollouts_without_logprobs_is_refused_with_the_alternatives() {
    let crossing = logged();
    for command in ["train crossing.toml --set name=logs", "run crossing.toml --from logs@0"] {
        assert_says(
            &crossing.fails(command, 2),
            &["128 of them have no log-probabilities", "sft.query", "tasks.query"],
        );
    }
}
