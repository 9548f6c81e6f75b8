//! Looking at a long run's latest steps alone, so that a late step costs what an early one does.
//!
//! A screening stores no finding. It only decides when the whole run is diagnosed, so findings always rest on all steps.

use anyhow::Result;
use rollbook_journal::{Event, FindingSource, Journal, Limits};
use rollbook_store::rows::MetricRow;

use crate::behaviours;
use crate::diagnosis::{Diagnosis, Inquiry};
use crate::graded::graded_since;
use crate::stored::{add_metrics, stored_findings};

/// A run of at most this many steps is always diagnosed whole.
const SHORT_RUN: usize = 50;
/// A screening covers at least this many steps, and those since the last but one.
const MIN_STEPS: usize = 10;

/// Gives the last step up to `step` by which a run has grown by another quarter. Diagnosing it whole at each of those reads
/// every step five times in all, however long it grows.
fn last_milestone(step: usize) -> usize {
    let milestones = std::iter::successors(Some(SHORT_RUN), |step| Some(step + step.div_ceil(4)));
    milestones.take_while(|&milestone| milestone <= step).last().unwrap_or(step)
}

impl Inquiry<'_> {
    /// Whether a screening can stand in for the diagnosis that is due. A gate must see all steps, every time.
    pub fn may_screen(&self, journal: &Journal, limits: Limits) -> bool {
        let is_fresh = journal.diagnosed_step().is_some_and(|step| step >= last_milestone(journal.trained_steps()));
        let must_be_whole = self.settings.whole_run || !self.settings.gates.is_empty() || journal.is_trained(limits);
        is_fresh && !must_be_whole && !journal.is_diagnosis_outdated()
    }

    /// Runs the rules on the steps up to `step`, which is the last trained one, and commits that with their `metrics`.
    /// `examined` is the step after which those begin.
    pub fn screen(&self, journal: &mut Journal, examined: usize, step: usize, metrics: &[MetricRow]) -> Result<()> {
        let first_step = (step + 1).saturating_sub(MIN_STEPS.max(step.saturating_sub(examined) + self.settings.every));
        let graded = graded_since(journal, first_step.max(1))?.with_grades()?;
        let mut run = behaviours::run_of(&graded)?;
        // A judge would be paid for a new sample each time. A query that breaks is reported by the next diagnosis.
        self.own.iter().for_each(|own| _ = own.mark_if_free(&mut run, &graded));
        let found = Diagnosis::of(journal, graded, run, self.rules, self.settings)?.findings;
        let known = stored_findings(journal, FindingSource::Diagnose)?;
        let mut rules = Vec::from_iter(found.into_iter().map(|finding| finding.rule));
        rules.retain(|rule| known.iter().all(|finding| finding.rule != *rule));
        // What the whole run does not bear out is looked into ever less often.
        let is_alarming =
            rules.iter().any(|rule| (journal.screenings_with(rule, last_milestone(step)) + 1).is_power_of_two());
        let mut draft = Event::Screen { step, rules, is_alarming }.draft()?;
        add_metrics(&mut draft, metrics)?;
        journal.commit(&draft).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_run_is_its_own_milestone_and_a_long_one_is_read_five_times() {
        assert_eq!([10, 50, 62, 63, 78, 79].map(last_milestone), [10, 50, 50, 63, 63, 79]);
        let read: usize = (SHORT_RUN..=100_000).filter(|&step| last_milestone(step) == step).sum();
        assert!(read <= 5 * 100_000);
    }
}
