//! From the names on the command line to the rewards that a rescoring runs.

use std::path::Path;

use anyhow::Result;
use rollbook_core::{BlameInput, Record, did_you_mean, refuse};
use rollbook_journal::{Journal, label_of};
use rollbook_query::{Script, ScriptKind};
use rollbook_store::Store;
use rollbook_store::rows::{RewardKind, RewardVersionRow};

use super::Rescore;
use crate::reward::{Reward, Terms, is_file};

/// The shipped evaluation that gives the verdicts of people.
const MARKED: &str = "marked";

pub(super) struct Choices {
    /// The reward, or else the evaluation.
    pub subject: Reward,
    pub against: Option<Reward>,
    /// One that was named beside a reward.
    pub evaluation: Option<Reward>,
    /// For each run: its pipeline's evaluation, or else its newest, or else the score that it was imported with.
    own_evaluations: Vec<Option<Reward>>,
}

impl Choices {
    pub(super) fn read(rescore: &Rescore, journals: &[Journal]) -> Result<Self> {
        let by_run = journals.iter().map(Journal::reward_versions).collect::<Result<Vec<_>>>()?;
        let stored = by_run.concat();
        let none = Record::new();
        let find = |flag, choice: &String, kind, params, other_than| {
            let marks = if choice == MARKED { Some(marks_as_params(journals)?) } else { None };
            let terms = Terms::new(kind, &rescore.abstain_on, rescore.skip_failed, marks.as_ref().unwrap_or(params));
            find(choice, terms, &stored, other_than).blame(flag)
        };
        let (subject, evaluation) = match (&rescore.reward, &rescore.evaluation) {
            (Some(reward), evaluation) => (
                find("--reward", reward, RewardKind::Training, &rescore.params, None)?,
                evaluation
                    .as_ref()
                    .map(|choice| find("--evaluation", choice, RewardKind::Evaluation, &none, None))
                    .transpose()?,
            ),
            (None, Some(evaluation)) => {
                (find("--evaluation", evaluation, RewardKind::Evaluation, &rescore.params, None)?, None)
            }
            (None, None) => refuse!("name a reward with --reward, or an evaluation with --evaluation"),
        };
        let against = rescore
            .against
            .as_ref()
            .map(|choice| find("--against", choice, subject.terms.kind, &none, Some(&subject.version)));
        let against = against.transpose()?;
        let own_evaluations = journals.iter().zip(&by_run).map(|(journal, versions)| {
            let is_own = |row: &&RewardVersionRow| journal.own_evaluation() == Some(label_of(row).as_str());
            let evaluations = versions.iter().filter(|row| row.kind == RewardKind::Evaluation);
            Ok(evaluations
                .max_by_key(is_own)
                .map(Reward::stored)
                .transpose()?
                .or(journal.imported().map(|_| Reward::imported()))
                .filter(|_| rescore.reward.is_some() && against.is_some()))
        });
        Ok(Self { own_evaluations: own_evaluations.collect::<Result<_>>()?, subject, against, evaluation })
    }

    pub(super) fn check(&self, store: &Store) -> Result<()> {
        [&self.subject]
            .into_iter()
            .chain(&self.against)
            .chain(&self.evaluation)
            .try_for_each(|reward| reward.check(store))
    }

    /// Whether all are SQL, which can work on several steps at once.
    pub(super) fn are_cheap(&self) -> bool {
        [&self.subject].into_iter().chain(&self.against).chain(&self.evaluation).all(Reward::is_cheap)
    }

    /// Whether all give the same scores on several steps together as on each alone.
    pub(super) fn keep_groups_apart(&self, store: &Store) -> Result<bool> {
        let named = [&self.subject].into_iter().chain(&self.against).chain(&self.evaluation);
        let mut all = named.chain(self.own_evaluations.iter().flatten());
        all.try_fold(true, |are_apart, reward| Ok(are_apart && reward.keeps_groups_apart(store)?))
    }

    pub(super) fn is_training(&self) -> bool {
        self.subject.terms.kind == RewardKind::Training
    }

    pub(super) fn evaluation_of(&self, run: usize) -> Option<&Reward> {
        self.evaluation.as_ref().or(self.own_evaluations[run].as_ref())
    }

    /// The names of the evaluations in use.
    pub(super) fn evaluation_names(&self) -> String {
        let names = (0..self.own_evaluations.len()).filter_map(|run| Some(self.evaluation_of(run)?.name.as_str()));
        Vec::from_iter(std::collections::BTreeSet::from_iter(names)).join(", ")
    }
}

fn marks_as_params(journals: &[Journal]) -> Result<Record> {
    let marks = journals.iter().map(Journal::marks).collect::<Result<Vec<_>>>()?;
    if marks.iter().all(|marks| marks.is_empty()) {
        refuse!("no rollout of the selected runs has been marked; mark some in `rollbook ui`");
    }
    // An empty list would have no type.
    let ids = |wanted: bool| {
        let marked = marks.iter().flatten().filter(|(_, is_right)| **is_right == wanted);
        marked.map(|(id, _)| id.as_str()).chain([""]).collect()
    };
    Ok(Record::from_iter([("right".to_owned(), ids(true)), ("wrong".to_owned(), ids(false))]))
}

/// With `other_than`, a name means its newest stored version besides that one, so that an edit is compared
/// with what came before it.
fn find(choice: &str, terms: Terms, stored: &[RewardVersionRow], other_than: Option<&str>) -> Result<Reward> {
    let kinds = [ScriptKind::Reward, ScriptKind::Evaluation];
    let is_shipped = kinds.into_iter().any(|kind| Script::is_built_in(kind, choice));
    let (name, version) = choice.split_once('@').unwrap_or((choice, ""));
    let mut named: Vec<_> =
        stored.iter().filter(|row| row.reward_name == name && row.reward_version.starts_with(version)).collect();
    if is_file(choice) || (is_shipped && (other_than.is_none() || named.is_empty())) {
        let mut reward = Reward::read(choice, Path::new(""), terms)?;
        reward.pin_what_it_reads(stored)?;
        reward.adopt_version(stored);
        return Ok(reward);
    }
    named.sort_by_key(|row| (row.kind == terms.kind, other_than != Some(&row.reward_version), row.ordinal));
    match named.last() {
        Some(_) if !terms.params.is_empty() => {
            refuse!("`{choice}` is stored with its parameters; to change them, name its file")
        }
        Some(row) => Reward::stored(row),
        None => {
            let mut known: Vec<_> = stored.iter().map(label_of).collect();
            known.sort();
            known.dedup();
            let names =
                stored.iter().map(|row| row.reward_name.as_str()).chain(kinds.into_iter().flat_map(Script::built_in));
            refuse!(
                "`{choice}` is no .sql, .py or .toml file, and no shipped reward; the selected runs have [{}]{}",
                known.join(", "),
                did_you_mean(name, names.filter(|known| *known != name))
            )
        }
    }
}
