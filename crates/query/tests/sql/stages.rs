//! The shipped SQL, and the contracts that every stage's SQL is held to.

#![allow(clippy::unwrap_used)]

#[path = "../../../tests/support.rs"]
mod support;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use datafusion::object_store::memory::InMemory;
use datafusion::object_store::prefix::PrefixStore;
use rollbook_core::{BadInput, Episode, Message, Missing, Rng, Role, Split, StopReason};
use rollbook_query::{Script, ScriptKind, Snapshot};
use rollbook_store::rows::{RewardKind, RewardRow, RolloutRow, Source, TaskRow};
use rollbook_store::{Draft, Log, Row, Store};
use support::*;

struct Shelf {
    folder: tempfile::TempDir,
    store: Store,
}

impl Shelf {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { store: Store::create(folder.path()).unwrap(), folder }
    }

    fn add<R: Row>(&self, rows: &[R]) -> &Self {
        let mut log = Log::open(&self.store, "run").unwrap();
        let mut draft = Draft::new(format!("part-{}", log.commits().len()), None, &()).unwrap();
        draft.add_rows(rows).unwrap();
        log.commit(&draft).unwrap();
        self
    }

    fn snapshot(&self) -> Snapshot {
        let log = Log::open(&self.store, "run").unwrap();
        Snapshot::for_stage(&self.store, log.commits().iter().flat_map(|commit| commit.files.clone()).collect())
    }
}

/// Every rollout attempts the same task, so only its group can keep it apart from others.
fn rollout(id: usize, group: &str, stop_reason: StopReason, text: &str) -> RolloutRow {
    let episode = Episode {
        messages: vec![Message::new(Role::Assistant, text)],
        calls: vec![],
        turns: vec![],
        stop_reason,
        error: None,
        seconds: None,
    };
    RolloutRow::new("run", ["task".into(), group.into(), id.to_string()], Source::Sampled, &episode)
}

fn reward(id: usize, kind: RewardKind, reward: Option<f64>) -> RewardRow {
    let (reward_name, reward_version) = (format!("{kind:?}"), "1".to_owned());
    RewardRow {
        run_id: "run".into(),
        rollout_id: id.to_string(),
        reward_name,
        reward_version,
        kind,
        reward,
        missing_reason: None,
        turn_rewards: None,
        components: None,
    }
}

fn built_in(kind: ScriptKind, name: &str) -> Script {
    Script::find(kind, name, Path::new("")).unwrap()
}

fn script(text: &str) -> Script {
    Script::new("mine.sql", text)
}

/// GRPO over rows of group and reward, which are stored shuffled and across several files.
fn grpo(rows: &[(&str, Option<f64>)]) -> Vec<Option<f64>> {
    let (shelf, mut order) = (Shelf::new(), Vec::from_iter(0..rows.len()));
    Rng::new(0, "rows").shuffle(&mut order);
    for part in order.chunks(rows.len().div_ceil(3)) {
        shelf.add(&part.iter().map(|&id| rollout(id, rows[id].0, StopReason::Completed, "")).collect::<Vec<_>>());
        shelf.add(&part.iter().rev().map(|&id| reward(id, RewardKind::Training, rows[id].1)).collect::<Vec<_>>());
    }
    let advantages: HashMap<_, _> =
        shelf.snapshot().advantages(&built_in(ScriptKind::Advantage, "grpo")).unwrap().into_iter().collect();
    (0..rows.len()).map(|id| advantages[&id.to_string()]).collect()
}

fn grpo_of_group(rewards: &[f64]) -> Vec<f64> {
    grpo(&rewards.iter().map(|&reward| ("g", Some(reward))).collect::<Vec<_>>())
        .into_iter()
        .map(Option::unwrap)
        .collect()
}

#[test]
fn reference_grpo() {
    let vectors = read_json(vectors().join("advantages.json"));
    assert!(!items(&vectors["cases"]).is_empty());
    for case in items(&vectors["cases"]) {
        let rows = items(&case["group"])
            .iter()
            .zip(items(&case["reward"]))
            .map(|(group, reward)| (group.as_str().unwrap(), reward.as_f64()));
        let got: Vec<_> = grpo(&rows.collect::<Vec<_>>()).into_iter().map(Option::unwrap).collect();
        let tolerance = ["atol", "rtol"].map(|key| case[key].as_f64().unwrap());
        assert_close(&got, &numbers(&case["expected"]["grpo"]), tolerance, case["name"].as_str().unwrap());
        assert!(
            ["flat_rows", "singleton_rows"].iter().flat_map(|key| ids(&case[key])).all(|row| got[row as usize] == 0.0)
        );
    }
}

