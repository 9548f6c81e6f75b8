//! Recorded responses.

use rollbook_core::{CallStatus, Replay};
use serde_json::{Value, json};

use crate::{answer, assert_fails, call, environment, task};

fn tool(more: Value) -> Value {
    let mut tool = json!({"description": "", "parameters": {"properties": {"id": {}, "note": {}}}});
    more.as_object().unwrap().iter().for_each(|(key, value)| tool[key] = value.clone());
    tool
}

#[test]
fn a_recording_is_found_whatever_the_spelling_and_a_tasks_own_comes_first() {
    let rows = json!([
        {"tool": "get", "arguments": {"id": 2, "note": {"a": 1, "b": [1.5]}}, "response": {"for": "all"}},
        {"task_id": "7", "name": "get", "arguments": r#"{"note": {"b": [1.50], "a": 1.0}, "id": 2.0}"#, "result": "own", "status": "ok"},
        {"tool": "get", "arguments": {"id": "gone"}, "error": "not found"},
        {"tool": "get", "arguments": {"id": "late"}, "result": "busy", "status": "busy"},
        {"tool": "loose", "arguments": {"id": 1, "note": "x"}, "response": "any note"},
    ]);
    let tools = json!({"get": tool(json!({})), "loose": tool(json!({"key": ["id"]}))});
    let environment = environment(json!({"replay": {"path": "r.jsonl"}, "tools": tools}), rows).unwrap();
    let tasks = [task(1), task(7)];
    let [mut other, mut own] = tasks.each_ref().map(|task| environment.start(task).unwrap());
    let arguments = json!({"note": {"b": [1.5], "a": 1, "c": null}, "id": 2});
    assert_eq!(
        [call(&mut other, "get", arguments.clone()).text, call(&mut own, "get", arguments).text],
        [r#"{"for":"all"}"#, "own"]
    );
    assert_fails(call(&mut own, "get", json!({"id": "gone"})), "not found");
    assert_eq!(call(&mut own, "loose", json!({"id": 1, "note": "y"})).text, "any note");
    for id in [json!("late"), json!("2")] {
        let missed = answer(&mut own, "get", json!({"id": id}));
        assert_eq!((missed.outcome, missed.replay), (None, Some(Replay::Miss)));
    }
    assert!(environment.check(&tasks).unwrap().is_empty());
}

#[test]
fn conflicts_are_reported_and_an_answer_beats_an_error() {
    let row = |field: &str, value: &str| json!({"tool": "get", "arguments": {"id": 1}, field: value});
    let rows = json!([
        row("error", "down"),
        row("response", r#"{"a":1}"#),
        row("response", r#"{ "a": 1.0 }"#),
        row("response", "other")
    ]);
    let environment =
        environment(json!({"replay": {"path": "r.jsonl"}, "tools": {"get": tool(json!({}))}}), rows).unwrap();
    let task = task(1);
    assert_eq!(call(&mut environment.start(&task).unwrap(), "get", json!({"id": 1})).text, r#"{"a":1}"#);
    let notes = environment.check(&[]).unwrap();
    assert!(
        notes[0].starts_with("2 recordings conflict") && notes[0].contains("file, line 1 and file, line 2"),
        "{notes:?}"
    );
}

#[test]
fn a_miss_falls_through_to_the_live_tool_and_can_be_recorded() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cache.jsonl");
    let task = task(1);
    let tools = json!({"get": tool(json!({"sql": "select random() as drawn, json(:id) as id"}))});
    let recording = environment(json!({"replay": {"path": path, "record": true}, "tools": tools}), json!([])).unwrap();
    let mut session = recording.start(&task).unwrap();
    let [first, again, broken] = ["1", "1", "{"].map(|id| answer(&mut session, "get", json!({"id": id})));
    assert_eq!([first.replay, again.replay], [Some(Replay::Miss), Some(Replay::Hit)]);
    assert!(first.outcome == again.outcome && broken.outcome.unwrap().status == CallStatus::Error);

    let recorded: Value = serde_json::from_str(&std::fs::read_to_string(&path).unwrap()).unwrap();
    let replaying = environment(json!({"replay": {"path": path}, "tools": tools}), json!([recorded])).unwrap();
    let mut session = replaying.start(&task).unwrap();
    assert_eq!(Some(call(&mut session, "get", json!({"id": "1"}))), first.outcome);
    let [live, live_again] = [(); 2].map(|()| answer(&mut session, "get", json!({"id": "2"})));
    assert!(live.replay == Some(Replay::Miss) && live.outcome != live_again.outcome);
}

#[test]
fn no_episode_is_answered_from_the_state_of_another() {
    let folder = tempfile::tempdir().unwrap();
    let settings = json!({
        "replay": {"path": folder.path().join("cache.jsonl"), "record": true},
        "setup": "create table own (id)",
        "task_setup": "insert into own values (:id)",
        "tools": {"get": tool(json!({"sql": "select id from own", "one_row": true}))},
    });
    let environment = environment(settings, json!([])).unwrap();
    let tasks = [task(1), task(2)];
    let answers = tasks.each_ref().map(|task| call(&mut environment.start(task).unwrap(), "get", json!({})).text);
    assert_eq!(answers, [r#"{"id":"1"}"#, r#"{"id":"2"}"#]);
    assert!(environment.check(&tasks).unwrap()[0].contains("`get` is not recorded"));
}
