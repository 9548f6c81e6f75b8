//! The scores and advantages of one set, or of several together. Computing and keeping them are separate, so that a dry
//! run, or a mistake that shows only in a later set, stores nothing.

use std::collections::{BTreeSet, HashSet};
use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use arrow::array::{AsArray, RecordBatch};
use arrow::compute::{concat_batches, take_record_batch};
use rollbook_core::Progress;
use rollbook_journal::{Journal, RolloutSet};
use rollbook_query::{AdvantageColumns, Members, Pieces, Script, Snapshot};
use rollbook_store::rows::VerdictRow;
use rollbook_store::{File, Table, to_batch};

use super::columns::{Advantages, Scores, indices, rows_of};
use super::{How, Pending, Reward};

/// Only a writer stores a program's or a model's verdicts as they come. Readers can work side by side.
pub(crate) enum Access<'a> {
    Read(&'a Journal),
    Write(&'a mut Journal),
}

impl Deref for Access<'_> {
    type Target = Journal;

    fn deref(&self) -> &Journal {
        match self {
            Self::Read(journal) => journal,
            Self::Write(journal) => journal,
        }
    }
}

pub struct Scoring<'a> {
    pub(crate) journal: Access<'a>,
    /// There are several only for SQL that keeps groups apart, and then they are rounds with the same tasks.
    pub(crate) sets: Vec<RolloutSet>,
    /// Their rollouts and tasks, with nothing that has been computed from them.
    pub(crate) snapshot: Snapshot,
    /// Whole groups of the set; `None` for all of it.
    only: Option<Arc<BTreeSet<String>>>,
    /// What [`Self::places_by_set`] has found for several sets.
    places: OnceLock<Vec<(RolloutSet, Range<usize>)>>,
    pub(crate) progress: &'a dyn Progress,
}

/// Gives each set's files in turn, and those that the sets share once.
fn files_of(journal: &Journal, sets: &[RolloutSet], select: impl Fn(&str) -> bool) -> Vec<File> {
    let mut seen = HashSet::new();
    sets.iter().flat_map(|&set| journal.set_files(set, &select)).filter(|file| seen.insert(file.path.clone())).collect()
}

impl<'a> Scoring<'a> {
    /// Works on a whole set, as the stages do it.
    pub fn new(journal: &'a mut Journal, set: RolloutSet, progress: &'a dyn Progress) -> Self {
        Self::of_sets(Access::Write(journal), vec![set], progress)
    }

    pub(crate) fn of_sets(journal: Access<'a>, sets: Vec<RolloutSet>, progress: &'a dyn Progress) -> Self {
        let snapshot = Snapshot::for_stage(journal.store(), files_of(&journal, &sets, |_| false));
        Self { journal, sets, snapshot, only: None, places: OnceLock::new(), progress }
    }

    /// From now on it works on these rollouts alone, which may be one of some pieces.
    pub fn narrow(&mut self, rollout_ids: Arc<BTreeSet<String>>, piece: Option<(&Arc<Pieces>, usize)>) -> Result<()> {
        self.only = Some(rollout_ids);
        let narrowed =
            Snapshot::for_stage(self.journal.store(), self.snapshot.files().to_vec()).narrowed(self.only.clone())?;
        self.snapshot = match piece {
            Some((pieces, piece)) => narrowed.as_piece(pieces, piece),
            None => narrowed,
        };
        Ok(())
    }

    pub(crate) fn set(&self) -> RolloutSet {
        self.sets[0]
    }

    pub fn members(&self) -> Result<&Members> {
        self.snapshot.members()
    }

    /// Gives each set with the places of its members.
    pub(crate) fn places_by_set(&self) -> Result<Vec<(RolloutSet, Range<usize>)>> {
        if let [set] = self.sets[..] {
            return Ok(vec![(set, 0..self.members()?.count())]);
        }
        if let Some(places) = self.places.get() {
            return Ok(places.clone());
        }
        let mut end = 0;
        let places = self.sets.iter().map(|&set| {
            let start = end;
            end += self.snapshot.with_files(self.journal.set_files(set, |_| false)).members()?.count();
            Ok((set, start..end))
        });
        let places = places.collect::<Result<_>>()?;
        Ok(self.places.get_or_init(|| places).clone())
    }

    pub(super) fn covers(&self, rollout_id: &str) -> bool {
        self.only.as_ref().is_none_or(|only| only.contains(rollout_id))
    }

    /// Reads some columns of what `key` has computed for its rollouts in `sets`.
    pub(super) fn stored(&self, sets: &[RolloutSet], key: &str, table: &str, names: &[&str]) -> Result<RecordBatch> {
        self.snapshot.with_files(files_of(&self.journal, sets, |derived_by| derived_by == key)).columns(table, names)
    }

