//! Advantages, losses, filters and curricula, through the stages.

use serde_json::{Value, json};

use crate::crossing::{Crossing, STEP};
use crate::folder::{STORE, assert_says};

fn metric(crossing: &Crossing, run: &str, step: usize, name: &str) -> f64 {
    crossing.number(&format!("select value from metrics where run_id = '{run}' and phase = 'rl' and step = {step} and name = 'training/{name}'"))
}

#[test]
fn each_turns_tokens_train_with_that_turns_advantage_and_raw_turn_rewards_stay() {
    let crossing = Crossing::warmed_up();
    crossing.write("turns.sql", "select rollout_id, turn, 1 + 3 * turn as reward from turns");
    let flags = "--set score.reward=turns.sql --set advantage.method=monte_carlo --set advantage.params.gamma=0.5 --set train.aggregation=token-sum";
    crossing.stages(STEP, flags);
    let pair = "select turn_rewards, array_agg(advantage order by turn) from rewards join advantages using (rollout_id) where reward = 5 group by rollout_id, 1 limit 1";
    assert_eq!(crossing.rows(pair), json!([[[1.0, 4.0], [3.0, 4.0]]]));
    // At a ratio of 1, a token's loss is minus its advantage.
    let expected = crossing.number(
        "select -sum(advantage * cardinality(sampled_ids)) from turns join advantages using (rollout_id, turn)",
    );
    assert!((metric(&crossing, "crossing", 1, "loss") / expected - 1.0).abs() < 1e-4);
    assert_says(&crossing.ok("show").0, &["in turn 0 = "]);
    assert_eq!(
        crossing.rescore("--reward turns.sql --method group_based_per_turn --method-param gamma=0.9")["method"],
        "group_based_per_turn"
    );
}

#[test]
fn every_term_of_the_loss_reaches_the_update() {
    let crossing = Crossing::warmed_up();
    crossing.stages("rollout rollout score advantage", "");
    crossing.stages("train", "--set train.steps=1 --set train.learning_rate=5e-3");
    let variants = [
        ("ppo", ""),
        ("cispo", "loss=cispo clip_high=1.1"),
        ("is", "loss=importance_sampling"),
        ("gspo", "loss=gspo"),
        ("dual", "dual_clip=1.01"),
        ("decoupled", "decoupled=true max_decoupled_weight=1e6"),
        ("twice", "updates_per_step=2"),
        ("sum", "aggregation=seq-mean-token-sum-norm norm_length=3"),
        ("sft", "kl_coefficient=1"),
        ("base", "kl_coefficient=1 kl_reference=base"),
        ("entropy", "entropy_bonus=1"),
    ];
    // Each fork's first batch is the same stale rollouts.
    let mut norms = variants.map(|(run, keys)| {
        let keys: String = keys.split_whitespace().map(|key| format!(" --set train.{key}")).collect();
        crossing.stages("prepare train", &format!("--from crossing@1 --set name={run}{keys}"));
        metric(&crossing, run, 2, "grad_norm")
    });
    // With one update a step, decoupled PPO never clips, and so is importance sampling.
    assert!((norms[5] / norms[2] - 1.0).abs() < 1e-4, "{norms:?}");
    norms[5] = 0.0;
    norms.sort_by(f64::total_cmp);
    assert!(norms.windows(2).all(|pair| pair[1] > pair[0] * 1.0001), "{norms:?}");

    // The sampler was the warmed-up policy, which is the reference by default.
    let to_sampler = crossing.number(
        "select avg(exp(gap) - 1 - gap) from (select unnest(flatten(sampler)) - unnest(trainer_logprobs) as gap from batches join (
             select rollout_id, array_agg(logprobs order by turn) as sampler from turns group by rollout_id
         ) as sampled using (rollout_id) where run_id = 'sft' and excluded_reason is null)",
    );
    let [to_sft, to_base] = ["sft", "base"].map(|run| metric(&crossing, run, 2, "reference_kl"));
    assert!((to_sft / to_sampler - 1.0).abs() < 1e-2 && to_base > 2.0 * to_sft, "{to_sft} {to_sampler} {to_base}");
    assert_eq!(metric(&crossing, "twice", 2, "kl"), metric(&crossing, "ppo", 2, "kl"));
    assert_says(
        &crossing.fails("train crossing.toml --set train.loss=gspo --set train.aggregation=token-sum", 2),
        &["only with"],
    );
}

