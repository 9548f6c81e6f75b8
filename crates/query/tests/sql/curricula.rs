//! The shipped ways of drawing tasks.

use std::collections::{BTreeSet, HashMap};

use rollbook_core::{Rng, Split, StopReason};
use rollbook_query::ScriptKind;
use rollbook_store::rows::{DrawRow, RewardKind, RolloutRow, TaskRow};
use serde_json::{Value, json};

use crate::{Shelf, built_in, reward, rollout, with_params};

/// Tasks whose ids are `<family><number>`, and whose difficulty is their family.
fn tasks(families: &[(&str, usize)]) -> Vec<TaskRow> {
    let task = |family: &str, number: usize| TaskRow {
        run_id: "run".into(),
        task_id: format!("{family} {number:03}"),
        split: Some(Split::Train),
        family: Some(family.into()),
        system: None,
        prompt: String::new(),
        input: json!({"difficulty": family}).to_string(),
        expected: None,
        content_hash: String::new(),
    };
    families.iter().flat_map(|&(family, size)| (0..size).map(move |number| task(family, number))).collect()
}

struct Course {
    shelf: Shelf,
    method: &'static str,
    params: Value,
    draws: Vec<DrawRow>,
}

impl Course {
    fn new(method: &'static str, params: Value) -> Self {
        Self { shelf: Shelf::new(), method, params, draws: Vec::new() }
    }

    fn try_step(&mut self, tasks: &[TaskRow], count: usize) -> anyhow::Result<Vec<String>> {
        let step = self.draws.last().map_or(1, |last| last.step + 1);
        (self.params["seed"], self.params["step"], self.params["count"]) = ("7".into(), step.into(), count.into());
        let script = with_params(built_in(ScriptKind::Curriculum, self.method), self.params.clone());
        let drawn = self.shelf.snapshot().with_rows(tasks)?.with_rows(&self.draws)?.draws(&script, count)?;
        let row = |(task_id, epoch)| DrawRow { run_id: "run".into(), step, group_id: String::new(), task_id, epoch };
        self.draws.extend(drawn.iter().cloned().map(row));
        Ok(drawn.into_iter().map(|(task_id, _)| task_id).collect())
    }

    fn steps(&mut self, tasks: &[TaskRow], steps: usize, count: usize) -> Vec<String> {
        let drawn = Vec::from_iter((0..steps).flat_map(|_| self.try_step(tasks, count).unwrap()));
        assert_eq!(drawn.len(), steps * count);
        drawn
    }
}

fn by_family(drawn: &[String]) -> HashMap<&str, usize> {
    let mut counts = HashMap::new();
    drawn.iter().for_each(|id| *counts.entry(id.split(' ').next().unwrap()).or_default() += 1);
    counts
}

#[test]
fn epochs_continue_across_their_boundaries_whatever_the_size_of_a_step() {
    let pool = tasks(&[("a", 6)]);
    let expected = Vec::from_iter(Rng::epochs(7, "tasks", 6).take(30).map(|index| pool[index].task_id.clone()));
    for count in [3, 5, 6, 15] {
        assert_eq!(Course::new("epochs", json!({})).steps(&pool, 30 / count, count), expected);
    }
}

#[test]
fn appended_tasks_join_the_epoch_under_way_and_do_not_catch_up_on_earlier_ones() {
    let mut course = Course::new("epochs", json!({}));
    let grown = tasks(&[("a", 6), ("b", 4)]);
    let before = course.steps(&grown[..6], 5, 4);
    let rest = course.steps(&grown, 2, 4);
    assert_eq!(BTreeSet::from_iter(before[18..].iter().chain(&rest)).len(), 10);
    assert_eq!(BTreeSet::from_iter(course.steps(&grown, 2, 5)).len(), 10);
}

