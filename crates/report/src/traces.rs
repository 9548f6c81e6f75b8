//! An episode as OpenTelemetry spans: one for the whole, and under it one for each turn and each call.

use rollbook_core::{Episode, Record, Role, sha256};
use serde_json::{Value, json};

/// One rollout.
pub struct Trace {
    /// Its id.
    pub rollout_id: String,
    /// What happened.
    pub episode: Episode,
    /// Its scores and the like.
    pub attributes: Record,
    /// When it was committed, in seconds since 1970.
    pub at: u64,
}

impl Trace {
    /// The same each time that it is sent to one run.
    pub(crate) fn id(&self, run_id: &str) -> String {
        sha256(format!("{run_id}/{}", self.rollout_id).as_bytes())[..32].to_owned()
    }

    /// Turns have no times of their own, so they share the episode's evenly, which keeps their order.
    pub(crate) fn spans(&self, run_id: &str) -> Vec<Value> {
        let episode = &self.episode;
        let messages = self.episode.openai_messages();
        let mut parts = Vec::new();
        let mut shown = 0;
        let turns = episode.messages.iter().enumerate().filter(|(_, message)| message.role == Role::Assistant);
        for (turn, (index, _)) in turns.enumerate() {
            // Each turn shows only what is new, or a trace would grow with the square of its length.
            let inputs = json!({"messages": messages[shown..index]});
            let outputs = json!({"choices": [{"message": messages[index]}]});
            parts.push((format!("turn {turn}"), "CHAT_MODEL", inputs, outputs));
            for call in episode.calls.iter().filter(|call| call.message_index == index) {
                let arguments = serde_json::from_str(&call.arguments).unwrap_or_else(|_| json!(call.arguments));
                parts.push((
                    call.name.clone().unwrap_or("malformed call".into()),
                    "TOOL",
                    arguments,
                    json!(call.result),
                ));
            }
            shown = index + 1;
        }
        let id = self.id(run_id);
        let count = parts.len().max(1) as u64;
        let each = ((episode.seconds.unwrap_or(0.0) * 1e9) as u64 / count).max(1_000_000);
        let span_id = |number: u64| sha256(format!("{id}/{number}").as_bytes())[..16].to_owned();
        let whole = (self.rollout_id.clone(), "AGENT", json!(episode.prompt()), json!(episode.final_text()));
        let spans = [whole].into_iter().chain(parts).zip(0u64..).map(|((name, kind, inputs, outputs), number)| {
            let own =
                [("mlflow.spanType", json!(kind)), ("mlflow.spanInputs", inputs), ("mlflow.spanOutputs", outputs)];
            let shared =
                self.attributes.iter().filter(|_| number == 0).map(|(key, value)| (key.as_str(), value.clone()));
            let attributes = own
                .into_iter()
                .chain(shared)
                .map(|(key, value)| json!({"key": key, "value": {"stringValue": value.to_string()}}));
            let [start, end] = (if number == 0 { [0, count] } else { [number - 1, number] })
                .map(|at| (self.at * 1_000_000_000 + at * each).to_string());
            json!({
                "traceId": id,
                "spanId": span_id(number),
                "parentSpanId": if number == 0 { String::new() } else { span_id(0) },
                "name": name,
                "startTimeUnixNano": start,
                "endTimeUnixNano": end,
                "attributes": Value::from_iter(attributes),
                "status": {"code": if number == 0 && episode.stop_reason.is_failure() { 2 } else { 1 }},
            })
        });
        spans.collect()
    }
}
