//! Gives the miner of behaviours what it needs from the store, with the behaviours that a user adds.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::Result;
use rollbook_behaviours::{Episodes, MAX_OWN, Rollout, Run, Task, hash_of};
use rollbook_core::{BlameInput, Episode, Progress, refuse};
use rollbook_journal::Journal;
use rollbook_query::{Rows, Script, ScriptKind, Snapshot};
use rollbook_reward::{Reward, with_params};
use rollbook_store::rows::{BehaviourRow, RolloutRow};
use rollbook_store::{EpisodeRows, File, Store};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::judged;
use crate::settings::DiagnoseSettings;

#[derive(Deserialize)]
struct Graded {
    rollout_id: String,
    group_id: String,
    task_id: String,
    step: usize,
    scaled_reward: Option<f64>,
    success: Option<f64>,
    is_overpaid: Option<bool>,
    is_mined: bool,
}

/// Reads a query's rows a batch at a time, since a million of them take far more room as structs.
fn for_each_row<T: DeserializeOwned>(
    snapshot: &Snapshot,
    script: &Script,
    mut visit: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    for batch in snapshot.query(script)?.batches {
        let rows = Rows::of_batch(batch).read().blame(&script.place)?;
        rows.into_iter().try_for_each(&mut visit)?;
    }
    Ok(())
}

/// Reads what the miner needs to know of each rollout and task, besides the transcripts.
pub fn run_of(graded: &Snapshot) -> Result<Run> {
    let script = |sql| Script::new("diagnose", sql);
    let mut run = Run::default();
    let mut task_places = HashMap::new();
    for_each_row(
        graded,
        &script("select task_id, family, expected from tasks order by task_id"),
        |(task_id, family, expected): (String, _, _)| {
            task_places.insert(task_id, run.tasks.len());
            run.tasks.push(Task { family, expected });
            Ok(())
        },
    )?;
    let unknown_task = run.tasks.len();
    run.tasks.push(Task::default());

    let mut advantages = HashMap::new();
    for_each_row(
        graded,
        &script(include_str!("../../../sql/behaviours/logged_advantages.sql")),
        |(rollout_id, advantage): (String, f64)| {
            advantages.insert(hash_of(&rollout_id), advantage);
            Ok(())
        },
    )?;
    for_each_row(graded, &script(include_str!("../../../sql/behaviours/mined_rollouts.sql")), |row: Graded| {
        run.rollouts.extend(row.is_mined.then(|| Rollout {
            group: hash_of(&row.group_id),
            task: task_places.get(&row.task_id).copied().unwrap_or(unknown_task),
            step: row.step,
            reward: row.scaled_reward,
            advantage: advantages.get(&hash_of(&row.rollout_id)).copied(),
            success: row.success.map(|success| success > 0.5),
            is_overpaid: row.is_overpaid == Some(true),
            own: 0,
            unasked: 0,
            id: row.rollout_id,
        }));
        Ok(())
    })?;
    Ok(run)
}

pub(crate) fn mine(store: &Store, graded: &Snapshot, run: &Run) -> Result<Vec<BehaviourRow>> {
    rollbook_behaviours::mine(run, &Stored::of(store, graded))
}

/// Gives `None` if the behaviour of `row` is not found again, as a user's own is not.
pub(crate) fn rollouts_with(
    store: &Store,
    graded: &Snapshot,
    run: &Run,
    row: &BehaviourRow,
) -> Result<Option<Vec<String>>> {
    let is_same = |found: &BehaviourRow| found.behaviour == row.behaviour && found.scope == row.scope;
    rollbook_behaviours::rollouts_with(run, &Stored::of(store, graded), is_same)
}

struct Stored<'a> {
    store: &'a Store,
    sets: Vec<Vec<File>>,
}

impl<'a> Stored<'a> {
    fn of(store: &'a Store, graded: &Snapshot) -> Self {
        let is_text = |table: &str| ["rollouts", "messages", "tool_calls"].contains(&table);
        let files = Vec::from_iter(graded.files().iter().filter(|file| file.table().is_some_and(is_text)).cloned());
        let mut sets = EpisodeRows::sets(&files);
        sets.retain(|set| set.iter().any(|file| file.table() == Some("rollouts")));
        Self { store, sets }
    }
}

impl Episodes for Stored<'_> {
    fn parts(&self) -> usize {
        self.sets.len()
    }

    fn read(&self, part: usize, select: &dyn Fn(&str) -> bool, visit: &mut dyn FnMut(&str, &Episode)) -> Result<()> {
        let visit = |row: RolloutRow, episode| {
            visit(&row.rollout_id, &episode);
            Ok(())
        };
        EpisodeRows::visit(self.store, &self.sets[part], |row| select(&row.rollout_id), visit)
    }
}