#[test]
fn the_learnable_band_prefers_tasks_that_lately_both_passed_and_failed() {
    let pool = tasks(&[("solved", 20), ("hopeless", 20), ("mixed", 20), ("new", 20), ("learned", 20)]);
    let mut course =
        Course::new("learnable_band", json!({"low": 0.1, "high": 0.9, "memory": 1, "outside": 0.05, "threshold": 1}));
    let mut rollouts = Vec::new();
    let mut rewards = Vec::new();
    for task in &pool {
        let history: &[[f64; 2]] = match task.family.as_deref().unwrap() {
            "solved" => &[[1.0, 1.0]],
            "hopeless" => &[[0.0, 0.5]],
            "mixed" => &[[0.0, 0.0], [1.0, 0.0]],
            "learned" => &[[1.0, 0.0], [1.0, 1.0]],
            _ => &[],
        };
        for (step, value) in history.iter().enumerate().flat_map(|(step, group)| group.map(|value| (step, value))) {
            let row = rollout(rollouts.len(), &format!("{}/{step}", task.task_id), StopReason::Completed, "");
            rewards.push(reward(rollouts.len(), RewardKind::Training, Some(value)));
            rollouts.push(RolloutRow { task_id: task.task_id.clone(), step: Some(step), ..row });
        }
    }
    course.shelf.add(&rollouts).add(&rewards);
    let drawn = course.steps(&pool, 25, 8);
    let counts = by_family(&drawn);
    assert!(["mixed", "new"].iter().all(|family| counts[family] > 70), "{counts:?}");
    assert!(["solved", "hopeless", "learned"].iter().all(|family| (1..15).contains(&counts[family])), "{counts:?}");
}

#[test]
fn harder_stages_open_in_turn_by_name_or_by_number() {
    let params =
        json!({"column": "difficulty", "levels": ["easy", "medium", "hard"], "stages": 3, "steps_per_stage": 2});
    for levels in [["Easy", "medium", "hard"], ["2", "9.5", "10"]] {
        let mut course = Course::new("easy_to_hard", params.clone());
        let pool = tasks(&levels.map(|level| (level, 8)));
        for open in [1, 2, 3, 3] {
            let drawn = course.steps(&pool, 2, 8);
            assert_eq!(
                BTreeSet::from_iter(by_family(&drawn).into_keys()),
                BTreeSet::from_iter(levels[..open].to_vec())
            );
        }
    }
    let error = Course::new("easy_to_hard", params).try_step(&tasks(&[("easy", 3), ("tough", 1)]), 2).unwrap_err();
    assert!(format!("{error:#}").contains("the task `tough 000` has no number or level"), "{error:#}");
}

#[test]
fn families_get_their_weights_whatever_their_sizes() {
    let pool = tasks(&[("big", 100), ("off", 10), ("small", 4)]);
    let mut course = Course::new("weighted_families", json!({"weights": {"small": 3, "off": 0}}));
    let drawn = course.steps(&pool, 10, 8);
    assert_eq!(by_family(&drawn), HashMap::from([("small", 60), ("big", 20)]));
    assert_eq!(BTreeSet::from_iter(&drawn).len(), 24);
    assert!((20..40).contains(&by_family(&course.steps(&pool, 40, 1))["small"]));
    let error = Course::new("weighted_families", json!({"weights": {"smal": 3}})).try_step(&pool, 8).unwrap_err();
    assert!(format!("{error:#}").contains("the weight of `smal`"), "{error:#}");
}

#[test]
fn tasks_that_keep_coming_out_dead_are_drawn_less_and_never_dropped() {
    let pool = tasks(&[("dead", 20), ("revived", 20), ("untried", 20)]);
    assert!(built_in(ScriptKind::Curriculum, "live_tasks").text.contains("params = { decay = 0.5, floor = 0.1 }"));
    let mut course = Course::new("live_tasks", json!({"decay": 0.5, "floor": 0.1}));
    assert_eq!(course.steps(&pool, 3, 25), Course::new("epochs", json!({})).steps(&pool, 3, 25));

    let mut rollouts = Vec::new();
    let mut rewards = Vec::new();
    for task in &pool[..40] {
        for (step, member) in (1..=3).flat_map(|step| [(step, 0), (step, 1)]) {
            let group = format!("{} {step}", task.task_id);
            let id = rollouts.len();
            let is_winner = task.task_id.starts_with("revived") && (step, member) == (3, 0);
            rollouts.push(RolloutRow {
                task_id: task.task_id.clone(),
                step: Some(step),
                ..rollout(id, &group, StopReason::Completed, "")
            });
            rewards.push(reward(id, RewardKind::Training, Some(f64::from(is_winner))));
        }
    }
    course.shelf.add(&rollouts).add(&rewards);
    let drawn = course.steps(&pool, 10, 85);
    let counts = by_family(&drawn);
    // Three dead groups leave one chance in eight.
    assert!(counts["revived"].abs_diff(counts["untried"]) < 20 && (25..80).contains(&counts["dead"]), "{counts:?}");
    course.steps(&pool[..2], 2, 30);
}
