//! The keys of a pipeline file: their defaults, their ranges, and what they come to.
//!
//! `parse` reads a file and the command line's overrides into `Settings`, and `validate` holds those to their ranges.
//! Both fail with a [`rollbook_core::BadInput`] that names the key or the line. Only rollbook's other crates use this one.

#[doc(hidden)]
mod cadence;
#[doc(hidden)]
mod derived;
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
    parse::{LineEnds, is_stated, parse},
    settings::{ModelSettings, Reference, RewardChoice, RolloutSettings, Settings},
    validate::validate,
};
