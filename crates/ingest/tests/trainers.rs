//! Tasks as TRL and verl store them, and the ways of holding some out.

#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};

use rollbook_core::{Role, Split, Task};
use rollbook_ingest::{PreparedTask, read_tasks};
use serde_json::{Value, json};

fn read(rows: impl IntoIterator<Item = Value>, settings: Value) -> Result<Vec<PreparedTask>, String> {
    let rows = rows.into_iter().map(|row| serde_json::from_value(row).unwrap()).collect();
    read_tasks(&serde_json::from_value(settings).unwrap(), Some(rows), 0).map_err(|error| format!("{error:#}"))
}

fn said(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

/// Sixty rows on twelve topics. `before` goes in front of each question.
fn of_verl(before: &[Value]) -> Vec<Value> {
    let row = |number: usize| {
        json!({
            "prompt": ([before, &[said("user", format!("Twice {number}?"))]].concat()),
            "Reward_Model": {"style": "rule", "ground_truth": (2 * number).to_string()},
            "extra_info": {"index": number, "topic": format!("Topic {}", number % 12)},
        })
    };
    (0..60).map(row).collect()
}

fn settings(more: Value) -> Value {
    let mut settings = json!({"expected": "reward_model.ground_truth"});
    settings.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    settings
}

fn sizes(tasks: &[PreparedTask]) -> [usize; 3] {
    [Split::Train, Split::Val, Split::Test].map(|split| tasks.iter().filter(|task| task.split == split).count())
}

#[test]
fn nested_columns_can_be_named_and_the_answer_leaves_the_row() {
    let task =
        &read(of_verl(&[]), settings(json!({"id": "extra_info.index", "family": "extra_info.topic"}))).unwrap()[15];
    assert_eq!(
        json!([task.task_id, task.family, task.prompt, task.expected]),
        json!(["15", "Topic 3", "Twice 15?", "30"])
    );
    assert_eq!(task.input["Reward_Model"], json!({"style": "rule"}));
    assert_eq!(json!(task.answer_columns), json!({"reward_model.ground_truth": "30"}));
}

#[test]
fn a_list_of_messages_opens_the_episode_with_its_own_system_message_and_examples() {
    let before = [
        said("system", "Be brief."),
        said("user", json!([{"type": "text", "text": "Twice 99?"}])),
        said("assistant", "198"),
    ];
    let prepared = read(of_verl(&before), settings(json!({"system": "Unused."}))).unwrap().remove(1);
    let task =
        Task { task_id: prepared.task_id, system: prepared.system, prompt: prepared.prompt, input: prepared.input };
    let opening = task.opening();
    assert_eq!(
        Vec::from_iter(opening.iter().map(|message| (message.role, message.content.as_str()))),
        [(Role::System, "Be brief."), (Role::User, "Twice 99?"), (Role::Assistant, "198"), (Role::User, "Twice 1?")]
    );
    assert!(!opening[2].is_imitated());
}

#[test]
fn only_the_system_template_is_filled_in() {
    let system = |key: &str| {
        read(of_verl(&[]), settings(json!({key: "On {{ extra_info.topic }}."}))).unwrap().remove(2).system.unwrap()
    };
    assert_eq!([system("system"), system("system_template")], ["On {{ extra_info.topic }}.", "On Topic 2."]);
}

#[test]
fn what_would_give_a_wrong_prompt_is_refused_by_cause() {
    let call = json!({"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]});
    for (before, settings, cause) in [
        (vec![], json!({}), "set tasks.expected = \"Reward_Model.ground_truth\""),
        (vec![], settings(json!({"prompt": "{{ prompt }} Be brief."})), "messages cannot be written into text"),
        (vec![], settings(json!({"system_template": "{{ reward_model.ground_truth }}"})), "holds the expected answer"),
        (vec![call], settings(json!({})), "row 1: `prompt`: message 1: a prompt cannot hold tool calls"),
        (vec![said("user", json!([{"type": "image"}]))], settings(json!({})), "only text is supported"),
    ] {
        let error = read(of_verl(&before), settings).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    let begun = json!({"prompt": [said("user", "?"), said("assistant", "So")], "expected": 1});
    assert!(read([begun], json!({})).unwrap_err().contains("must be the user's"));
}

#[test]
fn counts_are_exact_whatever_the_order_of_the_rows() {
    let counts = || settings(json!({"val_count": 7, "test_count": 20}));
    let splits =
        |tasks: Vec<PreparedTask>| BTreeMap::from_iter(tasks.into_iter().map(|task| (task.task_id, task.split)));
    let tasks = read(of_verl(&[]), counts()).unwrap();
    assert_eq!(sizes(&tasks), [33, 7, 20]);
    assert_eq!(splits(tasks), splits(read(of_verl(&[]).into_iter().rev(), counts()).unwrap()));
    assert!(read(of_verl(&[]), settings(json!({"test_count": 60}))).unwrap_err().contains("below the 60 tasks"));
}

#[test]
fn tasks_with_one_value_stay_in_one_split() {
    let by_topic = |mut more: Value| {
        more["split_by"] = "extra_info.topic".into();
        read(of_verl(&[]), settings(more))
    };
    let tasks = by_topic(json!({"test_values": ["topic 3", "Topic 4"], "val_count": 11})).unwrap();
    assert_eq!(sizes(&tasks), [35, 15, 10]);
    let pairs =
        BTreeSet::from_iter(tasks.iter().map(|task| (task.input["extra_info"]["topic"].to_string(), task.split)));
    assert!(pairs.len() == 12 && pairs.contains(&("\"Topic 3\"".to_owned(), Split::Test)));

    assert!(by_topic(json!({"val_values": ["Topic 33"]})).unwrap_err().contains("no task has `Topic 33`"));
    assert!(by_topic(json!({"val_values": ["Topic 3"], "test_values": ["Topic 3"]})).unwrap_err().contains("in both"));
}
