//! `rollbook-ingest`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rollbook_core::{Episode, Record, Score, Split, content_hash, fingerprint};
use rollbook_ingest::{
    Demonstration, Entry, Expected, Format, Imported, Layout, LogFile, PreparedTask, SopBench, TaskSettings,
    Unreadable, read_demonstrations, read_records, read_tasks,
};
use serde_json::Value;

#[rustfmt::skip]
mod uses {
    use super::*;

    fn call_read_demonstrations(a: &Path) -> Result<Vec<Demonstration>> { read_demonstrations(a) }
    fn read_demonstration(a: Demonstration) { let _: Option<String> = a.task_id; let _: String = a.content_hash; let _: Episode = a.episode; let _: String = a.place; }
    fn read_log_file(a: LogFile) { let _: PathBuf = a.path; let _: bool = a.is_found; }
    fn log_file_find(a: &[PathBuf]) -> Result<Vec<LogFile>> { LogFile::find(a) }
    fn match_format(a: Format) { match a { Format::OpenAi { .. } | Format::Anthropic { .. } | Format::Bedrock { .. } | Format::EvalProtocol { .. } | Format::TauBench { .. } | Format::Tau2Bench { .. } | Format::Verifiers { .. } | Format::Atif { .. } | Format::SweAgent { .. } | Format::MiniSweAgent { .. } | _ => {} } }
    fn read_layout(a: Layout) { let _: Option<Format> = a.format; let _: Option<String> = a.records_at; let _: Option<String> = a.messages_at; let _: Option<String> = a.task_id_at; let _: Option<String> = a.expected_at; let _: Option<String> = a.reward_at; let _: Option<String> = a.max_reward_at; }
    fn read_unreadable(a: Unreadable) { let _: anyhow::Error = a.error; let _: bool = a.is_foreign; }
    fn log_file_read<'s>(a: &'s LogFile, b: &Layout, c: &mut dyn FnMut(Entry) -> Result<()>) -> Result<Record> { LogFile::read(a, b, c) }
    fn read_imported(a: Imported) { let _: String = a.fingerprint; let _: usize = a.line; let _: Format = a.format; let _: Episode = a.episode; let _: String = a.task_id; let _: Record = a.input; let _: Option<Value> = a.expected; let _: Option<Split> = a.split; let _: Score = a.score; let _: Record = a.metadata; }
    fn call_read_records(a: &Path, b: &[&str]) -> Result<Vec<(String, Record)>> { read_records(a, b) }
    fn read_sop_bench(a: SopBench) { let _: String = a.procedure; let _: String = a.tag; let _: PathBuf = a.specs; let _: Option<PathBuf> = a.recordings; }
    fn sop_bench_read(a: &Path) -> Result<SopBench> { SopBench::read(a) }
    fn sop_bench_tasks<'s>(a: &'s SopBench) -> Result<Vec<Record>> { SopBench::tasks(a) }
    fn call_read_tasks(a: &TaskSettings, b: Option<Vec<Record>>, c: u64) -> Result<Vec<PreparedTask>> { read_tasks(a, b, c) }
    fn read_task_settings(a: TaskSettings) { let _: Option<PathBuf> = a.path; let _: Option<String> = a.query; let _: Option<PathBuf> = a.sop_bench; let _: Option<PathBuf> = a.val_path; let _: Option<PathBuf> = a.test_path; let _: f64 = a.val_share; let _: f64 = a.test_share; let _: Option<String> = a.id; let _: Option<String> = a.family; let _: Option<String> = a.system; let _: String = a.prompt; let _: Expected = a.expected; }
    fn match_expected(a: Expected) { match a { Expected::Column { .. } | Expected::Fields { .. } => {} } }
    fn read_prepared_task(a: PreparedTask) { let _: String = a.task_id; let _: Split = a.split; let _: Option<String> = a.family; let _: String = a.prompt; let _: Record = a.input; let _: Option<Value> = a.expected; let _: String = a.content_hash; }
}
