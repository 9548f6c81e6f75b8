//! The views that every query can read.

/// A query in `sql/views/`.
pub(crate) struct View {
    pub name: &'static str,
    /// What one row is.
    pub row: &'static str,
    pub sql: &'static str,
    /// The hash of its code in release d311aea. It is `None` if the view decides no version, since stages replace it.
    pub released: Option<&'static str>,
}

pub(crate) const CURRENT_REWARDS: View = View {
    name: "current_rewards",
    row: "One row of `rewards` whose version is the newest of its name and kind in its run.",
    sql: include_str!("../../../sql/views/current_rewards.sql"),
    released: None,
};

/// This stands in for `tasks` where a task has been corrected.
pub(crate) const CORRECTED_TASKS: &str = include_str!("../../../sql/views/corrected_tasks.sql");

pub(crate) const OWN_REWARDS: &str = include_str!("../../../sql/views/own_rewards.sql");

/// Only `graded_rollouts` can read this.
pub(crate) const SCORED: &str = "scored_rollouts";
pub(crate) const SCORED_SQL: &str = include_str!("../../../sql/views/scored_rollouts.sql");

pub(crate) const GRADED: [&str; 2] = ["graded_rollouts", "graded_groups"];

/// Each may read those before it.
pub(crate) const VIEWS: [View; 5] = [
    CURRENT_REWARDS,
    View {
        name: "centred_rewards",
        row: "One reward that is not null, with how it differs from the others of its group.",
        sql: include_str!("../../../sql/views/centred_rewards.sql"),
        released: Some("ed17b43a1e15a00a"),
    },
    View {
        name: GRADED[0],
        row: "One sampled or imported rollout, with its reward beside the evaluation's verdict.",
        sql: include_str!("../../../sql/views/graded_rollouts.sql"),
        released: Some("b10765f0598e5090"),
    },
    View {
        name: GRADED[1],
        row: "One group of training or imported rollouts, with the means of those.",
        sql: include_str!("../../../sql/views/graded_groups.sql"),
        released: Some("9d88c04e825ee3db"),
    },
    View {
        name: "current_behaviours",
        row: "One row of `behaviours` from its run's latest diagnosis.",
        sql: include_str!("../../../sql/views/current_behaviours.sql"),
        released: None,
    },
];

/// `sql` in lower case, followed by the views that it needs. Whatever it could read is named in that.
pub(crate) fn with_views(sql: &str, is_for_stage: bool, is_computed: impl Fn(&str) -> bool) -> String {
    VIEWS.iter().rev().fold(sql.to_lowercase(), |text, view| {
        let scored = if view.name == GRADED[0] && is_computed(SCORED) { SCORED_SQL } else { "" };
        let own_rewards = if view.name == GRADED[0] && !is_for_stage { OWN_REWARDS } else { "" };
        if text.contains(view.name) && is_computed(view.name) { text + view.sql + scored + own_rewards } else { text }
    })
}
