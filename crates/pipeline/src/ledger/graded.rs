//! A run's rollouts with one reward and one evaluation each, as diagnoses and reports see them.

use std::collections::HashMap;

use anyhow::Result;
use rollbook_core::Split;
use rollbook_query::Snapshot;
use rollbook_store::rows::RewardKind;

use super::Ledger;
use crate::event::{Derived, Event};
use crate::resources::EVALUATION_PIN;
use crate::reward::Reward;
use crate::round::Lot;

impl Ledger {
    /// The name and version of its pipeline's evaluation.
    pub(crate) fn own_evaluation(&self) -> Option<&str> {
        self.pins()?.get(EVALUATION_PIN).map(String::as_str)
    }

    /// The lots that `select` picks, among those that have been trained on, evaluated or imported. A step has the reward
    /// that it trained on. Otherwise the run's own reward and evaluation come first, and then the newest.
    pub(crate) fn graded(&self, select: impl Fn(Lot) -> bool) -> Result<Snapshot> {
        let versions = self.reward_versions()?.into_iter();
        let kinds: HashMap<_, _> = versions.map(|row| (Reward::key_of(&Reward::label_of(&row)), row.kind)).collect();
        let own = [self.reward_in_force(), self.own_evaluation()].map(|label| label.map(Reward::key_of));
        let (mut trained_on, mut scored, mut done) = (HashMap::new(), HashMap::<Lot, Vec<String>>::new(), Vec::new());
        for event in &self.events {
            match event {
                Event::Train { step, reward, .. } => {
                    trained_on.insert(Lot::Round(crate::round::Round::of_step(*step)), Reward::key_of(reward));
                }
                Event::Eval { round, .. } if round.split != Split::Train => done.push(Lot::Round(*round)),
                Event::Import { number, .. } => {
                    done.push(Lot::Import(*number));
                    scored.entry(Lot::Import(*number)).or_default().push(Reward::imported().key());
                }
                Event::Derive { what: Derived::Scores, lot, key, .. } => {
                    scored.entry(*lot).or_default().push(key.clone())
                }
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

        let (mut files, imported) = (Vec::new(), Reward::imported().key());
        for (event, commit) in self.events.iter().zip(self.log.commits()) {
            let has = |lot: Option<Lot>, key| {
                lot.and_then(|lot| chosen.get(&lot)).is_some_and(|keys| keys.contains(&Some(key)))
            };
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
        Ok(Snapshot::for_stage(&self.store, files))
    }
}
