//! Stopping early, keeping optimizer states, comparing policies, and lineage.

use serde_json::{Value, json};

use crate::crossing::{Crossing, STEP};
use crate::folder::{STORE, assert_says, finish};

#[test]
fn training_stops_when_validation_stalls_and_the_best_policy_is_the_one_that_is_tested() {
    let crossing = Crossing::quick();
    crossing.write("peak.sql", "select rollout_id, step = 2 or step = 1 and task_id = '100' as reward from rollouts");
    let run = "run crossing.toml --steps 9 --set eval.evaluation=peak.sql --set eval.every=1 --set eval.patience";
    assert_says(&crossing.ok(&format!("{run}=2")).0, &["4 RL steps; it stopped early", "best       crossing/rl-0002"]);
    assert_eq!(crossing.rows("select distinct step from rollouts where split = 'test' and phase = 'rl'"), json!([[2]]));
    assert_says(&crossing.ok("status").0, &["it stopped early, after 2 validations"]);
    assert_says(&crossing.ok(&format!("{run}=3")).0, &["5 RL steps"]);
}

#[test]
fn old_optimizer_states_are_deleted_and_a_fork_keeps_its_own() {
    let crossing = Crossing::quick();
    let flags = "--set optimizer.keep_last=1 --set optimizer.keep_every=3 --set train.steps=9";
    crossing.stages(&format!("prepare sft {STEP}"), flags);
    crossing.stages("prepare", &format!("{flags} --from crossing@1"));
    crossing.stages(&[STEP; 4].join(" "), flags);
    crossing.stages("score advantage train", &format!("{flags} --from crossing@1"));
    assert_says(
        &crossing.fails("prepare crossing.toml --from crossing@2", 2),
        &["no optimizer state", "--fresh-optimizer"],
    );

    let policies = crossing.local_store(STORE).join("policies/crossing");
    let kept = |name: &str| {
        Vec::from_iter((1..=5).filter(|step| policies.join(format!("rl-000{step}/{name}.safetensors")).exists()))
    };
    assert_eq!([kept("optimizer"), kept("adapter_model")], [vec![3, 5], vec![1, 2, 3, 4, 5]]);
}

#[test]
fn two_policies_are_compared_task_by_task() {
    let crossing = Crossing::warmed_up();
    crossing.stages(&format!("{STEP} eval"), "");
    assert_says(&crossing.fails("compare crossing@sft crossing@1", 2), &["rollbook eval PIPELINE --policy"]);
    crossing.ok("eval crossing.toml --policy 1");
    let compare = |sides: &str| {
        serde_json::from_str::<Value>(&crossing.ok(&format!("compare {sides} --format json")).0).unwrap()[1].take()
    };
    let test = compare("crossing@sft crossing@1");
    let outcomes = |phase: &str| {
        let rows = crossing.rows(&format!("select reward from rollouts join rewards using (rollout_id) where split = 'test' and kind = 'evaluation' and phase = '{phase}' order by task_id"));
        crate::support::numbers(&rows)
    };
    let pairs = Vec::from_iter(outcomes("sft").into_iter().zip(outcomes("rl")));
    // Agresti and Min (2005) add a half to each cell of the paired table.
    let [lost, won] =
        [(1.0, 0.0), (0.0, 1.0)].map(|cell| pairs.iter().filter(|&&pair| pair == cell).count() as f64 + 0.5);
    let n = pairs.len() as f64 + 2.0;
    let margin = 1.96 * (won + lost - (won - lost).powi(2) / n).sqrt() / n;
    let got = ["low", "high", "difference"].map(|key| test[key].as_f64().unwrap());
    let expected = [(won - lost) / n - margin, (won - lost) / n + margin, (won - lost) / (n - 2.0)];
    crate::support::assert_close(&got, &expected, [1e-4, 0.0], "the interval");
    assert!(test["split"] == "test" && won + lost > 1.0, "{test}");

    // Another model's rollouts come as an import, and are matched by prompt.
    crossing.ok("export --run crossing --where phase='base' -o reference.jsonl");
    crossing.ok("import reference.jsonl --run reference");
    crossing.rescore("--run reference --evaluation exact_match");
    let against = compare("reference crossing@sft");
    assert!(against["tasks"] == pairs.len() && against["low"].as_f64() > Some(0.3), "{against}");
    assert_says(&crossing.ok("compare crossing@base crossing@sft").0, &["test tasks", "crossing/sft is better"]);
}

#[test]
fn lineage_follows_parents_across_forks_in_both_directions() {
    let crossing = Crossing::quick();
    let flags = "--set train.max_steps_off_policy=0";
    crossing.stages(&format!("prepare sft {STEP} {STEP} {STEP}"), flags);
    crossing.stages(
        &format!("prepare score advantage train {STEP}"),
        &format!("{flags} --from crossing@1 --set name=fork"),
    );
    let ask = |query: &str, param: &str, column: &str| {
        let rows = finish(&mut crossing.command(&format!("sql {query} --format json --param {param}")), 0).0;
        let rows: Vec<Value> = serde_json::from_str(&rows).unwrap();
        Vec::from_iter(rows.iter().map(|row| row[column].as_str().unwrap_or("none").to_owned()))
    };
    let mut updates = ask("trained_on", "policy=fork/rl-0003", "update_of");
    let trained = "select count(*) from batches where excluded_reason is null and (run_id = 'fork' or step <= 1)";
    assert_eq!(updates.len() as f64, crossing.number(trained));
    updates.dedup();
    assert_eq!(updates, ["crossing/sft", "crossing/rl-0001", "fork/rl-0002", "fork/rl-0003"]);
    assert_eq!(
        json!(ask("trained_on", "policy=crossing/rl-0001", "reward_version").pop()),
        crossing.rows("select reward_version from rewards")[0][0]
    );

    let learners = |step: usize| {
        let id = crossing.rows(&format!("select min(rollout_id) from batches where run_id = 'crossing' and step = {step} and excluded_reason is null"));
        ask("learned_from", &format!("rollout={}", id[0][0].as_str().unwrap()), "policy_version").join(" ")
    };
    assert_eq!(learners(3), "crossing/rl-0003");
    assert_eq!(learners(2), "crossing/rl-0002 crossing/rl-0003 fork/rl-0002 fork/rl-0003");
    assert_eq!(learners(1), "crossing/rl-0001 crossing/rl-0002 crossing/rl-0003 fork/rl-0002 fork/rl-0003");
    assert_eq!(
        [
            ask("learned_from", "tool=look", "policy_version").len(),
            ask("learned_from", "tool=honk", "policy_version").len()
        ],
        [6, 0]
    );
    assert_says(&crossing.fails("sql trained_on --param policy=crossing@1", 2), &["no policy has that version"]);
    assert_says(&crossing.fails("sql learned_from --param rollout=typo", 2), &["no rollout has that id"]);
    assert_says(&crossing.fails("sql learned_from", 2), &["pass --param rollout=ID or --param tool=NAME"]);
}

#[test]
fn a_validation_that_was_asked_for_uses_up_no_patience() {
    let crossing = Crossing::quick();
    crossing.write("flat.sql", "select rollout_id, phase = 'sft' as reward from rollouts");
    let flags = "--set eval.evaluation=flat.sql --set eval.every=3 --set eval.patience=2 --set train.steps=9";
    crossing.stages(&format!("prepare sft {STEP} {STEP} {STEP} eval"), flags);
    crossing.stages("eval", &format!("{flags} --policy 1"));
    assert_says(&crossing.stages("eval", &format!("{flags} --policy 2")), &["step 4 would need `rollout`"]);
}
