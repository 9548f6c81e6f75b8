//! A run whose user changes their mind.

use serde_json::{Value, json};

use crate::folder::{assert_says, wait_until};
use crate::lottery::{follow, project, status};
use crate::support::items;

fn changes(status: &Value) -> Vec<&str> {
    items(&status["changes"]).iter().map(|change| change["what"].as_str().unwrap()).collect()
}

#[test]
fn comments_spacing_and_line_endings_change_no_identity() {
    let folder = project();
    let more = "tasks.system = \"\"\"Be\nbrief.\"\"\"\n[environment.tools.look]\ndescription = 'Looks.'\nsql = 'select 1 as road -- alwys'\n";
    folder.edit("p.toml", |text| text + more);
    folder
        .edit("lottery.sql", |text| format!("-- rollbook: params.k = 2\n{}", text.replace("seeded_", "$k * seeded_")));
    folder.ok("run p.toml --steps 1");
    folder.edit("judge.sql", |text| text.replace("anwser", "answer -> 1").replace(" from", "\r\n  FROM") + ";\n");
    folder.edit("lottery.sql", |text| format!("/* by lot */\n{}", text.replace("-- rollbook", "  --rollbook")));
    folder.edit("p.toml", |text| {
        format!("# Mine.\n{text}").replace("alwys", "always").replace("1 as", "1   as").replace('\n', "\r\n")
    });
    folder.ok("run p.toml");
    assert_eq!(folder.rows("select reward_name from reward_versions order by 1"), json!([["judge"], ["lottery"]]));
    assert_eq!(changes(&status(&folder, "p")), ["train.steps: from 1 to 2"]);
}

