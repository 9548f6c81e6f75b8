//! Comparing policies that may have been scored on different tasks. Missing the hard tasks must not make one the best.

use std::cmp::Ordering;

use crate::ids::PolicyId;
use crate::success::Success;

pub(crate) struct Validation<'a> {
    pub policy: PolicyId,
    pub success: Success,
    /// A JSON list of the success on each task, with null where there is no score.
    pub by_task: Option<&'a str>,
}

/// Sorts them in the order of training, less those that have under half the tasks of the fullest.
pub(crate) fn comparable(mut all: Vec<Validation<'_>>) -> Vec<Validation<'_>> {
    let most = all.iter().map(|validation| validation.success.tasks).max().unwrap_or(0);
    all.retain(|validation| 2 * validation.success.tasks >= most);
    all.sort_by_key(|validation| validation.policy);
    all
}

/// Compares two policies on the tasks that both were scored on.
fn compare(a: &Validation<'_>, b: &Validation<'_>) -> Ordering {
    let by_rate = a.success.rate.total_cmp(&b.success.rate);
    let read = |validation: &Validation<'_>| serde_json::from_str::<Vec<Option<f64>>>(validation.by_task?).ok();
    let Some((of_a, of_b)) = read(a).zip(read(b)) else {
        // With no record of which tasks were scored, one that is missing counts as failed.
        let solved = |validation: &Validation<'_>| validation.success.rate * validation.success.tasks as f64;
        return solved(a).total_cmp(&solved(b));
    };
    // A pipeline's own metrics may weigh the tasks, so where the tasks are the same, its rate decides.
    if of_a.iter().map(Option::is_some).eq(of_b.iter().map(Option::is_some)) {
        return by_rate;
    }
    let lead: f64 = of_a.iter().zip(&of_b).filter_map(|(a, b)| Some((*a)? - (*b)?)).sum();
    if lead.abs() < 1e-9 { Ordering::Equal } else { lead.total_cmp(&0.0) }
}

/// Each policy in turn is compared with the best so far. Of equals, the one with more tasks wins, and then the later.
pub(crate) fn best(validations: &[Validation<'_>]) -> Option<PolicyId> {
    let best = validations.iter().max_by(|a, b| compare(a, b).then(a.success.tasks.cmp(&b.success.tasks)));
    best.map(|best| best.policy)
}

/// Gives the validations after the last one that was better than the best before it.
pub(crate) fn since_improvement<'v, 'a>(validations: &'v [Validation<'a>]) -> &'v [Validation<'a>] {
    let is_better = |next: usize, best: usize| compare(&validations[next], &validations[best]).is_gt();
    let best = (0..validations.len()).reduce(|best, next| if is_better(next, best) { next } else { best });
    best.map_or(&[], |best| &validations[best + 1..])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn validations<'a>(lists: &[&'a str]) -> Vec<Validation<'a>> {
        let all = (1..).zip(lists).map(|(step, &list)| {
            let scored = Vec::from_iter(serde_json::from_str::<Vec<Option<f64>>>(list).unwrap().into_iter().flatten());
            let rate = scored.iter().sum::<f64>() / scored.len() as f64;
            let success = Success { rate, low: 0.0, high: 1.0, tasks: scored.len() };
            Validation { policy: PolicyId::rl(step), success, by_task: Some(list) }
        });
        comparable(all.collect())
    }

    fn best_step(lists: &[&str]) -> usize {
        best(&validations(lists)).unwrap().step
    }

    #[test]
    fn a_policy_gains_nothing_by_lacking_the_tasks_that_others_fail() {
        assert_eq!(best_step(&["[1,1,1,0,0,0]", "[1,1,0,null,null,null]"]), 1);
        assert_eq!(best_step(&["[1,1,1,0,0,0]", "[1,1,1,null,null,null]"]), 1);
        assert_eq!(best_step(&["[0,0,1,1,1,1]", "[1,null,null,null,null,null]"]), 1);
        assert_eq!(since_improvement(&validations(&["[1,1,0,0]", "[1,1,null,null]", "[1,0,1,0]"])).len(), 2);
    }

    #[test]
    fn one_that_is_better_on_the_shared_tasks_wins_and_so_does_the_later_of_equals() {
        assert_eq!(best_step(&["[0,0,0,1,1,1]", "[1,0,0,null,null,null]"]), 2);
        assert_eq!(best_step(&["[1,0]", "[0,1]", "[0,0]"]), 2);
    }

    #[test]
    fn with_no_record_of_its_tasks_a_policy_must_have_solved_more() {
        for (lists, step) in [(["[1,1,1,0]", "[1,1,1,null]"], 1), (["[1,0,0,0]", "[1,1,0,null]"], 2)] {
            let mut released = validations(&lists);
            released[1].by_task = None;
            assert_eq!(best(&released), Some(PolicyId::rl(step)));
        }
    }
}
