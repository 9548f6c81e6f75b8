//! `rollbook rescore`.

use std::io::Write;

use anyhow::Result;
use rollbook_core::StopReason;
use rollbook_pipeline::{Progress, Rescore, parse_params};

use crate::args::{ReportFormat, SelectionArgs, StoreArg, word};
use crate::cluster::ClusterArg;
use crate::rescore_text;
use crate::text::printable;

#[derive(clap::Args)]
pub(crate) struct RescoreArgs {
    #[command(flatten)]
    store: StoreArg,
    /// A .sql, .py or .toml file, FILE.py:FUNCTION, a shipped reward such as strict, or a sum such as 'a.sql + 0.5 * b.py'
    #[arg(long, required_unless_present = "evaluation")]
    reward: Option<String>,
    /// An evaluation to run, and to measure agreement with [default: the run's own, or its imported score]
    #[arg(long)]
    evaluation: Option<String>,
    /// A parameter of the reward, or else of the evaluation
    #[arg(long, value_name = "NAME=VALUE")]
    param: Vec<String>,
    /// Report what would change from this reward: a stored name or name@version, a file, or a shipped one
    #[arg(long, value_name = "REWARD")]
    against: Option<String>,
    /// The advantage method: a shipped one such as grpo, dr_grpo or rloo, or a .sql file
    #[arg(long, default_value = "grpo")]
    method: String,
    /// A parameter of the method
    #[arg(long, value_name = "NAME=VALUE")]
    method_param: Vec<String>,
    #[command(flatten)]
    selection: SelectionArgs,
    /// Stop reasons that get no reward; with no value, none
    #[arg(long, value_name = "REASON", num_args = 0.., value_delimiter = ',', default_value = "time_limit", value_parser = word::<StopReason>)]
    abstain_on: Vec<StopReason>,
    /// Give null to a rollout that a program or a model fails on, and go on
    #[arg(long)]
    skip_failed: bool,
    /// Store nothing
    #[arg(long)]
    dry_run: bool,
    /// How to print the report
    #[arg(long, value_enum, default_value_t = ReportFormat::Table)]
    format: ReportFormat,
    #[command(flatten)]
    cluster: ClusterArg,
}

pub(crate) fn run(args: RescoreArgs, progress: &dyn Progress, out: &mut impl Write) -> Result<()> {
    let RescoreArgs {
        store,
        reward,
        evaluation,
        param,
        against,
        method,
        method_param,
        selection,
        abstain_on,
        skip_failed,
        dry_run,
        format,
        cluster,
    } = args;
    cluster.connect()?;
    let selection = selection.into();
    let params = parse_params(&param)?;
    let rescore = Rescore {
        selection,
        reward,
        evaluation,
        params,
        against,
        method,
        method_params: parse_params(&method_param)?,
        abstain_on,
        skip_failed,
        is_dry_run: dry_run,
    };
    let found = rescore.run(&store.open()?, progress)?;
    Ok(match format {
        ReportFormat::Table => write!(out, "{}", printable(&rescore_text::text(&found)?)),
        ReportFormat::Json => writeln!(out, "{}", serde_json::to_string(&[found])?),
    }?)
}
