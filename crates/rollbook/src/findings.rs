//! The commands that say what is wrong: `check`, `diagnose`, `report`, `mlflow` and `tensorboard`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rollbook_core::{BlameInput, Gated};
use rollbook_pipeline::{DiagnoseSettings, Diagnosis, Finding, Progress, Selection, Tracking, write_events};
use rollbook_store::Store;
use rollbook_store::rows::Severity;

use crate::args::{PipelineArgs, ReportFormat, StoreArg};
use crate::progress::Console;
use crate::stages::run_of;
use crate::text::printable;

#[derive(clap::Args)]
pub(crate) struct DiagnoseArgs {
    /// The pipeline's TOML file
    #[arg(required_unless_present = "run")]
    pipeline: Option<PathBuf>,
    /// In place of a pipeline: a stored run, such as an import
    #[arg(long, value_name = "NAME", conflicts_with_all = ["pipeline", "set"])]
    run: Option<String>,
    /// With --run, a .sql file of a further rule; can be repeated
    #[arg(long, value_name = "FILE", requires = "run")]
    rule: Vec<String>,
    /// With --run, a behaviour of your own: a .sql file that selects `rollout_id`, or a judge's .toml or .py; can be repeated
    #[arg(long, value_name = "FILE", requires = "run")]
    behaviour: Vec<String>,
    /// With --run, a judge's .toml or .py, which audits the reward on a sample
    #[arg(long, value_name = "FILE", requires = "run")]
    judge: Option<String>,
    /// With --run, the rollouts that each judge reads [default: 200]
    #[arg(long, value_name = "N", requires = "run", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    sample: Option<u32>,
    #[command(flatten)]
    store: StoreArg,
    /// Override one key of the pipeline file
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Close the gate of this rule, for the rest of the run
    #[arg(long, value_name = "RULE", conflicts_with = "run")]
    acknowledge: Vec<String>,
    /// How to print the findings
    #[arg(long, value_enum, default_value_t = ReportFormat::Table)]
    format: ReportFormat,
}

#[derive(clap::Args)]
pub(crate) struct MlflowArgs {
    #[command(flatten)]
    store: StoreArg,
    /// The tracking server
    #[arg(long, env = "MLFLOW_TRACKING_URI", hide_env_values = true)]
    url: String,
    /// The variable that holds its bearer token
    #[arg(long, value_name = "NAME")]
    api_key_env: Option<String>,
    /// The experiment, which is created if need be
    #[arg(long, value_name = "NAME", default_value = "rollbook")]
    experiment: String,
    /// Only this run; can be repeated
    #[arg(long, value_name = "NAME")]
    run: Vec<String>,
    /// Rollouts to send as traces, of each step, evaluation and import
    #[arg(long, value_name = "N", default_value_t = 8)]
    traces: usize,
}

fn for_a_person(findings: &[Finding], out: &mut impl Write) -> Result<()> {
    if findings.is_empty() {
        writeln!(out, "No rule found anything wrong.")?;
    }
    findings.iter().try_for_each(|finding| Ok(writeln!(out, "{}", printable(&finding.to_string()))?))
}

pub(crate) fn check(args: &PipelineArgs, format: ReportFormat, console: &Console, out: &mut impl Write) -> Result<()> {
    let findings = run_of(args, console)?.check()?;
    crate::print(&findings, format, for_a_person, out)?;
    match findings.iter().filter(|finding| finding.severity >= Severity::Warning).count() {
        0 => Ok(()),
        count => Err(Gated(format!("{count} of {} checks found a problem", findings.len())).into()),
    }
}

/// The JSON is only the list of findings, so there what was checked goes to standard error.
fn print_diagnosis(diagnosis: &Diagnosis, format: ReportFormat, console: &Console, out: &mut impl Write) -> Result<()> {
    crate::print(&diagnosis.findings, format, for_a_person, out)?;
    for line in &diagnosis.coverage {
        match format {
            ReportFormat::Table => writeln!(out, "{}", printable(line))?,
            ReportFormat::Json => console.note(line),
        }
    }
    Ok(())
}

pub(crate) fn diagnose(args: DiagnoseArgs, console: &Console, out: &mut impl Write) -> Result<()> {
    let DiagnoseArgs { pipeline, run, rule, behaviour, judge, sample, store, set, acknowledge, format } = args;
    let Some(pipeline) = pipeline else {
        let mut settings = DiagnoseSettings { rules: rule, behaviours: behaviour, ..DiagnoseSettings::default() };
        settings.sample = sample.map_or(settings.sample, |sample| sample as usize);
        let diagnosis =
            Diagnosis::of_run(&store.open()?, &run.unwrap_or_default(), &settings, judge.as_deref(), console)?;
        return print_diagnosis(&diagnosis, format, console, out);
    };
    let mut args = PipelineArgs::new(pipeline, store, set);
    args.acknowledge = acknowledge;
    let mut run = run_of(&args, console)?;
    if run.status()?.is_none() && matches!(format, ReportFormat::Table) {
        return Ok(writeln!(out, "The run has not been prepared, so there is nothing to diagnose.")?);
    }
    print_diagnosis(&run.diagnosis_now()?, format, console, out)?;
    run.pass_gates()
}

/// The file is replaced whole, or not at all.
pub(crate) fn write_report(store: &Store, runs: Vec<String>, path: &Path, out: &mut impl Write) -> Result<()> {
    let page = rollbook_pipeline::report(store, runs)?;
    let folder = std::path::absolute(path)?.with_file_name("");
    let scratch = tempfile::tempdir_in(&folder).blame(folder.display())?;
    let staged = scratch.path().join("report");
    std::fs::write(&staged, page).and_then(|()| std::fs::rename(staged, path)).blame(path.display())?;
    Ok(writeln!(out, "The report is in {}", path.display())?)
}

pub(crate) fn mlflow(args: MlflowArgs, console: &Console, out: &mut impl Write) -> Result<()> {
    let tracking = Tracking {
        url: &args.url,
        api_key_env: args.api_key_env.as_deref(),
        experiment: &args.experiment,
        traces: args.traces,
    };
    for (run, commits) in tracking.send_noting(&args.store.open()?, args.run, &|line| console.note(line))? {
        writeln!(out, "{run}: sent {commits} commits")?;
    }
    Ok(())
}

pub(crate) fn tensorboard(store: &Store, runs: Vec<String>, folder: &Path, out: &mut impl Write) -> Result<()> {
    for mut journal in (Selection { runs, ..Selection::default() }).journals(store)? {
        let written = journal.despite_losses(|journal| write_events(journal, folder))?;
        writeln!(out, "{}: wrote {written} values", journal.run())?;
    }
    Ok(())
}
