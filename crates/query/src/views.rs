//! The views that every query can read.

/// A query in `sql/views/`.
pub(crate) struct View {
    pub name: &'static str,
    /// What one row is.
    pub row: &'static str,
    pub sql: &'static str,
}

pub(crate) const CURRENT_REWARDS: View = View {
    name: "current_rewards",
    row: "One row of `rewards` whose version is the newest of its name and kind in its run.",
    sql: include_str!("../../../sql/views/current_rewards.sql"),
};

pub(crate) const GRADED: [&str; 2] = ["graded_rollouts", "graded_groups"];

/// Each may read those before it.
pub(crate) const VIEWS: [View; 4] = [
    CURRENT_REWARDS,
    View {
        name: "centred_rewards",
        row: "One reward that is not null, with how it differs from the others of its group.",
        sql: include_str!("../../../sql/views/centred_rewards.sql"),
    },
    View {
        name: GRADED[0],
        row: "One sampled or imported rollout, with its reward beside the evaluation's verdict.",
        sql: include_str!("../../../sql/views/graded_rollouts.sql"),
    },
    View {
        name: GRADED[1],
        row: "One group of training or imported rollouts, with the means of those.",
        sql: include_str!("../../../sql/views/graded_groups.sql"),
    },
];

/// `sql` in lower case, followed by the views that it needs. Whatever it could read is named in that.
pub(crate) fn with_views(sql: &str, is_computed: impl Fn(&str) -> bool) -> String {
    VIEWS.iter().rev().fold(sql.to_lowercase(), |text, view| {
        if text.contains(view.name) && is_computed(view.name) { text + view.sql } else { text }
    })
}
