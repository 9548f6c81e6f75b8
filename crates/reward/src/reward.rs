//! Rewards and evaluations, whatever they are written in, and running them on stored rollouts.

mod input;
mod pending;
mod read;
mod scoring;
mod trainer_input;
mod verdicts;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use rollbook_chat::Vocabulary;
use rollbook_core::{Record, Score, StopReason, fingerprint};
use rollbook_journal::{IMPORTED, imported_version, score_key};
use rollbook_query::{Script, Snapshot};
use rollbook_scorer::{Pool, Scorer};
use rollbook_store::Store;
use rollbook_store::rows::{Language, RewardKind, RewardRow, RewardVersionRow, VerdictRow, to_json_column};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(crate) use pending::Pending;
pub(crate) use read::is_file;
pub use scoring::Scoring;
pub(crate) use scoring::{Access, Scores};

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

/// A program or a model, with what it has been asked.
struct Asked {
    scorer: Box<dyn Scorer>,
    version: String,
    pool: Mutex<Pool>,
    /// By input hash; `None` until the store has been read.
    known: Mutex<Option<HashMap<String, VerdictRow>>>,
    /// The tokenizer that was last needed, after the path of its file.
    vocabulary: Mutex<Option<(String, Arc<Vocabulary>)>>,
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

    /// A version from the store. Only plain SQL is run again: a program in a shared bucket is not ours to run.
    pub fn stored(row: &RewardVersionRow) -> Result<Self> {
        let name = row.reward_name.clone();
        let version = row.reward_version.clone();
        let place = format!("the stored {name}@{version}");
        let terms: Terms = serde_json::from_str(&row.settings).context(place.clone())?;
        let script = Script { params: terms.params.clone(), ..Script::new(&place, &row.text) };
        let can_run =
            row.language == Language::Sql && terms.uses.is_empty() && script.version(&json!(terms)) == version;
        let how = if can_run { How::Sql(script) } else { How::Stored };
        Ok(Self { name, version, place, terms, language: row.language, text: row.text.clone(), how, uses: Vec::new() })
    }

    /// Makes SQL that reads a stored reward by name use that reward's newest version. An evaluation must list what it uses, so
    /// that it cannot come to depend on what it audits by accident.
    pub fn pin_what_it_reads(&mut self, stored: &[RewardVersionRow]) -> Result<()> {
        let text = self.text.to_lowercase();
        if matches!(self.how, How::Sql(_)) && self.terms.kind == RewardKind::Training && text.contains("rewards") {
            for row in stored.iter().rev().filter(|row| self.text.contains(&format!("'{}'", row.reward_name))) {
                if row.reward_name != self.name && self.uses.iter().all(|used| used.name != row.reward_name) {
                    self.uses.push(Self::stored(row)?);
                }
            }
            self.settle_version();
        }
        Ok(())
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
