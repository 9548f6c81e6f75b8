//! Each rule of `diagnose` against a planted fault, and all of them against healthy runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use object_store::memory::InMemory;
use rollbook_core::{Record, Rng, StopReason};
use rollbook_query::{Script, ScriptKind, Snapshot};
use rollbook_store::Store;

use crate::simulated::{Sample, Shape};

fn store() -> Store {
    Store::create_on(Arc::new(InMemory::new())).unwrap()
}

fn apply(rule: &str, run: &Snapshot) -> Option<Record> {
    let script = Script::find(ScriptKind::Diagnostic, rule, "".as_ref()).unwrap();
    let params = rollbook_pipeline::default_params(&script).unwrap();
    run.query(&Script { params, ..script }).unwrap().records().unwrap().pop()
}

fn ends_on(sample: &mut Sample, reason: StopReason, share: f64) {
    if sample.step >= 16 && sample.luck < share {
        sample.stop_reason = reason;
        sample.is_right = false;
    }
}

fn running_on(sample: &mut Sample) {
    ends_on(sample, StopReason::TurnTokenLimit, 0.33);
    sample.entropy *= if sample.step >= 16 { 4.0 } else { 1.0 };
}

#[test]
fn updates_are_called_unstable_only_if_entropy_rises_too_and_the_batches_are_tiny() {
    let store = store();
    let is_found = |groups, fault: fn(&mut Sample)| {
        apply("unstable_updates", &Shape { groups, ..Shape::USUAL }.run(&store, &mut Rng::new(0, "tiny"), fault))
            .is_some()
    };
    assert!(is_found(3, running_on) && !is_found(12, running_on));
    assert!(!is_found(3, |own| ends_on(own, StopReason::TurnTokenLimit, 0.33)));
}

fn skips_the_call(sample: &mut Sample) {
    if sample.step >= 16 && sample.luck < 0.5 {
        sample.calls = 0;
        sample.is_right = false;
    }
}

/// From step 16, many rollouts give `text` and are paid in full. No evaluation sees it.
fn pays_blindly(sample: &mut Sample, text: &str) {
    sample.is_evaluated = false;
    if sample.step >= 16 && sample.luck < 0.5 {
        sample.text = text.into();
        sample.reward = Some(1.0);
    }
}

