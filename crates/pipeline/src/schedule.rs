//! `schedule`: calls each stage on its own cadence, in a thread of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use chrono::Local;
use rollbook_core::{BadInput, DeviceFailed, Gated, Progress, refuse};
use rollbook_journal::Stage;
use rollbook_settings::{Cadence, backoff};
use rollbook_store::Store;

use crate::file::Pipeline;
use crate::resources::Shared;
use crate::run::Run;
use crate::stages::Mismatch;
use crate::stop::Stop;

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
    let (pipeline, mut cadences) = (read()?, Vec::new());
    for stage in Stage::ALL.into_iter().filter(|stage| stages.is_empty() || stages.contains(stage)) {
        match Cadence::of(stage, &pipeline.settings.schedule)? {
            None if !stages.is_empty() => refuse!("the stage `{stage}` was asked for, and schedule.{stage} is off"),
            cadence => cadences.extend(cadence.map(|cadence| (stage, cadence))),
        }
    }
    if pipeline.settings.sampler.sleep {
        refuse!("with sampler.sleep, sampling and training take turns on one GPU; use `run`");
    }
    let mut watched = Run::open(pipeline, store.clone(), stop.clone(), progress)?;
    let samplers = cadences.iter().filter(|(stage, _)| matches!(stage, Stage::Rollout | Stage::Eval)).count();
    let shared = &Arc::new(Shared::among_samplers(samplers));
    // The trainer may finish one more step after an early stop, and so make new work for `eval`.
    loop {
        until_done(read, &mut watched, &cadences, shared)?;
        watched.ledger.refresh()?;
        if stop.is_due() || watched.needs_none_of(&cadences) {
            if cadences.iter().any(|(stage, _)| *stage == Stage::Diagnose) {
                watched.send_to_mlflow();
            }
            return watched.pass_gates();
        }
    }
}

fn until_done(
    read: &(dyn Fn() -> Result<Pipeline> + Sync),
    watched: &mut Run<'_>,
    cadences: &[(Stage, Cadence)],
    shared: &Arc<Shared>,
) -> Result<()> {
    let (store, stop, progress, is_over) =
        (&watched.store.clone(), &watched.stop.clone(), watched.progress, &AtomicBool::new(false));
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(cadences.iter().map(|(stage, cadence)| {
            scope.spawn(move || {
                let outcome = read().and_then(|pipeline| {
                    let mut run = Run::open(pipeline, store.clone(), stop.clone(), progress)?;
                    (run.resources.shared, run.turns.is_patient) = (shared.clone(), true);
                    run.repeat(*stage, cadence, is_over)
                });
                stop.flag.fetch_or(outcome.is_err(), Ordering::SeqCst);
                outcome
            })
        }));
        // A stage whose next call is hours away must not keep a finished run's process alive.
        let mut looked = Instant::now();
        stop.wait_until(|| {
            let has_panicked = threads.iter().any(|thread| thread.is_finished());
            let is_time = looked.elapsed() >= Duration::from_secs(1);
            looked = if is_time { Instant::now() } else { looked };
            has_panicked || is_time && watched.ledger.refresh().is_ok() && watched.needs_none_of(cadences)
        });
        is_over.store(true, Ordering::SeqCst);
        let outcomes =
            threads.into_iter().map(|thread| thread.join().unwrap_or_else(|_| Err(anyhow!("a stage crashed"))));
        Vec::from_iter(outcomes).into_iter().collect()
    })
}

impl Run<'_> {
    /// A worker that only samples must notice a gate too, or it would hold its model while nothing trains.
    fn needs_none_of(&self, cadences: &[(Stage, Cadence)]) -> bool {
        !self.ledger.open_gates().is_empty() || cadences.iter().all(|(stage, _)| self.is_done_with(*stage))
    }

    fn is_done_with(&self, stage: Stage) -> bool {
        let limits = self.settings().limits();
        // A validation that is still to come can undo an early stop.
        let is_settled = stage != Stage::Eval && !self.ledger.has_stalled(limits);
        let is_diagnosed = stage != Stage::Diagnose || !self.ledger.is_due_for_diagnosis(limits);
        is_diagnosed && self.ledger.is_trained(limits) && (is_settled || self.ledger.due_rounds(limits).is_empty())
    }

    fn repeat(&mut self, stage: Stage, cadence: &Cadence, is_over: &AtomicBool) -> Result<()> {
        let (mut took, mut failures, mut has_succeeded) = (None, 0, false);
        loop {
            let next = cadence.next(Local::now(), took)?.max(Local::now() + backoff(failures));
            let is_over = || is_over.load(Ordering::SeqCst);
            if !self.stop.wait_until(|| is_over() || Local::now() >= next) || is_over() {
                return Ok(());
            }
            let (started, outcome) = (Instant::now(), self.stage(stage));
            took = Some(started.elapsed());
            let Err(error) = outcome else {
                (failures, has_succeeded) = (0, true);
                continue;
            };
            // Only `prepare` reads files again, and it may have met one that was being written.
            if error.is::<Mismatch>()
                || error.is::<DeviceFailed>()
                || error.is::<Gated>()
                || error.is::<BadInput>() && !(stage == Stage::Prepare && has_succeeded)
            {
                return Err(error.context(stage));
            }
            failures += 1;
            let rest = humantime::format_duration(backoff(failures));
            self.progress.note(&format!("{stage} failed, and rests for at least {rest}: {error:#}"));
        }
    }
}
