//! The behaviours that are looked for in a run, and the scopes within which they are measured. A sample decides both.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::answer::Answer;
use crate::behaviour::{Behaviour, ByKey, Kind, Sink};
use crate::detect::Detector;
use crate::transcript::Transcript;
use crate::words::MAX_PHRASE_WORDS;
use crate::{Run, answer};

/// Each pass over the sample admits this many, and finds phrases one word longer than the last pass did.
const ADMITTED_PER_PASS: usize = 5_000;
/// The first this many are measured within each scope too.
pub(crate) const MAX_SCOPED: usize = 1_000;
const MAX_FAMILIES: usize = 24;
const MAX_RESULTS: usize = 24;
const MAX_TOOLS: usize = 16;
const MIN_ROLLOUTS: u32 = 3;
/// What only a task or two bring about is the task's doing.
const MIN_TASKS: usize = 3;

/// The scope of all rollouts.
pub(crate) const EVERYWHERE: usize = 0;

#[derive(Clone, PartialEq)]
pub(crate) enum Scope {
    Everywhere,
    Family(String),
    Result(String),
}

impl Scope {
    pub(crate) fn name(&self) -> Option<String> {
        match self {
            Self::Everywhere => None,
            Self::Family(family) => Some(format!("in the family `{family}`")),
            Self::Result(result) => Some(format!("when {result}")),
        }
    }
}

#[derive(Clone, Copy)]
enum Entry {
    Behaviour(u16),
    Scope(u8),
}

pub(crate) struct Catalogue {
    pub behaviours: Vec<Behaviour>,
    pub scopes: Vec<Scope>,
    detector: Detector,
    entries: ByKey<Entry>,
    families: BTreeMap<String, usize>,
}

/// What one rollout has.
#[derive(Clone)]
pub(crate) struct Found {
    pub rollout: usize,
    /// Places in the catalogue, in order.
    pub behaviours: Vec<u16>,
    /// A bit for each scope that it is in.
    pub scopes: u64,
}

impl Catalogue {
    /// `sample` has rollouts by their places in the run, in the order of their tasks.
    pub(crate) fn of(run: &Run, sample: &[(usize, Transcript)]) -> Self {
        let tasks = Vec::from_iter(
            sample
                .chunk_by(|a, b| run.rollouts[a.0].task == run.rollouts[b.0].task)
                .map(|same| &run.tasks[run.rollouts[same[0].0].task]),
        );
        let tools =
            commonest(sample.iter().flat_map(|(_, transcript)| &transcript.calls).map(|call| &*call.name), MAX_TOOLS);
        let mut call_counts = quantiles(sample.iter().map(|(_, transcript)| transcript.call_count));
        call_counts.extend([0, 1]);
        call_counts.sort_unstable();
        call_counts.dedup();
        let detector =
            Detector {
                label_sets: answer::label_sets(tasks.iter().copied()),
                lengths: quantiles(sample.iter().map(|(_, transcript)| transcript.length)),
                answer_lengths: quantiles(sample.iter().filter_map(|(_, transcript)| {
                    Some(Answer::of(transcript.final_text.as_ref()?).text.chars().count())
                })),
                call_counts: if tools.is_empty() { Vec::new() } else { call_counts },
                tools,
            };
        let mut families = commonest(tasks.iter().filter_map(|task| task.family.as_deref()), MAX_FAMILIES);
        if tasks.iter().all(|task| task.family == tasks[0].family) {
            families.clear();
        }
        let mut catalogue = Self {
            behaviours: Vec::new(),
            scopes: [Scope::Everywhere].into_iter().chain(families.iter().cloned().map(Scope::Family)).collect(),
            families: families.into_iter().zip(1..).collect(),
            entries: ByKey::default(),
            detector,
        };

        let mut census = Census { min_tasks: MIN_TASKS.min(tasks.len()) as u32, ..Census::default() };
        for _ in 0..MAX_PHRASE_WORDS {
            census.take(run, sample, &catalogue.detector);
            census.admit();
        }
        census.is_naming = true;
        census.take(run, sample, &catalogue.detector);
        for key in &census.order {
            let Some(behaviour) = census.admitted.remove(key).flatten() else { continue };
            if behaviour.kind == Kind::Result {
                catalogue.entries.insert(*key, Entry::Scope(catalogue.scopes.len() as u8));
                catalogue.scopes.push(Scope::Result(behaviour.name));
            } else {
                catalogue.entries.insert(*key, Entry::Behaviour(catalogue.behaviours.len() as u16));
                catalogue.behaviours.push(behaviour);
            }
        }
        catalogue
    }