#[test]
fn reference_pass_rates() {
    let vectors = read_json(vectors().join("pass_at_k.json"));
    for (list, function) in
        [("pass_at_k", "pass_at_k"), ("pass_hat_k", "pass_power_k"), ("k_greater_than_n", "pass_at_k")]
    {
        let cases = items(&vectors[list]);
        let values: Vec<_> = cases
            .iter()
            .enumerate()
            .map(|(row, case)| format!("({row}, {}, {}, {})", case["n"], case["c"], case["k"]))
            .collect();
        let sql = format!(
            "select coalesce({function}(n, c, k), -1) from (values {}) as cases (i, n, c, k) order by i",
            values.join(", ")
        );
        let got: Vec<f64> = Shelf::new()
            .snapshot()
            .query(&script(&sql))
            .unwrap()
            .read::<(f64,)>()
            .unwrap()
            .into_iter()
            .map(|(rate,)| rate)
            .collect();
        let expected: Vec<_> = cases.iter().map(|case| case["expected"].as_f64().unwrap_or(-1.0)).collect();
        assert_close(&got, &expected, [vectors["atol"].as_f64().unwrap(), 0.0], list);
    }
}

#[test]
fn groups_are_found_by_id_and_a_missing_reward_shifts_no_sibling() {
    let rows = [
        ("a", Some(1.0)),
        ("b", Some(5.0)),
        ("a", Some(0.0)),
        ("c", Some(9.0)),
        ("a", None),
        ("b", Some(3.0)),
        ("b", Some(4.0)),
        ("a", None),
    ];
    let (pair, triple) = (0.5 / (0.5f64.sqrt() + 1e-6), 1.0 / (1.0 + 1e-6));
    assert_eq!(grpo(&rows), [Some(pair), Some(triple), Some(-pair), Some(0.0), None, Some(-triple), Some(0.0), None]);
}

#[test]
fn rounding_is_a_tie_and_a_small_real_difference_is_not() {
    assert_eq!(grpo_of_group(&[0.1, 0.1, 0.1]), [0.0; 3]);
    assert_eq!(grpo_of_group(&[0.1 + 0.2, 0.3]), [0.0; 2]);
    let small = 0.5e-5 / (1e-5 * 0.5f64.sqrt() + 1e-6);
    assert_close(&grpo_of_group(&[1.0, 1.00001]), &[-small, small], [1e-9, 0.0], "advantages");
    assert!(
        grpo_of_group(&[0.35, 0.35, 0.35, 0.35, 0.35, 0.35, 0.35, 0.0]).iter().all(|advantage| advantage.abs() < 2.5)
    );
}

#[test]
fn no_kind_of_missing_reward_becomes_a_number() {
    let mut rollouts: Vec<_> = (0..6).map(|id| rollout(id, "g", StopReason::Completed, "")).collect();
    rollouts.extend([rollout(6, "g", StopReason::SamplerError, ""), rollout(7, "g", StopReason::TimeLimit, "")]);
    let sql = "select rollout_id, part + 1 as reward, part, 'words' as note from (
                   select rollout_id, case rollout_id when '1' then null when '2' then 'NaN'::double when '3' then 'inf'::double else 0.5 end as part
                   from rollouts where rollout_id <> '4')";
    let scores = Shelf::new().add(&rollouts).snapshot().score(&script(sql), &[StopReason::TimeLimit]).unwrap();
    use Missing::{Failure, NotFinite, Null, Omitted};
    let expected = [
        Ok(1.5),
        Err(Null),
        Err(NotFinite),
        Err(NotFinite),
        Err(Omitted),
        Ok(1.5),
        Err(Failure),
        Err(Missing::StopReason),
    ];
    assert_eq!(scores.iter().map(|(_, score)| score.reward).collect::<Vec<_>>(), expected);
    assert_eq!(serde_json::to_string(&scores[0].1.components).unwrap(), r#"{"part":0.5}"#);
}

#[test]
fn a_reward_that_breaks_its_contract_is_refused_by_file_and_cause() {
    let shelf = Shelf::new();
    shelf.add(&[rollout(0, "g", StopReason::Completed, "")]);
    for (sql, cause) in [
        ("select rollout_id, unnest([1, 2]) as reward from rollouts", "more than one row for the rollout 0"),
        ("select 'other' as rollout_id, 1 as reward", "`other`, which is not among"),
        ("select rollout_id, 1 as score from rollouts", "a column named `reward`"),
        ("select rollout_id, 'high' as reward from rollouts", "must be a number"),
        ("select rollout_id, final_txt as reward from rollouts", "final_text"),
    ] {
        let error = shelf.snapshot().score(&script(sql), &[]).unwrap_err();
        let message = format!("{error:#}");
        assert!(error.is::<BadInput>() && message.starts_with("mine.sql") && message.contains(cause), "{message}");
    }
}

