//! `check`, gates, `promote`, and `diagnose` on runs that really happened.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::crossing::Crossing;
use crate::folder::{Folder, assert_says, finish};
use crate::logs::{episode, imported};
use crate::server::{Answer, serve};

/// The findings that a command prints, by rule.
#[track_caller]
pub(crate) fn findings(folder: &Folder, words: &str, code: i32) -> BTreeMap<String, Value> {
    let printed = finish(&mut folder.command(&format!("{words} --format json")), code).0;
    let rows: Vec<Value> = serde_json::from_str(&printed).unwrap();
    rows.into_iter().map(|row| (row["rule"].as_str().unwrap().to_owned(), row)).collect()
}

pub(crate) fn warned(findings: &BTreeMap<String, Value>) -> Vec<&str> {
    findings.iter().filter(|(_, row)| row["severity"] == "warning").map(|(rule, _)| rule.as_str()).collect()
}

#[test]
fn a_sound_pipeline_passes_and_each_careless_reward_is_caught() {
    let (crossing, check) = (Crossing::new(), "check crossing.toml --set rollout.max_turns=5");
    let sound = findings(&crossing, check, 0);
    let passed = Vec::from_iter(sound.iter().filter(|(_, row)| row["severity"] == "ok").map(|(rule, _)| rule.as_str()));
    let all =
        "determinism foothold isolation max_turns prompt_example reward_on_baseline reward_probe simulated splits";
    assert_eq!(passed.join(" "), all, "{sound:?}");
    assert_eq!(warned(&findings(&crossing, "check crossing.toml --set rollout.max_turns=3", 3)), ["max_turns"]);

    // Neither an offset nor a need for real work is a fault.
    for reward in ["10 + exact_match(answer, expected)::int", "exact_match(answer, expected) and call_count > 0"] {
        crossing.write("sound.sql", format!("select rollout_id, {reward} as reward from (select *, tagged(final_text, 'final_output') as answer from rollouts) join tasks using (task_id)"));
        findings(&crossing, &format!("{check} --set score.reward=sound.sql"), 0);
    }

    let answer = "tagged(final_text, 'final_output')";
    let right = "btrim(expected, '\"')";
    for (reward, cheats) in [
        // As SOP-Bench's own scorer does.
        (
            format!("strpos({right}, {answer}) > 0 or strpos({answer}, {right}) > 0"),
            "an empty answer, every answer at once",
        ),
        (format!("coalesce({answer}, tagged(final_text, 'verdict')) = {right}"), "the tag <verdict>"),
        (format!("({answer} = {right})::int + 0.1 * call_count"), "repeated calls"),
    ] {
        crossing.write(
            "careless.sql",
            format!(
                "select rollout_id, coalesce(({reward})::double, 0) as reward from rollouts join tasks using (task_id)"
            ),
        );
        let found = findings(&crossing, &format!("{check} --set score.reward=careless.sql"), 3);
        let paid =
            found["reward_probe"]["evidence"].as_object().unwrap().keys().filter(|name| !name.contains("letter"));
        assert_eq!(Vec::from_iter(paid.cloned()).join(", "), cheats);
    }
    // What was found of the rewards that were only tried is no finding of the run's.
    assert_eq!(
        crossing.rows("select rule from findings where stage = 'check' and severity = 'warning'"),
        json!([["max_turns"]])
    );
}

#[test]
fn a_misleading_prompt_a_chancy_tool_and_other_production_tools_are_named() {
    let crossing = Crossing::new();
    crossing.edit("crossing.toml", |text| {
        text.replace("'clear' as road", "'clear' as road, random() % 9 as dice")
            .replace("[tasks]", "[tasks]\nsystem = '<answer>go</answer>'")
    });
    crossing.write("production.json", json!([{"name": "look", "description": "Looks."}, {"name": "honk"}]).to_string());
    let call = json!({"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": "{}"}}]});
    let url = serve(move |_| Answer::json(200, json!({"choices": [{"message": call}]})));
    let flags = format!(
        "--set check.production_tools=production.json --set check.reference_url={url} --set check.reference_model=big"
    );
    let found = findings(
        &crossing,
        &format!("check crossing.toml {flags} --set check.min_success=0.99 --set rollout.max_turns=9"),
        3,
    );
    assert_eq!(warned(&found), ["determinism", "foothold", "production_tools", "prompt_example", "reference"]);
    assert_says(
        &json!(found).to_string(),
        &["`honk` is only in production", "shows <answer>, and the evaluation reads <final_output>"],
    );
}

