//! Gives each task its split, and refuses any overlap between them.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use rollbook_core::{Rng, Split, did_you_mean, refuse};

use crate::fields::into_text;
use crate::tasks::{PreparedTask, TaskSettings};

/// A held-out split that no file, column or list of values supplies is drawn from the training tasks. The draw
/// depends only on the seed and on the task's content or its value of `split_by`, so copies of a task go together,
/// and reordering tasks moves none. Under a share, adding tasks moves none either.
pub(crate) fn assign(tasks: &mut [PreparedTask], settings: &TaskSettings, seed: u64) -> Result<()> {
    refuse_overlap(tasks)?;
    hold_out_values(tasks, settings)?;
    let luck = |task: &PreparedTask| Rng::new(seed, format_args!("split/{}", unit(task))).uniform();
    let mut is_drawn = [Split::Test, Split::Val].map(|split| tasks.iter().all(|task| task.split != split)).into_iter();
    // The tasks with less luck than this are held out.
    let mut limit = 0.0;
    for (split, share, count) in
        [(Split::Test, settings.test_share, settings.test_count), (Split::Val, settings.val_share, settings.val_count)]
    {
        if is_drawn.next() != Some(true) {
            if count.is_some() {
                refuse!("tasks.{split}_count is set, but a file, a column or tasks.{split}_values supplies that split");
            }
            continue;
        }
        let mut free =
            Vec::from_iter(tasks.iter_mut().filter(|task| task.split == Split::Train).map(|task| (luck(task), task)));
        free.sort_by(|a, b| a.0.total_cmp(&b.0));
        limit = match count {
            None => limit + share,
            Some(count) if (1..free.len()).contains(&count) => free[count - 1].0.next_up(),
            Some(count) => refuse!(
                "tasks.{split}_count is {count}, and must be above 0 and below the {} tasks that are left",
                free.len()
            ),
        };
        for (_, task) in free.into_iter().take_while(|(luck, _)| *luck < limit) {
            task.split = split;
            task.is_drawn = true;
        }
    }
    if settings.split_by.is_some() {
        refuse_overlap(tasks)?;
        refuse_divided_values(tasks)?;
    }
    for split in [Split::Train, Split::Val, Split::Test] {
        if tasks.iter().all(|task| task.split != split) {
            refuse!(
                "{}: none of the {} tasks falls in the {split} split; add tasks, change tasks.val_share or tasks.test_share, or give a `split` column",
                settings.path.as_deref().unwrap_or("tasks.query".as_ref()).display(),
                tasks.len()
            );
        }
    }
    Ok(())
}

/// What keeps tasks together in a draw.
fn unit(task: &PreparedTask) -> String {
    task.split_value.as_ref().unwrap_or(&task.content_hash).clone()
}

pub(crate) fn plain(value: &str) -> String {
    value.trim().to_lowercase()
}

fn hold_out_values(tasks: &mut [PreparedTask], settings: &TaskSettings) -> Result<()> {
    let present = BTreeSet::from_iter(tasks.iter().filter_map(|task| task.split_value.clone()));
    let mut chosen = HashMap::new();
    for (split, values) in [(Split::Val, &settings.val_values), (Split::Test, &settings.test_values)] {
        for value in values.iter().cloned().map(into_text) {
            let Some(column) = &settings.split_by else {
                refuse!("tasks.{split}_values needs tasks.split_by, to name their column")
            };
            if !present.contains(&plain(&value)) {
                let hint = did_you_mean(&value, present.iter().map(String::as_str));
                refuse!("tasks.{split}_values: no task has `{value}` as its `{column}`{hint}");
            }
            if chosen.insert(plain(&value), split).is_some_and(|earlier| earlier != split) {
                refuse!("`{value}` is in both tasks.val_values and tasks.test_values");
            }
        }
    }
    for task in tasks.iter_mut().filter(|task| task.split == Split::Train) {
        task.split = chosen.get(&unit(task)).copied().unwrap_or(Split::Train);
    }
    Ok(())
}

/// Files and a `split` column can put one value of `split_by` in two splits.
fn refuse_divided_values(tasks: &[PreparedTask]) -> Result<()> {
    let mut by_value = HashMap::new();
    for task in tasks {
        if let Some(other) = by_value.insert(unit(task), task).filter(|other| other.split != task.split) {
            refuse!(
                "{}: this {} task and the {} task at {} both have `{}` in the column of tasks.split_by",
                task.place,
                task.split,
                other.split,
                other.place,
                unit(task)
            );
        }
    }
    Ok(())
}

fn refuse_overlap(tasks: &[PreparedTask]) -> Result<()> {
    let mut by_id = HashMap::new();
    let mut by_content = HashMap::new();
    for task in tasks {
        if let Some(other) = by_content.insert(&task.content_hash, task).filter(|other| other.split != task.split) {
            refuse!(
                "{}: this {} task overlaps the {} task at {}: they have the same prompt",
                task.place,
                task.split,
                other.split,
                other.place
            );
        }
        if let Some(other) = by_id.insert(&task.task_id, task) {
            let cause = if !task.has_id { "prompt, and no id".to_owned() } else { format!("id, `{}`", task.task_id) };
            refuse!("{}: this task overlaps the one at {}: they have the same {cause}", task.place, other.place);
        }
    }
    Ok(())
}
