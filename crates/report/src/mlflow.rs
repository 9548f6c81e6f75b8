//! MLflow's REST API. Sending anything twice leaves one copy.

use anyhow::{Context, Result};
use rollbook_core::value_at;
use rollbook_remote::{Endpoint, Limits, Signer};
use serde_json::{Value, json};

use crate::traces::Trace;

const ID_TAG: &str = "rollbook.id";
/// How many of the run's commits have been sent.
const CURSOR_TAG: &str = "rollbook.commits";
/// How many have had their traces sent. Traces can fail where metrics do not, and must not hold them up.
const TRACE_CURSOR_TAG: &str = "rollbook.traced_commits";
/// Short, since training waits for it.
const LIMITS: Limits = Limits { max_seconds: 20.0, max_retries: 1, max_concurrency: 1, max_requests_per_second: None };

/// One experiment on a tracking server.
pub struct Mlflow {
    endpoint: Endpoint,
    experiment_id: String,
}

/// One run in it.
pub struct MlflowRun<'a> {
    mlflow: &'a Mlflow,
    id: String,
    /// How many commits it has.
    pub cursor: usize,
    #[doc(hidden)]
    pub trace_cursor: usize,
}

/// One value. MLflow keeps one copy of those that are equal in every field.
pub struct Metric {
    /// Its name.
    pub name: String,
    /// Its step.
    pub step: usize,
    /// Its value.
    pub value: f64,
    /// Its time, in seconds since 1970.
    pub at: u64,
}

/// MLflow refuses other characters, and names that read as odd paths.
fn plain(name: &str) -> String {
    let part = |part: &str| match part.replace(|c: char| !c.is_alphanumeric() && !"_-. ".contains(c), "_") {
        part if part.is_empty() || part.starts_with('.') => format!("_{part}"),
        part => part,
    };
    format!("{:.250}", Vec::from_iter(name.split('/').map(part)).join("/"))
}

fn call(endpoint: &Endpoint, route: &str, body: Value) -> Result<Value> {
    endpoint.post(&format!("/api/2.0/mlflow/{route}"), &body, None).with_context(|| format!("MLflow's {route}"))
}

fn text(answer: &Value, path: &str) -> Option<String> {
    Some(value_at(answer, path)?.as_str()?.to_owned())
}

impl Mlflow {
    /// Finds the experiment, or creates it.
    pub fn open(url: &str, api_key_env: Option<&str>, experiment: &str) -> Result<Self> {
        Self::open_signed(url, api_key_env, None, experiment)
    }

    #[doc(hidden)]
    pub fn open_signed(url: &str, api_key_env: Option<&str>, signer: Option<Signer>, experiment: &str) -> Result<Self> {
        let endpoint = Endpoint::new(url, api_key_env, LIMITS)?.with_signer(signer);
        // Compared here, so that the name never becomes part of a filter.
        let all = call(&endpoint, "experiments/search", json!({"max_results": 50_000}))?;
        let found =
            all["experiments"].as_array().into_iter().flatten().find(|known| known["name"] == experiment).cloned();
        let found = found.map_or_else(|| call(&endpoint, "experiments/create", json!({"name": experiment})), Ok)?;
        let experiment_id = text(&found, "experiment_id").context("the server is not MLflow")?;
        Ok(Self { endpoint: endpoint.with_header("x-mlflow-experiment-id", experiment_id.clone()), experiment_id })
    }

