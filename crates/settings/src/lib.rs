//! The keys of a pipeline file.

#[doc(hidden)]
mod cadence;
#[doc(hidden)]
mod fullness;
#[doc(hidden)]
mod parse;
#[doc(hidden)]
mod settings;
#[doc(hidden)]
mod validate;

#[doc(hidden)]
pub use {
    cadence::{Cadence, backoff},
    parse::parse,
    settings::{ModelSettings, Reference, RewardChoice, RolloutSettings, Settings},
    validate::validate,
};
