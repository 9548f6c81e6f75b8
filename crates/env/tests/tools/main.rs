//! Each kind of tool, through a session.

#![allow(clippy::unwrap_used)]

mod code;
mod databases;
mod python;
mod replay;
mod sql;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use rollbook_core::{Task, ToolCall};
use rollbook_env::{Answer, Environment, Inputs, Outcome, Session};
use serde_json::Value;

/// Every file that the settings name holds `rows`.
fn environment(settings: Value, rows: Value) -> Result<Environment> {
    let rows: Vec<rollbook_core::Record> = serde_json::from_value(rows)?;
    let read = |_: &Path, _: &[&str]| Ok((1..).map(|line| format!("file, line {line}")).zip(rows.clone()).collect());
    let inputs = Inputs { seed: 0, folder: Path::new(""), read: &read, queried: Vec::new(), agent: None };
    Environment::new(&serde_json::from_value(settings)?, inputs)
}

fn task(id: impl ToString) -> Task {
    Task {
        task_id: id.to_string(),
        input: [("id".to_owned(), id.to_string().into())].into_iter().collect(),
        ..Task::default()
    }
}

fn answer(session: &mut Session<'_>, name: &str, arguments: Value) -> Answer {
    let call = ToolCall { name: name.into(), arguments: serde_json::from_value(arguments).unwrap() };
    session.call(&call, Instant::now() + Duration::from_secs(3600)).unwrap()
}

fn call(session: &mut Session<'_>, name: &str, arguments: Value) -> Outcome {
    answer(session, name, arguments).outcome.unwrap()
}

#[track_caller]
fn assert_fails(outcome: Outcome, cause: &str) {
    let told: Value = serde_json::from_str(&outcome.text).unwrap();
    assert!(
        outcome.status == rollbook_core::CallStatus::Error && told["error"].as_str().unwrap().contains(cause),
        "{outcome:?}"
    );
}
