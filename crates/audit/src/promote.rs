//! `promote`: records that a policy is fit to ship.

use std::time::SystemTime;

use anyhow::Result;
use rollbook_core::{Split, refuse};
use rollbook_journal::{Event, FoundPolicy, Journal, PolicyChoice};
use rollbook_store::Store;
use rollbook_store::rows::PromotionRow;

/// `choice` is `RUN@STEP`, or a run for its best policy. Returns the policy's version.
pub fn promote(store: &Store, choice: &str) -> Result<String> {
    let FoundPolicy { journal: named, policy, .. } = PolicyChoice::parse(choice).or_best().find(store)?;
    let mut maker = Journal::find(store, named.maker(policy).run())?;
    let version = named.version(policy);
    // Whatever an ancestor learned before the fork is in this policy too.
    let mut last = policy.step;
    for journal in maker.lineage() {
        journal.pass_gates_up_to(last)?;
        if last > journal.inherited_steps() && journal.examined_step() < Some(last.min(journal.trained_steps())) {
            refuse!(
                "the run `{}` has not been diagnosed up to step {last}, so no gate could have opened; run `rollbook diagnose` on its pipeline first",
                journal.run()
            );
        }
        last = last_inherited_step(journal);
    }
    let val_success = maker.success(policy, Split::Val).map(|success| success.rate);
    let test_success = maker.success(policy, Split::Test).map(|success| success.rate);
    let promoted_at = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let mut draft = Event::Promote { policy }.draft()?;
    draft.add_rows(&[PromotionRow {
        run_id: maker.run().to_owned(),
        policy_version: version.clone(),
        promoted_at,
        val_success,
        test_success,
    }])?;
    maker.commit(&draft).map(|_| version)
}

/// Under the same reward, the rollouts that a fork reused taught it what they taught its parent.
fn last_inherited_step(fork: &Journal) -> usize {
    let Some((origin, parent)) = fork.origin().zip(fork.parent()) else { return 0 };
    let reward = fork.reward_of(origin.step + 1);
    let is_same = |step: &usize| parent.reward_of(*step).or(parent.reward_in_force()) == reward;
    origin.reused_steps.iter().copied().filter(is_same).fold(origin.step, usize::max)
}
