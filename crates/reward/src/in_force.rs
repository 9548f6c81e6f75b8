//! The reward and the evaluation that a run is under, and replacing them.

use anyhow::Result;
use rollbook_core::{Damaged, Progress};
use rollbook_journal::{Event, Journal, version_of};
use rollbook_store::rows::RewardVersionRow;

use crate::reward::Reward;

/// Reads the versions of a run and its ancestors, with those in force first. Damage is left for a stage to report.
fn stored_versions(journal: &Journal) -> Result<Vec<RewardVersionRow>> {
    let mut stored = Vec::new();
    for run in journal.lineage() {
        stored.extend(run.reward_versions().or_else(|error| error.downcast::<Damaged>().map(|_| Vec::new()))?);
    }
    let in_force = [journal.reward_in_force(), journal.own_evaluation()].map(|label| label.map(version_of));
    stored.sort_by_key(|row| !in_force.contains(&Some(&row.reward_version)));
    Ok(stored)
}

/// Gives a reward and an evaluation the versions under which a run knows them. `known_to` is that run, or before a
/// fork's first commit, its parent.
pub fn adopt_versions(reward: &mut Reward, evaluation: &mut Reward, known_to: &Journal) -> Result<()> {
    let mut stored = stored_versions(known_to)?;
    // An evaluation is pinned before its text is stored.
    let pinned = known_to.own_evaluation().map(|label| version_of(label).to_owned());
    stored.extend(pinned.map(|reward_version| RewardVersionRow { reward_version, ..evaluation.definition("", &[]) }));
    reward.adopt_version(&stored);
    evaluation.adopt_version(&stored);
    Ok(())
}

/// Gives the label of the reward in force, if `reward` is another.
pub fn replaced_reward<'j>(reward: &Reward, journal: &'j Journal) -> Option<&'j str> {
    journal.reward_in_force().filter(|label| version_of(label) != reward.version)
}

fn replaced_evaluation<'j>(evaluation: &Reward, journal: &'j Journal) -> Option<&'j str> {
    journal.own_evaluation().filter(|label| *label != evaluation.label())
}

pub fn accept_reward(reward: &Reward, journal: &mut Journal, is_correction: bool) -> Result<()> {
    while replaced_reward(reward, journal).is_some() {
        let event = Event::AcceptReward { number: journal.events().len(), reward: reward.label(), is_correction };
        journal.commit(&event.draft()?)?;
    }
    Ok(())
}

pub fn accept_evaluation(evaluation: &Reward, journal: &mut Journal, is_correction: bool) -> Result<()> {
    while replaced_evaluation(evaluation, journal).is_some() {
        evaluation.check(journal.store())?;
        let number = journal.replaced_evaluations() + 1;
        journal.commit(&Event::AcceptEvaluation { number, evaluation: evaluation.label(), is_correction }.draft()?)?;
    }
    Ok(())
}

/// A version also changes when rollbook corrects a function that it calls. The user has nothing to decide then.
pub fn accept_corrections(
    reward: &Reward,
    evaluation: &Reward,
    journal: &mut Journal,
    progress: &dyn Progress,
) -> Result<()> {
    let is_corrected = |now: &Reward, then: Option<&str>, journal: &Journal| -> Result<bool> {
        let Some(then) = then.filter(|then| version_of(then) != now.version) else { return Ok(false) };
        let is_corrected = now.has_source_of(version_of(then), &stored_versions(journal)?);
        if is_corrected {
            progress.note(&format!(
                "rollbook has corrected a function that {then} uses, so the run goes on under {}",
                now.label()
            ));
        }
        Ok(is_corrected)
    };
    if is_corrected(reward, journal.reward_in_force(), journal)? {
        accept_reward(reward, journal, true)?;
    }
    if is_corrected(evaluation, journal.own_evaluation(), journal)? {
        accept_evaluation(evaluation, journal, true)?;
    }
    Ok(())
}
