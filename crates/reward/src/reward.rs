//! Rewards and evaluations, whatever they are written in, and running them on stored rollouts.

mod ahead;
mod asked;
mod columns;
mod input;
mod pending;
mod read;
mod scoring;
mod trainer_input;
mod verdicts;
mod versions;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use rollbook_core::{Record, Score, StopReason, fingerprint, refuse};
use rollbook_journal::{IMPORTED, imported_version, score_key};
use rollbook_query::{Script, Snapshot};
use rollbook_store::Store;
use rollbook_store::rows::{Language, RewardKind, RewardRow, RewardVersionRow, to_json_column};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use ahead::{EndedGroups, score_ahead};
use asked::Asked;
pub(crate) use columns::{Advantages, Scores, indices};
pub(crate) use pending::Pending;
pub(crate) use read::is_file;
pub(crate) use scoring::Access;
pub use scoring::Scoring;
pub use verdicts::ScorerFailed;

/// One version of a reward or an evaluation.
pub struct Reward {
    pub name: String,
    pub version: String,
    /// What errors call it.
    pub place: String,
    pub terms: Terms,
    language: Language,
    text: String,
    how: How,
    /// The rewards that its SQL reads, which are scored first.
    uses: Vec<Reward>,
}

/// All that decides a score, besides the text. It is stored in `reward_versions.settings`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terms {
    pub kind: RewardKind,
    pub abstain_on: Vec<StopReason>,
    /// A rollout that a program or a model fails on gets null, and does not stay pending.
    pub skip_failed: bool,
    pub params: Record,
    /// The version of each reward that it reads.
    uses: BTreeMap<String, String>,
    /// What a program or a model says of itself.
    scorer: Value,
}

enum How {
    Sql(Script),
    Scorer(Asked),
    /// It cannot be run here, and has only the scores that are stored.
    Stored,
}

impl Terms {
    /// An evaluation abstains on no budget: leaving out slow episodes would flatter the policy.
    pub fn new(kind: RewardKind, abstain_on: &[StopReason], skip_failed: bool, params: &Record) -> Self {
        let abstain_on = if kind == RewardKind::Training { abstain_on.to_vec() } else { Vec::new() };
        Self { kind, abstain_on, skip_failed, params: params.clone(), uses: BTreeMap::new(), scorer: Value::Null }
    }
}

pub fn is_success(score: f64) -> bool {
    score >= 1.0 - 1e-6
}

impl Reward {
    fn new(
        name: String,
        place: String,
        language: Language,
        text: String,
        how: How,
        terms: Terms,
        uses: Vec<Self>,
    ) -> Self {
        let mut reward = Self { name, version: String::new(), place, terms, language, text, how, uses };
        reward.settle_version();
        reward
    }

    fn settle_version(&mut self) {
        self.terms.uses = self.uses.iter().map(|used| (used.name.clone(), used.version.clone())).collect();
        self.version = match &self.how {
            How::Sql(script) => script.version(&json!(self.terms)),
            _ => fingerprint(json!(self.terms)),
        };
    }

    /// The score that came with imported rollouts.
    pub fn imported() -> Self {
        let terms = Terms::new(RewardKind::Training, &[], false, &Record::new());
        Self {
            version: imported_version(),
            ..Self::new(
                IMPORTED.into(),
                IMPORTED.into(),
                Language::Imported,
                String::new(),
                How::Stored,
                terms,
                Vec::new(),
            )
        }
    }

    /// SQL that trains sees only the rewards that it lists. A rescoring also gives one that lists none the newest
    /// version of each stored reward that it names. An evaluation must list what it uses, so that it cannot come to
    /// depend on what it audits by accident.
    pub fn pin_what_it_reads(&mut self, stored: &[RewardVersionRow]) -> Result<()> {
        let Some(script) = self.reading_unlisted_rewards()? else { return Ok(()) };
        let code = script.code();
        for row in stored.iter().rev().filter(|row| code.contains(&format!("'{}'", row.reward_name))) {
            if row.reward_name != self.name && self.uses.iter().all(|used| used.name != row.reward_name) {
                self.uses.push(Self::stored(row)?);
            }
        }
        self.settle_version();
        Ok(())
    }

