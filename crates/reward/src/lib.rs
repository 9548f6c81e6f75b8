//! Rewards and evaluations: reading them, giving each a version, and running them on stored rollouts.
//!
//! A `Reward` is SQL, a Python program or a model, and its version decides its scores. `Scoring` computes the scores and
//! advantages of one set of rollouts. [`Rescore`] does that for a selection, and gives a [`Report`] of what would change.
//!
//! A reward that cannot be read is a [`rollbook_core::BadInput`]. Where a program or a model fails, the verdicts so far
//! are stored and the rest stay pending. A missing score is null, and never 0.

#[doc(hidden)]
pub mod in_force;
mod params;
mod rescore;
#[doc(hidden)]
mod reward;
mod whole_sets;

pub use params::{default_params, parse_params};
pub use rescore::{Agreement, Comparison, Fork, HeldOut, Move, Report, Rescore, Summary};

#[doc(hidden)]
pub use {
    params::{refuse_uses, with_params},
    reward::{EndedGroups, Reward, ScorerFailed, Scoring, Terms, is_success, score_ahead},
    whole_sets::{audit_steps, score_set, score_unless_down},
};
