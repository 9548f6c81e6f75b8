//! One run of a pipeline on a store: its stages, alone or in a loop.

use std::path::Path;

use anyhow::Result;
use rollbook_store::Store;

use crate::file::Pipeline;
use crate::ledger::Ledger;
use crate::progress::Progress;
use crate::resources::Resources;
use crate::settings::Settings;
use crate::status::Status;

/// A part of the loop that can be run alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Stores the tasks and demonstrations, and pins the model.
    Prepare,
    /// Warms the model up on the demonstrations.
    Sft,
    /// Samples the next RL step.
    Rollout,
    /// Scores sampled steps.
    Score,
    /// Computes the advantages of scored steps.
    Advantage,
    /// Trains on steps that have advantages.
    Train,
    /// Evaluates the policies that are due.
    Eval,
}

/// A pipeline, bound to its store.
pub struct Run<'a> {
    pub(crate) pipeline: Pipeline,
    pub(crate) store: Store,
    pub(crate) ledger: Ledger,
    pub(crate) resources: Resources,
    pub(crate) progress: &'a dyn Progress,
}

impl<'a> Run<'a> {
    /// Opens the store at `location`, creating it if need be.
    pub fn open(pipeline: Pipeline, location: &Path, progress: &'a dyn Progress) -> Result<Self> {
        let store = Store::create(location)?;
        let ledger = Ledger::open(&store, &pipeline.name)?;
        ledger.refuse_if_imported()?;
        Ok(Self { pipeline, store, ledger, resources: Resources::default(), progress })
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.pipeline.settings
    }

    /// Does a stage's pending work. Returns false if there was none, or if it must wait for another stage.
    pub fn stage(&mut self, stage: Stage) -> Result<bool> {
        self.ledger.catch_up()?;
        self.setting_pins().iter().try_for_each(|(name, now)| self.check_pin(name, now))?;
        match stage {
            Stage::Prepare => self.prepare(),
            _ if self.ledger.pins().is_none() => Ok(false),
            Stage::Sft => self.sft(),
            Stage::Rollout => self.rollout(self.settings().train.max_steps_off_policy),
            Stage::Score => self.score(),
            Stage::Advantage => self.advantage(),
            Stage::Train => self.train(),
            Stage::Eval => self.eval(),
        }
    }

    /// Calls the stages in turn, up to `train.steps`, from wherever the store stands.
    pub fn run(&mut self) -> Result<()> {
        let steps = self.settings().train.steps;
        for stage in [Stage::Prepare, Stage::Eval, Stage::Sft, Stage::Eval] {
            self.stage(stage)?;
        }
        while self.ledger.trained_steps() < steps {
            let trained = self.ledger.trained_steps();
            self.progress.advance("RL steps", trained as u64, steps as u64);
            self.step()?;
            self.stage(Stage::Eval)?;
        }
        self.progress.advance("RL steps", steps as u64, steps as u64);
        Ok(())
    }

    pub(crate) fn step(&mut self) -> Result<()> {
        self.check_reward()?;
        // On one machine, sampling ahead of the trainer would gain nothing and add staleness.
        self.rollout(0)?;
        [Stage::Score, Stage::Advantage, Stage::Train].into_iter().try_for_each(|stage| self.stage(stage).map(drop))
    }

    /// Where the run stands; `None` before `prepare`.
    pub fn status(&self) -> Option<Status> {
        self.ledger.pins().map(|_| Status::new(&self.ledger, Some(&self.pipeline.scripts)))
    }
}