/// A behaviour that a user has defined.
pub enum OwnBehaviour {
    /// A query of the rollouts that have it, and perhaps of several behaviours' names.
    Query(Script),
    /// A judge or a program, which is asked about a sample.
    Question(Box<Reward>),
}

#[derive(Deserialize)]
struct Marked {
    rollout_id: String,
    #[serde(default)]
    behaviour: Option<String>,
}

impl OwnBehaviour {
    /// Reads those that the settings name, from `folder`.
    pub fn read_all(settings: &DiagnoseSettings, folder: &Path) -> Result<Vec<Self>> {
        let read = |choice: &String| {
            let ending = Path::new(choice.split(".py:").next().unwrap_or(choice))
                .extension()
                .map(|ending| ending.to_ascii_lowercase());
            match ending {
                Some(ending) if ending == "sql" => {
                    Ok(Self::Query(with_params(Script::find(ScriptKind::Query, choice, folder)?, &Default::default())?))
                }
                Some(ending) if ending != "toml" && ending != "py" => {
                    refuse!("the behaviour `{choice}` is no .sql, .toml or .py file")
                }
                _ => Ok(Self::Question(judged::read(choice, folder)?.into())),
            }
        };
        settings.behaviours.iter().map(read).collect()
    }

    /// Finds the mistakes that show without any rollout.
    pub fn check(&self, store: &Store) -> Result<()> {
        match self {
            Self::Question(judge) => judge.check(store),
            Self::Query(script) => {
                match Snapshot::for_stage(store, Vec::new()).query(script)?.schema.column_with_name("rollout_id") {
                    Some(_) => Ok(()),
                    None => refuse!("{}: it must return a column named `rollout_id`", script.place),
                }
            }
        }
    }

    /// Does what [`Self::mark`] does, unless that takes a judge.
    pub(crate) fn mark_if_free(&self, run: &mut Run, graded: &Snapshot) -> Result<()> {
        if let Self::Query(script) = self { mark_by_query(script, run, graded) } else { Ok(()) }
    }

    /// Marks the rollouts of `run` that have it. A question is put to whole groups, of about `sample` rollouts in all.
    pub(crate) fn mark(
        &self,
        run: &mut Run,
        graded: &Snapshot,
        journal: &mut Journal,
        sample: usize,
        progress: &dyn Progress,
    ) -> Result<()> {
        match self {
            Self::Query(script) => mark_by_query(script, run, graded),
            Self::Question(judge) => {
                let mut order = Vec::from_iter(&run.rollouts);
                order.sort_by_key(|rollout| (rollout.group, &rollout.id));
                let last_group = order.get(sample - 1).map_or(u64::MAX, |last| last.group);
                // A log with no groups to speak of can have all its rollouts in one.
                let chosen = order.into_iter().take_while(|rollout| rollout.group <= last_group).take(2 * sample);
                let asked = BTreeSet::from_iter(chosen.map(|rollout| rollout.id.clone()));
                let asked_count = asked.len();
                let answers = judged::ask(judge, asked, journal, progress)?;
                if 2 * answers.len() < asked_count {
                    refuse!("{}: it gave a score to only {} of {asked_count} rollouts", judge.place, answers.len());
                }
                let bit = new_bit(&mut run.own, &judge.name, &judge.place)?;
                for rollout in &mut run.rollouts {
                    match answers.get(&rollout.id) {
                        Some(true) => rollout.own |= bit,
                        Some(false) => {}
                        None => rollout.unasked |= bit,
                    }
                }
                Ok(())
            }
        }
    }
}

fn new_bit(names: &mut Vec<String>, name: &str, place: &str) -> Result<u64> {
    if names.len() == MAX_OWN {
        refuse!("{place}: a run can have at most {MAX_OWN} behaviours of your own");
    }
    names.push(name.to_owned());
    Ok(1 << (names.len() - 1))
}

fn mark_by_query(script: &Script, run: &mut Run, graded: &Snapshot) -> Result<()> {
    let mut bits = HashMap::new();
    let mut marks = HashMap::<String, u64>::new();
    for_each_row(graded, script, |Marked { rollout_id, behaviour }| {
        let name = behaviour.unwrap_or_else(|| script.name.clone());
        if !bits.contains_key(&name) {
            bits.insert(name.clone(), new_bit(&mut run.own, &name, &script.place)?);
        }
        *marks.entry(rollout_id).or_default() |= bits[&name];
        Ok(())
    })?;
    // That no rollout has it is worth a row too.
    if bits.is_empty() {
        new_bit(&mut run.own, &script.name, &script.place)?;
    }
    run.rollouts.iter_mut().for_each(|rollout| rollout.own |= marks.get(&rollout.id).unwrap_or(&0));
    Ok(())
}
