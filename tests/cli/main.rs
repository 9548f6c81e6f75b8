//! Tests that run the real binary, on small logs, a tiny model and a tiny task.

#![allow(clippy::unwrap_used)]

mod agents;
mod algorithms;
mod answers;
mod architectures;
mod audits;
mod bench;
mod buckets;
mod changes;
mod checkpoints;
mod checks;
#[cfg(feature = "cluster")]
mod cluster;
mod commands;
mod continuous;
mod crossing;
mod damage;
mod exactly_once;
#[path = "../../crates/store/tests/faulty/mod.rs"]
mod faulty;
mod folder;
mod forks;
mod formats;
mod from_logs;
mod full_steps;
#[cfg(feature = "cuda")]
mod gpu;
mod imports;
mod judges;
mod learning;
mod llama_cpp;
mod logging;
mod logs;
mod long_runs;
mod lottery;
mod manual;
mod mcp;
mod memory;
mod mishaps;
mod mock_sampler;
mod outages;
mod package;
mod peers;
mod programs;
mod python;
mod refusals;
mod released;
mod replay;
mod reports;
mod rescoring;
mod rules;
mod samplers;
mod scale;
mod schedule;
mod sdks;
mod server;
mod simulated;
mod spider;
mod stages;
mod standards;
mod starters;
#[path = "../support.rs"]
mod support;
mod traces;
mod viewer;
