//! `rollbook-pipeline`.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use anyhow::Result;
use rollbook_core::{Missing, Record, Split, StopReason};
use rollbook_pipeline::{
    Agreement, Bench, Comparison, DEFAULT_STORE, Finding, Fork, Format, Gap, HeldOut, Import, ImportCounts, Layout,
    Milestone, Move, Paired, Pipeline, Progress, Report, Rescore, Run, Selection, Serve, Stage, StageStatus, Status,
    Stop, Subject, Success, Summary, Timing, Tracking, Work, default_params, export_policy, export_rollouts, generate,
    parse_params, promote, report, schedule,
};
use rollbook_query::Script;
use rollbook_store::Store;
use rollbook_store::rows::Severity;
use rollbook_train::{Placement, verify};

#[rustfmt::skip]
mod uses {
    use super::*;

    fn call_generate(a: &Store, b: [usize; 2], c: Option<&mut dyn Write>, d: &dyn Progress) -> Result<()> { generate(a, b, c, d) }
    fn match_subject(a: Subject) { match a { Subject::Pipeline { .. } | Subject::Model { .. } | Subject::Shape { .. } => {} } }
    fn match_work(a: Work) { match a { Work::Train { .. } | Work::Batch { .. } | Work::Decode { .. } | Work::Step { .. } => {} } }
    fn read_timing(a: Timing) { let _: String = a.work; let _: String = a.device; let _: rollbook_model::Precision = a.precision; let _: f64 = a.seconds; let _: usize = a.rollout_tokens; let _: usize = a.sampled_tokens; let _: usize = a.computed_tokens; let _: Option<f64> = a.store_share; let _: usize = a.estimated_bytes; let _: Option<usize> = a.gpu_bytes; }
    fn bench_new<'a>(a: &Subject, b: &[String], c: &'a dyn Progress) -> Result<Bench<'a>> { <Bench<'a>>::new(a, b, c) }
    fn bench_verify<'s, 'a>(a: &'s Bench<'a>) -> Result<(Placement, [Gap; 3])> { <Bench<'a>>::verify(a) }
    fn bench_time<'s, 'a>(a: &'s mut Bench<'a>, b: &Work, c: usize) -> Result<Timing> { <Bench<'a>>::time(a, b, c) }
    fn run_check<'s, 'x>(a: &'s mut Run<'x>) -> Result<Vec<Finding>> { <Run<'x>>::check(a) }
    fn read_paired(a: Paired) { let _: String = a.a; let _: String = a.b; let _: Option<String> = a.split; let _: String = a.evaluation; let _: usize = a.tasks; let _: f64 = a.success_a; let _: f64 = a.success_b; let _: f64 = a.difference; let _: f64 = a.low; let _: f64 = a.high; let _: usize = a.a_better; let _: usize = a.b_better; }
    fn paired_of(a: &Store, b: [&str; 2]) -> Result<Vec<Paired>> { Paired::of(a, b) }
    fn read_finding(a: Finding) { let _: String = a.rule; let _: Severity = a.severity; let _: usize = a.step; let _: String = a.summary; let _: String = a.advice; let _: Record = a.evidence; let _: Vec<String> = a.examples; }
    fn finding_of_run(a: &Store, b: &str, c: Vec<String>) -> Result<Vec<Finding>> { Finding::of_run(a, b, c) }
    fn read_success(a: Success) { let _: f64 = a.rate; let _: f64 = a.low; let _: f64 = a.high; let _: usize = a.tasks; }
    fn call_export_policy(a: &Store, b: &str, c: bool, d: &Path, e: &dyn Progress) -> Result<String> { export_policy(a, b, c, d, e) }
    fn call_export_rollouts(a: &Store, b: &Selection, c: bool, d: &mut dyn Write) -> Result<usize> { export_rollouts(a, b, c, d) }
    fn call_parse_params(a: &[String]) -> Result<Record> { parse_params(a) }
    fn pipeline_read(a: &Path, b: &[String]) -> Result<Pipeline> { Pipeline::read(a, b) }
    fn pipeline_has_agent<'s>(a: &'s Pipeline) -> bool { Pipeline::has_agent(a) }
    fn pipeline_store<'s>(a: &'s Pipeline) -> Option<&'s Path> { Pipeline::store(a) }
    fn read_import(a: Import) { let _: Vec<PathBuf> = a.paths; let _: String = a.run; let _: Layout = a.layout; let _: bool = a.skip_bad; let _: Option<PathBuf> = a.tokenizer; }
    fn read_import_counts(a: ImportCounts) { let _: usize = a.rollouts; let _: usize = a.groups; let _: usize = a.messages; let _: usize = a.calls; let _: usize = a.rewarded; let _: usize = a.with_logprobs; let _: usize = a.known; let _: usize = a.bad; }
    fn import_run<'s>(a: &'s Import, b: &Path, c: &dyn Progress) -> Result<ImportCounts> { Import::run(a, b, c) }
    fn read_tracking<'a>(a: Tracking<'a>) { let _: &'a str = a.url; let _: Option<&'a str> = a.api_key_env; let _: &'a str = a.experiment; let _: usize = a.traces; }
    fn tracking_send<'s, 'x>(a: &'s Tracking<'x>, b: &Store, c: Vec<String>) -> Result<Vec<(String, usize)>> { <Tracking<'x>>::send(a, b, c) }
    fn call_default_params(a: &Script) -> Result<Record> { default_params(a) }
    fn progress_advance<'s, X: Progress>(a: &'s X, b: &str, c: u64, d: u64) { <X as Progress>::advance(a, b, c, d) }
    fn progress_note<'s, X: Progress>(a: &'s X, b: &str) { <X as Progress>::note(a, b) }
    fn call_promote(a: &Store, b: &str) -> Result<String> { promote(a, b) }
    fn call_report(a: &Store, b: Vec<String>) -> Result<String> { report(a, b) }
    fn read_rescore(a: Rescore) { let _: Selection = a.selection; let _: Option<String> = a.reward; let _: Option<String> = a.evaluation; let _: Record = a.params; let _: Option<String> = a.against; let _: String = a.method; let _: Record = a.method_params; let _: Vec<StopReason> = a.abstain_on; let _: bool = a.skip_failed; let _: bool = a.is_dry_run; }
    fn rescore_run<'s>(a: &'s Rescore, b: &Store, c: &dyn Progress) -> Result<Report> { Rescore::run(a, b, c) }
    fn read_report(a: Report) { let _: Summary = a.scores; let _: Option<Summary> = a.evaluation; let _: String = a.method; let _: Option<Comparison> = a.comparison; let _: Vec<HeldOut> = a.held_out; let _: bool = a.is_stored; }
    fn read_summary(a: Summary) { let _: String = a.reward; let _: usize = a.rollouts; let _: usize = a.new; let _: Option<f64> = a.mean; let _: BTreeMap<Missing, usize> = a.missing; let _: usize = a.groups; let _: usize = a.dead_groups; }
    fn read_comparison(a: Comparison) { let _: Summary = a.against; let _: usize = a.rollouts; let _: usize = a.raised; let _: usize = a.lowered; let _: usize = a.groups; let _: usize = a.single_groups; let _: usize = a.sign_flips; let _: usize = a.best_changed; let _: usize = a.revived; let _: usize = a.killed; let _: Option<String> = a.evaluation; let _: bool = a.is_across_groups; let _: Agreement = a.old_agreement; let _: Agreement = a.new_agreement; let _: Vec<Move> = a.moved_most; let _: Vec<Fork> = a.forks; }
    fn read_agreement(a: Agreement) { let _: u64 = a.same; let _: u64 = a.tied; let _: u64 = a.opposite; let _: usize = a.paid_failures; }
    fn read_move(a: Move) { let _: String = a.rollout_id; let _: String = a.task_id; let _: [Option<f64>; 2] = a.rewards; let _: [Option<f64>; 2] = a.advantages; }
    fn read_fork(a: Fork) { let _: String = a.run; let _: usize = a.step; let _: usize = a.changed_steps; }
    fn read_held_out(a: HeldOut) { let _: String = a.policy_version; let _: Split = a.split; let _: usize = a.successes; let _: usize = a.rollouts; }
    fn run_open<'a>(a: Pipeline, b: Store, c: Stop, d: &'a dyn Progress) -> Result<Run<'a>> { <Run<'a>>::open(a, b, c, d) }
    fn run_stage<'s, 'a>(a: &'s mut Run<'a>, b: Stage) -> Result<bool> { <Run<'a>>::stage(a, b) }
    fn run_run<'s, 'a>(a: &'s mut Run<'a>) -> Result<()> { <Run<'a>>::run(a) }
    fn run_status<'s, 'a>(a: &'s mut Run<'a>) -> Result<Option<Status>> { <Run<'a>>::status(a) }
    fn call_schedule(a: &(dyn Fn() -> Result<Pipeline> + Sync), b: &Store, c: &[Stage], d: &Stop, e: &dyn Progress) -> Result<()> { schedule(a, b, c, d, e) }
    fn read_selection(a: Selection) { let _: Vec<String> = a.runs; let _: Option<RangeInclusive<usize>> = a.steps; let _: Option<String> = a.filter; }
    fn read_serve<'a>(a: Serve<'a>) { let _: &'a str = a.policy; let _: &'a str = a.listen; let _: &'a str = a.token; }
    fn serve_run<'s, 'x>(a: &'s Serve<'x>, b: &Store, c: &Stop, d: &dyn Progress, e: impl FnOnce(&str, SocketAddr) -> Result<()>) -> Result<()> { <Serve<'x>>::run(a, b, c, d, e) }
    fn match_stage(a: Stage) { match a { Stage::Prepare { .. } | Stage::Sft { .. } | Stage::Rollout { .. } | Stage::Score { .. } | Stage::Advantage { .. } | Stage::Train { .. } | Stage::Eval { .. } | Stage::Diagnose { .. } => {} } }
    fn run_diagnose_now<'s, 'x>(a: &'s mut Run<'x>) -> Result<Vec<Finding>> { <Run<'x>>::diagnose_now(a) }
    fn run_pass_gates<'s, 'x>(a: &'s Run<'x>) -> Result<()> { <Run<'x>>::pass_gates(a) }
    fn run_acknowledge<'s, 'x>(a: &'s mut Run<'x>, b: &str) -> Result<()> { <Run<'x>>::acknowledge(a, b) }
    fn run_eval_policy<'s, 'x>(a: &'s mut Run<'x>, b: &str) -> Result<bool> { <Run<'x>>::eval_policy(a, b) }
    fn run_accept_reward<'s, 'x>(a: &'s mut Run<'x>) -> Result<()> { <Run<'x>>::accept_reward(a) }
    fn read_status(a: Status) { let _: String = a.run; let _: Option<usize> = a.imported; let _: Option<String> = a.origin; let _: usize = a.steps; let _: usize = a.skipped_steps; let _: String = a.latest_policy; let _: bool = a.is_finished; let _: String = a.reason; let _: Vec<StageStatus> = a.stages; let _: Vec<Milestone> = a.milestones; }
    fn read_stage_status(a: StageStatus) { let _: Stage = a.stage; let _: usize = a.backlog; let _: Option<String> = a.last_success; let _: Option<String> = a.last_error_at; let _: Option<String> = a.last_error; let _: bool = a.is_failing; }
    fn read_milestone(a: Milestone) { let _: &'static str = a.role; let _: String = a.policy_version; let _: Option<String> = a.adapter; let _: Success = a.val; let _: Option<Success> = a.test; }
    fn status_of_store(a: &Store) -> Result<Vec<Status>> { Status::of_store(a) }
    fn read_stop(a: Stop) { let _: Arc<AtomicBool> = a.flag; let _: Option<Instant> = a.deadline; }
}
