//! The whole loop learns what its reward pays for.

use serde_json::json;

use crate::crossing::Crossing;

const STEPS: &str = "--steps 16 --set eval.group_size=2";

#[test]
fn a_tiny_model_learns_a_tiny_task() {
    let crossing = Crossing::new();
    let (summary, log) = crossing.ok(&format!("run crossing.toml {STEPS}"));
    let [base, warmed_up, best] = ["base", "sft", "rl"].map(|phase| crossing.success("test", phase));
    assert!(base < 0.05 && (0.5..0.8).contains(&warmed_up) && best > 0.85 && best > warmed_up + 0.15, "{log}");
    assert!(
        summary.contains("best       crossing/rl-") && summary.contains(&format!("{:.1}% (", 100.0 * best)),
        "{summary}"
    );
    assert!(crossing.number("select max(value) from metrics where name = 'training/mismatch/max'") < 1e-3);

    crossing.ok("export --policy crossing -o best");
    assert!(crossing.path("best/adapter_model.safetensors").exists());
    // The suggested query works as printed.
    let suggested = summary.split('"').nth(1).unwrap();
    assert_eq!(crossing.rows(suggested).as_array().unwrap().len(), 16);

    crossing.assert_no_key_repeats();
    let trained_splits = "select distinct split from batches join rollouts using (rollout_id) where batches.step > 0";
    assert_eq!(crossing.rows(trained_splits), json!([["train"]]));

    // The step's metrics agree with the rows that they describe.
    let recomputed = "select avg(reward), max(most), count(distinct case when spread = 0 then group_id end) from (
        select reward, group_id, max(reward) over (partition by group_id) - min(reward) over (partition by group_id) as spread,
            (select max(cardinality(sampled_ids)) from turns where rollout_id like '%rl-0009-train%') as most
        from rollouts join rewards using (rollout_id) where step = 9 and split = 'train')";
    let names = ["rollout/reward/mean", "rollout/tokens/response_max", "analysis/zero_adv_groups"];
    for (name, value) in names.into_iter().zip(crossing.rows(recomputed)[0].as_array().unwrap()) {
        assert_eq!(
            Some(
                crossing
                    .number(&format!("select value from metrics where phase = 'rl' and step = 9 and name = '{name}'"))
            ),
            value.as_f64()
        );
    }
}

#[test]
fn a_negated_reward_makes_it_worse() {
    let crossing = Crossing::new();
    let strict = std::fs::read_to_string(crate::support::repository().join("sql/rewards/strict.sql")).unwrap();
    crossing.write("negated.sql", format!("select rollout_id, -(reward::double) as reward from ({strict})"));
    let (summary, log) = crossing.ok(&format!("run crossing.toml {STEPS} --set score.reward=negated.sql"));
    assert!(crossing.success("val", "sft") > crossing.success("val", "rl") + 0.2, "{log}");
    assert!(summary.contains("best       crossing/sft"), "{summary}");
}
