//! The commands that run a pipeline: whole, on a schedule, or one stage.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use rollbook_pipeline::{Pipeline, Progress, Run, Stage, Stop};
use rollbook_store::Store;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::args::PipelineArgs;
use crate::progress::Console;
use crate::summary;

/// What a command's flags come to.
struct Opened<'a> {
    run: Run<'a>,
    store: Store,
    location: PathBuf,
    overrides: Vec<String>,
    stop: Stop,
    name: String,
}

fn open<'a>(
    args: &PipelineArgs,
    steps: Option<usize>,
    limit: Option<Duration>,
    console: &'a Console,
) -> Result<Opened<'a>> {
    let stop = Stop { deadline: limit.and_then(|limit| Instant::now().checked_add(limit)), ..Stop::default() };
    signal_hook::flag::register(SIGTERM, stop.flag.clone())?;
    let mut overrides = args.overrides()?;
    overrides.extend(steps.map(|steps| format!("train.steps={steps}")));
    let pipeline = Pipeline::read(&args.pipeline, &overrides)?;
    let location = args.store.location(pipeline.store());
    let store = Store::create(&location)?;
    let name = pipeline.name().to_owned();
    let mut run = Run::open(pipeline, store.clone(), stop.clone(), console)?;
    if args.accept_reward {
        run.accept_reward()?;
    }
    if args.accept_evaluation {
        run.accept_evaluation()?;
    }
    args.acknowledge.iter().try_for_each(|rule| run.acknowledge(rule))?;
    Ok(Opened { run, store, location, overrides, stop, name })
}

/// A pipeline's run, for a command that is no stage.
pub(crate) fn run_of<'a>(args: &PipelineArgs, console: &'a Console) -> Result<Run<'a>> {
    open(args, None, None, console).map(|opened| opened.run)
}

impl Opened<'_> {
    fn conclude(&mut self, out: &mut impl Write) -> Result<()> {
        self.run.standing()?.map_or(Ok(()), |standing| summary::ended(&standing, &self.location, out))
    }

    /// Beside a local store, and otherwise in the working folder. Training is done, so a failure here is only noted.
    fn write_report(&mut self, console: &Console, out: &mut impl Write) -> Result<()> {
        let Some(status) = self.run.status()? else { return Ok(()) };
        let folder = if rollbook_store::is_url(&self.location) { PathBuf::new() } else { self.location.clone() };
        let path = folder.join(format!("{}.html", status.run));
        if let Err(error) = crate::findings::write_report(&self.store, vec![status.run], &path, out) {
            console.note(&format!("no report was written: {error:#}"));
        }
        Ok(())
    }
}

pub(crate) fn run(
    args: &PipelineArgs,
    steps: Option<usize>,
    limit: Option<Duration>,
    console: &Console,
    out: &mut impl Write,
) -> Result<()> {
    let mut opened = open(args, steps, limit, console)?;
    let _presence = opened.store.announce(&opened.name, "run");
    let outcome = opened.run.run();
    if outcome.as_ref().err().is_none_or(|error| error.is::<rollbook_core::Gated>()) {
        opened.write_report(console, out)?;
    }
    outcome.and_then(|()| opened.conclude(out))
}

pub(crate) fn schedule(
    args: &PipelineArgs,
    stages: &[Stage],
    steps: Option<usize>,
    limit: Option<Duration>,
    console: &Console,
    out: &mut impl Write,
) -> Result<()> {
    let mut opened = open(args, steps, limit, console)?;
    let Opened { store, overrides, stop, .. } = &opened;
    let _presence = store.announce(&opened.name, "schedule");
    // The first Ctrl-C is like SIGTERM, and the second does not wait.
    signal_hook::flag::register_conditional_default(SIGINT, stop.flag.clone())?;
    signal_hook::flag::register(SIGINT, stop.flag.clone())?;
    rollbook_pipeline::schedule(&|| Pipeline::read(&args.pipeline, overrides), store, stages, stop, console)?;
    opened.conclude(out)
}

/// `stage` returns whether it found work to do.
pub(crate) fn single(
    args: &PipelineArgs,
    console: &Console,
    stage: impl FnOnce(&mut Run<'_>) -> Result<bool>,
) -> Result<()> {
    let mut run = run_of(args, console)?;
    let outcome = if stage(&mut run)? { "done" } else { "nothing to do" };
    let next = run.status()?.map_or("the run waits for `prepare`".to_owned(), |status| status.reason);
    console.note(&format!("{outcome}; {next}"));
    Ok(())
}
