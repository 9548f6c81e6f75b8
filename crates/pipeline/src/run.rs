//! One run of a pipeline on a store. It owns what stages work with, and hands each stage only what that may touch.

use std::sync::Arc;

use anyhow::Result;
use rollbook_audit::{Diagnosis, Finding};
use rollbook_core::{Damaged, Interrupted, Progress, Split};
use rollbook_journal::{Expected, Journal, Pin, PolicyChoice, PolicyId, Stage, Standing, Status, Success};
use rollbook_reward::{ScorerFailed, in_force};
use rollbook_store::Store;

use crate::context::{Context, Shared};
use crate::file::Pipeline;
use crate::learner::LazyLearner;
use crate::stages::{advantage, diagnose, eval, prepare, rollout, score, sft, train};
use crate::stop::Stop;
use crate::trackers;
use crate::worker::Worker;
use crate::{advice, check, line_ends, pins};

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
        let journal = Journal::open(&stop.applied_to(store), &pipeline.name)?;
        journal.refuse_if_imported()?;
        let mut pipeline = line_ends::as_begun(pipeline, &journal, progress)?;
        let from = pipeline.settings.from.policy.as_deref().filter(|_| !journal.is_prepared());
        let parent = from.and_then(|text| Journal::open(journal.store(), PolicyChoice::parse(text).run).ok());
        let scripts = &mut pipeline.scripts;
        in_force::adopt_versions(&mut scripts.reward, &mut scripts.evaluation, parent.as_ref().unwrap_or(&journal))?;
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
            self.as_stage(Stage::Prepare, |run| check::warn_cheaply(&run.context, &run.journal).map(|()| false))?;
        }
        let mut unscored = None;
        self.despite_scorer(&[Stage::Eval, Stage::Sft, Stage::Eval, Stage::Diagnose], &mut unscored)?;
        while !self.journal.is_trained(limits) && !self.context.stop.is_due() {
            progress.advance("RL steps", self.journal.trained_steps() as u64, limits.steps as u64);
            self.rl_step()?;
            self.despite_scorer(&[Stage::Eval, Stage::Diagnose], &mut unscored)?;
        }
        progress.advance("RL steps", 1, 1);
        trackers::update(self.context.settings(), &self.journal, progress);
        self.pass_gates()?;
        unscored.filter(|_| !self.journal.postponed_rounds().is_empty()).map_or(Ok(()), Err)
    }

    /// An evaluation whose scorer fails holds nothing up. Its error is kept in `unscored`, in case it never recovers.
    fn despite_scorer(&mut self, stages: &[Stage], unscored: &mut Option<anyhow::Error>) -> Result<()> {
        for &stage in stages {
            match self.stage(stage) {
                Err(error) if stage == Stage::Eval && error.is::<ScorerFailed>() => *unscored = Some(error),
                outcome => _ = outcome?,
            }
        }
        Ok(())
    }

    /// Samples groups of rollouts, scores them, compares the scores within each group, and updates the policy.
    pub(crate) fn rl_step(&mut self) -> Result<()> {
        // Nothing is sampled for a step that a changed reward or an open gate would keep from being trained.
        self.as_stage(Stage::Train, |run| {
            train::check_may_train(&run.context.scripts().reward, &run.journal)?;
            Ok(false)
        })?;
        self.worker.scores_ahead = self.context.settings().score.while_sampling;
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
    fn as_stage(&mut self, stage: Stage, mut work: impl FnMut(&mut Self) -> Result<bool>) -> Result<bool> {
        self.journal.catch_up()?;
        let is_prepared = self.journal.is_prepared();
        if self.context.stop.is_due() || !is_prepared && stage != Stage::Prepare {
            return Ok(false);
        }
        let _span = tracing::debug_span!("stage", %stage, run = self.journal.run()).entered();
        let mut outcome = self.check_unchanged().and_then(|()| work(self));
        // Most stages can do without an old file, once they know that it is lost.
        if outcome.as_ref().is_err_and(|error| error.is::<Damaged>()) && self.journal.find_lost()? {
            outcome = work(self);
        }
        self.learner.drop_sampler();
        let outcome = match outcome {
            Err(error) if error.is::<Interrupted>() => {
                self.context.progress.note(&format!("{stage}: {error:#}"));
                Ok(false)
            }
            outcome => outcome,
        };
        match &outcome {
            Err(error) if is_prepared => self.journal.log().record_failure(&stage.to_string(), format!("{error:#}")),
            _ if stage == Stage::Prepare => self.journal.log().forget_failure(&stage.to_string()),
            _ => {}
        }
        // The advice repeats the overrides, which may hold secrets, so it is not stored.
        outcome.map_err(|error| advice::added_to(error, &self.context.pipeline, &self.journal))
    }

    fn check_unchanged(&mut self) -> Result<()> {
        let scripts = self.context.scripts();
        in_force::accept_corrections(&scripts.reward, &scripts.evaluation, &mut self.journal, self.context.progress)?;
        self.journal.check_pins(&pins::of_settings(&self.context.pipeline))
    }

    /// Evaluates one policy of the run on both held-out splits, due or not. `place` is a step, `best`, `sft` or `base`.
    pub fn eval_policy(&mut self, place: &str) -> Result<bool> {
        self.as_stage(Stage::Eval, |Self { context, journal, learner, worker }| {
            eval::eval_policy(context, journal, learner, worker, place)
        })
    }

    /// Diagnoses whether or not that is due, and gives the findings. [`Self::pass_gates`] says whether one pauses training.
    pub fn diagnose_now(&mut self) -> Result<Vec<Finding>> {
        Ok(self.diagnosis_now()?.findings)
    }

    /// Does the same, and says what was checked too.
    #[doc(hidden)]
    pub fn diagnosis_now(&mut self) -> Result<Diagnosis> {
        let mut diagnosis = Diagnosis::default();
        self.as_stage(Stage::Diagnose, |Self { context, journal, .. }| {
            diagnosis = diagnose::find_and_store(&context.pipeline, journal, context.progress)?;
            Ok(true)
        })?;
        trackers::update(self.context.settings(), &self.journal, self.context.progress);
        Ok(diagnosis)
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
        self.check_may_accept()?;
        in_force::accept_reward(&self.context.scripts().reward, &mut self.journal, false)
    }

    /// Makes the pipeline's evaluation the run's, if it has changed. `eval` then scores every held-out rollout again.
    pub fn accept_evaluation(&mut self) -> Result<()> {
        self.check_may_accept()?;
        in_force::accept_evaluation(&self.context.scripts().evaluation, &mut self.journal, false)
    }

    /// A command that will be refused for another change must leave the run as it was.
    fn check_may_accept(&mut self) -> Result<()> {
        self.journal.catch_up()?;
        let mut pins = pins::of_settings(&self.context.pipeline);
        pins.remove(&Pin::Evaluation);
        self.journal.check_pins(&pins).map_err(|error| advice::added_to(error, &self.context.pipeline, &self.journal))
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
        Ok(self.standing()?.map(|standing| standing.status))
    }

    #[doc(hidden)]
    pub fn standing(&mut self) -> Result<Option<Standing>> {
        self.journal.refresh()?;
        let scripts = self.context.scripts();
        let expected = Expected {
            limits: self.context.settings().limits(),
            reward_key: scripts.reward.key(),
            advantage_key: scripts.advantage_key(),
        };
        self.journal.is_prepared().then(|| Standing::new(&self.journal, Some(&expected))).transpose()
    }
}
