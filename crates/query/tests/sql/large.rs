//! Queries that are put together, or taken apart, to suit a large run.

use rollbook_core::{Rng, StopReason};
use rollbook_query::{ScriptKind, Snapshot};
use rollbook_store::rows::RewardKind;
use serde_json::json;

use crate::{Shelf, built_in, reward, rollout, script, with_params};

#[test]
fn steps_share_a_plan_only_where_no_group_can_affect_another() {
    let shelf = Shelf::new();
    let keeps_apart = |script| Snapshot::keeps_groups_apart(&shelf.store, &script, true).unwrap();
    for sql in [
        "select rollout_id, count(*) as reward from messages group by rollout_id",
        "select rollout_id, avg(turn_count) over (partition by group_id) as reward from rollouts",
        "select rollout_id, length(prompt) as reward from tasks join rollouts using (run_id, task_id)",
        "select r.rollout_id, n from rollouts r left join (select rollout_id, count(*) n from turns group by 1) t on t.rollout_id = r.rollout_id",
        "select rollout_id, 1 as reward from rollouts where rollout_id in (select rollout_id from tool_calls)",
        "select rollout_id, weight as reward from rollouts cross join (values (0.5)) as weights(weight)",
        "select r.rollout_id, count(name) as reward from rollouts r left join tool_calls c on c.rollout_id = r.rollout_id group by 1",
        "select rollout_id, sum(1.0 / length(content)) as reward from rollouts join messages using (rollout_id) group by 1",
    ] {
        assert!(keeps_apart(script(sql)), "{sql}");
    }
    for sql in [
        "select rollout_id, count(*) over () as reward from rollouts",
        "select rollout_id, avg(turn_count) over (partition by task_id) as reward from rollouts",
        "select rollout_id, row_number() over (partition by group_id order by turn_count) as reward from rollouts",
        "select rollout_id, sum(seconds) over (partition by group_id, stop_reason) as reward from rollouts",
        "select rollout_id, sum(seconds) over (partition by group_id) as reward from rollouts join tasks using (task_id)",
        "select rollout_id, turn_count / (select max(turn_count) from rollouts) as reward from rollouts",
        "select rollout_id, (select count(*) from tasks) as reward from rollouts",
        "select rollout_id, 1 as reward from rollouts order by turn_count limit 3",
        "select rollout_id, 1 as reward from rollouts limit 3",
        "select a.rollout_id, count(*) as reward from rollouts a join rollouts b using (final_text) group by 1",
        "select a.rollout_id, count(*) as reward from rollouts a join rollouts b using (task_id) group by 1",
        "select rollout_id, count(*) as reward from rollouts join tasks on prompt = final_text group by 1",
        "select rollout_id, count(*) over (partition by group_id) as reward from (select rollout_id, stop_reason as group_id from rollouts)",
        "select r.rollout_id, count(*) over (partition by t.rollout_id) as reward from rollouts r left join turns t on t.rollout_id = r.rollout_id",
        "select rollout_id, 1 as reward from rollouts where final_text in (select content from messages)",
        "select m.rollout_id, sum(1.0 / length(content)) as reward from tool_calls c right join messages m on c.rollout_id = m.rollout_id group by 1",
        "select rollout_id, sum(weight / length(content)) as reward from messages cross join (values (0.1), (0.7)) as weights(weight) group by 1",
        "select rollout_id, sum(part) as reward from (select rollout_id, 0.1 as part from turns union all select rollout_id, 0.7 from messages) group by 1",
        "select rollout_id, scaled_reward as reward from graded_rollouts",
        "select min(rollout_id) as rollout_id, 1 as reward from rollouts group by rollup (group_id)",
    ] {
        assert!(!keeps_apart(script(sql)), "{sql}");
    }
    assert!(keeps_apart(with_params(built_in(ScriptKind::Reward, "dense"), json!({"tag": "a"}))));
    let methods = ["grpo", "rloo", "reinforce_pp", "reinforce_pp_baseline"];
    assert_eq!(methods.map(|name| keeps_apart(built_in(ScriptKind::Advantage, name))), [true, true, false, false]);
}

#[test]
fn a_run_that_is_graded_in_chunks_gets_the_rows_of_the_view() {
    let shelf = Shelf::new();
    let mut rng = Rng::new(0, "texts");
    // Each file takes over half of a chunk.
    for first in [0, 4, 8] {
        let mut text = || String::from_iter((0..40_000).map(|_| format!("{:016x}", rng.bits())));
        shelf.add(&Vec::from_iter((first..first + 4).map(|id| rollout(id, "g", StopReason::Completed, &text()))));
    }
    shelf.add(&Vec::from_iter((1..12).map(|id| reward(id, RewardKind::Training, Some(id as f64 - 3.0)))));
    shelf.add(&Vec::from_iter((0..11).map(|id| reward(id, RewardKind::Evaluation, Some(f64::from(id % 3 == 0))))));
    let all = script("select * from graded_rollouts order by rollout_id");
    let in_chunks = shelf.snapshot().with_grades().unwrap();
    assert_eq!(in_chunks.query(&script("select * from graded_rollouts")).unwrap().batches.len(), 3);
    let [found, expected] =
        [in_chunks, shelf.snapshot()].map(|snapshot| snapshot.query(&all).unwrap().records().unwrap());
    assert!(found == expected && found.iter().any(|row| row["is_overpaid"] == true));
}
