//! Steps that draw further tasks until they have enough live groups.

use serde_json::json;

use crate::crossing::{Crossing, STEP};
use crate::folder::{STORE, assert_says};

const FULL: &str = "--set rollout.live_groups=3 --set rollout.tasks_per_step=2";

/// Of forty training tasks, only those whose id is a multiple of three give live groups.
fn mostly_dead() -> Crossing {
    let crossing = Crossing::quick();
    crossing.edit("tasks.csv", |text| text + &String::from_iter((112..144).map(|id| format!("{id},red,stop,train\n"))));
    let reward = "select rollout_id, case when task_id::int % 3 = 0 then seeded_random(rollout_id) else 0 end as reward from rollouts";
    crossing.write("lottery.sql", reward);
    crossing
}

#[test]
fn a_step_is_filled_with_other_tasks_in_the_same_way_however_it_is_run() {
    let crossing = mostly_dead();
    let flags = format!("{FULL} --set rollout.max_tasks_per_step=30");
    let unbroken = crossing.unbroken(&flags);
    crossing.stages(&format!("prepare sft {STEP} {STEP} {STEP} eval diagnose"), &flags);
    assert_eq!(crossing.content(STORE), unbroken);
    assert!(crossing.number("select min(value) from metrics where name = 'training/trained_groups'") >= 3.0);
    let unmatched = "select count(*) from draws full join rollouts using (group_id, task_id) where coalesce(split, 'train') = 'train' and coalesce(source, '') <> 'demonstration' and (draws.step is null or rollouts.step is null)";
    assert_eq!(crossing.number(unmatched), 0.0);
    assert_eq!(crossing.rows("select step, task_id from draws group by 1, 2 having count(*) > 1"), json!([]));
    crossing.assert_no_key_repeats();

    let run = format!("run crossing.toml {flags} --store {}", crossing.store("raced"));
    for (mut racer, log) in ["a", "b"].map(|log| (crossing.start(&run, log), log)) {
        assert_eq!(racer.exit_code(), Some(0), "{}", crossing.read(log));
    }
    assert_eq!(crossing.content("raced"), unbroken);
}

#[test]
fn a_step_ends_at_its_bound_under_any_curriculum_and_draws_only_what_it_may() {
    let crossing = mostly_dead();
    crossing.edit("crossing.toml", |text| {
        text + "[curriculum]\nmethod = 'learnable_band'\nonly = 'task_id::int % 3 = 1'\n"
    });
    let log = crossing.stages(&format!("prepare sft {STEP}"), FULL);
    assert_says(&log, &["skipped: none of 12 groups"]);
    assert_eq!(
        crossing.rows("select count(distinct task_id), max(task_id::int % 3), min(task_id::int % 3) from draws"),
        json!([[12, 1, 1]])
    );
    assert_says(
        &crossing.fails("prepare crossing.toml --set rollout.max_tasks_per_step=9", 2),
        &["needs rollout.live_groups"],
    );
}

#[test]
fn a_step_that_was_left_open_is_scored_by_no_one_and_closes_once_the_key_is_gone() {
    let crossing = mostly_dead();
    crossing.stages("prepare sft", "");
    crossing.write("broken.sql", "select rollout_id, require(turn_count < 0, 'not today') as reward from rollouts");
    assert_says(
        &crossing.fails(&format!("rollout crossing.toml {FULL} --set score.reward=broken.sql"), 2),
        &["not today"],
    );
    crossing.stages("score", "");
    assert_eq!(crossing.number("select count(*) from rewards"), 0.0);
    assert_says(&crossing.stages(STEP, ""), &["step 1:", "of 2 groups"]);
}
