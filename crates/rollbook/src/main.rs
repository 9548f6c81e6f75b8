//! The `rollbook` command: arguments, output and exit codes.

mod allocator;
mod args;
mod progress;
mod show;
mod sql;
mod summary;
mod text;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use rollbook_core::BadInput;
use rollbook_pipeline::{Pipeline, Run, Stage, Status};
use rollbook_store::Store;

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
    match command {
        Command::Run { mut pipeline, steps } => {
            pipeline.set.extend(steps.map(|steps| format!("train.steps={steps}")));
            run(&pipeline, out)
        }
        Command::Prepare(pipeline) => stage(&pipeline, Stage::Prepare),
        Command::Sft(pipeline) => stage(&pipeline, Stage::Sft),
        Command::Rollout(pipeline) => stage(&pipeline, Stage::Rollout),
        Command::Score(pipeline) => stage(&pipeline, Stage::Score),
        Command::Advantage(pipeline) => stage(&pipeline, Stage::Advantage),
        Command::Train(pipeline) => stage(&pipeline, Stage::Train),
        Command::Eval(pipeline) => stage(&pipeline, Stage::Eval),
        Command::Sql { store, query, format } => sql::print(&Store::open(&store.location(None))?, query, format, out),
        Command::Status { store } => summary::statuses(&Status::of_store(&Store::open(&store.location(None))?)?, out),
        Command::Show { store, rollout_id } => {
            show::print(&Store::open(&store.location(None))?, rollout_id.as_deref(), out)
        }
    }
}

fn run(args: &PipelineArgs, out: &mut impl Write) -> Result<()> {
    let (pipeline, console) = (Pipeline::read(&args.pipeline, &args.set)?, Console::default());
    let location = args.store.location(pipeline.store());
    let mut run = Run::open(pipeline, &location, &console)?;
    run.run()?;
    run.status().map_or(Ok(()), |status| summary::finished(&status, &location, out))
}

fn stage(args: &PipelineArgs, stage: Stage) -> Result<()> {
    let (pipeline, console) = (Pipeline::read(&args.pipeline, &args.set)?, Console::default());
    let location = args.store.location(pipeline.store());
    let mut run = Run::open(pipeline, &location, &console)?;
    let outcome = if run.stage(stage)? { "done" } else { "nothing to do" };
    let next = run.status().map_or("the run waits for `prepare`".to_owned(), |status| summary::next(&status));
    writeln!(io::stderr(), "{outcome}; {next}").ok();
    Ok(())
}
