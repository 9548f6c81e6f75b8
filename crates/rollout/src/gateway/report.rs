//! What an agent says of its own episode. Saying it again changes nothing.

use std::collections::HashSet;

use rollbook_core::Record;
use serde_json::{Value, json};

use super::Refusal;

const MAX_METRICS: usize = 1000;

#[derive(Default)]
pub(crate) struct Report {
    /// Once it has said that the episode is over: why it failed, if it did.
    pub ending: Option<Result<(), String>>,
    /// One, or one for each turn.
    pub rewards: Option<Vec<f64>>,
    metrics: Record,
    client_tokens: HashSet<String>,
}

/// A field in our spelling or in SageMaker's: `trajectory_id` or `TrajectoryId`.
pub(super) fn field<'a>(body: &'a Value, name: &str) -> Option<&'a Value> {
    let plain = |name: &str| name.replace('_', "").to_lowercase();
    body.as_object()?.iter().find(|(key, value)| plain(key) == plain(name) && !value.is_null()).map(|(_, value)| value)
}

impl Report {
    /// The first word stands.
    pub(crate) fn complete(&mut self, body: &Value, turns: usize) -> Result<(), Refusal> {
        let ending = match field(body, "status").map_or(Some("ready"), Value::as_str) {
            Some("ready" | "completed") => Ok(()),
            Some("failed") => {
                Err(format!("{:.600}", field(body, "error").and_then(Value::as_str).unwrap_or("it gave no cause")))
            }
            _ => return Err(Refusal::invalid("`status` must be ready or failed")),
        };
        if self.ending.is_none() {
            self.score(body, turns)?;
            self.ending = Some(ending);
        }
        Ok(())
    }

    /// The last word stands, unless it repeats a client token.
    pub(crate) fn update(&mut self, body: &Value, turns: usize) -> Result<(), Refusal> {
        let token = field(body, "client_token").map(|token| rollbook_core::fingerprint(token.clone()));
        if ["reward", "rewards", "metrics"].iter().all(|name| field(body, name).is_none()) {
            return Err(Refusal::invalid("give `reward`, `rewards` or `metrics`"));
        }
        if token.as_ref().is_none_or(|token| !self.client_tokens.contains(token)) {
            self.score(body, turns)?;
            self.client_tokens.extend(token);
        }
        Ok(())
    }

    fn score(&mut self, body: &Value, turns: usize) -> Result<(), Refusal> {
        let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
        let rewards = field(body, "rewards").or(field(body, "reward")).map(|given| {
            let rewards: Option<Vec<_>> =
                given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice).iter().map(number).collect();
            let rewards = rewards.filter(|rewards| [1, turns.max(1)].contains(&rewards.len()));
            rewards.ok_or_else(|| {
                Refusal::invalid(format!("give one reward, or one for each of the {turns} turns, as numbers"))
            })
        });
        let metrics = field(body, "metrics").map(|given| {
            let named = |fields: &Record| {
                fields.iter().map(|(name, value)| Some((name.clone(), Value::from(number(value)?)))).collect()
            };
            let metrics: Option<Record> = given.as_object().and_then(named);
            let metrics = metrics.filter(|metrics| metrics.len() + self.metrics.len() <= MAX_METRICS);
            metrics.ok_or_else(|| Refusal::invalid(format!("`metrics` must be at most {MAX_METRICS} numbers by name")))
        });
        let rewards = rewards.transpose()?;
        let metrics = metrics.transpose()?;
        self.rewards = rewards.or(self.rewards.take());
        self.metrics.extend(metrics.into_iter().flatten());
        Ok(())
    }

    /// Writes it as `rollouts.agent_report` holds it.
    pub(crate) fn to_json(&self) -> Option<String> {
        (self.rewards.is_some() || !self.metrics.is_empty())
            .then(|| json!({"rewards": self.rewards, "metrics": self.metrics}).to_string())
    }
}
