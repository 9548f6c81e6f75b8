//! `rollbook-store`.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use indexmap::IndexMap;
use object_store::ObjectStore;
use rollbook_core::{CallStatus, Episode, Missing, Phase, Record, Replay, Role, Score, Split, StopReason, Task};
use rollbook_store::rows::{
    AdvantageRow, BatchRow, DrawRow, FindingRow, ImportRow, Language, MessageRow, MetricRow, PolicyRow, PromotionRow,
    RewardKind, RewardRow, RewardVersionRow, RolloutRow, Severity, Source, SplitRow, TaskRow, ToolCallRow, TurnRow,
    VerdictRow, from_json_column, to_json_column,
};
use rollbook_store::{
    Bounds, Column, Commit, Committed, Compacted, Draft, EpisodeRows, Failure, File, Log, Row, Store, Table, is_url,
    to_batch,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

#[rustfmt::skip]
mod uses {
    use super::*;

    fn store_clear_attempts<'s>(a: &'s Store, b: Duration) -> Result<usize> { Store::clear_attempts(a, b) }
    fn match_committed(a: Committed) { match a { Committed::Ours { .. } | Committed::Superseded { .. } => {} } }
    fn log_commit<'s>(a: &'s mut Log, b: &Draft) -> Result<Committed> { Log::commit(a, b) }
    fn log_commit_all<'s>(a: &'s mut Log, b: &[Draft]) -> Result<Committed> { Log::commit_all(a, b) }
    fn log_write_part<'s>(a: &'s Log, b: &mut Draft) -> Result<()> { Log::write_part(a, b) }
    fn log_abandon<'s>(a: &'s Log, b: &Draft) -> Result<()> { Log::abandon(a, b) }
    fn log_finish_publishing<'s>(a: &'s Log) -> Result<()> { Log::finish_publishing(a) }
    fn read_compacted(a: Compacted) { let _: String = a.table; let _: File = a.file; let _: Vec<String> = a.sources; }
    fn log_compacted<'s>(a: &'s Log) -> Result<Vec<Compacted>> { Log::compacted(a) }
    fn log_compact<'s>(a: &'s Log) -> Result<Vec<Compacted>> { Log::compact(a) }
    fn draft_new(a: String, b: impl IntoIterator<Item = String>, c: &impl Serialize) -> Result<Draft> { Draft::new(a, b, c) }
    fn draft_add_work<'s>(a: &'s mut Draft, b: String) { Draft::add_work(a, b) }
    fn draft_set_event<'s>(a: &'s mut Draft, b: &impl Serialize) -> Result<()> { Draft::set_event(a, b) }
    fn draft_add_rows<'s, R: Row>(a: &'s mut Draft, b: &[R]) -> Result<()> { Draft::add_rows(a, b) }
    fn draft_add_policy_file<'s>(a: &'s mut Draft, b: String, c: Vec<u8>) { Draft::add_policy_file(a, b, c) }
    fn draft_remove_policy_file<'s>(a: &'s mut Draft, b: &File) { Draft::remove_policy_file(a, b) }
    fn read_episode_rows(a: EpisodeRows) { let _: Vec<RolloutRow> = a.rollouts; let _: Vec<MessageRow> = a.messages; let _: Vec<ToolCallRow> = a.tool_calls; let _: Vec<TurnRow> = a.turns; }
    fn rollout_row_new(a: &str, b: [String; 3], c: Source, d: &Episode) -> RolloutRow { RolloutRow::new(a, b, c, d) }
    fn episode_rows_push<'s>(a: &'s mut EpisodeRows, b: RolloutRow, c: Episode) { EpisodeRows::push(a, b, c) }
    fn episode_rows_write<'s>(a: &'s EpisodeRows, b: &mut Draft) -> Result<()> { EpisodeRows::write(a, b) }
    fn episode_rows_visit(a: &Store, b: &[File], c: impl FnMut(&RolloutRow) -> bool, d: impl FnMut(RolloutRow, Episode) -> Result<()>) -> Result<()> { EpisodeRows::visit(a, b, c, d) }
    fn read_file(a: File) { let _: String = a.path; let _: usize = a.size; let _: Bounds = a.bounds; }
    fn read_bounds(a: Bounds) { let _: Option<[i64; 2]> = a.step; let _: Option<[String; 2]> = a.rollout_id; }
    fn file_table<'s>(a: &'s File) -> Option<&'s str> { File::table(a) }
    fn file_tokenizer_of<'s>(a: &'s File) -> Option<&'s str> { File::tokenizer_of(a) }
    fn read_failure(a: Failure) { let _: u64 = a.at; let _: usize = a.commits; let _: String = a.message; }
    fn log_claim<'s>(a: &'s Log, b: &str) -> bool { Log::claim(a, b) }
    fn log_release<'s>(a: &'s Log, b: &str) { Log::release(a, b) }
    fn log_record_failure<'s>(a: &'s Log, b: &str, c: String) { Log::record_failure(a, b, c) }
    fn log_forget_failure<'s>(a: &'s Log, b: &str) { Log::forget_failure(a, b) }
    fn log_last_failure<'s>(a: &'s Log, b: &str) -> Result<Option<Failure>> { Log::last_failure(a, b) }
    fn call_is_url(a: &Path) -> bool { is_url(a) }
    fn read_commit(a: Commit) { let _: Value = a.event; let _: Vec<File> = a.files; let _: u64 = a.at; }
    fn log_open(a: &Store, b: &str) -> Result<Log> { Log::open(a, b) }
    fn log_run<'s>(a: &'s Log) -> &'s str { Log::run(a) }
    fn log_commits<'s>(a: &'s Log) -> &'s [Commit] { Log::commits(a) }
    fn log_files<'s>(a: &'s Log) { Log::files(a); }
    fn log_has_removed<'s>(a: &'s Log, b: &File) -> bool { Log::has_removed(a, b) }
    fn log_refresh<'s>(a: &'s mut Log) -> Result<()> { Log::refresh(a) }
    fn store_read<'s>(a: &'s Store, b: &File) -> Result<Bytes> { Store::read(a, b) }
    fn store_rows<'s, R: Row>(a: &'s Store, b: &[File]) -> Result<Vec<R>> { Store::rows(a, b) }
    fn store_rows_where<'s, R: Row>(a: &'s Store, b: &[File], c: impl Fn(&R) -> bool) -> Result<Vec<R>> { Store::rows_where(a, b, c) }
    fn store_columns<'s, T: DeserializeOwned>(a: &'s Store, b: &[File], c: &str, d: &[&str], e: impl Fn(&T) -> bool) -> Result<Vec<T>> { Store::columns(a, b, c, d, e) }
    fn store_locate<'s, 'a>(a: &'s Store, b: &[&'a File]) -> Result<Vec<&'a str>> { Store::locate(a, b) }
    fn call_to_json_column(a: Record) -> Option<String> { to_json_column(a) }
    fn call_from_json_column(a: Option<&str>) -> serde_json::Result<Record> { from_json_column(a) }
    fn match_source(a: Source) { match a { Source::Sampled { .. } | Source::Demonstration { .. } | Source::Imported { .. } => {} } }
    fn match_severity(a: Severity) { match a { Severity::Ok { .. } | Severity::Note { .. } | Severity::Warning { .. } | Severity::Gate { .. } => {} } }
    fn match_reward_kind(a: RewardKind) { match a { RewardKind::Training { .. } | RewardKind::Evaluation { .. } => {} } }
    fn match_language(a: Language) { match a { Language::Sql { .. } | Language::Python { .. } | Language::Model { .. } | Language::Imported { .. } => {} } }
    fn read_task_row(a: TaskRow) { let _: String = a.run_id; let _: String = a.task_id; let _: Option<Split> = a.split; let _: Option<String> = a.family; let _: Option<String> = a.system; let _: String = a.prompt; let _: String = a.input; let _: Option<String> = a.expected; let _: String = a.content_hash; }
    fn read_rollout_row(a: RolloutRow) { let _: String = a.run_id; let _: String = a.rollout_id; let _: String = a.task_id; let _: String = a.group_id; let _: Source = a.source; let _: Option<Split> = a.split; let _: Option<Phase> = a.phase; let _: Option<usize> = a.step; let _: Option<String> = a.policy_version; let _: StopReason = a.stop_reason; let _: Option<String> = a.error; let _: Option<String> = a.final_text; let _: usize = a.turn_count; let _: usize = a.call_count; let _: Option<usize> = a.sampled_tokens; let _: Option<usize> = a.context_tokens; let _: Option<f64> = a.temperature; let _: Option<f64> = a.top_p; let _: Option<usize> = a.top_k; let _: Option<String> = a.seed; let _: Option<String> = a.environment_fingerprint; let _: Option<f64> = a.seconds; let _: Option<String> = a.file; let _: Option<usize> = a.line; let _: Option<String> = a.metadata; let _: Option<String> = a.final_state; let _: Option<String> = a.agent_report; }
    fn read_message_row(a: MessageRow) { let _: String = a.run_id; let _: String = a.rollout_id; let _: usize = a.message_index; let _: Option<usize> = a.turn; let _: Role = a.role; let _: String = a.content; let _: Option<String> = a.reasoning; let _: Option<String> = a.metadata; }
    fn read_tool_call_row(a: ToolCallRow) { let _: String = a.run_id; let _: String = a.rollout_id; let _: usize = a.turn; let _: usize = a.call_index; let _: Role = a.caller; let _: Option<String> = a.name; let _: String = a.arguments; let _: Option<String> = a.result; let _: CallStatus = a.status; let _: Option<f64> = a.seconds; let _: usize = a.message_index; let _: Option<usize> = a.result_index; let _: Option<String> = a.call_id; let _: Option<Replay> = a.replay; }
    fn read_turn_row(a: TurnRow) { let _: String = a.run_id; let _: String = a.rollout_id; let _: usize = a.turn; let _: Option<usize> = a.parent_turn; let _: Option<String> = a.policy_version; let _: Vec<u32> = a.context_ids; let _: Vec<u32> = a.sampled_ids; let _: Vec<f32> = a.logprobs; let _: Option<Vec<Vec<u32>>> = a.kept_ids; }
    fn read_import_row(a: ImportRow) { let _: String = a.run_id; let _: usize = a.import_number; let _: String = a.file; let _: String = a.format; let _: usize = a.rollout_count; let _: usize = a.bad_count; let _: Option<String> = a.metadata; }
    fn read_split_row(a: SplitRow) { let _: String = a.run_id; let _: String = a.rollout_id; let _: String = a.task_id; let _: Split = a.split; }
    fn read_reward_row(a: RewardRow) { let _: String = a.run_id; let _: String = a.rollout_id; let _: String = a.reward_name; let _: String = a.reward_version; let _: RewardKind = a.kind; let _: Option<f64> = a.reward; let _: Option<Missing> = a.missing_reason; let _: Option<Vec<f64>> = a.turn_rewards; let _: Option<String> = a.components; }
    fn read_reward_version_row(a: RewardVersionRow) { let _: String = a.run_id; let _: String = a.reward_name; let _: String = a.reward_version; let _: RewardKind = a.kind; let _: usize = a.ordinal; let _: Language = a.language; let _: String = a.text; let _: String = a.settings; }
    fn read_verdict_row(a: VerdictRow) { let _: String = a.run_id; let _: String = a.rollout_id; let _: String = a.reward_name; let _: String = a.scorer_version; let _: String = a.input_hash; let _: Option<f64> = a.reward; let _: Option<Missing> = a.missing_reason; let _: Option<Vec<f64>> = a.turn_rewards; let _: Option<String> = a.components; let _: Option<String> = a.reason; }
    fn read_advantage_row(a: AdvantageRow) { let _: String = a.run_id; let _: String = a.rollout_id; let _: Option<usize> = a.turn; let _: String = a.reward_name; let _: String = a.reward_version; let _: String = a.method; let _: String = a.method_version; let _: Option<f64> = a.advantage; }
    fn read_batch_row(a: BatchRow) { let _: String = a.run_id; let _: usize = a.step; let _: String = a.rollout_id; let _: Option<String> = a.reward_name; let _: Option<String> = a.reward_version; let _: Option<String> = a.method; let _: Option<String> = a.method_version; let _: Option<String> = a.excluded_reason; let _: Option<usize> = a.staleness; let _: Option<Vec<f32>> = a.trainer_logprobs; let _: Option<usize> = a.clipped_tokens; }
    fn read_policy_row(a: PolicyRow) { let _: String = a.run_id; let _: String = a.policy_version; let _: Option<String> = a.parent_version; let _: Phase = a.phase; let _: usize = a.step; let _: String = a.base_model; let _: String = a.base_revision; let _: Option<String> = a.adapter_path; let _: String = a.settings; }
    fn read_draw_row(a: DrawRow) { let _: String = a.run_id; let _: usize = a.step; let _: String = a.group_id; let _: String = a.task_id; let _: Option<usize> = a.epoch; }
    fn read_finding_row(a: FindingRow) { let _: String = a.run_id; let _: String = a.stage; let _: usize = a.number; let _: usize = a.found_at_step; let _: String = a.rule; let _: Severity = a.severity; let _: usize = a.step; let _: String = a.summary; let _: String = a.evidence; let _: String = a.example_rollouts; let _: String = a.advice; }
    fn read_promotion_row(a: PromotionRow) { let _: String = a.run_id; let _: String = a.policy_version; let _: String = a.promoted_at; let _: Option<f64> = a.val_success; let _: Option<f64> = a.test_success; }
    fn read_metric_row(a: MetricRow) { let _: String = a.run_id; let _: Phase = a.phase; let _: usize = a.step; let _: String = a.name; let _: f64 = a.value; let _: Option<String> = a.reward_version; }
    fn task_row_task<'s>(a: &'s TaskRow) -> Task { TaskRow::task(a) }
    fn verdict_row_score<'s>(a: &'s VerdictRow) -> anyhow::Result<Score> { VerdictRow::score(a) }
    fn store_open(a: &std::path::Path) -> Result<Store> { Store::open(a) }
    fn store_create(a: &std::path::Path) -> Result<Store> { Store::create(a) }
    fn store_create_on(a: Arc<dyn ObjectStore>) -> Result<Store> { Store::create_on(a) }
    fn store_objects<'s>(a: &'s Store) -> Arc<dyn ObjectStore> { Store::objects(a) }
    fn store_block_on<'s, T>(a: &'s Store, b: impl Future<Output = T>) -> T { Store::block_on(a, b) }
    fn store_logs<'s>(a: &'s Store) -> Result<Vec<Log>> { Store::logs(a) }
    fn store_describe<'s>(a: &'s Store, b: &str) -> String { Store::describe(a, b) }
    fn call_to_batch<R: Row>(a: &[R]) -> Result<RecordBatch> { to_batch(a) }
    fn read_table(a: Table) { let _: &'static str = a.name; let _: String = a.row; let _: Vec<String> = a.key; let _: IndexMap<String, Column> = a.columns; }
    fn read_column(a: Column) { let _: bool = a.nullable; let _: String = a.meaning; }
    fn column_kind<'s>(a: &'s Column) { Column::kind(a); }
    fn table_all() -> Result<&'static [Table]> { Table::all() }
    fn table_named(a: &str) -> Result<&'static Table> { Table::named(a) }
    fn table_schema<'s>(a: &'s Table) -> SchemaRef { Table::schema(a) }
    fn store_verify<'s>(a: &'s Store) -> Result<(usize, Vec<String>)> { Store::verify(a) }
}
