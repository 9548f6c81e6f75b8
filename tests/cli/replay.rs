//! Recordings as an environment: from the store's own calls, and SOP-Bench's.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::crossing::{Crossing, STEP};
use crate::folder::assert_says;
use crate::server::{Answer, serve};
use crate::support::{items, read_json};

#[test]
fn imported_logs_become_a_simulator_and_a_miss_is_counted_and_not_punished() {
    let query = "select task_id, name, arguments, result, status from tool_calls join rollouts using (rollout_id) where source = 'imported'";
    let crossing = Crossing::new()
        .with_environment(&format!("[environment]\ntools.look.description = 'Looks.'\nreplay.query = \"{query}\""));
    let log = |id: usize, road: &str| {
        let call = json!({"function": {"name": "look", "arguments": "{}"}});
        let result = json!({"road": road}).to_string();
        json!({"task_id": id.to_string(), "messages": [{"role": "user", "content": format!("case {id}")}, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]})
    };
    crossing.write_lines(
        "logs.jsonl",
        (100..400).filter(|id| id % 3 > 0).map(|id| log(id, "clear")).chain([log(100, "icy")]),
    );
    crossing.ok("import logs.jsonl --run logs");
    assert_says(&crossing.stages("prepare sft", ""), &["1 recordings conflict"]);

    // The run keeps the recordings that it began with.
    crossing.write_lines("more.jsonl", (100..400).map(|id| log(id, "clear")));
    crossing.ok("import more.jsonl --run more");
    assert_says(&crossing.stages(STEP, "--set rollout.tasks_per_step=12"), &["calls with no recording:"]);
    let fates = "select distinct task_id::int % 3 = 0, replay, stop_reason = 'replay_miss', reward is null, result from rollouts
                 join tool_calls on tool_calls.rollout_id = rollouts.rollout_id join rewards on rewards.rollout_id = rollouts.rollout_id where replay is not null order by 1";
    assert_eq!(
        crossing.rows(fates),
        json!([[false, "hit", false, false, r#"{"road":"clear"}"#], [true, "miss", true, true, null]])
    );
    let counted = crossing.number("select value from metrics where name = 'rollout/replay_misses/look'");
    assert_eq!(counted, crossing.number("select count(*) from tool_calls where replay = 'miss'"));
}

/// An agent makes each task's recorded calls, and then gives the right answer in one rollout and `a` in the other.
#[test]
#[ignore = "needs SOP-Bench, in the folder ROLLBOOK_SOP_BENCH"]
fn every_domain_of_sop_bench_replays_and_scores() {
    let root = PathBuf::from(std::env::var_os("ROLLBOOK_SOP_BENCH").unwrap());
    for (domain, count, tag, is_object) in [
        ("customer_service", 156, "final_output", true),
        ("order_fulfillment", 30, "final_decision", false),
        ("referral_abuse_detection_v1", 200, "final_decision", false),
        ("traffic_spoofing_detection", 200, "enforcement_action", false),
    ] {
        let crossing = Crossing::new();
        let folder = root.join(domain);
        let mut recorded: Vec<Vec<Value>> = vec![Vec::new(); count];
        for line in std::fs::read_to_string(folder.join("recorded.jsonl")).unwrap().lines() {
            let call: Value = serde_json::from_str(line).unwrap();
            recorded[call["task"].as_u64().unwrap() as usize].extend(call["probe"].is_null().then(|| call.clone()));
        }
        let column = read_json(folder.join("metadata.json"))["output_columns"][0].as_str().unwrap().to_owned();
        let table = std::fs::read_to_string(folder.join("test_set_with_outputs.csv")).unwrap();
        let mut rows = arrow::csv::ReaderBuilder::new(Arc::new(text_columns(&table)))
            .with_header(true)
            .build(table.as_bytes())
            .unwrap();
        let labels = rows.next().unwrap().unwrap();
        let labels = Vec::from_iter(
            arrow::array::AsArray::as_string::<i32>(labels.column_by_name(&column).unwrap())
                .iter()
                .map(|label| label.unwrap().to_owned()),
        );

        let tasks = Arc::new(Mutex::new(HashMap::<String, (usize, bool)>::new()));
        let known = tasks.clone();
        let calls = recorded.clone();
        let answers = labels.clone();
        let url = serve(move |request| {
            let messages = serde_json::from_slice::<Value>(&request.body).unwrap()["messages"].take();
            let mut known = known.lock().unwrap();
            let (task, has_answered) = known.get_mut(messages[1]["content"].as_str().unwrap()).unwrap();
            let message = match calls[*task].get(items(&messages).len() / 2 - 1) {
                Some(call) => {
                    json!({"role": "assistant", "tool_calls": [{"function": {"name": call["tool"], "arguments": call["arguments"].to_string()}}]})
                }
                None => {
                    let answer = if std::mem::replace(has_answered, true) { "a" } else { &answers[*task] };
                    let answer = if is_object {
                        json!({"ticket_id": "1", &column: answer}).to_string()
                    } else {
                        answer.to_owned()
                    };
                    json!({"role": "assistant", "content": format!("<{tag}>{answer}</{tag}>")})
                }
            };
            Answer::json(200, json!({"choices": [{"message": message}]}))
        });
        let sampler = format!("kind = 'chat'\nmodel = 'm'\nurl = '{url}'");
        crossing.write("crossing.toml", format!("model.name = 'model'\ntasks.sop_bench = {folder:?}\nrollout.group_size = 2\neval.group_size = 2\n[sampler]\n{sampler}"));
        crossing.stages("prepare", "");
        for row in items(&crossing.rows("select task_id::int, prompt, input from tasks")) {
            let task = row[0].as_u64().unwrap() as usize;
            let prompt = row[1].as_str().unwrap();
            assert!(
                !prompt.contains(&labels[task]) && !row[2].to_string().contains(&labels[task]),
                "{domain}: {prompt}"
            );
            tasks.lock().unwrap().insert(prompt.to_owned(), (task, false));
        }
        let train = crossing.number("select count(*) from tasks where split = 'train'");
        crossing.stages("eval rollout score", &format!("--set rollout.tasks_per_step={train}"));

        let scores = "select count(*), min(best), max(worst) from (select max(reward) as best, min(reward) as worst
                      from rollouts join rewards using (rollout_id) group by task_id)";
        assert_eq!(crossing.rows(scores), json!([[count, 1.0, 0.0]]), "{domain}");
        let results =
            crossing.rows("select task_id::int, turn, result from tool_calls join rollouts using (rollout_id)");
        assert_eq!(items(&results).len(), 2 * recorded.concat().len());
        for row in items(&results) {
            let response = &recorded[row[0].as_u64().unwrap() as usize][row[1].as_u64().unwrap() as usize]["response"];
            assert_eq!(row[2], response.as_str().map_or(response.to_string(), str::to_owned), "{domain}");
        }
    }
}

fn text_columns(table: &str) -> arrow::datatypes::Schema {
    let names = table.lines().next().unwrap().split(',');
    arrow::datatypes::Schema::new(Vec::from_iter(
        names.map(|name| arrow::datatypes::Field::new(name, arrow::datatypes::DataType::Utf8, true)),
    ))
}
