//! Every advantage method.

use rollbook_core::{Rng, StopReason};
use rollbook_query::{ScriptKind, Snapshot};
use rollbook_store::rows::{RewardKind, RewardRow, RolloutRow};
use serde_json::{Value, json};

use crate::support::*;
use crate::{Shelf, built_in, reward, rollout, script, with_params};

type Scored = (RolloutRow, RewardRow);

fn scored(id: usize, group: &str, value: Option<f64>, tokens: usize) -> Scored {
    let row = RolloutRow { sampled_tokens: Some(tokens), ..rollout(id, group, StopReason::Completed, "") };
    (row, reward(id, RewardKind::Training, value))
}

fn with_turns(id: usize, group: &str, turn_rewards: Vec<f64>) -> Scored {
    let (rollout, reward) = scored(id, group, Some(turn_rewards.iter().sum()), turn_rewards.len());
    (RolloutRow { turn_count: turn_rewards.len(), ..rollout }, RewardRow { turn_rewards: Some(turn_rewards), ..reward })
}

/// The rows are stored shuffled, and across several files.
fn shelve(mut rows: Vec<Scored>) -> Shelf {
    let shelf = Shelf::new();
    Rng::new(0, "rows").shuffle(&mut rows);
    for part in rows.chunks(rows.len().div_ceil(3)) {
        let (rollouts, mut rewards): (Vec<_>, Vec<_>) = part.iter().cloned().unzip();
        rewards.reverse();
        shelf.add(&rollouts).add(&rewards);
    }
    shelf
}

/// In the order of rollouts and turns.
fn run(snapshot: &Snapshot, method: &str, params: Value) -> Vec<Option<f64>> {
    let mut found = snapshot.advantages(&with_params(built_in(ScriptKind::Advantage, method), params)).unwrap();
    found.sort_by_key(|own| (own.rollout_id.parse::<usize>().unwrap(), own.turn));
    found.into_iter().map(|own| own.value).collect()
}

fn values(snapshot: &Snapshot, method: &str, params: Value) -> Vec<f64> {
    run(snapshot, method, params).into_iter().map(Option::unwrap).collect()
}

fn of_group(method: &str, rewards: &[f64]) -> Vec<f64> {
    let shelf = shelve(rewards.iter().enumerate().map(|(id, &value)| scored(id, "g", Some(value), 1 + id)).collect());
    values(&shelf.snapshot(), method, json!({"divide_by_std": true, "gamma": 1, "weights": {}}))
}

/// Each case of a list, with its tolerance.
fn cases(list: &str) -> Vec<(Value, [f64; 2])> {
    let cases = items(&read_json(vectors().join("advantages.json"))[list]).to_vec();
    assert!(!cases.is_empty());
    cases.into_iter().map(|case| (case.clone(), ["atol", "rtol"].map(|key| case[key].as_f64().unwrap()))).collect()
}

fn row_of(case: &Value, id: usize, value: Option<f64>) -> Scored {
    scored(id, case["group"][id].as_str().unwrap(), value, case["length"][id].as_u64().unwrap() as usize)
}

#[test]
fn reference_group_advantages() {
    for (case, tolerance) in cases("cases") {
        let shelf = shelve(
            items(&case["reward"]).iter().enumerate().map(|(id, value)| row_of(&case, id, value.as_f64())).collect(),
        );
        for (name, expected) in case["expected"].as_object().unwrap() {
            let method = name.trim_end_matches("_no_std");
            let got = values(&shelf.snapshot(), method, json!({"divide_by_std": method == name}));
            assert_close(&got, &numbers(expected), tolerance, &format!("{name} of {}", case["name"]));
            let zeros = match method {
                "reinforce_pp" => &[][..],
                "reinforce_pp_baseline" => &["singleton_rows"],
                _ => &["singleton_rows", "flat_rows"],
            };
            assert!(zeros.iter().flat_map(|key| ids(&case[key])).all(|row| got[row as usize] == 0.0), "{name}");
        }
    }
}

