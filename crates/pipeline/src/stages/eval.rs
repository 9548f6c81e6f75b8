//! `eval`: success on held-out tasks. The validation split chooses the best policy; the test split only reports.

use anyhow::Result;
use rollbook_core::{Phase, Sampling, Split, refuse};
use rollbook_query::Snapshot;
use rollbook_store::rows::RolloutRow;

use super::rollout::Plan;
use super::score::score;
use super::update_metrics::value;
use crate::event::{Event, Success};
use crate::round::{Lot, Round};
use crate::run::Run;
use crate::scripts::SUCCESS_METRICS;

impl Run<'_> {
    pub(crate) fn eval(&mut self) -> Result<bool> {
        let mut has_worked = false;
        while let Some(round) =
            self.due().into_iter().find(|round| self.ledger.success(round.point, round.split).is_none())
        {
            self.evaluate(round)?;
            has_worked = true;
        }
        Ok(has_worked)
    }

    /// The rounds that should have been evaluated by now. The best policy's test comes last, so that
    /// every candidate has been validated before it is chosen.
    fn due(&self) -> Vec<Round> {
        let (policies, trained, every) =
            (self.ledger.policies(), self.ledger.trained_steps(), self.settings().eval.every);
        let is_finished = trained >= self.settings().train.steps && !self.ledger.awaits_warm_up();
        let round = |split| move |point| Round { point, split };

        let before_rl = policies.iter().filter(|&point| point.phase != Phase::Rl || Some(point) == policies.first());
        let mut rounds: Vec<_> =
            before_rl.flat_map(|&point| [Split::Val, Split::Test].map(|split| Round { point, split })).collect();
        let steps = (every..=trained).step_by(every).chain(is_finished.then_some(trained));
        rounds.extend(steps.filter_map(|step| self.ledger.policy_after(step)).map(round(Split::Val)));
        rounds.extend(self.ledger.best_policy().filter(|_| is_finished).map(round(Split::Test)));
        rounds
    }

    /// Every policy is sampled as the first was, or a lower temperature would pass for learning.
    fn check_comparable(&self, now: Sampling) -> Result<()> {
        let Some(&point) = self.ledger.policies().first() else { return Ok(()) };
        let first = self.ledger.lot_files(Lot::Round(Round { point, split: Split::Val }), |_| false);
        let Some(row) = self.store.rows::<RolloutRow>(&first)?.pop() else { return Ok(()) };
        let (Some(temperature), Some(top_p), Some(top_k)) = (row.temperature, row.top_p, row.top_k) else {
            return Ok(());
        };
        if now != (Sampling { temperature, top_p, top_k }) {
            refuse!(
                "the run's policies have been evaluated with eval.temperature = {temperature}, eval.top_p = {top_p} and eval.top_k = {top_k}; set those, so that they stay comparable"
            );
        }
        Ok(())
    }

    fn evaluate(&mut self, round: Round) -> Result<()> {
        let (eval, rollout) = (&self.settings().eval, &self.settings().rollout);
        let sampling = Sampling {
            temperature: eval.temperature.unwrap_or(rollout.temperature),
            top_p: eval.top_p.unwrap_or(rollout.top_p),
            top_k: eval.top_k.unwrap_or(rollout.top_k),
        };
        let plan = Plan {
            round,
            policy: round.point,
            tasks: self.tasks_in(round.split)?,
            group_size: eval.group_size,
            sampling,
        };
        self.check_comparable(sampling)?;
        self.sample(&plan)?;
        let scripts = &self.pipeline.scripts;
        for reward in [&scripts.evaluation, &scripts.reward] {
            score(&mut self.ledger, Lot::Round(round), reward, self.progress)?;
        }
        let keys = [scripts.evaluation.key(), scripts.reward.key()];
        let files = self.ledger.lot_files(Lot::Round(round), |key| keys.iter().any(|own| own == key));
        let metrics = Snapshot::for_stage(&self.store, files).metrics(&scripts.held_out_metrics, &SUCCESS_METRICS)?;
        let [Some(rate), Some(low), Some(high)] = SUCCESS_METRICS.map(|name| value(&metrics, name)) else {
            refuse!("{round} has no success rate: {} scored none of its rollouts", scripts.evaluation.place);
        };
        let tasks = value(&metrics, "num_tasks").map_or(plan.tasks.len(), |count| count as usize);
        let success = Success { rate, low, high, tasks };
        let mut draft = Event::Eval { round, success }.draft(None)?;
        draft.add_rows(&self.metric_rows(
            round.point,
            metrics.into_iter().map(|(name, value)| (format!("{}/{name}", round.split), value)),
        ))?;
        if self.ledger.commit(&draft)? {
            self.progress
                .note(&format!("eval: {} succeeds on {success} of {tasks} {} tasks", round.point, round.split));
        }
        Ok(())
    }
}
