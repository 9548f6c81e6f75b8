//! verl's `rollout_data_dir` and `validation_data_dir`: a JSONL file for each step, with the prompt and the response as text.

use anyhow::Result;
use rollbook_core::{Record, Split, refuse};
use serde_json::Value;

use super::{Source, Stated, numbers, task_hash, text};
use crate::fields::{first, take};
use crate::logs::flat_text;

pub(in crate::logs) fn wrote(record: &Value) -> bool {
    let has_score = ["score", "gts", "reward"].iter().any(|key| record.get(key).is_some());
    record["input"].is_string() && record["output"].is_string() && has_score
}

pub(super) fn read(fields: &mut Record, source: &Source<'_>) -> Result<Stated> {
    let (Some(Value::String(input)), Some(Value::String(output))) =
        (take(fields, &["input"]), take(fields, &["output"]))
    else {
        refuse!("`input` and `output` must be text");
    };
    let plain = Stated::plain(fields).or_step_in_path(source.hints.file_number);
    let expected = first(fields, &["gts", "ground_truth", "expected"]).cloned();
    let is_component = |name: &str| {
        !["score", "step", "advantage", "uid", "index", "task_id", "group_id", "gts", "ground_truth", "expected"]
            .contains(&name)
    };
    let is_validation =
        source.hints.folder.split(['_', '-']).any(|word| ["val", "valid", "validation"].contains(&word));
    Ok(Stated {
        messages: flat_text::messages(&input, &output),
        task_id: Some(plain.task_id.clone().map_or_else(|| task_hash(&input.into(), expected.as_ref()), Ok)?),
        expected,
        reward: first(fields, &["score", "reward"]).cloned(),
        components: numbers(fields.iter().filter(|(name, _)| is_component(name))),
        group: text(fields, &["uid"]).map(|key| group_of(&key).into()).or(plain.group.clone()),
        split: plain.split.or(is_validation.then_some(Split::Val)),
        ending: first(fields, &["finish_reason", "stop_reason"]).and_then(crate::logs::ending::stop_reason),
        is_split_in_path: is_validation,
        // Such a field is the reward function's own.
        error: None,
        ..plain
    })
}

/// Newer releases write `GROUP_ROLLOUT_OUTPUT`, whose last two parts are numbers.
fn group_of(key: &str) -> &str {
    match Vec::from_iter(key.rsplitn(3, '_'))[..] {
        [output, rollout, group] if output.parse::<u32>().is_ok() && rollout.parse::<u32>().is_ok() => group,
        _ => key,
    }
}
