//! The `rollbook` command: arguments, output and exit codes.
//!
//! Results go to standard output, and progress and logs to standard error. `main` alone prints an error, and its kind
//! decides the exit code: 2 for [`BadInput`], 3 for [`Gated`], and otherwise 1.

mod allocator;
mod args;
mod bench;
mod cluster;
mod export;
mod findings;
mod import;
mod init;
mod logs;
mod progress;
#[cfg(test)]
mod reference;
mod rescore;
mod rescore_text;
mod rows;
mod serve;
mod show;
mod sql;
mod stages;
mod summary;
#[cfg(test)]
#[allow(clippy::unwrap_used)]
#[path = "../../../tests/support.rs"]
mod support;
mod text;
mod upkeep;
mod variables;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use rollbook_core::{BadInput, Gated};
use rollbook_pipeline::{Paired, Stage, Standing, parse_params};
use rollbook_ui::Ui;

use crate::args::{Args, Command, ReportFormat};
use crate::progress::Console;
use crate::stages::single;

fn main() -> ExitCode {
    let Args { command, verbose } = Args::parse();
    // These often run beside a trainer, which needs the memory more.
    if !matches!(command, Command::Ui { .. } | Command::Diagnose(_) | Command::Report { .. }) {
        allocator::keep_freed_memory();
    }
    let console = Console::default();
    logs::start(verbose, console.bars.clone());
    // As one of the workers, this thread need not sleep and wake for each of the many small products. Under
    // `schedule` it only waits, and would leave a core idle.
    if !matches!(
        &command,
        Command::Schedule { .. } | Command::Ui { .. } | Command::Serve(serve::ServeArgs { pipeline: Some(_), .. })
    ) {
        rayon::ThreadPoolBuilder::new().use_current_thread().build_global().ok();
    }
    let mut out = io::BufWriter::new(io::stdout());
    let Err(error) = execute(command, &console, &mut out).and_then(|()| Ok(out.flush()?)) else {
        return ExitCode::SUCCESS;
    };
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    out.flush().ok();
    writeln!(io::stderr(), "{}", text::error_text(&error)).ok();
    ExitCode::from(if error.is::<Gated>() {
        3
    } else if error.is::<BadInput>() {
        2
    } else {
        1
    })
}

fn execute(command: Command, console: &Console, out: &mut impl Write) -> Result<()> {
    match command {
        Command::Run { pipeline, steps, time } => stages::run(&pipeline, steps, time.limit, console, out),
        Command::Schedule { pipeline, stages, steps, time } => {
            stages::schedule(&pipeline, &stages, steps, time.limit, console, out)
        }
        Command::Prepare(pipeline) => single(&pipeline, console, |run| run.stage(Stage::Prepare)),
        Command::Sft(pipeline) => single(&pipeline, console, |run| run.stage(Stage::Sft)),
        Command::Rollout(pipeline) => single(&pipeline, console, |run| run.stage(Stage::Rollout)),
        Command::Score(args) => single(&args.connect()?, console, |run| run.stage(Stage::Score)),
        Command::Advantage(args) => single(&args.connect()?, console, |run| run.stage(Stage::Advantage)),
        Command::Train(pipeline) => single(&pipeline, console, |run| run.stage(Stage::Train)),
        Command::Eval { pipeline, policy: None } => single(&pipeline, console, |run| run.stage(Stage::Eval)),
        Command::Eval { pipeline, policy: Some(policy) } => single(&pipeline, console, |run| run.eval_policy(&policy)),
        Command::Compare { store, a, b, format } => {
            print(&Paired::of(&store.open()?, [&a, &b])?, format, summary::comparisons, out)
        }
        Command::Init { template } => init::run(template, out),
        Command::Serve(args) => serve::run(args, console, out),
        Command::Check { pipeline, format } => findings::check(&pipeline, format, console, out),
        Command::Diagnose(args) => findings::diagnose(args, console, out),
        Command::Report { store, run, output } => findings::write_report(&store.open()?, run, &output, out),
        Command::Ui { store, port, max_query_time } => {
            Ui { store: store.location(None), port, max_query_time }.serve(|address| {
                writeln!(out, "The viewer is at {address}")?;
                Ok(out.flush()?)
            })
        }
        Command::Tensorboard { store, logdir, run } => findings::tensorboard(&store.open()?, run, &logdir, out),
        Command::Promote { store, policy } => {
            Ok(writeln!(out, "Promoted {}", rollbook_pipeline::promote(&store.open()?, &policy)?)?)
        }
        Command::Mlflow(args) => findings::mlflow(args, console, out),
        Command::Import(args) => import::run(args, console, out),
        Command::Sql { store, query, format, param, max_rows, cluster } => {
            cluster.connect()?;
            sql::run(&store.open()?, query, format, parse_params(&param)?, max_rows, console, out)
        }
        Command::Rescore(args) => rescore::run(args, console, out),
        Command::Export(args) => export::run(args, console, out),
        Command::Bench(args) => bench::run(args, console, out),
        Command::Status { store, run: None, format } => {
            print(&Standing::of_store(&store.open()?)?, format, summary::statuses, out)
        }
        Command::Status { store, run: Some(run), format } => {
            print(&[Standing::of_run(&store.open()?, &run)?], format, summary::in_full, out)
        }
        Command::Delete { store, run, yes, .. } => upkeep::delete(&store.open()?, &run, yes, out),
        Command::Compact(store) => upkeep::compact(&store.open()?, out),
        Command::Clean { store, older_than } => upkeep::clean(&store.open()?, older_than, out),
        Command::Verify(store) => upkeep::verify(&store.open()?, out),
        Command::Cluster(role) => cluster::run(role),
        Command::Completions { shell } => {
            // The generator panics on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "rollbook", &mut script);
            Ok(out.write_all(&script)?)
        }
        Command::Show { store, rollout_id } => show::print(&store.open()?, rollout_id.as_deref(), console, out),
    }
}

fn print<T: serde::Serialize, W: Write>(
    rows: &[T],
    format: ReportFormat,
    for_a_person: fn(&[T], &mut W) -> Result<()>,
    out: &mut W,
) -> Result<()> {
    match format {
        ReportFormat::Table => for_a_person(rows, out),
        ReportFormat::Json => Ok(writeln!(out, "{}", serde_json::to_string(rows)?)?),
    }
}
