//! The part of `prepare` that turns the user's tasks into rows.

use std::collections::HashMap;

use anyhow::Result;
use rollbook_core::{Record, Task, refuse};
use rollbook_env::Environment;
use rollbook_ingest::{PreparedTask, SopBench, Supplement, read_tasks_with};
use rollbook_query::Snapshot;
use rollbook_store::rows::{AnswerRow, TaskRow};
use serde_json::{Value, json};

use crate::run::Run;

/// The key of a task's `input` that has the hash of its own database, so that a changed file is a changed task.
const DATABASE_HASH: &str = "rollbook_database";
/// Public sets have a few gold queries that do not run. A larger share than this is a mistake in the pipeline.
const MAX_SHARE_OF_BAD_GOLD: f64 = 0.05;

#[derive(Default)]
pub(super) struct TaskRows {
    /// In the order of their ids, so that the order of a file's rows changes nothing.
    pub tasks: Vec<TaskRow>,
    pub answers: Vec<AnswerRow>,
    /// What the user should know before training on them.
    pub notes: Vec<String>,
}

impl Run<'_> {
    /// Without paths, which differ with the working folder.
    pub(super) fn task_settings(&self) -> Value {
        let tasks = &self.settings().tasks;
        let first = json!([
            tasks.val_share,
            tasks.test_share,
            tasks.id,
            tasks.family,
            tasks.system,
            tasks.prompt,
            tasks.expected
        ]);
        // A run that uses none of these keeps the value that it was first pinned with.
        let later = json!([tasks.val_count, tasks.test_count, tasks.split_by, tasks.system_template, tasks.gold_query]);
        let is_unused = later.as_array().into_iter().flatten().all(Value::is_null);
        if is_unused { first } else { json!([first, later, tasks.val_values, tasks.test_values]) }
    }

    /// A query runs only once, since the store that it reads keeps growing.
    pub(super) fn task_rows(&self) -> Result<TaskRows> {
        let settings = self.settings();
        let query = self.pipeline.scripts.tasks.as_ref();
        if query.is_some() && self.ledger.pins().is_some() {
            return Ok(TaskRows { tasks: self.tasks()?.to_vec(), ..TaskRows::default() });
        }
        let queried = query.map(|query| Snapshot::of_store(&self.store)?.query(query)?.records()).transpose()?;
        let of_domain =
            settings.tasks.sop_bench.as_deref().map(|folder| SopBench::read(folder)?.tasks()).transpose()?;
        let with_databases = settings.environment.database.as_ref().map(|_| self.environment()).transpose()?;
        let describe =
            |columns: &Record| with_databases.map_or(Ok(None), |environment| environment.describe_database(columns));
        let supplement = Supplement {
            names: if with_databases.is_some() { &["schema", "tables"] } else { &[] },
            values: &|columns| Ok(describe(columns)?.map(|database| database.variables).unwrap_or_default()),
        };
        let mut tasks = read_tasks_with(&settings.tasks, queried.or(of_domain), settings.seed, supplement)?;
        for task in &mut tasks {
            if let Some(database) = describe(&task.input)? {
                task.input.insert(DATABASE_HASH.to_owned(), database.hash.into());
            }
        }

        let mut notes =
            Vec::from_iter(settings.tasks.system.as_deref().and_then(|system| unfilled_braces(system, &tasks)));
        if let Some(column) = &settings.tasks.gold_query {
            notes.extend(run_gold_queries(self.environment()?, column, &mut tasks)?);
        }
        if settings.tasks.split_by.is_some() {
            self.keep_values_together(&mut tasks)?;
        }
        tasks.sort_by(|a, b| a.task_id.cmp(&b.task_id));
        let run = &self.pipeline.name;
        let answers = tasks.iter().filter_map(|task| answer_row(run, task)).collect();
        let mut tasks = Vec::from_iter(tasks.into_iter().map(|task| task_row(run, task)));
        self.keep_ancestors_splits(&mut tasks)?;
        Ok(TaskRows { tasks, answers, notes })
    }

    /// A new task joins those with its value of `split_by` that this run or an ancestor has, wherever the settings would now put it.
    fn keep_values_together(&self, tasks: &mut [PreparedTask]) -> Result<()> {
        let mut stored = HashMap::new();
        for ledger in self.ledger.line() {
            let rows = self.store.rows::<TaskRow>(&ledger.prepared_files())?;
            stored.extend(rows.into_iter().filter_map(|row| Some((row.content_hash, row.split?))));
        }
        let of_values =
            tasks.iter().filter_map(|task| Some((task.split_value.clone(), *stored.get(&task.content_hash)?)));
        let of_values: HashMap<_, _> = of_values.collect();
        for task in tasks.iter_mut().filter(|task| !stored.contains_key(&task.content_hash)) {
            task.split = of_values.get(&task.split_value).copied().unwrap_or(task.split);
        }
        Ok(())
    }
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
