//! Turns the user's tasks into rows.

use std::collections::HashMap;

use anyhow::Result;
use rollbook_core::{Record, Split, Task, refuse};
use rollbook_env::Environment;
use rollbook_ingest::{PreparedTask, SopBench, Supplement, read_tasks_with};
use rollbook_journal::Journal;
use rollbook_query::Snapshot;
use rollbook_store::rows::{AnswerRow, TaskRow};
use serde_json::{Value, json};

use crate::context::Context;

/// The key of a task's `input` that has the hash of its own database, so that a changed file is a changed task.
const DATABASE_HASH: &str = "rollbook_database";
/// Public sets have a few gold queries that do not run. A larger share than this is a mistake in the pipeline.
const MAX_SHARE_OF_BAD_GOLD: f64 = 0.05;

#[derive(Default)]
pub(super) struct TaskRows {
    /// These are in the order of their ids, so that the order of a file's rows changes nothing.
    pub rows: Vec<TaskRow>,
    pub answers: Vec<AnswerRow>,
    /// What the user should know before training on them.
    pub notes: Vec<String>,
}

impl TaskRows {
    /// A query runs only once, since the store that it reads keeps growing. An environment, too, makes its tasks only once.
    pub(super) fn read(context: &Context<'_>, journal: &Journal) -> Result<Self> {
        let settings = &context.settings().tasks;
        if (context.scripts().tasks.is_some() || context.settings().makes_tasks()) && journal.is_prepared() {
            return Ok(Self { rows: context.tasks(journal)?.to_vec(), ..Self::default() });
        }
        let mut notes = Vec::new();
        let records = records(context, journal, &mut notes)?;
        let mut tasks = read_with_databases(context, journal, records)?;
        notes.extend(settings.system.as_deref().and_then(|system| unfilled_braces(system, &tasks)));
        if let Some(column) = &settings.gold_query {
            notes.extend(run_gold_queries(context.environment(journal)?, column, &mut tasks)?);
        }
        if settings.split_by.is_some() {
            keep_values_together(journal, &mut tasks)?;
        }
        keep_ancestors_splits(journal, &mut tasks)?;
        tasks.sort_by(|a, b| a.task_id.cmp(&b.task_id));
        let answers = tasks.iter().filter_map(|task| answer_row(journal.run(), task)).collect();
        let rows = Vec::from_iter(tasks.into_iter().map(|task| task_row(journal.run(), task)));
        Ok(Self { rows, answers, notes })
    }
}

/// Whether a task is as it was, whatever its run and split.
pub(super) fn is_same(then: &TaskRow, now: &TaskRow) -> bool {
    TaskRow { run_id: then.run_id.clone(), split: then.split, ..now.clone() } == *then
}

/// Describes the first of `old` that `new` lacks or has changed.
pub(super) fn first_change<'a>(old: impl IntoIterator<Item = &'a TaskRow>, new: &[TaskRow]) -> Option<String> {
    let new: HashMap<_, _> = new.iter().map(|task| (&task.task_id, task)).collect();
    old.into_iter().find_map(|then| match new.get(&then.task_id) {
        None => Some(format!("the task `{}` is gone", then.task_id)),
        Some(now) => (!is_same(then, now)).then(|| format!("the task `{}` is not as it was", then.task_id)),
    })
}

/// Gives the rows of tasks that come from no file of the user's.
fn records(context: &Context<'_>, journal: &Journal, notes: &mut Vec<String>) -> Result<Option<Vec<Record>>> {
    let settings = context.settings();
    if let Some(query) = &context.scripts().tasks {
        return Snapshot::of_store(journal.store())?.query(query)?.records().map(Some);
    } else if let Some(folder) = &settings.tasks.sop_bench {
        return SopBench::read(folder)?.tasks().map(Some);
    } else if !settings.makes_tasks() {
        return Ok(None);
    }
    let made = match context.pipeline.verifiers() {
        Some(verifiers) => Some(verifiers.tasks()?),
        None => context.environment(journal)?.seeded_tasks(context.progress)?,
    };
    Ok(made.map(|made| {
        notes.extend(made.notes);
        made.records
    }))
}

/// Where tasks have databases of their own, a prompt can show each one's schema.
fn read_with_databases(
    context: &Context<'_>,
    journal: &Journal,
    records: Option<Vec<Record>>,
) -> Result<Vec<PreparedTask>> {
    let settings = context.settings();
    let environment = settings.environment.database.as_ref().map(|_| context.environment(journal)).transpose()?;
    let describe =
        |columns: &Record| environment.map_or(Ok(None), |environment| environment.describe_database(columns));
    let supplement = Supplement {
        names: if environment.is_some() { &["schema", "tables"] } else { &[] },
        values: &|columns| Ok(describe(columns)?.map(|database| database.variables).unwrap_or_default()),
    };
    let mut tasks = read_tasks_with(&settings.tasks, records, settings.seed, supplement)?;
    for task in &mut tasks {
        if let Some(database) = describe(&task.input)? {
            task.input.insert(DATABASE_HASH.to_owned(), database.hash.into());
        }
    }
    Ok(tasks)
}

