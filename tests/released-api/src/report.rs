//! `rollbook-report`.

use anyhow::Result;
use rollbook_core::{Episode, Record};
use rollbook_report::{Metric, Mlflow, MlflowRun, Trace, page};
use serde_json::Value;

#[rustfmt::skip]
mod uses {
    use super::*;

    fn call_page(a: &serde_json::Value) -> String { page(a) }
    fn read_mlflow_run<'a>(a: MlflowRun<'a>) { let _: usize = a.cursor; }
    fn read_metric(a: Metric) { let _: String = a.name; let _: usize = a.step; let _: f64 = a.value; let _: u64 = a.at; }
    fn mlflow_open(a: &str, b: Option<&str>, c: &str) -> Result<Mlflow> { Mlflow::open(a, b, c) }
    fn mlflow_run<'s>(a: &'s Mlflow, b: &str, c: &str, d: u64) -> Result<MlflowRun<'s>> { Mlflow::run(a, b, c, d) }
    fn mlflow_run_log_params<'s, 'x>(a: &'s MlflowRun<'x>, b: &Value) -> Result<()> { <MlflowRun<'x>>::log_params(a, b) }
    fn mlflow_run_log_metrics<'s, 'x>(a: &'s MlflowRun<'x>, b: &[Metric]) -> Result<()> { <MlflowRun<'x>>::log_metrics(a, b) }
    fn mlflow_run_log_traces<'s, 'x>(a: &'s MlflowRun<'x>, b: &[Trace]) -> Result<()> { <MlflowRun<'x>>::log_traces(a, b) }
    fn mlflow_run_advance<'s, 'x>(a: &'s mut MlflowRun<'x>, b: usize) -> Result<()> { <MlflowRun<'x>>::advance(a, b) }
    fn mlflow_run_set_finished<'s, 'x>(a: &'s MlflowRun<'x>, b: Option<u64>) -> Result<()> { <MlflowRun<'x>>::set_finished(a, b) }
    fn read_trace(a: Trace) { let _: String = a.rollout_id; let _: Episode = a.episode; let _: Record = a.attributes; let _: u64 = a.at; }
}
