//! Tests that run the real binary, on small logs, a tiny model and a tiny task.

#![allow(clippy::unwrap_used)]

mod algorithms;
mod bench;
mod checkpoints;
mod commands;
mod crossing;
mod exactly_once;
#[path = "../../crates/store/tests/faulty/mod.rs"]
mod faulty;
mod folder;
mod forks;
mod from_logs;
mod imports;
mod judges;
mod learning;
mod logs;
mod peers;
mod programs;
mod refusals;
mod rescoring;
mod schedule;
mod server;
mod stages;
#[path = "../support.rs"]
mod support;
mod traces;
