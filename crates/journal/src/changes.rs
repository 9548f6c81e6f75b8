//! How a run has changed since it began.

use rollbook_core::Record;
use serde::Serialize;
use serde_json::Value;

use crate::event::Event;
use crate::journal::Journal;
use crate::pins::Pin;
use crate::status::time;

const IDS_SHOWN: usize = 5;

/// One change to a run.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Change {
    /// When it was recorded, in RFC 3339.
    pub at: String,
    /// The steps that had been trained before it.
    pub after_step: usize,
    /// What changed.
    pub what: String,
}

/// Describes a change to a run's training tasks.
pub fn describe_revision(dropped: &[String], restored: &[String], corrected: &[String]) -> String {
    let kinds = [("dropped", dropped), ("restored", restored), ("corrected", corrected)];
    let parts = kinds.into_iter().filter(|(_, ids)| !ids.is_empty()).map(|(verb, ids)| {
        let shown = Vec::from_iter(ids.iter().take(IDS_SHOWN).map(|id| format!("`{id}`"))).join(", ");
        let more = if ids.len() > IDS_SHOWN { format!(" and {} more", ids.len() - IDS_SHOWN) } else { String::new() };
        format!("{verb} {shown}{more}")
    });
    format!("training tasks: {}", Vec::from_iter(parts).join("; "))
}

fn replacement(what: &str, old: Option<&str>, new: &str, is_correction: bool) -> String {
    let reason = if is_correction { ", since rollbook has corrected something that it uses" } else { "" };
    format!("{what}: from {} to {new}{reason}", old.unwrap_or("none"))
}

/// A key that only one of them has comes from another release.
fn differences(old: &Record, new: &Record) -> Vec<String> {
    let differs = |(key, now): (&String, &Value)| {
        old.get(key).filter(|then| *then != now).map(|then| format!("{key}: from {then} to {now}"))
    };
    new.iter().filter_map(differs).collect()
}

impl Journal {
    /// Gives the settings that a step last recorded.
    pub fn recorded_settings(&self) -> Option<&Record> {
        self.events()
            .iter()
            .rev()
            .find_map(|event| if let Event::Train { settings, .. } = event { settings.as_ref() } else { None })
    }

    /// Lists the changes, oldest first.
    pub fn changes(&self) -> Vec<Change> {
        let mut changes = Vec::new();
        let mut after_step = self.inherited_steps();
        let mut evaluation_then = self.pins().and_then(|pins| pins.get(&Pin::Evaluation)).map(String::as_str);
        let mut reward_then = None;
        let mut settings_then = None;
        for (event, commit) in self.events().iter().zip(self.log().commits()) {
            let found = match event {
                Event::Append { .. } => vec!["tasks: new ones joined".to_owned()],
                Event::Revise { dropped, restored, corrected, .. } => {
                    vec![describe_revision(dropped, restored, corrected)]
                }
                Event::AcceptReward { reward, is_correction, .. } => {
                    vec![replacement("the reward", reward_then.replace(reward.as_str()), reward, *is_correction)]
                }
                Event::AcceptEvaluation { evaluation, is_correction, .. } => {
                    vec![replacement("the evaluation", evaluation_then.replace(evaluation), evaluation, *is_correction)]
                }
                Event::Acknowledge { rule } => vec![format!("the gate `{rule}` was acknowledged")],
                Event::Train { settings: Some(now), .. } => {
                    settings_then.replace(now).map(|then| differences(then, now)).unwrap_or_default()
                }
                _ => Vec::new(),
            };
            changes.extend(found.into_iter().map(|what| Change { at: time(commit.at), after_step, what }));
            if let Event::Train { step, reward, .. } = event {
                after_step = *step;
                reward_then = Some(reward);
            }
        }
        changes
    }
}