#[test]
fn a_filter_sees_staleness_and_cannot_lift_the_bound() {
    let crossing = Crossing::quick();
    crossing.write("all.sql", "select rollout_id, null::text as excluded_reason from rollouts");
    crossing.stages(
        "prepare sft rollout rollout rollout rollout rollout score advantage",
        "--set train.steps=5 --set train.max_steps_off_policy=4",
    );
    for (step, keys) in [
        (2, "filter_params.max_staleness=0"),
        (3, "filter_params.skip_truncated=true"),
        (5, "filter=all.sql --set train.max_steps_off_policy=0"),
    ] {
        crossing.stages("train", &format!("--set train.steps={step} --set train.{keys}"));
    }
    let mostly = "select step, first_value(excluded_reason order by rows desc) from (
        select step, excluded_reason, count(*) as rows from batches where step > 0 group by 1, 2) group by step order by step";
    assert_eq!(crossing.rows(mostly), json!([[1, null], [2, "stale"], [3, "truncated"], [4, "stale"], [5, "stale"]]));
}

#[test]
fn a_curriculum_sees_the_history_of_training_and_can_draw_no_held_out_task() {
    let crossing = Crossing::quick();
    crossing.write("again.sql", "select task_id from rollouts join rewards using (rollout_id) group by task_id order by max(reward) desc, task_id limit 1");
    crossing.write("leak.sql", "select '100' as task_id");
    crossing.write("broad.sql", "select task_id from tasks union select task_id from rollouts order by 1");
    crossing.stages(&format!("prepare sft eval {STEP}"), "");
    assert_says(
        &crossing.fails("rollout crossing.toml --set curriculum.method=leak.sql", 2),
        &["draws `100`, which is no training task"],
    );
    for method in ["again.sql", "broad.sql", "learnable_band"] {
        crossing.stages(STEP, &format!("--set curriculum.method={method} --set train.steps=9"));
    }
    let best = crossing.rows("select task_id from rollouts join rewards using (rollout_id) where step = 1 order by reward desc, task_id limit 1");
    let drawn = |step| crossing.rows(&format!("select task_id from draws where step = {step} order by group_id"));
    assert_eq!(drawn(2), Value::from(vec![best[0].clone(); 4]));
    assert_eq!(drawn(3), json!([["104"], ["105"], ["106"], ["107"]]));
    assert_eq!(
        crossing.number("select count(*) from rollouts join draws using (group_id, task_id) where split = 'train'"),
        48.0
    );
    assert_says(
        &crossing.fails("prepare crossing.toml --set name=new --set curriculum.method=easy_to_hard", 2),
        &["column `difficulty`"],
    );
    assert_says(&crossing.fails("run crossing.toml --set curriculum.params.cout=1", 2), &["no parameter `cout`"]);
}

#[test]
fn appended_tasks_join_training_and_move_no_task_and_no_evaluation() {
    let crossing = Crossing::new();
    let flags = "--set sft.steps=2 --set rollout.group_size=2";
    crossing.stages("run", &format!("{flags} --steps 1"));
    let splits = "select task_id, split from tasks where task_id < '400' order by 1";
    let before = crossing.rows(splits);
    crossing.edit("tasks.csv", |text| text + &(600..900).map(|id| format!("{id},red,stop\n")).collect::<String>());
    assert_says(&crossing.stages("run", &format!("{flags} --steps 5")), &["held-out tasks joined"]);
    assert_eq!(crossing.rows(splits), before);
    assert_eq!(
        crossing.rows("select count(*), count(distinct split) from tasks where task_id >= '600'"),
        json!([[300, 3]])
    );
    let used = "select distinct tasks.split from rollouts join tasks using (task_id) where tasks.task_id >= '600'";
    assert_eq!(crossing.rows(used), json!([["train"]]));
    assert_eq!(crossing.number("select count(distinct value) from metrics where name = 'val/num_tasks'"), 1.0);

    let content = crossing.content(STORE);
    let whole = crossing.read("tasks.csv");
    let held_out =
        crossing.rows("select min(task_id) from tasks where split = 'val'")[0][0].as_str().unwrap().to_owned();
    let row = format!("\n{held_out},");
    crossing.write("tasks.csv", whole.replace(&row, &format!("{row}dim ")));
    assert_says(&crossing.fails("prepare crossing.toml", 2), &[&format!("the task `{held_out}` is not as it was")]);
    crossing.write("tasks.csv", whole.replace(&row, "\n999,"));
    assert_says(&crossing.fails("prepare crossing.toml", 2), &[&format!("the task `{held_out}` is gone")]);
    assert_says(&crossing.ok("status").0, &["`prepare` is failing"]);
    crossing.write("tasks.csv", whole + "901,red,st");
    assert_says(&crossing.stages("prepare", flags), &["ends within a line"]);
    assert!(!crossing.ok("status").0.contains("failing"));
    crossing
        .edit("tasks.csv", |text| text + "op\n" + &(902..920).map(|id| format!("{id},red,stop\n")).collect::<String>());
    crossing.write("picky.sql", "select task_id from tasks where require(task_id < '901', 'too high')");
    assert_says(
        &crossing.fails(&format!("prepare crossing.toml {flags} --set curriculum.method=picky.sql"), 2),
        &["too high"],
    );
    assert_eq!(crossing.content(STORE), content);
}
