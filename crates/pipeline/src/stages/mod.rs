//! One module for each stage, named as its command is.
//!
//! A stage is a function whose arguments are all that it may touch. It returns whether it found work to do.

pub(crate) mod advantage;
pub(crate) mod diagnose;
pub(crate) mod eval;
pub(crate) mod prepare;
pub(crate) mod rollout;
pub(crate) mod score;
pub(crate) mod sft;
pub(crate) mod train;