    /// Refuses SQL that a rescoring would show other rewards to, and that would find none in training.
    pub fn check_for_training(&self) -> Result<()> {
        if self.reading_unlisted_rewards()?.is_some() {
            refuse!(
                "{}: it reads other rewards and lists none, so in training it would find no row; list their files in a line such as \
                 -- rollbook: uses = [\"judge.toml\"]",
                self.place
            );
        }
        self.uses.iter().try_for_each(Self::check_for_training)
    }

    fn reading_unlisted_rewards(&self) -> Result<Option<&Script>> {
        let How::Sql(script) = &self.how else { return Ok(None) };
        let is_of_rewards =
            |table: &String| ["rewards", "current_rewards", "centred_rewards"].contains(&table.as_str());
        let lists_none = self.terms.kind == RewardKind::Training && self.uses.is_empty();
        Ok((lists_none && script.tables()?.iter().any(is_of_rewards)).then_some(script))
    }

    /// Gives `name@version`, as flags take it.
    pub fn label(&self) -> String {
        format!("{}@{}", self.name, self.version)
    }

    /// What `--reward` takes to read it again.
    pub fn as_flag(&self) -> String {
        match self.terms.params.get("weights").and_then(Value::as_array).filter(|_| self.name == read::WEIGHTED) {
            Some(weights) => {
                let parts =
                    weights.iter().zip(&self.uses).map(|(weight, used)| format!("{weight} * {}", used.as_flag()));
                format!("'{}'", Vec::from_iter(parts).join(" + "))
            }
            None if self.is_shipped() => self.name.clone(),
            None => self.place.clone(),
        }
    }

    pub fn is_shipped(&self) -> bool {
        self.place.starts_with("the built-in")
    }

    /// Stands for its name and version in the log and in file names, where a user's file name cannot.
    pub fn key(&self) -> String {
        score_key(&self.label())
    }

    /// Whether scoring takes no program and no model.
    pub fn is_cheap(&self) -> bool {
        !matches!(self.how, How::Scorer(_)) && self.uses.iter().all(Self::is_cheap)
    }

    /// Whether it gives the same scores on several steps together as on each alone.
    pub(crate) fn keeps_groups_apart(&self, store: &Store) -> Result<bool> {
        let is_own_apart = match &self.how {
            How::Sql(script) => Snapshot::keeps_groups_apart(store, script, self.uses.len() <= 1)?,
            How::Scorer(_) => false,
            How::Stored => true,
        };
        self.uses.iter().try_fold(is_own_apart, |all, used| Ok(all && used.keeps_groups_apart(store)?))
    }

    /// Whether each score costs a call of a model.
    pub fn asks_a_model(&self) -> bool {
        self.language == Language::Model || self.uses.iter().any(Self::asks_a_model)
    }

    /// Its text and its parameters, and those of the rewards that it uses.
    pub fn whole_text(&self) -> String {
        self.uses
            .iter()
            .map(Self::whole_text)
            .chain([self.text.clone(), json!(self.terms.params).to_string()])
            .collect()
    }

    /// Stands for it and a method together.
    pub fn advantage_key(&self, method: &Script) -> String {
        format!("advantage-{}", method.version(&json!([method.name, self.label()])))
    }

    /// Finds the mistakes that show without any rollout.
    pub fn check(&self, store: &Store) -> Result<()> {
        self.uses.iter().try_for_each(|used| used.check(store))?;
        match &self.how {
            How::Sql(script) => Snapshot::for_stage(store, Vec::new()).score(script, &[]).map(drop),
            How::Scorer(asked) => asked.scorer.check(input::example()).context(self.place.clone()),
            How::Stored => Ok(()),
        }
    }

    pub fn row(&self, run: &str, rollout_id: String, score: Score) -> RewardRow {
        RewardRow {
            run_id: run.to_owned(),
            rollout_id,
            reward_name: self.name.clone(),
            reward_version: self.version.clone(),
            kind: self.terms.kind,
            reward: score.reward.ok(),
            missing_reason: score.reward.err(),
            turn_rewards: score.turn_rewards,
            components: to_json_column(score.components),
        }
    }

    /// `earlier` holds the versions that the run has so far.
    pub fn definition(&self, run: &str, earlier: &[RewardVersionRow]) -> RewardVersionRow {
        RewardVersionRow {
            run_id: run.to_owned(),
            reward_name: self.name.clone(),
            reward_version: self.version.clone(),
            kind: self.terms.kind,
            ordinal: earlier.iter().filter(|row| row.reward_name == self.name).count(),
            language: self.language,
            text: self.text.clone(),
            settings: json!(self.terms).to_string(),
        }
    }
}
