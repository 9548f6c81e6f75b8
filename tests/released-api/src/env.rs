//! `rollbook-env`.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use indexmap::IndexMap;
use rollbook_core::{CallStatus, Message, Replay, Task, ToolCall, ToolSpec, fingerprint};
use rollbook_env::{Answer, Environment, EnvironmentSettings, Inputs, Outcome, Rows, Session, read_specs};
use serde_json::Value;

#[rustfmt::skip]
mod uses {
    use super::*;

    fn read_inputs<'a>(a: Inputs<'a>) { let _: u64 = a.seed; let _: &'a Path = a.folder; let _: &'a dyn Fn(&Path, &[&str]) -> Result<Rows> = a.read; let _: Rows = a.queried; let _: Option<Value> = a.agent; }
    fn environment_new(a: &EnvironmentSettings, b: Inputs<'_>) -> Result<Environment> { Environment::new(a, b) }
    fn environment_tools<'s>(a: &'s Environment) -> &'s [ToolSpec] { Environment::tools(a) }
    fn environment_fingerprint<'s>(a: &'s Environment) -> &'s str { Environment::fingerprint(a) }
    fn environment_check<'s>(a: &'s Environment, b: &[Task]) -> Result<Vec<String>> { Environment::check(a, b) }
    fn read_outcome(a: Outcome) { let _: CallStatus = a.status; let _: String = a.text; }
    fn outcome_error(a: CallStatus, b: impl std::fmt::Display) -> Outcome { Outcome::error(a, b) }
    fn read_answer(a: Answer) { let _: Option<Outcome> = a.outcome; let _: Option<Replay> = a.replay; }
    fn environment_start<'a>(a: &'a Environment, b: &'a Task) -> Result<Session<'a>> { Environment::start(a, b) }
    fn session_call<'s, 'x>(a: &'s mut Session<'x>, b: &ToolCall, c: Instant) -> Result<Answer> { <Session<'x>>::call(a, b, c) }
    fn session_user_reply<'s, 'x>(a: &'s Session<'x>, b: &[Message], c: u64, d: Instant) -> Result<Option<String>> { <Session<'x>>::user_reply(a, b, c, d) }
    fn session_finish<'x>(a: Session<'x>) -> Result<Option<String>> { <Session<'x>>::finish(a) }
    fn read_environment_settings(a: EnvironmentSettings) { let _: _ = a.fixtures; let _: Option<String> = a.setup; let _: Option<String> = a.task_setup; let _: IndexMap<String, String> = a.final_state; let _: Option<PathBuf> = a.specs; let _: _ = a.tools; let _: _ = a.mcp; let _: Option<bool> = a.validate; let _: f64 = a.max_call_seconds; let _: usize = a.max_result_bytes; let _: _ = a.replay; let _: _ = a.sandbox; let _: _ = a.user; }
    fn environment_settings_resolve<'s>(a: &'s mut EnvironmentSettings, b: &Path) { EnvironmentSettings::resolve(a, b) }
    fn call_read_specs(a: Rows) -> Result<Vec<ToolSpec>> { read_specs(a) }
}
