//! `promote`: records that a policy is fit to ship.

use std::time::SystemTime;

use anyhow::Result;
use rollbook_core::{Phase, Split, refuse};
use rollbook_store::Store;
use rollbook_store::rows::PromotionRow;

use crate::event::Event;
use crate::ledger::Ledger;
use crate::policy::PolicyChoice;

/// `choice` is `RUN@STEP`, or a run for its best policy. Returns the policy's version.
pub fn promote(store: &Store, choice: &str) -> Result<String> {
    let (named, _, policy) = PolicyChoice::parse(choice).or_best().find(store)?;
    let (mut maker, version) = (Ledger::find(store, named.maker(policy).run())?, named.version(policy));
    // Whatever an ancestor learned before the fork is in this policy too.
    let lasts = [policy.step].into_iter().chain(maker.line().filter_map(|ledger| Some(ledger.origin()?.step)));
    maker.line().zip(lasts).try_for_each(|(ledger, last)| ledger.pass_gates(last.min(policy.step)))?;
    if policy.phase == Phase::Rl && maker.diagnosed_step() < Some(policy.step) {
        refuse!(
            "{version} has not been diagnosed, so no gate could have opened; run `rollbook diagnose PIPELINE` first"
        );
    }
    let [val_success, test_success] =
        [Split::Val, Split::Test].map(|split| maker.success(policy, split).map(|own| own.rate));
    let promoted_at = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let mut draft = Event::Promote { policy }.draft(None)?;
    draft.add_rows(&[PromotionRow {
        run_id: maker.run().to_owned(),
        policy_version: version.clone(),
        promoted_at,
        val_success,
        test_success,
    }])?;
    maker.commit(&draft).map(|_| version)
}
