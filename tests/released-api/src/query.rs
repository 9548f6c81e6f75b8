//! `rollbook-query`.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::execution::SessionState;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::prelude::{SessionConfig, SessionContext};
use rollbook_core::{Record, Score, StopReason};
use rollbook_query::engine::{Files, runtime, session, use_engine};
use rollbook_query::{Advantage, Member, Rows, Script, ScriptKind, Snapshot};
use rollbook_store::rows::RewardRow;
use rollbook_store::{File, Row, Store};
use serde::de::DeserializeOwned;
use serde_json::Value;

#[rustfmt::skip]
mod uses {
    use super::*;

    fn call_use_engine(a: Box<dyn Fn(SessionState) -> Result<SessionState> + Send + Sync>) { use_engine(a) }
    fn snapshot_query<'s>(a: &'s Snapshot, b: &Script) -> Result<Rows> { Snapshot::query(a, b) }
    fn read_files(a: Files) { let _: SchemaRef = a.schema; let _: _ = a.files; }
    fn match_script_kind(a: ScriptKind) { match a { ScriptKind::Reward { .. } | ScriptKind::Evaluation { .. } | ScriptKind::Advantage { .. } | ScriptKind::Filter { .. } | ScriptKind::Curriculum { .. } | ScriptKind::Diagnostic { .. } | ScriptKind::Metrics { .. } | ScriptKind::Query { .. } => {} } }
    fn read_script(a: Script) { let _: String = a.name; let _: String = a.text; let _: String = a.place; let _: Record = a.params; }
    fn script_new(a: &str, b: &str) -> Script { Script::new(a, b) }
    fn script_of_query(a: &str, b: &str, c: &Path) -> Result<Script> { Script::of_query(a, b, c) }
    fn script_is_built_in(a: ScriptKind, b: &str) -> bool { Script::is_built_in(a, b) }
    fn script_built_in<'a>(a: ScriptKind) -> Vec<&'a str> { Script::built_in(a) }
    fn script_find(a: ScriptKind, b: &str, c: &Path) -> Result<Script> { Script::find(a, b, c) }
    fn script_version<'s>(a: &'s Script, b: &Value) -> String { Script::version(a, b) }
    fn call_runtime(a: &Store) -> Result<Arc<RuntimeEnv>> { runtime(a) }
    fn call_session(a: &Store, b: SessionConfig) -> Result<SessionContext> { session(a, b) }
    fn read_member(a: Member) { let _: String = a.rollout_id; let _: StopReason = a.stop_reason; let _: usize = a.turn_count; }
    fn read_rows(a: Rows) { let _: SchemaRef = a.schema; let _: Vec<RecordBatch> = a.batches; }
    fn rows_read<'s, T: DeserializeOwned>(a: &'s Rows) -> Result<Vec<T>> { Rows::read(a) }
    fn rows_to_json<'s>(a: &'s Rows) -> Result<Vec<u8>> { Rows::to_json(a) }
    fn rows_records<'s>(a: &'s Rows) -> Result<Vec<Record>> { Rows::records(a) }
    fn snapshot_of_store(a: &Store) -> Result<Snapshot> { Snapshot::of_store(a) }
    fn snapshot_for_stage(a: &Store, b: Vec<File>) -> Snapshot { Snapshot::for_stage(a, b) }
    fn snapshot_narrowed(a: Snapshot, b: Option<Arc<BTreeSet<String>>>) -> Result<Snapshot> { Snapshot::narrowed(a, b) }
    fn snapshot_with_rewards(a: Snapshot, b: &[RewardRow]) -> Result<Snapshot> { Snapshot::with_rewards(a, b) }
    fn snapshot_with_rows<R: Row>(a: Snapshot, b: &[R]) -> Result<Snapshot> { Snapshot::with_rows(a, b) }
    fn snapshot_with_grades(a: Snapshot) -> Result<Snapshot> { Snapshot::with_grades(a) }
    fn snapshot_files<'s>(a: &'s Snapshot) -> &'s [File] { Snapshot::files(a) }
    fn snapshot_rollouts<'s>(a: &'s Snapshot) -> Result<Vec<Member>> { Snapshot::rollouts(a) }
    fn read_advantage(a: Advantage) { let _: String = a.rollout_id; let _: Option<usize> = a.turn; let _: Option<f64> = a.value; }
    fn snapshot_score<'s>(a: &'s Snapshot, b: &Script, c: &[StopReason]) -> Result<Vec<(String, Score)>> { Snapshot::score(a, b, c) }
    fn snapshot_selection<'s>(a: &'s Snapshot, b: &Script) -> Result<BTreeSet<String>> { Snapshot::selection(a, b) }
    fn snapshot_advantages<'s>(a: &'s Snapshot, b: &Script) -> Result<Vec<Advantage>> { Snapshot::advantages(a, b) }
    fn snapshot_draws<'s>(a: &'s Snapshot, b: &Script, c: usize) -> Result<Vec<(String, Option<usize>)>> { Snapshot::draws(a, b, c) }
    fn snapshot_exclusions<'s>(a: &'s Snapshot, b: &Script) -> Result<HashMap<String, String>> { Snapshot::exclusions(a, b) }
    fn snapshot_metrics<'s>(a: &'s Snapshot, b: &Script, c: &[&str]) -> Result<Vec<(String, f64)>> { Snapshot::metrics(a, b, c) }
}
