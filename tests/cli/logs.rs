//! Small logs, written for a test to import.

use serde_json::{Value, json};

use crate::folder::Folder;

/// An episode of one question and one answer.
pub(crate) fn episode(task: &str, answer: &str) -> Value {
    let messages =
        json!([{"role": "user", "content": format!("Do {task}.")}, {"role": "assistant", "content": answer}]);
    json!({"task_id": task, "messages": messages})
}

/// A call, and its result.
pub(crate) fn call(name: &str, arguments: &str, result: &str) -> [Value; 2] {
    let call = json!({"id": "same", "type": "function", "function": {"name": name, "arguments": arguments}});
    [
        json!({"role": "assistant", "tool_calls": [call]}),
        json!({"role": "tool", "tool_call_id": "same", "content": result}),
    ]
}

/// A folder whose store has `records` as the run `logs`.
pub(crate) fn imported(records: impl IntoIterator<Item = Value>) -> Folder {
    let folder = Folder::new();
    folder.write_lines("logs.jsonl", records);
    folder.ok("import logs.jsonl --run logs");
    folder
}

/// One group, whose answers are the numbers below `count`.
pub(crate) fn counting(count: usize) -> Folder {
    imported((0..count).map(|number| episode("a", &number.to_string())))
}

/// A column of the newest scores of one reward, in the order of the log's lines.
pub(crate) fn scores(folder: &Folder, name: &str, column: &str) -> Value {
    let sql = format!(
        "select array_agg({column} order by line) from rollouts join current_rewards using (rollout_id) where reward_name = '{name}'"
    );
    folder.rows(&sql)[0][0].take()
}
