//! Derived rows on their way into the store.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use rollbook_journal::{Derived, Event, Journal, RolloutSet};
use rollbook_query::Script;
use rollbook_store::rows::AdvantageRow;
use rollbook_store::{Draft, Row};

use super::{Reward, Scores, Scoring};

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
    pub(super) fn add<R: Row + Clone>(
        &mut self,
        scoring: &Scoring<'_>,
        what: Derived,
        key: &str,
        rows: &[R],
        id: fn(&R) -> &String,
    ) -> Result<bool> {
        let journal = &scoring.journal;
        let set = scoring.set;
        let stored = journal.derived(set, key, |row| scoring.covers(id(row)))?;
        let stored: HashSet<_> = stored.iter().map(id).collect();
        let new = if stored.is_empty() {
            rows
        } else {
            &Vec::from_iter(rows.iter().filter(|row| !stored.contains(id(row))).cloned())
        };
        if !new.is_empty() {
            let earlier = self.parts.entry((set, key.to_owned())).or_default();
            let mut draft =
                Event::Derive { what, set, key: key.to_owned(), part: journal.parts(set, key) + *earlier }.draft()?;
            *earlier += 1;
            draft.add_rows(new)?;
            self.drafts.push(Part {
                draft,
                what,
                set,
                key: key.to_owned(),
                stored: journal.parts(set, key),
                reward: None,
            });
        }
        Ok(!new.is_empty())
    }

    pub fn add_scores(&mut self, scoring: &Scoring<'_>, scores: &Scores<'r>) -> Result<()> {
        scores.used.iter().try_for_each(|used| self.add_scores(scoring, used))?;
        let key = scores.reward.key();
        // Two rewards may use the same third.
        let is_repeat = self.drafts[self.written..].iter().any(|part| part.key == key);
        if !is_repeat
            && self.add(scoring, Derived::Scores, &key, &scores.rows[scores.stored..], |row| &row.rollout_id)?
        {
            self.drafts.last_mut().into_iter().for_each(|part| part.reward = Some(scores.reward));
        }
        Ok(())
    }

    pub fn add_advantages(
        &mut self,
        scoring: &Scoring<'_>,
        reward: &Reward,
        method: &Script,
        rows: &[AdvantageRow],
    ) -> Result<()> {
        self.add(scoring, Derived::Advantages, &reward.advantage_key(method), rows, |row| &row.rollout_id).map(drop)
    }

    /// Ends one set of rollouts, and moves its rows out of memory.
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