    pub(crate) fn find(&self, run: &Run, rollout: usize, transcript: &Transcript) -> Found {
        let task = &run.tasks[run.rollouts[rollout].task];
        let family = task.family.as_ref().and_then(|family| self.families.get(family));
        let scopes = 1 << EVERYWHERE | family.map_or(0, |scope| 1 << scope);
        let mut search = Search { entries: &self.entries, found: Found { rollout, behaviours: Vec::new(), scopes } };
        self.detector.search(transcript, task, &mut search);
        search.found.behaviours.sort_unstable();
        search.found.behaviours.dedup();
        search.found
    }
}

fn commonest<'a>(names: impl Iterator<Item = &'a str>, most: usize) -> Vec<String> {
    let mut counts = BTreeMap::<_, usize>::new();
    names.filter(|name| !name.is_empty()).for_each(|name| *counts.entry(name).or_default() += 1);
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| Reverse(count));
    counts.into_iter().take(most).map(|(name, _)| name.to_owned()).collect()
}

fn quantiles(values: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut values = Vec::from_iter(values);
    values.sort_unstable();
    let mut cuts = Vec::from_iter(
        [3, 10, 25, 50, 75, 90, 97].iter().filter_map(|percent| values.get(values.len() * percent / 100).copied()),
    );
    cuts.dedup();
    cuts
}

struct Search<'a> {
    entries: &'a ByKey<Entry>,
    found: Found,
}

impl Sink for Search<'_> {
    fn see(&mut self, key: u64, _: Kind, _: impl FnOnce() -> Behaviour) -> bool {
        match self.entries.get(&key) {
            Some(&Entry::Behaviour(behaviour)) => self.found.behaviours.push(behaviour),
            Some(&Entry::Scope(scope)) => self.found.scopes |= 1 << scope,
            None => return false,
        }
        true
    }
}

/// How widespread something is that has not been admitted yet.
struct Candidate {
    kind: Kind,
    rollouts: u32,
    overpaid: u32,
    tasks: u32,
    /// The place in the sample where it was last seen.
    latest: u32,
}

/// Counts what the sample has, and admits the commonest.
#[derive(Default)]
struct Census {
    admitted: ByKey<Option<Behaviour>>,
    order: Vec<u64>,
    candidates: ByKey<Candidate>,
    results: usize,
    min_tasks: u32,
    is_naming: bool,
    /// Of the rollout being searched: its place in the sample, that of its task's first, and whether it is overpaid.
    place: u32,
    task_start: u32,
    is_overpaid: bool,
}

impl Census {
    fn take(&mut self, run: &Run, sample: &[(usize, Transcript)], detector: &Detector) {
        for (place, (index, transcript)) in sample.iter().enumerate() {
            let rollout = &run.rollouts[*index];
            self.place = place as u32;
            if place == 0 || run.rollouts[sample[place - 1].0].task != rollout.task {
                self.task_start = self.place;
            }
            self.is_overpaid = rollout.is_overpaid;
            detector.search(transcript, &run.tasks[rollout.task], self);
        }
    }

    fn admit(&mut self) {
        let is_common = |candidate: &Candidate| candidate.rollouts >= MIN_ROLLOUTS && candidate.tasks >= self.min_tasks;
        let mut candidates = Vec::from_iter(self.candidates.drain().filter(|(_, candidate)| is_common(candidate)));
        candidates.sort_by_key(|(key, candidate)| {
            let is_text = matches!(candidate.kind, Kind::Phrase | Kind::Argument);
            // Overpaid failures count for more, and so does structure, of which there is far less than of text.
            (Reverse((candidate.rollouts + 4 * candidate.overpaid) * if is_text { 1 } else { 20 }), *key)
        });
        for (key, candidate) in candidates.into_iter().take(ADMITTED_PER_PASS) {
            self.results += usize::from(candidate.kind == Kind::Result);
            if candidate.kind != Kind::Result || self.results <= MAX_RESULTS {
                self.admitted.insert(key, None);
                self.order.push(key);
            }
        }
    }
}

impl Sink for Census {
    fn see(&mut self, key: u64, kind: Kind, describe: impl FnOnce() -> Behaviour) -> bool {
        if let Some(description) = self.admitted.get_mut(&key) {
            if self.is_naming {
                description.get_or_insert_with(describe);
            }
            return true;
        }
        if !self.is_naming {
            let candidate =
                self.candidates.entry(key).or_insert(Candidate { kind, rollouts: 0, overpaid: 0, tasks: 0, latest: 0 });
            if candidate.rollouts == 0 || candidate.latest != self.place {
                candidate.tasks += u32::from(candidate.rollouts == 0 || candidate.latest < self.task_start);
                candidate.rollouts += 1;
                candidate.overpaid += u32::from(self.is_overpaid);
                candidate.latest = self.place;
            }
        }
        false
    }
}
