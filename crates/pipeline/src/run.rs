//! One run of a pipeline on a store: its stages, alone or in a loop.

use anyhow::Result;
use rollbook_core::Progress;
use rollbook_journal::{Ledger, Stage, Status};
use rollbook_settings::Settings;
use rollbook_store::Store;

use crate::file::Pipeline;
use crate::resources::Resources;
use crate::stages::Turns;
use crate::stop::Stop;

/// A pipeline, bound to its store.
pub struct Run<'a> {
    pub(crate) pipeline: Pipeline,
    pub(crate) store: Store,
    pub(crate) ledger: Ledger,
    pub(crate) resources: Resources,
    pub(crate) turns: Turns,
    pub(crate) stop: Stop,
    pub(crate) progress: &'a dyn Progress,
}

impl<'a> Run<'a> {
    /// Reads the run's log, which is empty for a new one.
    pub fn open(pipeline: Pipeline, store: Store, stop: Stop, progress: &'a dyn Progress) -> Result<Self> {
        let ledger = Ledger::open(&store, &pipeline.name)?;
        ledger.refuse_if_imported()?;
        Ok(Self { pipeline, store, ledger, resources: Resources::default(), turns: Turns::default(), stop, progress })
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.pipeline.settings
    }

    /// Does a stage's pending work. Returns false if there was none, or if it must wait for another stage.
    pub fn stage(&mut self, stage: Stage) -> Result<bool> {
        self.as_stage(stage, |run| match stage {
            Stage::Prepare => run.prepare(),
            Stage::Sft => run.sft(),
            Stage::Rollout => run.rollout(run.settings().train.max_steps_off_policy),
            Stage::Score => run.score(),
            Stage::Advantage => run.advantage(),
            Stage::Train => run.train(),
            Stage::Eval => run.eval(),
            Stage::Diagnose => run.diagnose(),
        })
    }

    /// Does `work` on an up-to-date log, and leaves word of its failure for `status`.
    pub(crate) fn as_stage(&mut self, stage: Stage, work: impl FnOnce(&mut Self) -> Result<bool>) -> Result<bool> {
        self.ledger.catch_up()?;
        let is_prepared = self.ledger.pins().is_some();
        if self.stop.is_due() || !is_prepared && stage != Stage::Prepare {
            return Ok(false);
        }
        let outcome =
            self.setting_pins().iter().try_for_each(|(name, now)| self.check_pin(name, now)).and_then(|()| work(self));
        if let Some(error) = outcome.as_ref().err().filter(|_| is_prepared) {
            self.ledger.log().record_failure(&stage.to_string(), format!("{error:#}"));
        } else if stage == Stage::Prepare {
            self.ledger.log().forget_failure(&stage.to_string());
        }
        outcome
    }

    /// Calls the stages in turn, from wherever the store stands, until training is over or it is time to stop.
    pub fn run(&mut self) -> Result<()> {
        let limits = self.settings().limits();
        if self.stage(Stage::Prepare)? && self.ledger.trained_steps() == self.ledger.inherited_steps() {
            self.warn_cheaply()?;
        }
        for stage in [Stage::Eval, Stage::Sft, Stage::Eval, Stage::Diagnose] {
            self.stage(stage)?;
        }
        while !self.ledger.is_trained(limits) && !self.stop.is_due() {
            self.progress.advance("RL steps", self.ledger.trained_steps() as u64, limits.steps as u64);
            self.step()?;
            self.stage(Stage::Eval)?;
            self.stage(Stage::Diagnose)?;
        }
        self.progress.advance("RL steps", 1, 1);
        self.send_to_mlflow();
        self.pass_gates()
    }

    pub(crate) fn step(&mut self) -> Result<()> {
        self.as_stage(Stage::Train, |run| run.check_reward().and_then(|()| run.pass_gates()).map(|()| false))?;
        // On one machine, sampling ahead of the trainer would gain nothing and add staleness.
        self.as_stage(Stage::Rollout, |run| run.rollout(0))?;
        [Stage::Score, Stage::Advantage, Stage::Train].into_iter().try_for_each(|stage| self.stage(stage).map(drop))
    }

    /// Where the run stands; `None` before `prepare`.
    pub fn status(&mut self) -> Result<Option<Status>> {
        self.ledger.refresh()?;
        let scripts = &self.pipeline.scripts;
        let expected = rollbook_journal::Expected {
            limits: self.settings().limits(),
            reward_key: scripts.reward.key(),
            advantage_key: scripts.advantage_key(),
        };
        self.ledger.pins().map(|_| Status::new(&self.ledger, Some(&expected))).transpose()
    }
}
