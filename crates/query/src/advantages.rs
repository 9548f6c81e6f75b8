//! From a method's result to the advantages of each rollout.

use anyhow::Result;
use rollbook_core::refuse;

use crate::script::Script;
use crate::snapshot::Snapshot;

/// What a method says of a rollout, or of one of its turns.
#[derive(Clone, Debug, PartialEq)]
pub struct Advantage {
    /// The rollout.
    pub rollout_id: String,
    /// `None` for the whole episode.
    pub turn: Option<usize>,
    /// `None` if it has none.
    pub value: Option<f64>,
}

/// Advantages as columns, in the order of the rollouts and then of their turns.
#[derive(Default)]
pub struct AdvantageColumns {
    /// Each one's rollout, by its place among the snapshot's members.
    pub places: Vec<usize>,
    /// `None` for the whole episode.
    pub turns: Vec<Option<usize>>,
    /// `None` if it has none.
    pub values: Vec<Option<f64>>,
}

impl AdvantageColumns {
    fn push(&mut self, place: usize, turn: Option<usize>, value: Option<f64>) {
        self.places.push(place);
        self.turns.push(turn);
        self.values.push(value);
    }
}

impl Snapshot {
    /// For every rollout, one advantage or else one for each turn. The snapshot must hold one reward version.
    pub fn advantages(&self, script: &Script) -> Result<Vec<Advantage>> {
        let AdvantageColumns { places, turns, values } = self.advantage_columns(script)?;
        let ids = &self.members()?.ids;
        let rows = places.into_iter().zip(turns).zip(values);
        Ok(rows
            .map(|((place, turn), value)| Advantage { rollout_id: ids.value(place).to_owned(), turn, value })
            .collect())
    }

    /// The same, as columns.
    #[doc(hidden)]
    pub fn advantage_columns(&self, script: &Script) -> Result<AdvantageColumns> {
        self.run(script, |result| {
            let values = result.numbers("advantage")?;
            let turns = result.whole_numbers("turn")?;
            let members = self.members()?;
            let matched = members.match_rows(result, &turns)?;
            let mut advantages = AdvantageColumns::default();
            for place in 0..members.count() {
                let rows = matched.of(place);
                let id = members.ids.value(place);
                let turn_count = members.turn_count(place);
                let own_turns = || rows.iter().map(|&row| turns[row]);
                if own_turns().any(|turn| turn.is_some()) && own_turns().ne((0..turn_count).map(Some)) {
                    refuse!("the rollout {id} needs either one row with no turn, or one for each of its {turn_count} turns, from 0");
                }
                if let Some(value) = rows.iter().filter_map(|&row| values[row]).find(|value| !value.is_finite()) {
                    refuse!("the advantage of {id} is {value}");
                }
                rows.iter().for_each(|&row| advantages.push(place, turns[row], values[row]));
                if rows.is_empty() {
                    advantages.push(place, None, None);
                }
            }
            Ok(advantages)
        })
    }
}
