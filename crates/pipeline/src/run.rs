//! One run of a pipeline on a store. It owns what stages work with, and hands each stage only what that may touch.

use std::sync::Arc;

use anyhow::Result;
use rollbook_audit::{Finding, send_to_mlflow};
use rollbook_core::{Progress, Split};
use rollbook_journal::{Expected, Journal, PolicyId, Stage, Status, Success};
use rollbook_store::Store;

use crate::context::{Context, Shared};
use crate::file::Pipeline;
use crate::learner::LazyLearner;
use crate::stages::{advantage, diagnose, eval, prepare, rollout, score, sft, train};
use crate::stop::Stop;
use crate::worker::Worker;
use crate::{check, pins};

/// A pipeline, bound to its store.
pub struct Run<'a> {
    pub(crate) context: Context<'a>,
    pub(crate) journal: Journal,
    pub(crate) learner: LazyLearner,
    worker: Worker,
}

impl<'a> Run<'a> {
    /// Reads the run's log, which is empty for a new one.
    pub fn open(pipeline: Pipeline, store: Store, stop: Stop, progress: &'a dyn Progress) -> Result<Self> {
        let journal = Journal::open(&store, &pipeline.name)?;
        journal.refuse_if_imported()?;
        let worker = Worker::new(&pipeline.settings)?;
        let context = Context::new(pipeline, stop, progress);
        Ok(Self { context, journal, learner: LazyLearner::default(), worker })
    }

    /// Makes this one of several runs that `schedule` calls again and again, side by side.
    pub(crate) fn scheduled(mut self, shared: Arc<Shared>) -> Self {
        self.context.shared = shared;
        self.worker.claims.is_patient = true;
        self
    }

    /// Calls the stages in turn, from wherever the store stands, until training is over or it is time to stop.
    pub fn run(&mut self) -> Result<()> {
        let limits = self.context.settings().limits();
        let progress = self.context.progress;
        if self.stage(Stage::Prepare)? && self.journal.trained_steps() == self.journal.inherited_steps() {
            check::warn_cheaply(&self.context, &self.journal)?;
        }
        self.stages(&[Stage::Eval, Stage::Sft, Stage::Eval, Stage::Diagnose])?;
        while !self.journal.is_trained(limits) && !self.context.stop.is_due() {
            progress.advance("RL steps", self.journal.trained_steps() as u64, limits.steps as u64);
            self.rl_step()?;
            self.stages(&[Stage::Eval, Stage::Diagnose])?;
        }
        progress.advance("RL steps", 1, 1);
        send_to_mlflow(&self.context.settings().mlflow, &self.journal, progress);
        self.pass_gates()
    }

    /// Samples groups of rollouts, scores them, compares the scores within each group, and updates the policy.
    pub(crate) fn rl_step(&mut self) -> Result<()> {
        // Nothing is sampled for a step that a changed reward or an open gate would keep from being trained.
        self.as_stage(Stage::Train, |run| {
            train::check_may_train(&run.context.scripts().reward, &run.journal)?;
            Ok(false)
        })?;
        // On one machine, sampling ahead of the trainer would gain nothing and add staleness.
        self.as_stage(Stage::Rollout, |Self { context, journal, learner, worker }| {
            rollout::rollout(context, journal, learner, worker, 0)
        })?;
        self.stages(&[Stage::Score, Stage::Advantage, Stage::Train])
    }

    /// Does a stage's pending work. Returns false if there was none, or if it must wait for another stage.
    pub fn stage(&mut self, stage: Stage) -> Result<bool> {
        self.as_stage(stage, |Self { context, journal, learner, worker }| {
            let scripts = context.scripts();
            let max_steps_ahead = context.settings().train.max_steps_off_policy;
            match stage {
                Stage::Prepare => prepare::prepare(context, journal),
                Stage::Sft => sft::sft(context, journal, learner),
                Stage::Rollout => rollout::rollout(context, journal, learner, worker, max_steps_ahead),
                Stage::Score => score::score(&scripts.reward, journal, &context.stop, context.progress),
                Stage::Advantage => advantage::advantage(&scripts.reward, &scripts.method, journal, context.progress),
                Stage::Train => train::train(context, journal, learner),
                Stage::Eval => eval::eval(context, journal, learner, worker),
                Stage::Diagnose => diagnose::diagnose(&context.pipeline, journal, context.progress),
            }
        })
    }

