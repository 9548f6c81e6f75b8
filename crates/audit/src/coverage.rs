//! What a diagnosis could check and what it could not, so that finding nothing is never taken for more than it is.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use rollbook_behaviours::Run;
use rollbook_query::{Script, Snapshot};

/// With fewer groups than this, only a gross fault is found.
const FEW_GROUPS: usize = 30;

pub(crate) fn lines(graded: &Snapshot, run: &Run, skipped: &[String]) -> Result<Vec<String>> {
    let rollouts = run.rollouts.len();
    if rollouts == 0 {
        return Ok(vec![
            "Not checked: anything that the policy does, since the run has no training rollout that the policy ended."
                .into(),
        ]);
    }
    let mut sizes = HashMap::<u64, usize>::new();
    run.rollouts.iter().for_each(|rollout| *sizes.entry(rollout.group).or_default() += 1);
    let comparable = sizes.values().filter(|&&size| size > 1).count();
    let steps = BTreeSet::from_iter(run.rollouts.iter().map(|rollout| rollout.step));
    let scored = run.rollouts.iter().filter(|rollout| rollout.reward.is_some()).count();
    let audited = run.rollouts.iter().filter(|rollout| rollout.reward.is_some() && rollout.success.is_some()).count();
    let names: Vec<(String, String)> = graded
        .query(&Script::new("diagnose", "select distinct kind, reward_name from rewards order by reward_name"))?
        .read()?;
    let named = |kind: &str| {
        Vec::from_iter(names.iter().filter(|name| name.0 == kind).map(|name| format!("`{}`", name.1))).join(" and ")
    };

    let mut checked = format!("Checked: {rollouts} training rollouts in {} groups", sizes.len());
    if let (Some(first), Some(last), 2..) = (steps.first(), steps.last(), steps.len()) {
        checked += &format!(" of steps {first} to {last}");
    }
    if scored > 0 {
        checked += &format!(", with the reward {}", named("training"));
    }
    if audited > 0 {
        let evaluation = Some(named("evaluation")).filter(|name| !name.is_empty());
        checked += &format!(
            ", against {} on {audited} of them",
            evaluation.map_or("the judge".into(), |name| format!("the evaluation {name}"))
        );
    }

    let gaps = [
        (scored == 0, "the reward, since no rollout has one".to_owned()),
        (scored > 0 && audited == 0, "whether the reward pays for failures, since there is no evaluation".to_owned()),
        (
            audited > 0 && audited < scored,
            format!("whether it pays for failures among the other {} rollouts", scored - audited),
        ),
        (audited > 0, "faults that the evaluation shares with the reward".to_owned()),
        (comparable == 0, "what the reward teaches, since no group has two rollouts".to_owned()),
        ((1..FEW_GROUPS).contains(&comparable), format!("any but gross faults, since {comparable} groups are too few")),
        (steps.len() < 2, "change over time, since there is only one step".to_owned()),
        (
            run.tasks.iter().all(|task| task.expected.is_none()),
            "wrong fields, since no task has an expected answer".to_owned(),
        ),
        (!skipped.is_empty(), format!("the skipped rules {}", skipped.join(", "))),
        (true, "behaviours that show only in what a text means".to_owned()),
    ];
    let gaps = Vec::from_iter(gaps.into_iter().filter_map(|(holds, gap)| holds.then_some(gap)));
    Ok(vec![checked + ".", format!("Not checked: {}.", gaps.join("; "))])
}
