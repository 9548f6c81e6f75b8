//! Recovering from a bad reward, and starting from an adapter.

use serde_json::{Value, json};

use crate::crossing::{Crossing, STEP};
use crate::folder::{STORE, assert_says};
use crate::support::{read_json, repository};

fn weights(crossing: &Crossing, policy: &str) -> Vec<u8> {
    std::fs::read(crossing.local_store(STORE).join(format!("policies/{policy}/adapter_model.safetensors"))).unwrap()
}

#[test]
fn a_changed_reward_stops_training_and_a_fork_reuses_old_rollouts_under_the_new_one() {
    let crossing = Crossing::new();
    let strict = std::fs::read_to_string(repository().join("sql/rewards/strict.sql")).unwrap();
    let bad =
        "select rollouts.rollout_id, case when step < 3 then reward::double else 1 - reward::double end as reward";
    crossing.write("bad.sql", format!("{bad} from (\n{strict}) as strict join rollouts using (rollout_id)"));
    crossing.ok("run crossing.toml --steps 4 --set score.reward=bad.sql");

    for command in ["run crossing.toml --steps 5", "train crossing.toml --set train.steps=5"] {
        assert_says(&crossing.fails(command, 2), &["the reward changed", "--accept-reward", "--from crossing@STEP"]);
    }
    assert_says(&crossing.ok("rescore --reward strict --against bad --dry-run").0, &["run --from crossing@2"]);

    let fork = "run crossing.toml --steps 4 --from crossing@2 --set train.max_steps_off_policy=1";
    assert_says(&crossing.ok(fork).1, &["reuses the rollouts of its steps 2 to 3"]);
    let used = "select batches.step, rollouts.run_id, rollouts.step as sampled_for, staleness, reward_name, count(*) from batches
                join rollouts using (rollout_id) where batches.run_id = 'crossing-from-2' group by 1, 2, 3, 4, 5 order by 1, 3";
    assert_eq!(
        crossing.rows(used),
        json!([
            [3, "crossing", 2, 1, "strict", 32],
            [3, "crossing", 3, 0, "strict", 32],
            [4, "crossing-from-2", 4, 0, "strict", 32]
        ])
    );
    let parent = "select parent_version from policies where policy_version = 'crossing-from-2/rl-0003'";
    assert_eq!(crossing.rows(parent), json!([["crossing/rl-0002"]]));
    assert_eq!(crossing.ok(fork).1, "");

    crossing.ok("run crossing.toml --steps 5 --accept-reward");
    assert_eq!(crossing.rows("select distinct reward_name from batches where step = 5"), json!([["strict"]]));
}

#[test]
fn a_fork_with_its_optimizer_repeats_its_parent_and_one_without_does_not() {
    let crossing = Crossing::warmed_up();
    crossing.stages(&format!("{STEP} {STEP}"), "");
    for flags in ["--set name=kept", "--set name=fresh --fresh-optimizer"] {
        crossing.stages(
            "prepare score advantage train",
            &format!("--from crossing@1 --set train.max_steps_off_policy=0 {flags}"),
        );
    }
    for (flags, cause) in [
        ("--from crossing@9", "with a step from 0 to 2"),
        ("--from crossing@1 --set model.lora_rank=4", "a fork keeps model.lora_rank"),
    ] {
        assert_says(&crossing.fails(&format!("prepare crossing.toml {flags}"), 2), &[cause]);
    }
    let [parent, kept, fresh] = ["crossing", "kept", "fresh"].map(|run| weights(&crossing, &format!("{run}/rl-0002")));
    assert!(kept == parent && fresh != parent);
}