/// A new task joins those with its value of `split_by` that this run or an ancestor has, wherever the settings would now put it.
fn keep_values_together(journal: &Journal, tasks: &mut [PreparedTask]) -> Result<()> {
    let mut stored = HashMap::new();
    for run in journal.lineage() {
        let rows = run.store().task_history(&run.without_lost(run.prepared_files()))?;
        stored.extend(rows.into_iter().filter_map(|row| Some((row.content_hash, row.split?))));
    }
    let of_values = tasks.iter().filter_map(|task| Some((task.split_value.clone(), *stored.get(&task.content_hash)?)));
    let of_values: HashMap<_, _> = of_values.collect();
    for task in tasks.iter_mut().filter(|task| !stored.contains_key(&task.content_hash)) {
        task.split = of_values.get(&task.split_value).copied().unwrap_or(task.split);
    }
    Ok(())
}

/// What any ancestor held out stays held out, and what one trained on cannot be.
fn keep_ancestors_splits(journal: &Journal, tasks: &mut [PreparedTask]) -> Result<()> {
    for ancestor in journal.lineage().skip(1) {
        let theirs = ancestor.store().task_history(&ancestor.without_lost(ancestor.prepared_files()))?;
        let theirs: HashMap<_, _> = theirs.iter().filter_map(|task| Some((&task.content_hash, task.split?))).collect();
        for task in &mut *tasks {
            let Some(&split) = theirs.get(&task.content_hash) else { continue };
            if split == Split::Train && task.split != Split::Train && !task.is_drawn {
                refuse!(
                    "the task `{}` is held out here, but the run `{}` could train on it; keep that run's splits, or leave the task out",
                    task.task_id,
                    ancestor.run()
                );
            }
            task.split = split;
        }
    }
    Ok(())
}

fn task_row(run: &str, task: PreparedTask) -> TaskRow {
    TaskRow {
        run_id: run.to_owned(),
        task_id: task.task_id,
        split: Some(task.split),
        family: task.family,
        system: task.system,
        prompt: task.prompt,
        input: Value::from(task.input).to_string(),
        expected: task.expected.as_ref().map(Value::to_string),
        content_hash: task.content_hash,
    }
}

/// `None` if the task's own row says it all.
fn answer_row(run: &str, task: &PreparedTask) -> Option<AnswerRow> {
    let columns = Value::from(task.answer_columns.clone());
    let is_plain = columns == json!({"expected": task.expected.as_ref()?});
    (!is_plain).then(|| AnswerRow {
        run_id: run.to_owned(),
        task_id: task.task_id.clone(),
        columns: columns.to_string(),
    })
}

/// A warning, if the plain system message looks as though it was meant as a template.
fn unfilled_braces(system: &str, tasks: &[PreparedTask]) -> Option<String> {
    let is_column =
        |name: &str| tasks.iter().any(|task| task.input.keys().any(|column| column.eq_ignore_ascii_case(name)));
    let is_in_name = |c: char| c.is_alphanumeric() || c == '_';
    let opens_variable = |(at, _): (usize, &str)| {
        let rest = system[at + 1..].trim_start();
        let name = rest.split(|c| !is_in_name(c)).next().unwrap_or_default();
        let is_jinja = system[..at].ends_with('{') && !name.is_empty();
        is_jinja || system[at..].starts_with("{%") || is_column(name) && rest[name.len()..].starts_with('}')
    };
    system.match_indices('{').any(opens_variable).then(|| {
        "tasks.system has braces, and is sent as it stands; to fill in a task's columns, use tasks.system_template"
            .to_owned()
    })
}

/// Gives each task the rows of its query as its expected answer, and leaves out those whose query fails.
fn run_gold_queries(environment: &Environment, column: &str, tasks: &mut Vec<PreparedTask>) -> Result<Vec<String>> {
    let mut failures = Vec::new();
    let mut trivial = 0;
    for task in tasks.iter_mut() {
        let Some(query) = task.answer_columns[column].as_str() else {
            refuse!("{}: `{column}` must be a query", task.place)
        };
        let seen = Task { task_id: task.task_id.clone(), input: task.input.clone(), ..Task::default() };
        let answer = environment.gold_answer(&seen, query)?;
        task.expected = answer.map_err(|cause| failures.push(format!("{}: {cause}", task.place))).ok();
        trivial += usize::from(task.expected.as_ref().is_some_and(|answer| is_trivial(&answer["rows"])));
    }
    let mut notes = Vec::new();
    if let Some(first) = failures.first() {
        let summary = format!("the gold query fails for {} of {} tasks", failures.len(), tasks.len());
        if failures.len() as f64 > MAX_SHARE_OF_BAD_GOLD * tasks.len() as f64 {
            refuse!("{summary}; the first is {first}");
        }
        notes.push(format!("{summary}, which are left out; the first is {first}"));
    }
    notes.extend(
        (trivial > 0)
            .then(|| format!("{trivial} gold queries find no rows, or only 0 or null, as many a wrong query does")),
    );
    tasks.retain(|task| task.expected.is_some());
    Ok(notes)
}

fn is_trivial(value: &Value) -> bool {
    value.as_array().map_or(value.is_null() || value.as_f64() == Some(0.0), |items| items.iter().all(is_trivial))
}
