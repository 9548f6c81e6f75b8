//! Rewards and evaluations, and rescoring.

mod params;
mod rescore;
#[doc(hidden)]
mod reward;

pub use params::{default_params, parse_params};
pub use rescore::{Agreement, Comparison, Fork, HeldOut, Move, Report, Rescore, Summary};

#[doc(hidden)]
pub use {
    params::with_params,
    reward::{Reward, Scoring, Terms, is_success},
};
