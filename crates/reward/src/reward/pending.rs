//! Derived rows on their way into the store.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use rollbook_journal::{Derived, Event, Journal, RolloutSet};
use rollbook_query::Script;
use rollbook_store::Draft;

use super::{Advantages, Reward, Scores, Scoring};

/// The rows of one set under one key.
struct Part<'r> {
    draft: Draft,
    what: Derived,
    set: RolloutSet,
    key: String,
    /// How many parts the store had of them.
    stored: usize,
    /// Scores have the reward that made them.
    reward: Option<&'r Reward>,
}

/// Drafts for one run, which are committed together or not at all.
#[derive(Default)]
pub struct Pending<'r> {
    drafts: Vec<Part<'r>>,
    /// How many of them each set has under each key.
    parts: HashMap<(RolloutSet, String), usize>,
    /// How many have been moved out of memory.
    written: usize,
}

impl<'r> Pending<'r> {
    /// Adds those of `rows` whose rollouts have none under `key`. They take the next part, and so fail if another writer has been quicker.
    pub(super) fn add(
        &mut self,
        scoring: &Scoring<'_>,
        set: RolloutSet,
        what: Derived,
        key: &str,
        rows: &RecordBatch,
        reward: Option<&'r Reward>,
    ) -> Result<()> {
        let table = match what {
            Derived::Scores => "rewards",
            Derived::Advantages => "advantages",
            Derived::Verdicts => "verdicts",
        };
        if rows.num_rows() == 0 {
            return Ok(());
        }
        let found = scoring.stored(&[set], key, table, &["rollout_id"])?;
        let found = HashSet::<_>::from_iter(found.column(0).as_string::<i32>().iter().flatten());
        let is_new = BooleanArray::from_unary(rows["rollout_id"].as_string::<i32>(), |id| {
            found.is_empty() || !found.contains(id)
        });
        let new = filter_record_batch(rows, &is_new)?;
        if new.num_rows() > 0 {
            let stored = scoring.journal.parts(set, key);
            let earlier = self.parts.entry((set, key.to_owned())).or_default();
            let mut draft = Event::Derive { what, set, key: key.to_owned(), part: stored + *earlier }.draft()?;
            *earlier += 1;
            draft.add_batch(table, &new)?;
            self.drafts.push(Part { draft, what, set, key: key.to_owned(), stored, reward });
        }
        Ok(())
    }

    pub fn add_scores(&mut self, scoring: &Scoring<'_>, scores: &Scores<'r>) -> Result<()> {
        scores.used.iter().try_for_each(|used| self.add_scores(scoring, used))?;
        let key = scores.reward.key();
        // Two rewards may use the same third.
        if self.drafts[self.written..].iter().any(|part| part.key == key) {
            return Ok(());
        }
        let places = &scores.places[scores.stored..];
        for (set, rows) in by_set(scoring, &scores.batch.slice(scores.stored, places.len()), places)? {
            self.add(scoring, set, Derived::Scores, &key, &rows, Some(scores.reward))?;
        }
        Ok(())
    }

    pub fn add_advantages(
        &mut self,
        scoring: &Scoring<'_>,
        reward: &Reward,
        method: &Script,
        advantages: &Advantages,
    ) -> Result<()> {
        let key = reward.advantage_key(method);
        for (set, rows) in by_set(scoring, &advantages.batch, &advantages.columns.places)? {
            self.add(scoring, set, Derived::Advantages, &key, &rows, None)?;
        }
        Ok(())
    }

    /// Ends the work on some rollouts, and moves its rows out of memory.
    pub fn write(&mut self, journal: &Journal) -> Result<()> {
        let start = std::mem::replace(&mut self.written, self.drafts.len());
        self.drafts[start..].iter_mut().try_for_each(|part| journal.log().write_part(&mut part.draft))
    }

    /// `other` has been written, and is of other sets.
    pub fn append(&mut self, other: Self) {
        self.drafts.extend(other.drafts);
        self.written = self.drafts.len();
    }

    pub fn abandon(self, journal: &Journal) {
        self.drafts.into_iter().for_each(|part| _ = journal.log().abandon(&part.draft));
    }

    /// Returns false if another writer has stored some of the same rows, and it is not known which.
    pub fn commit(mut self, journal: &mut Journal) -> Result<bool> {
        while !self.drafts.is_empty() && !journal.commit_all(&self.with_versions(journal)?)? {
            let overtaken =
                Vec::from_iter(self.drafts.extract_if(.., |part| journal.parts(part.set, &part.key) > part.stored));
            overtaken.iter().try_for_each(|part| journal.log().abandon(&part.draft))?;
            // A round's scores and advantages are only ever stored whole.
            if overtaken.iter().any(|part| {
                part.what == Derived::Verdicts || !matches!(part.set, RolloutSet::Round(_) | RolloutSet::Reused(_))
            }) {
                self.abandon(journal);
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The first scores of a version bring its text along, and claim its place among those of its name.
    fn with_versions(&self, journal: &Journal) -> Result<Vec<Draft>> {
        let mut versions = journal.reward_versions()?;
        // The log still knows of a version whose row has been lost.
        let work = journal.log().commits().iter().flat_map(|commit| commit.work());
        let last_claim = work.filter_map(|name| name.strip_prefix("version-")?.parse::<usize>().ok()).max();
        let lost = last_claim.map_or(0, |last| (last + 1).saturating_sub(versions.len()));
        let was_stored = |reward: &Reward| {
            let wanted = reward.key();
            journal
                .events()
                .iter()
                .any(|event| matches!(event, Event::Derive { what: Derived::Scores, key, .. } if *key == wanted))
        };
        let mut drafts = Vec::new();
        for Part { draft, reward, .. } in &self.drafts {
            let is_new = |reward: &&Reward| {
                versions.iter().all(|row| (&row.reward_name, &row.reward_version) != (&reward.name, &reward.version))
                    && (lost == 0 || !was_stored(reward))
            };
            let mut draft = draft.clone();
            if let Some(reward) = reward.filter(is_new) {
                draft.add_work(format!("version-{}", versions.len() + lost));
                versions.push(reward.definition(journal.run(), &versions));
                draft.add_rows(&versions[versions.len() - 1..])?;
            }
            drafts.push(draft);
        }
        Ok(drafts)
    }
}

/// Cuts `rows`, which are of the members at the rising `places`, into those of each set.
fn by_set(scoring: &Scoring<'_>, rows: &RecordBatch, places: &[usize]) -> Result<Vec<(RolloutSet, RecordBatch)>> {
    let first_row = |first: usize| places.partition_point(|&place| place < first);
    let sets = scoring.places_by_set()?.into_iter();
    Ok(sets
        .map(|(set, own)| (set, rows.slice(first_row(own.start), first_row(own.end) - first_row(own.start))))
        .collect())
}
