//! `rollbook-remote`.

use std::path::Path;
use std::process::{Child, Command};
use std::time::Instant;

use anyhow::Result;
use rollbook_remote::{Endpoint, Gate, Limits, Process, files_named, is_loopback, key_from, without_secrets};
use serde_json::Value;

#[rustfmt::skip]
mod uses {
    use super::*;

    fn call_is_loopback(a: &str) -> Result<bool> { is_loopback(a) }
    fn call_key_from(a: Option<&str>) -> Result<Option<String>> { key_from(a) }
    fn read_limits(a: Limits) { let _: f64 = a.max_seconds; let _: u32 = a.max_retries; let _: usize = a.max_concurrency; let _: Option<f64> = a.max_requests_per_second; }
    fn endpoint_new(a: &str, b: Option<&str>, c: Limits) -> Result<Endpoint> { Endpoint::new(a, b, c) }
    fn endpoint_for_chat(a: &str, b: Option<&str>, c: Limits) -> Result<Endpoint> { Endpoint::for_chat(a, b, c) }
    fn endpoint_with_header(a: Endpoint, b: &'static str, c: String) -> Endpoint { Endpoint::with_header(a, b, c) }
    fn endpoint_check<'s>(a: &'s Endpoint) -> Result<()> { Endpoint::check(a) }
    fn endpoint_post<'s>(a: &'s Endpoint, b: &str, c: &Value, d: Option<Instant>) -> Result<Value> { Endpoint::post(a, b, c, d) }
    fn endpoint_post_for<'s, T>(a: &'s Endpoint, b: &str, c: &Value, d: Option<Instant>, e: impl Fn(u16, &str) -> Result<T>) -> Result<T> { Endpoint::post_for(a, b, c, d, e) }
    fn gate_new(a: usize) -> Gate { Gate::new(a) }
    fn gate_per_core() -> Gate { Gate::per_core() }
    fn gate_pass<'s, T>(a: &'s Gate, b: impl FnOnce() -> T) -> T { Gate::pass(a, b) }
    fn call_without_secrets(a: &str) -> String { without_secrets(a) }
    fn call_files_named(a: &[String], b: &Path) -> Vec<String> { files_named(a, b) }
    fn read_process(a: Process) { let _: Child = a.child; }
    fn process_command(a: &[String], b: &Path) -> Result<Command> { Process::command(a, b) }
    fn process_start(a: &mut Command) -> Result<Process> { Process::start(a) }
    fn process_last_words<'s>(a: &'s Process) -> String { Process::last_words(a) }
}
