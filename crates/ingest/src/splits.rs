//! Gives each task its split, and refuses any overlap between them.

use std::collections::HashMap;

use anyhow::Result;
use rollbook_core::{Rng, Split, refuse};

use crate::tasks::{PreparedTask, TaskSettings};

/// A held-out split that no file or column supplies is drawn from the training tasks. The draw depends
/// only on the seed and the task's content, so copies of a task go together, and adding or reordering
/// tasks moves none.
pub(crate) fn assign(tasks: &mut [PreparedTask], settings: &TaskSettings, seed: u64) -> Result<()> {
    refuse_overlap(tasks)?;
    let share = |split, share: f64| if tasks.iter().any(|task| task.split == split) { 0.0 } else { share };
    let (test, val) = (share(Split::Test, settings.test_share), share(Split::Val, settings.val_share));
    for task in tasks.iter_mut().filter(|task| task.split == Split::Train) {
        match Rng::new(seed, format_args!("split/{}", task.content_hash)).uniform() {
            draw if draw < test => task.split = Split::Test,
            draw if draw < test + val => task.split = Split::Val,
            _ => {}
        }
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

fn refuse_overlap(tasks: &[PreparedTask]) -> Result<()> {
    let (mut by_id, mut by_content) = (HashMap::new(), HashMap::new());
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
            let cause = if task.task_id == task.content_hash {
                "prompt, and no id".to_owned()
            } else {
                format!("id, `{}`", task.task_id)
            };
            refuse!("{}: this task overlaps the one at {}: they have the same {cause}", task.place, other.place);
        }
    }
    Ok(())
}