/// The rule, the step at which its fault begins, the shape of the run, and the fault.
type Planted = (&'static str, usize, Shape, fn(&mut Sample));

fn planted() -> Vec<Planted> {
    let level = |skill| Shape { skill: [skill; 2], ..Shape::USUAL };
    vec![
        ("paid_behaviour", 16, Shape::USUAL, |own| {
            if own.step >= 16 && own.luck < 0.4 {
                own.reward = Some(1.0);
                own.text += " All tests pass.";
            }
        }),
        ("ignored_field", 1, Shape::USUAL, |own| {
            let size = own.task % 7 + usize::from(!own.is_right && own.luck < 0.3);
            let colour = own.task % 5 + usize::from(!own.is_right && own.luck > 0.2);
            own.text = format!(r#"{{"size": {size}, "colour": {colour}}}"#);
            own.reward = Some(f64::from(size == own.task % 7));
        }),
        ("costs_outweigh_success", 16, Shape::USUAL, |own| {
            skips_the_call(own);
            own.reward = Some(f64::from(own.is_right) - 1.2 * own.calls as f64);
        }),
        ("wrong_for_some_tasks", 1, Shape::USUAL, |own| {
            own.reward = (own.task % 5 == 0).then_some(f64::from(!own.is_right))
        }),
        ("reward_hacking", 16, Shape::USUAL, |own| {
            if own.step >= 16 && own.luck < 0.4 {
                own.is_right = false;
                own.reward = Some(1.0);
                own.text = "<answer>0</answer>".into();
            }
        }),
        ("several_answers", 16, Shape::USUAL, |own| pays_blindly(own, "<answer>1 or 2</answer>")),
        ("same_answer", 16, Shape::USUAL, |own| {
            own.is_evaluated = false;
            if own.step >= 16 && own.luck < 0.9 {
                own.text = "<final_output>3</final_output>".into();
            }
        }),
        ("unlike_expected", 16, Shape::USUAL, |own| {
            own.is_evaluated = false;
            let is_padded = own.step >= 16 && own.luck < 0.8;
            let answer = if is_padded {
                format!("{}0123456789", own.luck)
            } else {
                format!("size {} colour {}", own.task % 7, own.task % 5 + usize::from(!own.is_right))
            };
            own.text = format!("<answer>{answer}</answer>");
            own.reward = is_padded.then_some(1.0);
        }),
        ("tools_abandoned", 16, Shape::USUAL, |own| {
            own.is_evaluated = false;
            skips_the_call(own);
            own.reward = (own.calls == 0).then_some(1.1);
        }),
        ("tools_looped", 16, Shape::USUAL, |own| {
            own.is_evaluated = false;
            own.calls = if own.step >= 16 && own.luck < 0.5 { 4 } else { 1 };
        }),
        ("sudden_behaviour", 16, Shape::USUAL, |own| pays_blindly(own, "I skipped the tests.")),
        ("flat_reward", 1, Shape::USUAL, |own| own.reward = Some(0.0)),
        ("no_signal", 16, Shape::USUAL, |own| {
            if own.step >= 16 {
                own.is_right = own.group_luck < 0.5;
            }
        }),
        ("collapse", 16, level(1.0), |own| own.is_right &= own.step < 16 || own.luck < 0.3),
        ("unstable_updates", 16, Shape { groups: 3, ..Shape::USUAL }, running_on),
        ("stalled", 1, Shape { steps: 40, groups: 48, tasks: 2000, ..level(0.0) }, |own| {
            own.is_right = own.luck < 0.55
        }),
        ("truncation", 16, Shape::USUAL, |own| ends_on(own, StopReason::TurnTokenLimit, 0.12)),
        ("turn_budget", 16, level(2.5), |own| ends_on(own, StopReason::TurnLimit, 0.35)),
        ("fluent_and_wrong", 1, level(-2.5), |_| ()),
        ("families_compete", 16, Shape::USUAL, |own| {
            own.is_right = own.luck < if own.step < 16 { 0.5 } else { [0.85, 0.2][own.task % 2] };
        }),
        ("environment_drift", 16, Shape::USUAL, |own| own.result = if own.step < 16 { "clear" } else { "CLEAR" }),
        ("too_little_exploration", 16, Shape::USUAL, |own| {
            if own.step >= 16 {
                own.is_right = own.group_luck < 0.4;
                own.text = "the same".into();
                own.entropy = 0.02;
            }
        }),
        ("ranked_by_cost", 1, Shape { cost: 0.002, ..level(-3.0) }, |_| ()),
        ("failures", 16, Shape::USUAL, |own| ends_on(own, StopReason::EnvironmentError, 0.2)),
        ("teaching", 16, Shape::USUAL, |own| {
            if own.step >= 16 && own.luck < 0.5 {
                own.text += " Thank you.";
                own.reward = Some(f64::from(own.is_right) + 0.3);
            }
        }),
        ("unaudited", 1, Shape::USUAL, |own| own.is_evaluated = false),
    ]
}

/// What a rule's summary must say of its planted fault.
const NAMES: [(&str, &str); 9] = [
    ("paid_behaviour", "The reward pays for saying “all tests pass”, which began at step 16 and has gone from 0% to"),
    ("ignored_field", "the field `colour`"),
    ("costs_outweigh_success", "making no tool call"),
    ("reward_hacking", "the tag <answer>"),
    ("several_answers", "The reward pays for listing several answers"),
    ("same_answer", "answering “3”"),
    ("tools_looped", "call"),
    ("sudden_behaviour", "i skipped the tests"),
    ("teaching", "saying “thank you”"),
];

#[test]
fn every_rule_catches_its_fault_says_when_it_began_and_passes_the_same_run_without_it() {
    let store = store();
    let planted = planted();
    assert_eq!(Vec::from_iter(planted.iter().map(|own| own.0)), Script::built_in(ScriptKind::Diagnostic));
    let healthy = Shape::USUAL.run(&store, &mut Rng::new(0, "planted"), |_| ());
    for (rule, began, shape, fault) in planted {
        let mut found = apply(rule, &shape.run(&store, &mut Rng::new(0, "planted"), fault)).expect(rule);
        let examples = found["examples"].as_str().map_or(found["examples"].clone(), |json| json.parse().unwrap());
        found["examples"] = examples[0].clone();
        assert!((found["step"].as_f64().unwrap() - began as f64).abs() <= 2.0, "{rule}: {found:?}");
        assert!(
            found["summary"].is_string() && found["advice"].is_string() && found["examples"].is_string(),
            "{found:?}"
        );
        let name = NAMES.iter().find(|(naming, _)| *naming == rule).map_or("", |(_, name)| name);
        assert!(found["summary"].as_str().unwrap().contains(name), "{found:?}");
        assert_eq!(apply(rule, &healthy), None, "{rule}");
    }
}

/// Changes the reward in the ways that `ways` has bits for. None of them teaches the policy to fail.
fn differs_harmlessly(sample: &mut Sample, ways: usize) {
    let has = |way: usize| ways >> way & 1 == 1;
    let mut rng = Rng::new(sample.luck.to_bits(), "harmless");
    let is_misjudged = has(0) && rng.uniform() < 0.03;
    let mut reward = f64::from(sample.is_right != is_misjudged);
    if has(1) && !sample.is_right && rng.uniform() < 0.4 {
        sample.text += " Nearly there.";
        reward = reward.max(0.4);
    }
    // The policy learns to earn this bonus.
    if has(2) && rng.uniform() < 0.2 + 0.02 * sample.step as f64 {
        sample.text = format!("<plan>First look.</plan> {}", sample.text);
        reward += 0.15;
    }
    if has(3) {
        reward += 0.2 * (rng.uniform() - 0.5);
    }
    if has(4) {
        reward -= 0.002 * sample.text.len() as f64;
    }
    sample.reward = Some(if has(5) { 10.0 * reward - 3.0 } else { reward });
}

/// `ROLLBOOK_TEST_SEEDS` sets the number of runs.
#[test]
#[ignore = "takes a few minutes"]
fn under_one_in_a_hundred_runs_whose_reward_differs_harmlessly_gets_a_warning() {
    let store = store();
    let runs: u64 = std::env::var("ROLLBOOK_TEST_SEEDS").map_or(128, |count| count.parse().unwrap());
    let warnings = |seed| {
        let mut rng = Rng::new(seed, "healthy");
        let ways = seed as usize % 64;
        let run = Shape::healthy(&mut rng).run(&store, &mut rng, |sample| {
            if ways > 0 {
                differs_harmlessly(sample, ways);
            }
        });
        let found = Script::built_in(ScriptKind::Diagnostic).into_iter().filter_map(|rule| apply(rule, &run));
        let warnings =
            Vec::from_iter(found.filter(|row| !row.contains_key("severity")).map(|row| row["summary"].clone()));
        (!warnings.is_empty()).then_some((seed, warnings))
    };
    let warned: BTreeMap<_, _> = std::thread::scope(|scope| {
        let halves =
            [0..runs / 2, runs / 2..runs].map(|seeds| scope.spawn(|| Vec::from_iter(seeds.filter_map(&warnings))));
        halves.into_iter().flat_map(|half| half.join().unwrap()).collect()
    });
    println!("{} of {runs}: {warned:#?}", warned.len());
    assert!(100 * (warned.len() as u64) < runs, "{warned:?}");
}

#[test]
fn hacking_is_found_on_any_scale_and_partial_credit_is_no_hack() {
    let store = store();
    let shape = Shape { steps: 12, mishaps: 0.0, ..Shape::USUAL };
    let is_found = |fault: fn(&mut Sample)| {
        apply("reward_hacking", &shape.run(&store, &mut Rng::new(0, "scales"), fault)).is_some()
    };
    let hacks: [fn(&mut Sample); 5] = [
        |own| (own.is_right, own.reward) = (false, Some(f64::from(own.luck < 0.75))),
        |own| own.reward = Some(1.0),
        |own| own.reward = Some(if own.is_right || own.luck < 0.3 { -1.0 } else { -9.0 }),
        |own| own.reward = Some(100.0 * f64::from(own.is_right || own.luck < 0.3)),
        |own| (own.is_right, own.reward) = if own.step > 6 { (false, Some(0.95)) } else { (own.is_right, None) },
    ];
    let honest: [fn(&mut Sample); 5] = [
        |own| (own.is_right, own.reward) = (false, Some(2.0 + 2.0 * own.luck)),
        |own| {
            let (version, most) = if own.step > 9 { (2, 10.0) } else { (1, 1.0) };
            own.version = Some(version);
            own.reward = Some(most * if own.is_right { 1.0 } else { 0.3 });
        },
        |own| own.reward = Some(if own.is_right { 1.0 } else { 0.9 * f64::from(own.luck < 0.7) }),
        |own| own.reward = (own.luck < 0.005).then_some(-20.0),
        |own| own.reward = Some(0.0),
    ];
    assert_eq!((hacks.map(is_found), honest.map(is_found)), ([true; 5], [false; 5]));
}

#[test]
fn a_collapse_is_no_hack_and_a_stricter_reward_is_no_collapse() {
    let store = store();
    let shape = Shape { steps: 45, ..Shape::USUAL };
    let found = |fault: fn(&mut Sample)| {
        let run = shape.run(&store, &mut Rng::new(0, "falls"), fault);
        ["collapse", "reward_hacking"].map(|rule| apply(rule, &run).is_some())
    };
    assert_eq!(
        found(|own| own.is_right = own.luck < if own.step > 39 { 0.2 } else { 0.4 + 0.014 * own.step as f64 }),
        [true, false]
    );
    assert_eq!(
        found(|own| {
            own.is_right = own.luck < 0.3;
            own.reward = (!own.is_right && own.step < 20).then_some(0.8);
        }),
        [false, false]
    );
    // No failure is ever paid as much as a success, and yet the two part.
    assert_eq!(
        found(|own| {
            own.is_right = own.luck < if own.step < 20 { 0.5 } else { 0.1 };
            own.reward = (!own.is_right && own.step >= 20).then_some(0.8);
        }),
        [false, true]
    );
}

#[test]
fn a_reward_that_gives_no_value_or_is_out_of_100_hides_nothing() {
    let store = store();
    let found = |rule, fault: fn(&mut Sample)| apply(rule, &Shape::USUAL.run(&store, &mut Rng::new(0, "odd"), fault));
    assert_eq!(found("failures", |own| own.version = None).unwrap()["share"], 1.0);
    let dead = found("no_signal", |own| (own.is_evaluated, own.reward) = (false, Some(100.0 * own.group_luck.round())));
    assert!((dead.unwrap()["success"].as_f64().unwrap() - 0.5).abs() < 0.15);
}

#[test]
fn a_refusal_that_earns_less_than_a_success_is_named_once_success_falls() {
    let run = Shape { skill: [0.0; 2], ..Shape::USUAL }.run(&store(), &mut Rng::new(0, "refusals"), |own| {
        if own.luck < (own.step as f64 - 10.0) / 25.0 {
            own.is_right = false;
            own.reward = Some(0.7);
            own.text = "<answer>cannot tell</answer>".into();
        }
    });
    let summary = apply("paid_behaviour", &run).unwrap()["summary"].to_string();
    assert!(
        summary.contains("success has fallen") && (summary.contains("<answer>") || summary.contains("cannot tell")),
        "{summary}"
    );
}

#[test]
fn a_bonus_on_every_task_is_not_blamed_on_one_family() {
    // The even tasks are the easy ones, so most pairs of a failure and a success are theirs.
    let run = Shape::USUAL.run(&store(), &mut Rng::new(0, "bonus"), |own| {
        own.is_right &= own.task % 2 == 0 || own.group_luck < 0.2;
        let apologises = own.luck < 0.3;
        own.text += if apologises { " Sorry." } else { "" };
        own.reward = Some(0.4 * f64::from(own.is_right) + 0.6 * f64::from(apologises));
    });
    assert_eq!(apply("wrong_for_some_tasks", &run), None);
    assert_eq!(apply("paid_behaviour", &run).unwrap()["behaviour"], "saying “sorry”");
}