    /// The run that `identity`, a hash, stands for. It is created if need be.
    pub fn run(&self, name: &str, identity: &str, started: u64) -> Result<MlflowRun<'_>> {
        let filter = format!("tags.`{ID_TAG}` = '{identity}'");
        let found =
            call(&self.endpoint, "runs/search", json!({"experiment_ids": [self.experiment_id], "filter": filter}))?;
        let new = json!({"experiment_id": self.experiment_id, "run_name": name, "start_time": 1000 * started, "tags": [{"key": ID_TAG, "value": identity}]});
        let run = value_at(&found, "runs.0")
            .cloned()
            .map_or_else(|| call(&self.endpoint, "runs/create", new).map(|mut made| made["run"].take()), Ok)?;
        let tag = |key: &str| {
            let mut tags = run["data"]["tags"].as_array()?.iter();
            tags.find(|tag| tag["key"] == key)?["value"].as_str()?.parse().ok()
        };
        let cursor = tag(CURSOR_TAG).unwrap_or(0);
        let trace_cursor = tag(TRACE_CURSOR_TAG).unwrap_or(cursor);
        Ok(MlflowRun {
            mlflow: self,
            id: text(&run, "info.run_id").context("MLflow gave no run")?,
            cursor,
            trace_cursor,
        })
    }
}

impl MlflowRun<'_> {
    fn log(&self, field: &str, entries: impl Iterator<Item = Value>, at_once: usize) -> Result<()> {
        let send = |part: &[Value]| {
            call(&self.mlflow.endpoint, "runs/log-batch", json!({"run_id": self.id, field: part})).map(drop)
        };
        Vec::from_iter(entries).chunks(at_once).try_for_each(send)
    }

    /// Nested settings become dotted names. MLflow lets none change later.
    pub fn log_params(&self, settings: &Value) -> Result<()> {
        let mut open = vec![(String::new(), settings)];
        let mut params = Vec::new();
        while let Some((name, value)) = open.pop() {
            match value {
                Value::Object(fields) => open.extend(fields.iter().map(|(key, field)| (format!("{name}.{key}"), field))),
                Value::Null => {}
                _ => params.push(json!({"key": plain(&name[1..]), "value": format!("{:.6000}", value.as_str().map_or(value.to_string(), str::to_owned))})),
            }
        }
        self.log("params", params.into_iter(), 100)
    }

    /// Sends metrics.
    pub fn log_metrics(&self, metrics: &[Metric]) -> Result<()> {
        let entry = |metric: &Metric| json!({"key": plain(&metric.name), "value": metric.value, "step": metric.step, "timestamp": 1000 * metric.at});
        self.log("metrics", metrics.iter().map(entry), 1000)
    }

    /// Sends episodes as traces of this run.
    pub fn log_traces(&self, traces: &[Trace]) -> Result<()> {
        for part in traces.chunks(16) {
            let spans = Value::from_iter(part.iter().flat_map(|trace| trace.spans(&self.id)));
            let body = json!({"resourceSpans": [{"scopeSpans": [{"scope": {"name": "rollbook"}, "spans": spans}]}]});
            self.mlflow.endpoint.post_for("/v1/traces", &body, None, |_, _| Ok(())).context("MLflow's traces")?;
            let ids = Value::from_iter(part.iter().map(|trace| format!("tr-{}", trace.id(&self.id))));
            call(&self.mlflow.endpoint, "traces/link-to-run", json!({"trace_ids": ids, "run_id": self.id}))?;
        }
        Ok(())
    }

    /// Notes that this many commits have been sent.
    pub fn advance(&mut self, cursor: usize) -> Result<()> {
        self.cursor = cursor;
        let tags = [(CURSOR_TAG, cursor), (TRACE_CURSOR_TAG, self.trace_cursor)];
        self.log(
            "tags",
            tags.into_iter().map(|(key, count)| json!({"key": key, "value": count.to_string()})),
            tags.len(),
        )
    }

    /// Marks it as finished at a time, or as running.
    pub fn set_finished(&self, at: Option<u64>) -> Result<()> {
        let status = if at.is_some() { "FINISHED" } else { "RUNNING" };
        call(
            &self.mlflow.endpoint,
            "runs/update",
            json!({"run_id": self.id, "status": status, "end_time": at.map(|at| 1000 * at)}),
        )
        .map(drop)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_from_a_users_data_is_made_acceptable() {
        assert_eq!(super::plain("family/../a<b>//é 1"), "family/_../a_b_/_/é 1");
    }
}