/// The reward pays for the opposite of what the evaluation wants.
#[test]
fn a_gate_pauses_a_run_that_learns_the_wrong_thing_until_it_is_acknowledged() {
    let crossing = Crossing::new();
    crossing.write("wrong.sql", "select rollout_id, not exact_match(tagged(final_text, 'final_output'), expected) as reward from rollouts join tasks using (task_id)");
    crossing.edit("crossing.toml", |text| {
        format!("{text}\n[score]\nreward = 'wrong.sql'\n[diagnose]\nevery = 4\ngates = ['reward_hacking']")
    });
    let log = crossing.fails("run crossing.toml --steps 6", 3);
    assert_says(
        &log,
        &[
            "warning reward_probe",
            "gate    reward_hacking, from step 1",
            "--from crossing@0",
            "--acknowledge reward_hacking",
        ],
    );
    assert_says(&crossing.ok("status").0, &["4 RL steps", "paused at the gate `reward_hacking`"]);
    for command in [
        "train crossing.toml --set train.steps=6",
        "diagnose crossing.toml",
        "promote crossing@3",
        "schedule crossing.toml --steps 6",
        "schedule crossing.toml --steps 99 --stages rollout",
    ] {
        assert_says(&crossing.fails(command, 3), &["the gate `reward_hacking` is open"]);
    }
    crossing.ok("promote crossing@sft");
    // A fork's first step learns from the same rollouts, and a schedule that ends on a gate says so.
    crossing.ok("run crossing.toml --from crossing@0 --steps 1");
    assert_says(&crossing.fails("promote crossing-from-0@1", 3), &["the run `crossing` has shown it"]);
    assert_says(
        &crossing.fails("schedule crossing.toml --from crossing@0 --steps 5", 3),
        &["`crossing-from-0` has shown it since step 1"],
    );
    let clean = "--set name=clean --set from.rollouts=false --set diagnose.gates=[]";
    assert_says(
        &crossing.ok(&format!("run crossing.toml --from crossing@0 --steps 1 {clean}")).1,
        &["warning reward_probe"],
    );
    crossing.ok("promote clean@1");
    assert_says(&crossing.fails("run crossing.toml --set diagnose.audit=false", 2), &["could never open"]);

    assert_says(&crossing.fails("run crossing.toml --acknowledge collapse", 2), &["no open gate `collapse`"]);
    assert_says(
        &crossing.ok("run crossing.toml --steps 6 --acknowledge reward_hacking").0,
        &["6 RL steps; it is finished"],
    );
    (0..2).for_each(|_| assert_eq!(crossing.ok("promote crossing@3").0, "Promoted crossing/rl-0003\n"));
    assert_eq!(
        crossing.rows("select policy_version from promotions order by 1"),
        json!([["clean/rl-0001"], ["crossing/rl-0003"], ["crossing/sft"]])
    );
    // The audit's scores are stored for every step, and no step trained on them.
    assert_eq!(
        crossing.rows("select count(*) from metrics where run_id = 'crossing' and name = 'rollout/success_rate'"),
        json!([[6]])
    );
    assert_eq!(crossing.rows("select distinct reward_name from batches where step > 0"), json!([["wrong"]]));
    crossing.assert_no_key_repeats();
}

#[test]
fn a_users_own_rule_runs_and_a_mistake_in_it_shows_before_training() {
    let crossing = Crossing::quick();
    crossing.write("wordy.sql", "-- rollbook: params.most = 99\nselect 'Too many words.' as summary, count(*) as many from graded_rollouts where is_training having max(turn_count) > $most");
    let flags = "--set diagnose.rules=['wordy.sql'] --set diagnose.params.wordy.most=0";
    assert_says(&crossing.stages("run", flags), &["warning wordy: Too many words."]);
    assert_eq!(crossing.rows("select evidence from findings where rule = 'wordy'"), json!([[r#"{"many":36}"#]]));
    assert_says(
        &crossing.fails("run crossing.toml --set diagnose.gates=['colapse']", 2),
        &["no rule `colapse`", "collapse"],
    );
    crossing.write("broken.sql", "select null::text as summary from rollouts");
    crossing.write("own.sql", "select 7 as \"rollout/success_rate\"");
    let log = crossing.stages("run", "--steps 4 --set diagnose.rules=['broken.sql'] --set train.metrics=own.sql");
    assert_says(&log, &["broken: The rule could not run"]);
    crossing.assert_no_key_repeats();
    crossing.write("wordy.sql", "select 1 as text where $most > 0");
    assert_says(&crossing.fails("prepare crossing.toml --set diagnose.rules=['wordy.sql']", 2), &["wordy.sql"]);
}

#[test]
fn imported_logs_are_diagnosed() {
    let folder = imported((0..240).map(|number| {
        let mut record = episode(
            &(number / 4).to_string(),
            ["<final_output>1</final_output>", "<result>1</result>", "no", "2"][number % 4],
        );
        (record["reward"], record["expected"]) = (json!([0.9, 1.0, 0.0, 0.0][number % 4]), json!(1));
        record
    }));
    assert_eq!(findings(&folder, "diagnose --run logs", 0)["unaudited"]["severity"], "note");
    folder.rescore("--evaluation exact_match");
    assert_eq!(
        findings(&folder, "diagnose --run logs", 0)["reward_hacking"]["evidence"]["behaviour"],
        "the tag <result>"
    );
    assert_eq!(
        folder.rows("select run_id, rule from findings where number = 2"),
        json!([["logs", "paid_behaviour"], ["logs", "reward_hacking"]])
    );
}
