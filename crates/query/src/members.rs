//! A snapshot's rollouts as columns, and which rows of a result are about each.

use anyhow::Result;
use arrow::array::{Array, AsArray, Int64Array, StringArray};
use datafusion::common::HashMap;
use rollbook_core::{StopReason, refuse};
use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};

use crate::result::Columns;
use crate::snapshot::Snapshot;

/// What the contract of a stage needs to know of the rollouts. A rollout's *place* is its row here.
pub struct Members {
    /// They are in the order of their files.
    pub ids: StringArray,
    stop_reasons: StringArray,
    turn_counts: Int64Array,
}

/// The rows of a result, by rollout and then by turn.
pub(crate) struct Matched {
    rows: Vec<usize>,
    /// Where each rollout's rows start, and where the last one's end.
    starts: Vec<usize>,
}

impl Matched {
    pub(crate) fn of(&self, place: usize) -> &[usize] {
        &self.rows[self.starts[place]..self.starts[place + 1]]
    }
}

impl Snapshot {
    /// Reads its rollouts, once for it and its clones.
    #[doc(hidden)]
    pub fn members(&self) -> Result<&Members> {
        if let Some(members) = self.members.get() {
            return Ok(members);
        }
        let rows = self.columns("rollouts", &["rollout_id", "stop_reason", "turn_count"])?;
        Ok(self.members.get_or_init(|| Members {
            ids: rows.column(0).as_string().clone(),
            stop_reasons: rows.column(1).as_string().clone(),
            turn_counts: rows.column(2).as_primitive().clone(),
        }))
    }
}

impl Members {
    /// Counts them.
    pub fn count(&self) -> usize {
        self.ids.len()
    }

    pub(crate) fn stop_reason(&self, place: usize) -> Result<StopReason> {
        Ok(StopReason::deserialize(StrDeserializer::<Error>::new(self.stop_reasons.value(place)))?)
    }

    pub(crate) fn turn_count(&self, place: usize) -> usize {
        self.turn_counts.value(place) as usize
    }

    /// Finds the place of each id. Rows mostly come in the rollouts' order, and then need no table.
    pub fn places(&self, ids: &StringArray) -> Vec<Option<usize>> {
        let mut table: Option<HashMap<&str, usize>> = None;
        let mut next = 0;
        let place = |id: Option<&str>| {
            let id = id?;
            let place = match next < self.count() && self.ids.value(next) == id {
                true => next,
                false => *table.get_or_insert_with(|| self.ids.iter().flatten().zip(0..).collect()).get(id)?,
            };
            next = place + 1;
            Some(place)
        };
        ids.iter().map(place).collect()
    }

    /// A rollout may have one row for each of `turns`, which is empty if the result has none.
    pub(crate) fn match_rows(&self, result: &Columns, turns: &[Option<usize>]) -> Result<Matched> {
        let ids = result.text_column("rollout_id")?;
        let places = self.places(&ids);
        let strangers = ids.iter().zip(&places).filter(|(_, place)| place.is_none());
        if let Some(id) = strangers.map(|(id, _)| id.unwrap_or("null")).min() {
            refuse!("it gave a row for `{id}`, which is not among the rollouts that it was given");
        }
        let mut starts = vec![0; self.count() + 1];
        places.iter().flatten().for_each(|place| starts[place + 1] += 1);
        (0..self.count()).for_each(|place| starts[place + 1] += starts[place]);
        let mut rows = vec![0; places.len()];
        let mut filled = starts.clone();
        for (row, place) in places.into_iter().flatten().enumerate() {
            rows[filled[place]] = row;
            filled[place] += 1;
        }
        let turn_of = |row: usize| turns.get(row).copied().flatten();
        for (place, bounds) in starts.windows(2).enumerate().filter(|(_, bounds)| bounds[1] - bounds[0] > 1) {
            let own = &mut rows[bounds[0]..bounds[1]];
            own.sort_by_key(|&row| turn_of(row));
            if let Some(pair) = own.windows(2).find(|pair| turn_of(pair[0]) == turn_of(pair[1])) {
                let turn = turn_of(pair[0]).map_or(String::new(), |turn| format!("turn {turn} of "));
                let id = self.ids.value(place);
                refuse!("it gave more than one row for {turn}the rollout {id}; a join may be repeating rows");
            }
        }
        Ok(Matched { rows, starts })
    }
}
