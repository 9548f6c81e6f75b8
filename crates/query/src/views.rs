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

pub(crate) const CENTRED_REWARDS: View = View {
    name: "centred_rewards",
    row: "One reward that is not null, with how it differs from the others of its group.",
    sql: include_str!("../../../sql/views/centred_rewards.sql"),
};

pub(crate) const VIEWS: [View; 2] = [CURRENT_REWARDS, CENTRED_REWARDS];

/// `sql` in lower case, followed by the views that it names. Whatever it could read is named in that.
pub(crate) fn with_views(sql: &str) -> String {
    let text = sql.to_lowercase();
    VIEWS.iter().filter(|view| text.contains(view.name)).fold(text.clone(), |all, view| all + view.sql)
}