#[test]
fn the_shipped_rewards_and_evaluation_score_these_answers() {
    let tagged = |json: &str| format!("<final_output>{json}</final_output>");
    let right = tagged(r#"{"id": "7", "action": "deny"}"#);
    let cases = [
        (StopReason::Completed, format!("So: {right}"), 1.0, 1.0),
        (StopReason::Completed, tagged(r#"{"id": "7", "action": "refund"}"#), 0.0, 0.5),
        (StopReason::Completed, right.replace("output", "response"), 0.0, 0.0),
        (StopReason::Completed, right.repeat(2), 0.0, 0.0),
        (StopReason::TurnTokenLimit, right.clone(), 0.0, 0.0),
    ];
    let [run_id, task_id, prompt, input, expected, content_hash] =
        ["run", "task", "", "{}", r#"{"id":"7","action":"deny"}"#, ""].map(String::from);
    let task = TaskRow {
        run_id,
        task_id,
        split: Some(Split::Train),
        family: None,
        system: None,
        prompt,
        input,
        expected: Some(expected),
        content_hash,
    };
    let rollouts: Vec<_> =
        cases.iter().enumerate().map(|(id, (reason, text, ..))| rollout(id, "g", *reason, text)).collect();
    let shelf = Shelf::new();
    let snapshot =
        shelf.add(&[task.clone(), TaskRow { task_id: "unattempted".into(), ..task }]).add(&rollouts).snapshot();
    let params = rollbook_core::Record::from_iter([("tag".to_owned(), "final_output".into())]);
    let scores = |kind, name| {
        snapshot
            .score(&Script { params: params.clone(), ..built_in(kind, name) }, &[])
            .unwrap()
            .iter()
            .map(|(_, score)| score.reward.unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(scores(ScriptKind::Reward, "strict"), cases.each_ref().map(|case| case.2));
    assert_eq!(scores(ScriptKind::Evaluation, "exact_match"), cases.each_ref().map(|case| case.2));
    assert_eq!(scores(ScriptKind::Reward, "dense"), cases.each_ref().map(|case| case.3));
    assert_eq!(
        snapshot.query(&script("select task_id from tasks")).unwrap().read::<(String,)>().unwrap(),
        [("task".to_owned(),)]
    );
}

#[test]
fn success_comes_from_the_evaluation_and_its_interval_is_clustered_by_task() {
    // Ten tasks, six of which always succeed. The reward says that everything does.
    let measure = |per_task: usize| -> HashMap<String, f64> {
        let ids = || 0..10 * per_task;
        let rollouts: Vec<_> = ids()
            .map(|id| RolloutRow { task_id: (id % 10).to_string(), ..rollout(id, "g", StopReason::Completed, "") })
            .collect();
        let scores = |id| {
            [
                reward(id, RewardKind::Training, Some(1.0)),
                reward(id, RewardKind::Evaluation, Some(f64::from(id % 10 < 6))),
            ]
        };
        let metrics = Shelf::new()
            .add(&rollouts)
            .add(&ids().flat_map(scores).collect::<Vec<_>>())
            .snapshot()
            .metrics(&built_in(ScriptKind::Metrics, "held_out"), &[]);
        metrics.unwrap().into_iter().collect()
    };
    for per_task in [1, 4] {
        let metrics = measure(per_task);
        let got = ["success_rate", "success_rate_low", "success_rate_high", "reward/mean", "reward/pass_at_1"]
            .map(|name| metrics[name]);
        assert_close(&got, &[0.6, 0.3127, 0.8318, 1.0, 1.0], [1e-4, 0.0], "metrics");
        assert_eq!(metrics.contains_key("reward/pass_power_4"), per_task == 4);
    }
}

#[test]
fn a_query_can_neither_write_nor_read_other_files() {
    let shelf = Shelf::new();
    let (secret, copy) = (shelf.folder.path().join("secret.csv"), shelf.folder.path().join("copy.csv"));
    std::fs::write(&secret, "a\n1\n").unwrap();
    for sql in [
        "insert into metrics values ('run', 'rl', 1, 'x', 1, null)".to_owned(),
        "drop table rollouts".to_owned(),
        format!("copy (select 1) to '{}'", copy.display()),
        format!("explain analyze copy (select 1) to '{}'", copy.display()),
        format!("create external table t stored as csv location '{}'", secret.display()),
        format!("select * from '{}'", secret.display()),
    ] {
        assert!(shelf.snapshot().query(&script(&sql)).err().unwrap().is::<BadInput>(), "{sql}");
    }
    assert!(!copy.exists());
}

#[test]
fn a_store_under_a_prefix_of_a_bucket_shows_its_rows() {
    let store = Store::create_on(Arc::new(PrefixStore::new(InMemory::new(), "team/store"))).unwrap();
    let shelf = Shelf { store, ..Shelf::new() };
    (0..3).for_each(|id| _ = shelf.add(&[rollout(id, "group", StopReason::Completed, "")]));
    let script = Script::new("query", "select rollout_id from rollouts");
    assert_eq!(shelf.snapshot().query(&script).unwrap().records().unwrap().len(), 3);
}