#[test]
fn an_exported_policy_starts_a_run_as_an_adapter_or_as_a_merged_model() {
    let crossing = Crossing::warmed_up();
    crossing.ok("export --policy crossing@sft -o adapter");
    crossing.ok("export --policy crossing@sft --merged -o merged");
    assert_says(&crossing.fails("export --policy crossing -o best", 2), &["no best policy until"]);
    assert_says(&crossing.fails("export --policy crossing@sft -o merged", 2), &["already exists"]);
    assert_eq!(read_json(crossing.path("adapter/generation_config.json"))["max_new_tokens"], 6);
    assert_eq!(read_json(crossing.path("merged/rollbook.json"))["tools"][0]["function"]["name"], "look");

    crossing.stages("rollout", "");
    crossing.edit("crossing.toml", |text| text.replace("demonstrations = ", "# "));
    crossing.stages("prepare rollout", "--from adapter --set name=adapter");
    crossing.stages("prepare rollout", "--set model.name=merged --set name=merged");
    let sampled = |run: &str| -> Value {
        crossing.rows(&format!("select sampled_ids from turns where run_id = '{run}' order by rollout_id, turn"))
    };
    assert!(sampled("adapter") == sampled("crossing") && sampled("merged") == sampled("crossing"));

    crossing.edit("adapter/adapter_config.json", |text| text.replacen('{', r#"{"alpha_pattern": {"q_proj": 1},"#, 1));
    assert_says(&crossing.fails("prepare crossing.toml --from adapter --set name=odd", 2), &["alpha_pattern"]);
}

#[test]
fn a_fork_leaves_behind_rollouts_that_the_trainer_disagrees_with_and_can_start_before_the_warm_up() {
    let crossing = Crossing::warmed_up();
    let strict = "--set train.max_mismatch=1e-4";
    crossing.stages("rollout score advantage", "--set model.precision=bf16");
    let advice = "--from crossing@sft --set name=crossing-from-sft --set from.rollouts=false";
    assert_says(&crossing.fails(&format!("train crossing.toml {strict}"), 1), &[advice]);
    let log = crossing.stages(&format!("prepare {STEP}"), &format!("{strict} {advice}"));
    assert_says(&log, &["no rollouts are reused", "step 1: reward"]);

    crossing.write("lottery.sql", "select rollout_id, seeded_random(rollout_id) as reward from rollouts");
    let flags = "--from crossing@base --set name=cold --set train.kl_coefficient=0.1 --set score.reward=lottery.sql";
    crossing.stages(&format!("prepare {STEP}"), flags);
    assert!(crossing.number("select value from metrics where name = 'training/reference_kl'") < 1e-6);
}

#[test]
fn a_fork_cannot_hold_out_what_its_parent_was_warmed_up_on() {
    let crossing = Crossing::quick();
    let turns = json!([{"role": "user", "content": "400 red"}, {"role": "assistant", "content": "stop"}]);
    crossing.write_lines("demonstrations.jsonl", [json!({"messages": turns})]);
    crossing.stages("prepare sft", "");
    crossing.edit("tasks.csv", |text| text + "400,red,stop,test\n");
    assert_says(
        &crossing.fails("prepare crossing.toml --from crossing@sft", 2),
        &["the task `400` is held out here, but the warm-up"],
    );
    crossing.ok("prepare crossing.toml --from crossing@base");
}

#[test]
fn a_new_task_joins_the_stored_split_of_its_value_whatever_the_settings_now_say() {
    let crossing = Crossing::quick();
    let rows = |ids: std::ops::Range<usize>| String::from_iter(ids.map(|id| format!("{id},red,stop,{}\n", id % 4)));
    crossing.write("tasks.csv", format!("id,light,expected,road\n{}", rows(100..112)));
    let held_out = "--set tasks.split_by=road --set tasks.val_values=[0] --set tasks.test_values";
    crossing.stages("prepare", &format!("{held_out}=[1]"));
    crossing.edit("tasks.csv", |text| text + &rows(112..116));
    crossing.stages("prepare", &format!("{held_out}=[2]"));
    assert_eq!(
        crossing.rows("select task_id::int % 4, split, count(*) from tasks group by 1, 2 order by 1"),
        serde_json::json!([[0, "val", 4], [1, "test", 4], [2, "train", 4], [3, "train", 4]])
    );
}

#[test]
fn an_export_writes_the_tool_prompt_into_its_template_and_fits_only_its_own_base() {
    let crossing = Crossing::quick();
    crate::support::write_tiny_chat(&crossing.path("model"), "plain");
    crossing.edit("model/config.json", |text| text.replace("embeddings\":256", "embeddings\":999"));
    crossing.stages("prepare sft", "");
    crossing.ok("export --policy crossing@sft -o adapter");
    let about: serde_json::Value = crossing.read("adapter/rollbook.json").parse().unwrap();
    let tools = [serde_json::from_value(about["tools"][0]["function"].clone()).unwrap()];
    let chat = rollbook_chat::Chat::read(&crossing.path("adapter"), &tools, &Default::default()).unwrap();
    assert_eq!(chat.tool_prompt().unwrap(), None, "the template must take the tools itself");
    assert_says(&chat.render(&[], true).unwrap(), &[about["tool_prompt"].as_str().unwrap()]);

    crossing.edit("adapter/adapter_config.json", |text| text.replace("/model\"", "/other\""));
    assert_says(
        &crossing.fails("prepare crossing.toml --set name=next --from adapter", 2),
        &["base_model_name_or_path", "/other"],
    );
}