#[test]
fn reference_per_turn_advantages() {
    for (case, tolerance) in cases("per_turn_cases") {
        let mut order = Vec::from_iter(0..items(&case["turn"]).len());
        order.sort_by_key(|&row| (case["rollout"][row].to_string(), case["turn"][row].as_u64()));
        let in_order =
            |list: &Value, rows: &[usize]| Vec::from_iter(rows.iter().map(|&row| list[row].as_f64().unwrap()));
        let rollouts = order.chunk_by(|&a, &b| case["rollout"][a] == case["rollout"][b]).enumerate();
        let rows = rollouts.map(|(id, rows)| {
            with_turns(id, case["group"][rows[0]].as_str().unwrap(), in_order(&case["reward"], rows))
        });
        let shelf = shelve(rows.collect());
        for (name, expected) in case["expected"].as_object().unwrap() {
            let method = if name == "return_to_go" { "monte_carlo" } else { "group_based_per_turn" };
            let got =
                values(&shelf.snapshot(), method, json!({"gamma": case["gamma"], "divide_by_std": name == "per_turn"}));
            assert_close(&got, &in_order(expected, &order), tolerance, &format!("{name} of {}", case["name"]));
        }
    }
}

#[test]
fn reference_gdpo() {
    for (case, tolerance) in cases("gdpo_cases") {
        let named = |values: Vec<f64>| {
            Value::from_iter(values.into_iter().enumerate().map(|(index, value)| (format!("part{index}"), value)))
        };
        let rows = (0..items(&case["group"]).len()).map(|id| {
            let parts = items(&case["components"]).iter().map(|part| part[id].as_f64().unwrap());
            let (rollout, reward) = row_of(&case, id, Some(0.0));
            (rollout, RewardRow { components: Some(named(parts.collect()).to_string()), ..reward })
        });
        let got =
            values(&shelve(rows.collect()).snapshot(), "gdpo", json!({"weights": named(numbers(&case["weights"]))}));
        assert_close(&got, &numbers(&case["expected"]["gdpo"]), tolerance, case["name"].as_str().unwrap());
    }
}

#[test]
fn gdpo_leaves_out_a_rollout_that_lacks_a_component_and_refuses_a_misspelt_one() {
    let rows =
        [r#"{"a":1,"b":0}"#, r#"{"a":0,"b":0}"#, r#"{"a":9,"b":null}"#].into_iter().enumerate().map(|(id, parts)| {
            let (rollout, reward) = scored(id, "g", Some(0.0), 1);
            (rollout, RewardRow { components: Some(parts.into()), ..reward })
        });
    let shelf = shelve(rows.collect());
    let got = run(&shelf.snapshot(), "gdpo", json!({"weights": {}}));
    assert!(got[0] > Some(0.7) && got[1] == got[0].map(|value| -value) && got[2].is_none(), "{got:?}");
    let misspelt = with_params(built_in(ScriptKind::Advantage, "gdpo"), json!({"weights": {"a": 1, "c": 2}}));
    assert!(
        format!("{:#}", shelf.snapshot().advantages(&misspelt).unwrap_err())
            .contains("no reward has the component `c`")
    );
}

#[test]
fn groups_are_found_by_id_and_a_missing_reward_shifts_no_sibling() {
    let rewards = [Some(1.0), Some(5.0), Some(0.0), Some(9.0), None, Some(3.0), Some(4.0), None];
    let rows = Vec::from_iter(
        "a b a c a b b a"
            .split(' ')
            .zip(rewards)
            .enumerate()
            .map(|(id, (group, value))| scored(id, group, value, 1 + id)),
    );
    let with = shelve(rows.clone());
    let without = shelve(rows.into_iter().filter(|(_, own)| own.reward.is_some()).collect());
    let centred = [Some(0.5), Some(1.0), Some(-0.5), Some(0.0), None, Some(-1.0), Some(0.0), None];
    assert_eq!(run(&with.snapshot(), "dr_grpo", json!({})), centred);
    for method in rollbook_query::Script::built_in(ScriptKind::Advantage) {
        let [with, without] = [&with, &without]
            .map(|shelf| run(&shelf.snapshot(), method, json!({"divide_by_std": true, "gamma": 1, "weights": {}})));
        assert!(with[4].is_none() && with[7].is_none(), "{method}");
        let [with, without] = [with, without].map(|all| Vec::from_iter(all.into_iter().flatten()));
        assert_close(&with, &without, [1e-12, 0.0], method);
    }
}

