//! The `rollbook` command: arguments, output and exit codes.

mod allocator;
mod args;
mod bench;
mod export;
mod import;
mod progress;
mod report;
mod rescore;
mod rows;
mod show;
mod sql;
mod summary;
mod text;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use rollbook_core::BadInput;
use rollbook_pipeline::{Pipeline, Progress, Run, Stage, Status, parse_params};

use crate::args::{Args, Command, PipelineArgs};
use crate::progress::Console;

fn main() -> ExitCode {
    allocator::keep_freed_memory();
    // As one of the workers, this thread need not sleep and wake for each of the many small products.
    rayon::ThreadPoolBuilder::new().use_current_thread().build_global().ok();
    let mut out = io::BufWriter::new(io::stdout());
    let Err(error) = execute(Args::parse().command, &mut out).and_then(|()| Ok(out.flush()?)) else {
        return ExitCode::SUCCESS;
    };
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    writeln!(io::stderr(), "error: {}", text::printable(&format!("{error:#}"))).ok();
    ExitCode::from(if error.is::<BadInput>() { 2 } else { 1 })
}

fn execute(command: Command, out: &mut impl Write) -> Result<()> {
    let console = &Console::default();
    match command {
        Command::Run { pipeline, steps } => {
            let (mut run, location) = open(&pipeline, steps, console)?;
            run.run()?;
            run.status().map_or(Ok(()), |status| summary::finished(&status, &location, out))
        }
        Command::Prepare(pipeline) => stage(&pipeline, Stage::Prepare, console),
        Command::Sft(pipeline) => stage(&pipeline, Stage::Sft, console),
        Command::Rollout(pipeline) => stage(&pipeline, Stage::Rollout, console),
        Command::Score(pipeline) => stage(&pipeline, Stage::Score, console),
        Command::Advantage(pipeline) => stage(&pipeline, Stage::Advantage, console),
        Command::Train(pipeline) => stage(&pipeline, Stage::Train, console),
        Command::Eval(pipeline) => stage(&pipeline, Stage::Eval, console),
        Command::Import(args) => import::run(args, console, out),
        Command::Sql { store, query, format, param } => {
            sql::run(&store.open()?, query, format, parse_params(&param)?, out)
        }
        Command::Rescore(args) => rescore::run(args, console, out),
        Command::Export(args) => export::run(args, console, out),
        Command::Bench(args) => bench::run(args, console, out),
        Command::Status { store } => summary::statuses(&Status::of_store(&store.open()?)?, out),
        Command::Show { store, rollout_id } => show::print(&store.open()?, rollout_id.as_deref(), out),
    }
}

/// The run, and where its store is.
fn open<'a>(args: &PipelineArgs, steps: Option<usize>, console: &'a Console) -> Result<(Run<'a>, PathBuf)> {
    let mut overrides = args.overrides()?;
    overrides.extend(steps.map(|steps| format!("train.steps={steps}")));
    let pipeline = Pipeline::read(&args.pipeline, &overrides)?;
    let location = args.store.location(pipeline.store());
    let mut run = Run::open(pipeline, &location, console)?;
    if args.accept_reward {
        run.accept_reward()?;
    }
    Ok((run, location))
}

fn stage(args: &PipelineArgs, stage: Stage, console: &Console) -> Result<()> {
    let (mut run, _) = open(args, None, console)?;
    let outcome = if run.stage(stage)? { "done" } else { "nothing to do" };
    let next = run.status().map_or("the run waits for `prepare`".to_owned(), |status| summary::next(&status));
    console.note(&format!("{outcome}; {next}"));
    Ok(())
}