    /// Stored scores stand, and only the rest are computed.
    pub fn scores<'r>(&mut self, reward: &'r Reward) -> Result<Scores<'r>> {
        let names = Vec::from_iter(Table::named("rewards")?.columns.keys().map(String::as_str));
        let found = self.stored(&self.sets, &reward.key(), "rewards", &names)?;
        let count = self.members()?.count();
        let found_places = self.members()?.places(found["rollout_id"].as_string());
        let (rows, mut places): (Vec<_>, Vec<_>) =
            found_places.into_iter().enumerate().filter_map(|(row, place)| Some((Some(row), place?))).unzip();
        let mut batch = take_record_batch(&found, &indices(rows))?;
        let stored = places.len();
        let mut used = Vec::new();
        let computed = match &reward.how {
            How::Stored => None,
            _ if stored > 0 && stored == count => None,
            How::Scorer(asked) => {
                let scores = self.ask(reward, asked).context(reward.place.clone())?.into_iter();
                Some(to_batch(&Vec::from_iter(scores.map(|(id, score)| reward.row(self.journal.run(), id, score))))?)
            }
            How::Sql(script) => {
                used = reward.uses.iter().map(|used| self.scores(used)).collect::<Result<_>>()?;
                let scores = self.snapshot_for(reward, &used)?.score_columns(script, &reward.terms.abstain_on)?;
                Some(reward.reward_rows(self.journal.run(), &scores)?)
            }
        };
        if let Some(computed) = computed {
            let done = HashSet::<_>::from_iter(places.clone());
            places.extend((0..count).filter(|place| done.is_empty() || !done.contains(place)));
            batch = match stored {
                0 => computed,
                _ => {
                    let new = take_record_batch(&computed, &indices(places[stored..].iter().copied().map(Some)))?;
                    concat_batches(&batch.schema(), [&batch, &new])?
                }
            };
        }
        Ok(Scores { reward, batch, places, stored, used })
    }

    /// A reward sees only what it uses, so that its version decides its scores, whatever else has been stored.
    fn snapshot_for(&mut self, reward: &Reward, used: &[Scores<'_>]) -> Result<Snapshot> {
        let mut verdicts = Vec::new();
        let run_id = self.journal.sampler_of(self.set()).to_owned();
        for Scores { reward: used, .. } in used.iter().filter(|_| reward.text.to_lowercase().contains("verdicts")) {
            if let How::Scorer(asked) = &used.how {
                // They outlive a renaming of its file.
                let named = |row| VerdictRow { run_id: run_id.clone(), reward_name: used.name.clone(), ..row };
                verdicts.extend(self.verdicts(used, asked)?.into_iter().map(named));
            }
        }
        let rewards = used.iter().map(|scores| self.beside_rollouts(scores)).collect::<Result<Vec<_>>>()?;
        let rewards = concat_batches(&Table::named("rewards")?.schema(), &rewards)?;
        self.snapshot.clone().with_reward_columns(rewards).with_rows(&verdicts)
    }

    /// Gives the rows as SQL is shown them. It may join on `run_id`, and a fork's first rollouts are its parent's.
    fn beside_rollouts(&self, scores: &Scores<'_>) -> Result<RecordBatch> {
        match self.journal.sampler_of(self.set()) {
            run if run == self.journal.run() => Ok(scores.batch.clone()),
            run => rows_of("rewards", &scores.batch, &[("run_id", run)]),
        }
    }

    pub fn advantages(&self, scores: &Scores<'_>, method: &Script) -> Result<Advantages> {
        let mut columns =
            self.snapshot.clone().with_reward_columns(self.beside_rollouts(scores)?).advantage_columns(method)?;
        let members = self.members()?;
        // Only a reward that cannot be run leaves any rollout without a row.
        if scores.places.len() < members.count() {
            let scored = HashSet::<_>::from_iter(&scores.places);
            let rows = Vec::from_iter((0..columns.places.len()).filter(|&row| scored.contains(&columns.places[row])));
            columns = AdvantageColumns {
                places: rows.iter().map(|&row| columns.places[row]).collect(),
                turns: rows.iter().map(|&row| columns.turns[row]).collect(),
                values: rows.iter().map(|&row| columns.values[row]).collect(),
            };
        }
        scores.reward.advantage_rows(self.journal.run(), method, members, columns)
    }

    /// Commits what `gather` finds missing from the store, whoever else is doing the same. A reader keeps nothing.
    pub fn keep<'r>(&mut self, gather: impl Fn(&Self, &mut Pending<'r>) -> Result<()>) -> Result<()> {
        loop {
            let mut pending = Pending::default();
            gather(self, &mut pending)?;
            let Access::Write(journal) = &mut self.journal else { return Ok(()) };
            if pending.commit(journal)? {
                return Ok(());
            }
        }
    }
}
