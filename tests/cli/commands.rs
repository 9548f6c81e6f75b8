//! The commands that read a store.

use std::process::Stdio;

use serde_json::json;

use crate::crossing::Crossing;
use crate::folder::{STORE, assert_says, finish};
use crate::support::repository;

#[test]
fn sql_prints_each_format_and_keeps_text_as_text() {
    let crossing = Crossing::new();
    assert_says(&crossing.fails("status", 2), &["there is no store at", STORE]);
    assert_says(&finish(crossing.command("status").env_remove("ROLLBOOK_STORE"), 2).1, &["at rollbook-store"]);
    crossing.stages("prepare", "");
    let print = |format: &str, sql: &str| finish(crossing.command("sql --format").args([format, sql]), 0).0;
    let odd = "select '=1+1' as a, -2 as b, null as c, [1, 2] as d, chr(27) || '[2J' as e";
    assert_eq!(print("json", odd), "[{\"a\":\"=1+1\",\"b\":-2,\"c\":null,\"d\":[1,2],\"e\":\"\\u001b[2J\"}]\n");
    assert_eq!(print("csv", odd), "a,b,c,d,e\n'=1+1,-2,,\"[1, 2]\",\u{1b}[2J\n");
    assert!(print("table", odd).contains(r"| =1+1 | -2 |   | [1, 2] | \u{1b}[2J |"));
    assert!(print("parquet", odd).starts_with("PAR1"));
    assert_eq!(
        [print("json", "select step from batches"), print("csv", "select step from batches")],
        ["[]\n", "step\n"]
    );
    assert_eq!(print("csv", "-- A comment.\nselect count(*) as n from tasks;"), "n\n300\n");
    crossing.write("typo.sql", "select task_id,\n  splt\nfrom tasks");
    assert_says(&crossing.fails("sql typo.sql", 2), &["typo.sql, line 2, column 3", "did you mean `split`?"]);
    assert_says(&print("csv", "describe rollouts"), &["group_id", "One draw of one task"]);
    let formulas = "select * from unnest(['+1', '-1+A1', '@A1', chr(9) || '=A1', ' =A1', 'a=1']) as cells (\"=name\")";
    assert_eq!(print("csv", formulas), "'=name\n'+1\n'-1+A1\n'@A1\n'\t=A1\n' =A1\na=1\n");

    assert!(crossing.ok("status").0.starts_with("Run crossing: 0 RL steps"));

    let mut unread = crossing.command("sql").arg("select * from messages").stdout(Stdio::piped()).spawn().unwrap();
    drop(unread.stdout.take());
    assert!(unread.wait().unwrap().success());
}

#[test]
fn show_prints_an_episode_turn_by_turn_with_its_rewards() {
    let crossing = Crossing::warmed_up();
    crossing.stages("rollout score advantage train", "");
    let chosen = "select rollouts.rollout_id, tasks.task_id, prompt, expected, reward_version, advantage from rollouts
                  join tasks using (task_id) join advantages using (rollout_id)
                  where advantage > 0 and turn_count = 2 and call_count = 1
                  and rollouts.rollout_id in (select rollout_id from tool_calls where status = 'ok') order by 1 limit 1";
    let row = &crossing.rows(chosen)[0];
    let [id, task, prompt, expected, version] = [0, 1, 2, 3, 4].map(|column| row[column].as_str().unwrap());
    let answer = expected.trim_matches('"');
    let advantage = row[5].as_f64().unwrap();
    assert_eq!(
        crossing.ok(&format!("show {id}")).0,
        format!(
            "rollout   {id}\ntask      {task} (train)\nexpected  {expected}\npolicy    crossing/sft\nstopped   completed\n\n\
             [user]\n  {prompt}\n\n[assistant, turn 0]\n  call look {{}}\n\n[tool]\n  {{\"road\":\"clear\"}}\n\n\
             [assistant, turn 1]\n  <final_output>{answer}</final_output>\n\n\
             reward    strict@{version} = 1\nadvantage grpo of strict@{version} = {advantage:.4}\nstep      crossing@1, trained on\n"
        )
    );
    assert!(crossing.ok("show").0.starts_with("rollout   crossing/rl-0001-train/g0000/0\n"));
    assert!(crossing.fails("show x'or'1'='1", 2).contains("the store has no rollout"));
}

/// The tiny model stands in for the real one, so nothing is downloaded.
#[test]
fn the_refund_desk_prepares_with_over_200_test_tasks() {
    let crossing = Crossing::new();
    crossing.edit("model/config.json", |text| {
        text.replace("\"max_position_embeddings\":256", "\"max_position_embeddings\":999")
    });
    let model = format!("model.name={}", crossing.path("model").display());
    finish(crossing.command("prepare --set").arg(model).arg(repository().join("pipelines/refund-desk.toml")), 0);
    assert!(crossing.number("select count(*) from tasks where split = 'test'") >= 200.0);
    assert_eq!(crossing.rows("select count(*), count(split) from rollouts"), json!([[640, 0]]));
    assert_eq!(
        crossing.rows(&std::fs::read_to_string(repository().join("pipelines/refund-desk-retries.sql")).unwrap()),
        json!([])
    );
}

#[test]
fn the_reward_in_the_manual_scores_rollouts() {
    let crossing = Crossing::warmed_up();
    let manual = std::fs::read_to_string(repository().join("docs/rewards.md")).unwrap();
    crossing.write("manual.sql", manual.split("```sql").nth(1).unwrap().split("```").next().unwrap());
    crossing.stages("rollout score", "--set score.reward=manual.sql");
    assert_eq!(crossing.rows("select count(reward), max(reward) from rewards"), json!([[32, 1.0]]));
}
