//! What each stage does and refuses, called alone.

use serde_json::json;

use crate::crossing::{Crossing, STEP};

#[test]
fn a_stage_with_nothing_to_do_says_what_the_run_waits_for() {
    let crossing = Crossing::new();
    assert_eq!(crossing.stages("train", ""), "nothing to do; the run waits for `prepare`\n");
    assert!(crossing.stages("prepare rollout", "").ends_with("nothing to do; step 1 would need `sft` next\n"));
    assert_eq!(crossing.number("select count(*) from rollouts where source = 'sampled'"), 0.0);
}

#[test]
fn rollouts_run_ahead_only_to_the_bound_and_older_ones_are_never_trained_on() {
    let crossing = Crossing::warmed_up();
    let flags =
        "--set train.steps=9 --set rollout.top_p=0.95 --set rollout.temperature=1.3 --set train.max_steps_off_policy";
    crossing.stages("rollout rollout rollout rollout", &format!("{flags}=2"));
    assert_eq!(crossing.number("select max(step) from rollouts"), 3.0);

    crossing.stages("score advantage train", &format!("{flags}=1"));
    let batches = "select step, staleness, bool_or(excluded_reason is null), bool_and(excluded_reason is not distinct from 'stale') as is_stale
                   from batches where step > 0 group by step, staleness order by step";
    assert_eq!(crossing.rows(batches), json!([[1, 0, true, false], [2, 1, true, false], [3, 2, false, true]]));
    assert_eq!(crossing.number("select max(step) from policies"), 2.0);
    assert!(crossing.number("select value from metrics where name = 'training/mismatch/max'") < 1e-3);
    assert!(crossing.number("select value from metrics where name = 'training/kl' and step = 2") > 1e-6);
}

#[test]
fn a_batch_with_no_signal_changes_no_weights_and_moves_on_to_other_tasks() {
    let crossing = Crossing::warmed_up();
    crossing
        .write("tied.sql", "select rollout_id, case when group_id not like '%0' then 0.1 end as reward from rollouts");
    crossing.stages(STEP, "");
    let log = crossing.stages(STEP, "--set score.reward=tied.sql --accept-reward");
    assert!(log.contains("gave no value for some rollouts of rl-0002-train: 8 null"), "{log}");
    assert!(
        log.contains("skipped: none of 4 groups can be trained on (rollouts: 24 dead_group, 8 no_reward)"),
        "{log}"
    );
    crossing.stages(STEP, "--accept-reward");

    let policies = "select policy_version, parent_version from policies where step > 0 order by step";
    assert_eq!(
        crossing.rows(policies),
        json!([["crossing/rl-0001", "crossing/sft"], ["crossing/rl-0003", "crossing/rl-0001"]])
    );
    let counts = "select name, value from metrics where phase = 'rl' and step = 2 and name ~ '^training/(excluded|.*groups)' order by name";
    let expected = json!([
        ["training/excluded/dead_group", 24.0],
        ["training/excluded/no_reward", 8.0],
        ["training/num_groups", 4.0],
        ["training/trained_groups", 0.0]
    ]);
    assert_eq!(crossing.rows(counts), expected);
    assert_eq!(crossing.number("select count(distinct task_id) from rollouts where step > 0"), 12.0);
    assert!(crossing.ok("status").0.contains("3 RL steps (1 skipped)"));
}

#[test]
fn an_edited_reward_is_a_new_version_and_the_old_scores_stay() {
    let crossing = Crossing::new();
    crossing.stages("prepare sft rollout", "--set sft.steps=1");
    for value in [1, 2] {
        crossing.write("mine.sql", format!("select rollout_id, {value} as reward from rollouts"));
        crossing.stages("score score", "--set score.reward=mine.sql");
    }
    assert_eq!(crossing.rows("select count(*), count(distinct reward_version) from rewards"), json!([[64, 2]]));
    assert!(crossing.stages("train", "").contains("would need `score` next"));
    assert_eq!(crossing.rows("select reward, count(*) from current_rewards group by reward"), json!([[2.0, 32]]));
    assert_eq!(
        crossing.rows("select text like '%2 as reward%' from reward_versions order by ordinal"),
        json!([[false], [true]])
    );
}

#[test]
fn a_stages_sql_can_read_current_rewards_at_every_step() {
    let crossing = Crossing::new();
    crossing.write("raw.sql", "select rollout_id, reward as advantage from current_rewards");
    crossing.stages("prepare sft rollout rollout score advantage", "--set sft.steps=1 --set advantage.method=raw.sql");
    assert_eq!(crossing.number("select count(advantage) from advantages"), 64.0);
}

#[test]
fn demonstrations_of_held_out_tasks_are_not_trained_on() {
    let crossing = Crossing::new();
    // These now repeat the prompts of tasks 300 to 399.
    crossing.edit("demonstrations.jsonl", |text| text.replace(r#""content":"4"#, r#""content":"3"#));
    crossing.stages("prepare sft", "--set sft.steps=16");
    let reasons = "select distinct tasks.split, excluded_reason from batches join rollouts using (rollout_id) join tasks using (task_id) order by 1";
    assert_eq!(crossing.rows(reasons), json!([["test", "held_out"], ["train", null], ["val", "held_out"]]));
}

#[test]
fn a_gap_between_sampler_and_trainer_stops_training_and_commits_nothing() {
    let crossing = Crossing::warmed_up();
    crossing.stages("rollout score advantage", "--set model.precision=bf16");
    assert!(
        crossing.fails("train crossing.toml --set train.max_mismatch=1e-5", 1).contains("log-probabilities differ by")
    );
    assert_eq!(crossing.number("select count(*) from batches where step > 0"), 0.0);
}

#[test]
fn a_batch_in_which_every_episode_fails_is_an_error_and_stays_pending() {
    let crossing = Crossing::new();
    crossing.edit("crossing.toml", |text| text.replace("demonstrations = ", "# "));
    let mut weights = std::fs::read(crossing.path("model/model.safetensors")).unwrap();
    let length = weights.len();
    weights[length - 4..].copy_from_slice(&f32::NAN.to_le_bytes());
    crossing.write("model/model.safetensors", weights);
    crossing.stages("prepare", "");
    let error = crossing.fails("rollout crossing.toml", 1);
    assert!(error.contains("all 32 episodes failed") && error.contains("not finite"), "{error}");
    assert_eq!(crossing.number("select count(*) from rollouts"), 0.0);
}

/// Every batch after the first is stale here, so no rollout's ratio can be expected to be 1.
#[test]
fn the_gap_is_found_in_stale_rollouts_too() {
    let crossing = Crossing::warmed_up();
    crossing.stages("rollout", "");
    crossing.stages("rollout score advantage", "--set model.precision=bf16");
    let error = crossing.fails("train crossing.toml --set train.max_mismatch=1e-5", 1);
    assert!(error.contains("step 1: reward") && error.contains("step 2 was not trained"), "{error}");
}
