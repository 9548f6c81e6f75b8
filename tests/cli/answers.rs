//! The shipped rewards for mathematics, and lists of rewards.

use serde_json::json;

use crate::crossing::{Crossing, STEP};
use crate::folder::assert_says;
use crate::logs::{counting, episode, imported, scores};

#[test]
fn a_marked_number_is_compared_with_the_expected_one_in_any_of_its_forms() {
    let cases = [
        ("So 18.\n#### 18", json!("She has 9 * 2.\n#### 18"), json!(1.0)),
        (r"It is $\boxed{\dfrac{3}{4}}$.", json!(0.75), json!(1.0)),
        ("#### 0.75", json!(r"Thus \boxed{\frac{3}{4}}."), json!(1.0)),
        ("#### $1,200 in all", json!("1200"), json!(1.0)),
        (r"\boxed{18} or \boxed{19}", json!("18"), json!(0.0)),
        ("It is 18.", json!("18"), json!(0.0)),
        (r"\boxed{x}", json!("x"), json!(null)),
    ];
    let folder = imported(cases.iter().enumerate().map(|(number, (answer, expected, _))| {
        let mut record = episode(&number.to_string(), answer);
        record["expected"] = expected.clone();
        record
    }));
    folder.rescore("--reward math");
    assert_eq!(scores(&folder, "math", "reward"), json!(cases.map(|(.., reward)| reward)));
}

#[test]
fn a_sum_leaves_out_a_part_that_does_not_apply_and_is_missing_with_any_other() {
    let folder = counting(3);
    folder.write("value.sql", "select rollout_id, final_text::int as reward from rollouts");
    folder
        .write("turns.sql", "-- rollbook: params.pay = 1\nselect rollout_id, 0 as turn, $pay as reward from rollouts");
    folder.write("never.sql", "select rollout_id, null::double as reward from rollouts");
    folder.write("patchy.sql", "select rollout_id, nullif(final_text::int, 1) as reward from rollouts");
    folder.write("absent.sql", "select rollout_id, 1 as reward from rollouts where false");
    let sum = |choice: &str, more: &[&str]| {
        crate::folder::finish(folder.command("rescore --reward").arg(choice).args(more), 0);
        scores(&folder, "weighted", "reward")
    };
    assert_eq!(sum("value.sql + -0.5 * turns.sql + never.sql", &["--param", "turns.pay=4"]), json!([-2.0, -1.0, 0.0]));
    assert_eq!(scores(&folder, "weighted", "turn_rewards")[2], json!([-2.0]));
    assert_eq!(scores(&folder, "weighted", "components")[2], r#"{"never":null,"turns":4.0,"value":2.0}"#);
    assert_eq!(sum("value.sql + patchy.sql", &[]), json!([0.0, null, 4.0]));
    assert_eq!(sum("value.sql + absent.sql", &[]), json!([null, null, null]));
    assert_eq!(sum("2 * never.sql", &[]), json!([null, null, null]));
}

#[test]
fn each_reward_of_a_list_is_a_metric() {
    let crossing = Crossing::quick();
    crossing.write("one.sql", "select rollout_id, 1 as reward from rollouts");
    crossing.edit("crossing.toml", |text| {
        text.replace("\"lottery.sql\"", "['lottery.sql', 'one.sql']\nweights = [2, 0.25]")
    });
    crossing.stages(&format!("prepare sft {STEP} eval"), "");
    for split in ["rollout", "val"] {
        let metric = |name: &str| {
            crossing.number(&format!("select avg(value) from metrics where name = '{split}/reward/{name}'"))
        };
        assert_eq!(metric("components/one"), 1.0);
        assert!((metric("mean") - 2.0 * metric("components/lottery") - 0.25).abs() < 1e-9);
    }
    assert_says(
        &crossing.fails("train crossing.toml --set score.weights=[1,1]", 2),
        &["--reward '1.0 * lottery.sql + 1.0 * one.sql'"],
    );
    assert_says(
        &crossing.fails("train crossing.toml --set score.weights=[1]", 2),
        &["score.reward", "lists 2 rewards"],
    );
}

#[test]
fn a_default_evaluation_that_cannot_fit_and_an_unfilled_system_message_are_named() {
    let crossing = Crossing::quick();
    crossing.edit("crossing.toml", |text| {
        text.replace("demonstrations = ", "# ").replace("[tasks]", "[tasks]\nsystem = 'It is {light}.'")
    });
    let (report, log) = crate::folder::finish(&mut crossing.command("check crossing.toml"), 3);
    assert_says(&report, &["evaluation_fit", "Set eval.evaluation"]);
    assert!(!report.contains("better model") && !report.contains("reward_probe"), "{report}");
    assert_says(&log, &["tasks.system_template"]);
    assert_says(&crossing.ok("run crossing.toml --steps 0 --set name=other").1, &["evaluation_fit"]);
}
