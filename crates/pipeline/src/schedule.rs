//! `schedule`: calls each stage on its own cadence, in a thread of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use chrono::Local;
use rollbook_core::{BadInput, DeviceFailed, Gated, Progress, refuse};
use rollbook_journal::{Journal, Limits, Stage};
use rollbook_settings::{Cadence, backoff};
use rollbook_store::Store;

use crate::context::Shared;
use crate::file::Pipeline;
use crate::run::Run;
use crate::stages::train::Mismatch;
use crate::stop::Stop;
use crate::trackers;

/// Runs `stages`, or with none all that are not off, until the run needs none of them or it is time to stop.
///
/// `read` gives each stage its own pipeline. They share the model's weights, and otherwise only the store.
pub fn schedule(
    read: &(dyn Fn() -> Result<Pipeline> + Sync),
    store: &Store,
    stages: &[Stage],
    stop: &Stop,
    progress: &dyn Progress,
) -> Result<()> {
    let pipeline = read()?;
    let mut cadences = Vec::new();
    for stage in Stage::ALL.into_iter().filter(|stage| stages.is_empty() || stages.contains(stage)) {
        match Cadence::of(stage, &pipeline.settings.schedule)? {
            Some(cadence) => cadences.push((stage, cadence)),
            None if stages.is_empty() => {}
            None => refuse!("the stage `{stage}` was asked for, and schedule.{stage} is off"),
        }
    }
    if pipeline.settings.sampler.sleep {
        refuse!("with sampler.sleep, sampling and training take turns on one GPU; use `run`");
    }
    let mut journal = Journal::open(store, &pipeline.name)?;
    journal.refuse_if_imported()?;
    let scheduled = Vec::from_iter(cadences.iter().map(|(stage, _)| *stage));
    let samplers = scheduled.iter().filter(|stage| matches!(stage, Stage::Rollout | Stage::Eval)).count();
    let shared = Arc::new(Shared { samplers, ..Shared::default() });
    let open = || Ok(Run::open(read()?, store.clone(), stop.clone(), progress)?.scheduled(shared.clone()));
    let limits = pipeline.settings.limits();

    // The trainer may finish one more step after an early stop, and so make new work for `eval`.
    loop {
        run_threads(&open, &cadences, stop, || {
            journal.refresh().is_ok() && needs_none_of(&scheduled, &journal, limits)
        })?;
        journal.refresh()?;
        if stop.is_due() || needs_none_of(&scheduled, &journal, limits) {
            break;
        }
    }
    if scheduled.contains(&Stage::Diagnose) {
        trackers::update(&pipeline.settings, &journal, progress);
    }
    journal.pass_gates()
}

/// Repeats every stage until one fails for good, it is time to stop, or `is_finished`, which is asked each second.
fn run_threads<'a>(
    open: &(dyn Fn() -> Result<Run<'a>> + Sync),
    cadences: &[(Stage, Cadence)],
    stop: &Stop,
    mut is_finished: impl FnMut() -> bool,
) -> Result<()> {
    let is_over = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(cadences.iter().map(|(stage, cadence)| {
            scope.spawn(move || {
                let outcome = open().and_then(|mut run| repeat(&mut run, *stage, cadence, is_over));
                stop.flag.fetch_or(outcome.is_err(), Ordering::SeqCst);
                outcome
            })
        }));
        // A stage whose next call is hours away must not keep a finished run's process alive.
        let mut asked_at = Instant::now();
        stop.wait_until(|| {
            let has_panicked = threads.iter().any(|thread| thread.is_finished());
            if has_panicked || asked_at.elapsed() < Duration::from_secs(1) {
                return has_panicked;
            }
            asked_at = Instant::now();
            is_finished()
        });
        is_over.store(true, Ordering::SeqCst);
        let outcomes =
            threads.into_iter().map(|thread| thread.join().unwrap_or_else(|_| Err(anyhow!("a stage crashed"))));
        // Every thread is joined before the first failure is returned.
        Vec::from_iter(outcomes).into_iter().collect()
    })
}

/// A worker that only samples must notice a gate too, or it would hold its model while nothing trains.
fn needs_none_of(stages: &[Stage], journal: &Journal, limits: Limits) -> bool {
    !journal.open_gates().is_empty() || stages.iter().all(|&stage| journal.is_done_with(stage, limits))
}

fn repeat(run: &mut Run<'_>, stage: Stage, cadence: &Cadence, is_over: &AtomicBool) -> Result<()> {
    let is_over = || is_over.load(Ordering::SeqCst);
    let mut last_took = None;
    let mut failures = 0;
    let mut has_succeeded = false;
    loop {
        let next = cadence.next(Local::now(), last_took)?.max(Local::now() + backoff(failures));
        if !run.context.stop.wait_until(|| is_over() || Local::now() >= next) || is_over() {
            return Ok(());
        }
        let started = Instant::now();
        let outcome = run.stage(stage);
        last_took = Some(started.elapsed());
        let Err(error) = outcome else {
            failures = 0;
            has_succeeded = true;
            continue;
        };
        // Only `prepare` reads files again, and it may have met one that was being written.
        let is_bad_for_good = error.is::<BadInput>() && !(stage == Stage::Prepare && has_succeeded);
        if is_bad_for_good || error.is::<Mismatch>() || error.is::<DeviceFailed>() || error.is::<Gated>() {
            return Err(error.context(stage));
        }
        failures += 1;
        let rest = humantime::format_duration(backoff(failures));
        run.context.progress.note(&format!("{stage} failed, and rests for at least {rest}: {error:#}"));
    }
}
