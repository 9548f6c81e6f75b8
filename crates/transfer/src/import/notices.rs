//! What a user should know of an import: how it was read, and what in it was not understood.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rollbook_core::{Message, Role, Split};
use rollbook_ingest::Imported;
use serde_json::Value;

/// The fields that an empty message usually has.
const BOOKKEEPING: &str = "id name model type status source timestamp finish_reason stop_reason usage metrics index tool_call_id \
    function model_name turn_idx raw_data response_metadata usage_metadata encrypted_content other_blocks";
const MAX_NAMES: usize = 5;
/// Trainers compute in 32 bits.
const ROUNDING: f64 = 1e-4;

/// A group's latest rollout that has both a score and an advantage.
struct Ranked {
    reward: f64,
    advantage: f64,
    is_misordered: bool,
}

#[derive(Default)]
pub(super) struct Notices {
    pub advantages: usize,
    rollouts: usize,
    steps: BTreeSet<usize>,
    groups: HashMap<String, Option<Ranked>>,
    held_out: usize,
    components: BTreeSet<String>,
    unscored_with_components: usize,
    failures: usize,
    without_reply: usize,
    with_other_conversations: usize,
    in_stored_groups: usize,
    /// The empty messages that have each field.
    unread_fields: BTreeMap<String, usize>,
    other_blocks: BTreeMap<String, usize>,
}

impl Notices {
    pub(super) fn add(
        &mut self,
        record: &Imported,
        step: Option<usize>,
        group_id: &str,
        advantage: Option<f64>,
        is_group_stored: bool,
    ) {
        let episode = &record.episode;
        let has_failed = episode.stop_reason.is_failure();
        self.rollouts += 1;
        self.steps.extend(step);
        self.held_out += usize::from(step.is_some() && record.split.is_some_and(|split| split != Split::Train));
        self.failures += usize::from(has_failed);
        self.without_reply +=
            usize::from(!has_failed && episode.messages.iter().all(|message| message.role != Role::Assistant));
        self.with_other_conversations += usize::from(record.metadata.contains_key("other_conversations"));
        self.in_stored_groups += usize::from(is_group_stored);
        self.unscored_with_components +=
            usize::from(record.score.reward.is_err() && !record.score.components.is_empty());
        self.components.extend(record.score.components.keys().take(MAX_NAMES + 1).cloned());
        episode.messages.iter().for_each(|message| self.add_message(message));
        if step.is_some() {
            let latest = self.groups.entry(group_id.to_owned()).or_default();
            if let Some((reward, advantage)) = record.score.reward.ok().zip(advantage) {
                let sign = |difference: f64| if difference.abs() < ROUNDING { 0.0 } else { difference.signum() };
                let differs = |other: &Ranked| {
                    sign(advantage - other.advantage) != 0.0
                        && sign(reward - other.reward) != sign(advantage - other.advantage)
                };
                let is_misordered = latest.as_ref().is_some_and(|other| other.is_misordered || differs(other));
                *latest = Some(Ranked { reward, advantage, is_misordered });
            }
        }
    }

    fn add_message(&mut self, message: &Message) {
        for block in message.metadata.get("other_blocks").and_then(Value::as_array).into_iter().flatten() {
            let kind = block["type"].as_str().or_else(|| Some(block.as_object()?.keys().next()?));
            count(&mut self.other_blocks, kind.unwrap_or("empty"));
        }
        if message.content.is_empty() && message.tool_calls.is_empty() && message.reasoning.is_none() {
            let holds_something = |value: &Value| match value {
                Value::String(text) => !text.is_empty(),
                Value::Array(items) => !items.is_empty(),
                other => other.is_object(),
            };
            let unread = message.metadata.iter().filter(|(name, value)| {
                holds_something(value) && BOOKKEEPING.split_whitespace().all(|usual| usual != *name)
            });
            unread.for_each(|(name, _)| count(&mut self.unread_fields, name));
        }
    }

    pub(super) fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if let (Some(first), Some(last)) = (self.steps.first(), self.steps.last()) {
            let held_out =
                if self.held_out > 0 { format!("; {} rollouts are held out", self.held_out) } else { String::new() };
            let advantages = if self.advantages > 0 {
                format!(", with {} of the trainer's advantages", self.advantages)
            } else {
                String::new()
            };
            let steps = if first == last { format!("step {first}") } else { format!("steps {first} to {last}") };
            notes.push(format!("read {} groups of {steps}{advantages}{held_out}", self.groups.len()));
        }
        let components =
            Vec::from_iter(self.components.iter().take(MAX_NAMES).map(|name| format!("`{name}`"))).join(", ");
        let misordered = self.groups.values().flatten().filter(|group| group.is_misordered).count();
        let total = |counts: &BTreeMap<String, usize>| counts.values().sum::<usize>();
        for (count, what) in [
            (self.failures, "rollouts ended in a failure, and so have no score; any that the log gave is `logged_reward` in rollouts.metadata".to_owned()),
            (self.unscored_with_components, format!("rollouts have scores such as {components} in rewards.components, and no one reward; name one with --reward-at")),
            (self.with_other_conversations, "rollouts have further conversations or branches, which are `other_conversations` in rollouts.metadata".to_owned()),
            (total(&self.other_blocks), format!("blocks are not text, and are `other_blocks` in messages.metadata: {}", list(&self.other_blocks))),
        ] {
            notes.extend((count > 0).then(|| format!("{count} {what}")));
        }
        for (count, what) in [
            (self.without_reply, format!("of {} rollouts have no message from the policy; its replies may be under another key", self.rollouts)),
            (total(&self.unread_fields), format!("fields of empty messages were not understood, and are in messages.metadata: {}", list(&self.unread_fields))),
            (misordered, "groups are ranked otherwise by the trainer's advantages than by the score, as when the parts of a reward have \
                weights. `diagnose` follows the advantages".to_owned()),
            (self.in_stored_groups, "rollouts join groups of an earlier import. `diagnose` sees those groups whole, and `rescore` ranks \
                each part by itself".to_owned()),
        ] {
            notes.extend((count > 0).then(|| format!("warning: {count} {what}")));
        }
        notes
    }
}

fn count(counts: &mut BTreeMap<String, usize>, name: &str) {
    *counts.entry(name.chars().take(40).collect()).or_default() += 1;
}

fn list(counts: &BTreeMap<String, usize>) -> String {
    Vec::from_iter(counts.iter().take(MAX_NAMES).map(|(name, count)| format!("{count} `{name}`"))).join(", ")
}
