//! A run's rollouts with one reward and one evaluation each, as diagnoses and reports see them.

use std::collections::HashMap;

use anyhow::Result;
use rollbook_core::Split;
use rollbook_journal::{Derived, Event, Ledger, Lot, Round, imported_key, label_of, score_key};
use rollbook_query::Snapshot;
use rollbook_store::rows::RewardKind;

/// The lots that `select` picks, among those that have been trained on, evaluated or imported. A step has the reward
/// that it trained on. Otherwise the run's own reward and evaluation come first, and then the newest.
pub fn graded(ledger: &Ledger, select: impl Fn(Lot) -> bool) -> Result<Snapshot> {
    let versions = ledger.reward_versions()?.into_iter();
    let kinds: HashMap<_, _> = versions.map(|row| (score_key(&label_of(&row)), row.kind)).collect();
    let own = [ledger.reward_in_force(), ledger.own_evaluation()].map(|label| label.map(score_key));
    let (mut trained_on, mut scored, mut done) = (HashMap::new(), HashMap::<Lot, Vec<String>>::new(), Vec::new());
    for event in ledger.events() {
        match event {
            Event::Train { step, reward, .. } => {
                trained_on.insert(Lot::Round(Round::of_step(*step)), score_key(reward));
            }
            Event::Eval { round, .. } if round.split != Split::Train => done.push(Lot::Round(*round)),
            Event::Import { number, .. } => {
                done.push(Lot::Import(*number));
                scored.entry(Lot::Import(*number)).or_default().push(imported_key());
            }
            Event::Derive { what: Derived::Scores, lot, key, .. } => scored.entry(*lot).or_default().push(key.clone()),
            _ => {}
        }
    }
    let lots = done.into_iter().chain(trained_on.keys().copied()).filter(|&lot| select(lot));
    let chosen: HashMap<_, _> = (lots.map(|lot| {
        let of_kind = |kind| {
            let keys = scored.get(&lot).into_iter().flatten().filter(|key| kinds.get(*key) == Some(&kind));
            keys.max_by_key(|&key| (trained_on.get(&lot) == Some(key), own.iter().flatten().any(|own| own == key)))
        };
        (lot, [RewardKind::Training, RewardKind::Evaluation].map(of_kind))
    }))
    .collect();

    let (mut files, imported) = (Vec::new(), imported_key());
    for (event, commit) in ledger.events().iter().zip(ledger.log().commits()) {
        let has =
            |lot: Option<Lot>, key| lot.and_then(|lot| chosen.get(&lot)).is_some_and(|keys| keys.contains(&Some(key)));
        let is_wanted = |file: &&rollbook_store::File| match (event, file.table()) {
            (Event::Derive { lot, key, .. }, Some("rewards")) => has(Some(*lot), key),
            (_, Some("rewards")) => has(event.lot(), &imported),
            (_, Some("rollouts" | "messages" | "tool_calls" | "turns")) => {
                event.lot().is_some_and(|lot| chosen.contains_key(&lot))
            }
            (_, table) => table.is_some() || file.tokenizer_of().is_some(),
        };
        files.extend(commit.files.iter().filter(is_wanted).cloned());
    }
    files.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(Snapshot::for_stage(ledger.store(), files))
}
