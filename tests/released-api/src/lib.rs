//! A program that uses each public item of the first release, with the signature that it had there.
//!
//! It is never run. It must keep compiling as it is, so add to it after a release, and change nothing in it.

#![allow(dead_code, unused_imports, unused_must_use, unreachable_patterns, clippy::all)]

mod chat;
mod cluster;
mod core;
mod env;
mod ingest;
mod kernels;
mod model;
mod pipeline;
mod query;
mod remote;
mod report;
mod rollout;
mod scorer;
mod store;
mod train;
