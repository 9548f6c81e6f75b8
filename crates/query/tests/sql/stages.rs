//! The shipped SQL, and the contracts that every stage's SQL is held to.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::object_store::memory::InMemory;
use datafusion::object_store::prefix::PrefixStore;
use rollbook_core::{BadInput, Missing, Split, StopReason};
use rollbook_query::{Script, ScriptKind};
use rollbook_store::Store;
use rollbook_store::rows::{RewardKind, RolloutRow, TaskRow};

use crate::support::*;
use crate::{Shelf, built_in, reward, rollout, script};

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

/// The shipped queries know a few values of k; the functions take them all.
#[test]
fn reference_pass_rates_of_suites() {
    let vectors = read_json(vectors().join("pass_at_k.json"));
    assert!(!items(&vectors["suites"]).is_empty());
    for suite in items(&vectors["suites"]) {
        let tasks = items(&suite["rewards"]).iter().enumerate();
        let trials = tasks.flat_map(|(task, rewards)| numbers(rewards).into_iter().map(move |reward| (task, reward)));
        let (rollouts, rewards): (Vec<_>, Vec<_>) = (trials.enumerate())
            .map(|(id, (task, value))| {
                let row = RolloutRow { task_id: task.to_string(), ..rollout(id, "g", StopReason::Completed, "") };
                (row, reward(id, RewardKind::Training, Some(value)))
            })
            .unzip();
        let shelf = Shelf::new();
        let snapshot = shelf.add(&rollouts).add(&rewards).snapshot();
        let shipped =
            HashMap::<_, _>::from_iter(snapshot.metrics(&built_in(ScriptKind::Metrics, "held_out"), &[]).unwrap());
        let sql = format!(
            "select avg(pass_at_k(n, c, k)), avg(pass_power_k(n, c, k)) from unnest({}) as sizes (k) cross join (
                select count(*) as n, count(*) filter (where reward >= 1 - 1e-6) as c
                from rollouts join rewards using (rollout_id) group by task_id
            ) group by k order by k",
            suite["k"]
        );
        let (any, all): (Vec<f64>, Vec<f64>) =
            snapshot.query(&script(&sql)).unwrap().read::<(f64, f64)>().unwrap().into_iter().unzip();
        let tolerance = [vectors["atol"].as_f64().unwrap(), 0.0];
        let name = suite["name"].as_str().unwrap();
        for (got, list, metric) in [(any, "pass_at_k", "pass_at"), (all, "pass_hat_k", "pass_power")] {
            let expected = numbers(&suite["expected"][list]);
            assert_close(&got, &expected, tolerance, name);
            for (k, expected) in
                ids(&suite["k"]).into_iter().zip(expected).filter(|(k, _)| k.is_power_of_two() && *k <= 32)
            {
                assert_close(&[shipped[&format!("reward/{metric}_{k}")]], &[expected], tolerance, name);
            }
        }
    }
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
    let secret = shelf.folder.path().join("secret.csv");
    let copy = shelf.folder.path().join("copy.csv");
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