#[test]
fn an_accepted_evaluation_scores_every_policy_again_and_samples_nothing() {
    let folder = project();
    folder.ok("run p.toml");
    let sampled = "select count(*) from rollouts";
    let before = folder.rows(sampled);
    folder.edit("judge.sql", |text| text.replace("task_id < 'v3'", "task_id < 'v7' and phase = 'base'"));
    assert_says(&folder.fails("run p.toml", 2), &["the evaluation changed", "--accept-evaluation"]);

    folder.fails("run p.toml --accept-evaluation --set seed=3", 2);
    assert_eq!(status(&folder, "p")["changes"], json!([]));
    folder.ok("prepare p.toml --accept-evaluation");
    assert_says(&folder.fails("export --policy p -o best", 2), &["has no best policy"]);
    folder.ok("run p.toml");
    let now = status(&folder, "p");
    let figures = items(&now["milestones"]).iter().map(|row| json!([row["policy_version"], row["val"]["rate"]]));
    assert_eq!(Value::from_iter(figures), json!([["p/base", 0.7], ["p/base", 0.7]]));
    assert!(now["is_finished"] == true && changes(&now)[0].starts_with("the evaluation: from judge@"));
    assert_eq!(
        folder.rows("select name, step, value from metrics where name like 'val%/success_rate' order by 1, 2"),
        json!([
            ["val.2/success_rate", 0, 0.7],
            ["val.2/success_rate", 2, 0.0],
            ["val/success_rate", 0, 0.3],
            ["val/success_rate", 2, 0.3]
        ])
    );
    assert_eq!(folder.rows("select distinct success from graded_rollouts where is_training"), json!([[0.0]]));
    assert_says(&folder.read("rollbook-store/p.html"), &[r#""val/success_rate":[[0,0.7],[2,0.0]]"#]);
    assert_eq!(folder.rows(sampled), before);
    folder.assert_no_key_repeats();
}

#[test]
fn training_tasks_can_be_dropped_corrected_and_restored() {
    let folder = project();
    folder.write("seen.py", "def reward(rollout):\n    return len(rollout['expected'])");
    folder.write("lottery.sql", "-- rollbook: uses = ['seen.py']
        select rollout_id, seeded_random(rollout_id) as reward, length(expected) - 2 as in_sql, rewards.reward as in_python
        from rollouts join tasks using (run_id, task_id) join rewards using (rollout_id)");
    folder.edit("p.toml", |text| text.replace("tasks_per_step = 2", "tasks_per_step = 4"));
    folder.ok("run p.toml --steps 1");
    folder.ok("rollout p.toml");
    let first = folder.read("tasks.csv");
    folder.write("tasks.csv", first.replace("t0,t0 red,stop,train\n", "").replace("t1 red,stop", "t1 green,go"));
    assert_says(&folder.ok("run p.toml --steps 3").1, &["training tasks: dropped `t0`; corrected `t1`"]);

    let fates = "select distinct batches.step, task_id, excluded_reason from batches join rollouts using (rollout_id) where task_id < 't2' order by 1, 2";
    assert_eq!(
        folder.rows(fates),
        json!([
            [1, "t0", null],
            [1, "t1", null],
            [2, "t0", "task_changed"],
            [2, "t1", "task_changed"],
            [3, "t1", null]
        ])
    );
    // A rescoring sees each step's tasks as they were when it was trained.
    folder.edit("lottery.sql", |text| text.replace("seeded_random(rollout_id)", "1"));
    folder.ok("rescore --reward lottery.sql");
    let seen = "select distinct step, components, content from rollouts join current_rewards using (rollout_id) join messages using (rollout_id)
        where task_id = 't1' and reward_name = 'lottery' and step <> 2 and role = 'user' order by 1";
    let lengths = |length: f64| json!({"in_sql": length, "in_python": length}).to_string();
    assert_eq!(folder.rows(seen), json!([[1, lengths(4.0), "t1 red"], [3, lengths(2.0), "t1 green"]]));
    assert_eq!(
        folder.rows(
            "select prompt, was ->> 'prompt' from tasks join (select task_id, was from corrections) using (task_id)"
        ),
        json!([["t1 green", "t1 red"]])
    );

    folder.write("tasks.csv", first);
    assert_says(&folder.ok("prepare p.toml").1, &["restored `t0`; corrected `t1`"]);
    assert_says(
        &folder.ok("status --run p").0,
        &["after step 1: training tasks: dropped `t0`", "after step 3: training tasks: restored"],
    );
    folder.assert_no_key_repeats();
}

#[test]
fn a_change_that_needs_a_fork_comes_with_the_command() {
    let folder = project();
    folder.ok("run p.toml --set name=2024");
    folder.edit("tasks.csv", |text| text.replace("v1 red", "v1 amber"));
    let refusal = folder.fails("run p.toml --set name=2024 --set train.max_steps_off_policy=0", 2);
    assert_says(
        &refusal,
        &[
            "the task `v1` is not as it was",
            "--set train.max_steps_off_policy=0 --from 2024@2 --set name=2024-from-2 --steps 3",
        ],
    );
    assert_says(&follow(&folder, &refusal), &["Run 2024-from-2: 3 RL steps; it is finished"]);
    // The name that it advises is a new one.
    assert_says(&folder.fails("prepare p.toml --set name=2024", 2), &["--set name=2024-from-2-2"]);

    let refusal = folder.fails("prepare p.toml --set name=2024 --set model.lora_rank=2", 2);
    assert_says(&refusal, &["start a new run", "--set model.lora_rank=2 --set name=2024-2"]);
    assert_says(&folder.fails("prepare p.toml --from 2024@2", 2), &["--set train.steps=3"]);
    folder.edit("tasks.csv", |text| text.replace("t0 red,stop,train", "t0 red,stop,val"));
    assert_says(&folder.fails("prepare p.toml --from 2024@1", 2), &["the task `t0` is held out here"]);
}

#[test]
fn neither_a_fork_nor_a_check_of_another_reward_leaves_anything_in_a_run() {
    let folder = project();
    folder.ok("run p.toml --steps 3");
    let parent = || {
        let tables = ["rewards", "advantages", "reward_versions", "findings"]
            .map(|table| format!("select count(*) from {table} where run_id = 'p'"));
        let current = "select step, count(*), round(sum(reward), 9) from rollouts join current_rewards using (rollout_id) where rollouts.run_id = 'p' group by 1 order by 1";
        let graded = "select step, count(reward), round(sum(reward), 9) from graded_rollouts where run_id = 'p' and is_training group by 1 order by 1";
        (tables.map(|count| folder.rows(&count)), folder.rows(current), folder.rows(graded))
    };
    let before = parent();
    folder.write("other.sql", "select rollout_id, 1 - seeded_random(rollout_id) as reward from rollouts");
    assert_says(
        &folder.fails("check p.toml --set score.reward=other.sql --set check.min_success=1", 3),
        &["these findings are not stored"],
    );
    folder.write("lottery.sql", folder.read("other.sql"));
    folder.write(
        "joined.sql",
        "select rollout_id, reward - 0.5 as advantage from rewards join rollouts using (run_id, rollout_id)",
    );
    folder.ok("run p.toml --from p@1 --set advantage.method=joined.sql");
    assert_eq!(parent(), before);
    let trained = "select count(*) from batches join rewards using (run_id, rollout_id, reward_version)
        where batches.run_id = 'p-from-1' and excluded_reason is null and abs(reward + seeded_random(batches.rollout_id) - 1) < 1e-9";
    assert_eq!(folder.number(trained), 16.0);

    // The run's own view of itself outlasts a rescoring too.
    folder.ok("rescore --run p --reward other.sql");
    assert_eq!(parent().2, before.2);
    folder.assert_no_key_repeats();
}

#[test]
fn a_reward_that_reads_others_must_list_them_to_train() {
    let folder = project();
    folder.write("lottery.sql", "select rollout_id, reward from current_rewards where reward_name = 'strict'");
    assert_says(&folder.fails("prepare p.toml", 2), &["lottery.sql: it reads other rewards and lists none"]);
    folder.write("lottery.sql", "with rewards as (select rollout_id, 1 as reward from rollouts) select * from rewards");
    folder.ok("prepare p.toml");
}

#[test]
fn status_tells_a_live_scheduler_from_a_dead_one_and_a_run_that_nothing_needs_can_be_deleted() {
    let folder = project();
    folder.ok("run p.toml --steps 1");
    folder.ok("prepare p.toml --from p@1");
    assert_says(&folder.ok("status --run p").0, &["Scheduler: none is running", "Nothing has changed"]);
    assert_says(&folder.fails("delete p --yes", 2), &["has forks", "`p-from-1`"]);

    let mut scheduler = folder.start("schedule p.toml --set name=p-from-1 --stages eval", "log");
    wait_until(|| status(&folder, "p-from-1")["processes"][0]["is_alive"] == true);
    assert_says(&folder.fails("delete p-from-1 --yes", 2), &["`schedule` is working on the run"]);
    scheduler.0.kill().unwrap();
    scheduler.exit_code();
    assert_says(&folder.ok("status --run p-from-1").0, &["`schedule` has died"]);

    assert_says(&folder.ok("delete p-from-1").0, &["would delete the run `p-from-1`", "Nothing was deleted"]);
    assert_eq!(folder.number("select count(distinct run_id) from tasks"), 2.0);
    folder.ok("delete p-from-1 --yes");
    assert_eq!(folder.rows("select distinct run_id from tasks"), json!([["p"]]));
    folder.ok("verify");
    folder.ok("delete p --yes");
    assert_says(&folder.fails("delete p", 2), &["the store has no run `p`"]);
    folder.ok("run p.toml --steps 1 --set seed=1");
}

#[test]
fn the_advised_fork_works_where_the_seed_drew_the_splits() {
    let folder = project();
    let tasks = (0..12).map(|id| format!("t{id},{id} red,stop\n"));
    folder.write("tasks.csv", format!("id,prompt,expected\n{}", String::from_iter(tasks)));
    folder.edit("p.toml", |text| format!("tasks.val_count = 3\ntasks.test_count = 3\n{text}"));
    folder.ok("run p.toml --steps 1");
    let refusal = folder.fails("run p.toml --set seed=5 --set mlflow.experiment=hush", 2);
    assert!(refusal.contains("hush") && !status(&folder, "p").to_string().contains("hush"));
    assert_says(&follow(&folder, &refusal), &["Run p-from-1: 2 RL steps; it is finished"]);
    assert_eq!(folder.number("select count(*) from (select distinct task_id, split from tasks)"), 12.0);
}

#[test]
fn a_run_that_began_with_windows_line_endings_in_its_prompts_keeps_them() {
    let folder = project();
    let plain = folder.read("p.toml");
    // Release d311aea read the second spelling as the first.
    folder.write("p.toml", format!("tasks.system = \"Be\\r\\nbrief.\"\n{plain}"));
    folder.ok("prepare p.toml");
    folder.write("p.toml", format!("tasks.system = '{0}Be\nbrief.'{0}\n{plain}", "''").replace('\n', "\r\n"));
    folder.ok("run p.toml --steps 1");
    assert_eq!(folder.rows("select distinct content from messages where role = 'system'"), json!([["Be\r\nbrief."]]));
}
