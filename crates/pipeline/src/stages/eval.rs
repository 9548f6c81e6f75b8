//! `eval`: success on held-out tasks. The validation split chooses the best policy; the test split only reports.

use anyhow::Result;
use rollbook_core::{Sampling, Split, Task, refuse};
use rollbook_journal::{Event, Lot, PolicyChoice, Round, Stage, Success};
use rollbook_query::Snapshot;
use rollbook_store::rows::{RolloutRow, TaskRow};

use super::diagnose::breakdown;
use super::rollout::Plan;
use super::score::score;
use super::update_metrics::{of_components, of_turns, value};
use crate::run::Run;
use crate::scripts::SUCCESS_METRICS;

impl Run<'_> {
    pub(crate) fn eval(&mut self) -> Result<bool> {
        let mut has_worked = false;
        while let Some(&round) =
            self.ledger.due_rounds(self.settings().limits()).first().filter(|_| !self.stop.is_due())
        {
            self.evaluate(round)?;
            has_worked = true;
        }
        Ok(has_worked)
    }

    /// Evaluates one policy of the run on both held-out splits, due or not. `place` is a step, `best`, `sft` or `base`.
    pub fn eval_policy(&mut self, place: &str) -> Result<bool> {
        self.as_stage(Stage::Eval, |run| {
            let own = place.strip_prefix(run.ledger.run()).and_then(|rest| rest.strip_prefix(['@', '/']));
            let (.., point) = PolicyChoice { run: run.ledger.run(), place: own.unwrap_or(place) }.find(&run.store)?;
            let mut splits = vec![Split::Val, Split::Test];
            splits.retain(|&split| run.ledger.success(point, split).is_none());
            splits.iter().try_for_each(|&split| run.evaluate(Round { point, split }))?;
            Ok(!splits.is_empty())
        })
    }

    /// Appended tasks are left out, or a later policy could be the best only because its tasks were easier.
    fn held_out_tasks(&self, split: Split) -> Result<Vec<Task>> {
        let rows: Vec<TaskRow> = self.store.rows(&self.ledger.files(|event| matches!(event, Event::Prepare { .. })))?;
        Ok(rows.iter().filter(|row| row.split == Some(split)).map(TaskRow::task).collect())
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
            tasks: self.held_out_tasks(round.split)?,
            group_size: eval.group_size,
            sampling,
        };
        self.check_comparable(sampling)?;
        let started = std::time::Instant::now();
        self.sample(&plan)?;
        if !self.ledger.is_sampled(round) {
            return Ok(());
        }
        let scripts = &self.pipeline.scripts;
        for reward in [&scripts.evaluation, &scripts.reward] {
            score(&mut self.ledger, Lot::Round(round), reward, self.progress)?;
        }
        let keys = [scripts.evaluation.key(), scripts.reward.key()];
        let files = self.ledger.lot_files(Lot::Round(round), |key| keys.iter().any(|own| own == key));
        let snapshot = Snapshot::for_stage(&self.store, files);
        let mut metrics = snapshot.metrics(&scripts.held_out_metrics, &SUCCESS_METRICS)?;
        let more = breakdown(&snapshot)?.into_iter().map(|(_, name, value)| (name, value));
        let more = of_turns(&snapshot)?.into_iter().chain(of_components(&snapshot)?).chain(more);
        metrics.extend(Vec::from_iter(more.filter(|(name, _)| value(&metrics, name).is_none())));
        let [Some(rate), Some(low), Some(high)] = SUCCESS_METRICS.map(|name| value(&metrics, name)) else {
            refuse!("{round} has no success rate: {} scored none of its rollouts", scripts.evaluation.place);
        };
        let tasks = value(&metrics, "num_tasks").map_or(plan.tasks.len(), |count| count as usize);
        let success = Success { rate, low, high, tasks };
        let timing = (round.split == Split::Val).then(|| ("timing_s/eval".to_owned(), started.elapsed().as_secs_f64()));
        let mut draft = Event::Eval { round, success }.draft(None)?;
        draft.add_rows(&self.metric_rows(
            round.point,
            metrics.into_iter().map(|(name, value)| (format!("{}/{name}", round.split), value)).chain(timing),
        ))?;
        if self.ledger.commit(&draft)? {
            self.progress
                .note(&format!("eval: {} succeeds on {success} of {tasks} {} tasks", round.point, round.split));
        }
        Ok(())
    }
}