#[test]
fn rounding_is_a_tie_and_a_small_real_difference_is_not() {
    for method in
        rollbook_query::Script::built_in(ScriptKind::Advantage).into_iter().filter(|&name| name != "monte_carlo")
    {
        assert_eq!(of_group(method, &[0.1 + 0.2, 0.3, 0.3]), [0.0; 3], "{method}");
    }
    let small = 0.5e-5 / (1e-5 * 0.5f64.sqrt() + 1e-6);
    assert_close(&of_group("grpo", &[1.0, 1.00001]), &[-small, small], [1e-9, 0.0], "advantages");
    for method in ["grpo", "rloo"] {
        assert!(
            of_group(method, &[0.35, 0.35, 0.35, 0.35, 0.35, 0.35, 0.35, 0.0]).iter().all(|value| value.abs() < 2.5)
        );
    }
}

#[test]
fn a_method_gives_a_rollout_one_advantage_or_one_for_every_turn() {
    let shelf = shelve(vec![with_turns(0, "g", vec![0.0; 3])]);
    for turns in ["[0, 2]", "[0, 1, 2, 3]", "[null, 0, 1, 2]"] {
        let sql = format!("select rollout_id, unnest({turns}) as turn, 1 as advantage from rollouts");
        let error = shelf.snapshot().advantages(&script(&sql)).unwrap_err();
        assert!(format!("{error:#}").contains("one for each of its 3 turns"), "{error:#}");
    }
}

/// Stop or continue: in turn 0 the policy stops, and earns `safe`, or continues with probability `go`. In turn 1 it then
/// wins 1 with probability `win`, or 0. Returns the expected gradient by both logits over every group of four, and the exact one.
fn gradients(method: &str, divide_by_std: bool, [go, win, safe]: [f64; 3]) -> [[f64; 2]; 2] {
    // For each outcome: its probability, its turns' rewards, and the slope of each turn's log-probability.
    let outcomes = [
        (1.0 - go, vec![safe], vec![-go]),
        (go * win, vec![0.0, 1.0], vec![1.0 - go, 1.0 - win]),
        (go * (1.0 - win), vec![0.0, 0.0], vec![1.0 - go, -win]),
    ];
    let members = |group: usize| [1, 3, 9, 27].map(|digit| &outcomes[group / digit % 3]);
    let rollouts = || (0..81).flat_map(|group| members(group).map(|outcome| (group, outcome))).enumerate();
    let shelf = shelve(
        rollouts().map(|(id, (group, outcome))| with_turns(id, &group.to_string(), outcome.1.clone())).collect(),
    );
    let mut advantages =
        values(&shelf.snapshot(), method, json!({"gamma": 1, "divide_by_std": divide_by_std})).into_iter();
    let is_per_turn = advantages.len() > 4 * 81;
    let mut expected = [0.0; 2];
    for (_, (group, (.., slopes))) in rollouts() {
        let chance = members(group).map(|own| own.0).iter().product::<f64>();
        let whole = (!is_per_turn).then(|| advantages.next().unwrap());
        for (turn, slope) in slopes.iter().enumerate() {
            expected[turn] += chance * slope * whole.unwrap_or_else(|| advantages.next().unwrap()) / 4.0;
        }
    }
    [expected, [go * (1.0 - go) * (win - safe), go * win * (1.0 - win)]]
}

/// Each turn's expected gradient as a share of the exact one. `docs/algorithms.md` has this table.
#[test]
fn per_turn_credit_slights_rare_turns_and_only_dividing_by_the_spread_can_reverse_it() {
    for (method, divide_by_std, safe, shares) in [
        ("monte_carlo", false, 0.3, [1.0, 1.0]),
        ("rloo", false, 0.3, [1.0, 1.0]),
        ("dr_grpo", false, 0.3, [0.75, 0.75]),
        ("group_based_per_turn", false, 0.3, [0.75, 0.26]),
        ("group_based_per_turn", false, 0.9, [0.75, 0.26]),
        ("group_based_per_turn", true, 0.3, [1.16, 0.39]),
        ("group_based_per_turn", true, 0.9, [-0.57, 0.39]),
        ("grpo", true, 0.3, [1.16, 2.47]),
        ("grpo", true, 0.9, [-0.57, 2.48]),
    ] {
        let [expected, exact] = gradients(method, divide_by_std, [0.2, 0.6, safe]);
        assert_close(&[0, 1].map(|turn| expected[turn] / exact[turn]), &shares, [0.005, 0.0], method);
    }
}
