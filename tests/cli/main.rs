//! Tests that run the real binary, on a tiny model and a tiny task.

#![allow(clippy::unwrap_used)]

mod commands;
mod crossing;
mod learning;
mod peers;
mod refusals;
mod stages;
#[path = "../support.rs"]
mod support;