    fn stages(&mut self, stages: &[Stage]) -> Result<()> {
        stages.iter().try_for_each(|&stage| self.stage(stage).map(drop))
    }

    /// Does `work` on an up-to-date journal, and leaves word of its failure for `status`.
    fn as_stage(&mut self, stage: Stage, work: impl FnOnce(&mut Self) -> Result<bool>) -> Result<bool> {
        self.journal.catch_up()?;
        let is_prepared = self.journal.is_prepared();
        if self.context.stop.is_due() || !is_prepared && stage != Stage::Prepare {
            return Ok(false);
        }
        let _span = tracing::debug_span!("stage", %stage, run = self.journal.run()).entered();
        let outcome = match self.journal.check_pins(&pins::of_settings(&self.context.pipeline)) {
            Ok(()) => work(self),
            Err(changed) => Err(changed),
        };
        match &outcome {
            Err(error) if is_prepared => self.journal.log().record_failure(&stage.to_string(), format!("{error:#}")),
            _ if stage == Stage::Prepare => self.journal.log().forget_failure(&stage.to_string()),
            _ => {}
        }
        outcome
    }

    /// Evaluates one policy of the run on both held-out splits, due or not. `place` is a step, `best`, `sft` or `base`.
    pub fn eval_policy(&mut self, place: &str) -> Result<bool> {
        self.as_stage(Stage::Eval, |Self { context, journal, learner, worker }| {
            eval::eval_policy(context, journal, learner, worker, place)
        })
    }

    /// Diagnoses whether or not that is due, and gives the findings. [`Self::pass_gates`] says whether one pauses training.
    pub fn diagnose_now(&mut self) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        self.as_stage(Stage::Diagnose, |Self { context, journal, .. }| {
            findings = diagnose::find_and_store(&context.pipeline, journal, context.progress)?;
            Ok(true)
        })?;
        send_to_mlflow(&self.context.settings().mlflow, &self.journal, self.context.progress);
        Ok(findings)
    }

    /// Prepares the run, warms it up and evaluates it, all of which `run` then reuses, and gives the result of every check.
    pub fn check(&mut self) -> Result<Vec<Finding>> {
        self.stages(&[Stage::Prepare, Stage::Eval, Stage::Sft, Stage::Eval])?;
        let store = self.journal.store().clone();
        let context = &self.context;
        let evaluate_base = |pipeline| -> Result<Option<Success>> {
            let mut run = Run::open(pipeline, store.clone(), context.stop.clone(), context.progress)?;
            run.stages(&[Stage::Prepare, Stage::Eval])?;
            Ok(run.journal.success(PolicyId::BASE, Split::Val))
        };
        check::check(context, &mut self.journal, &evaluate_base)
    }

    /// Lets training continue under the pipeline's reward, if that has changed.
    pub fn accept_reward(&mut self) -> Result<()> {
        train::accept_reward(&self.context.scripts().reward, &mut self.journal)
    }

    /// Fails with [`rollbook_core::Gated`] if a gate is open.
    pub fn pass_gates(&self) -> Result<()> {
        self.journal.pass_gates()
    }

    /// Closes a gate for the rest of the run.
    pub fn acknowledge(&mut self, rule: &str) -> Result<()> {
        self.journal.acknowledge(rule)
    }

    /// Says where the run stands. It is `None` before `prepare`.
    pub fn status(&mut self) -> Result<Option<Status>> {
        self.journal.refresh()?;
        let scripts = self.context.scripts();
        let expected = Expected {
            limits: self.context.settings().limits(),
            reward_key: scripts.reward.key(),
            advantage_key: scripts.advantage_key(),
        };
        self.journal.is_prepared().then(|| Status::new(&self.journal, Some(&expected))).transpose()
    }
}
