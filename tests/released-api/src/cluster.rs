//! `rollbook-cluster`.

use std::net::SocketAddr;

use anyhow::Result;
use rollbook_cluster::{connect, run_executor, run_scheduler};
use rollbook_store::Store;

#[rustfmt::skip]
mod uses {
    use super::*;

    fn call_connect(a: &str) -> Result<()> { connect(a) }
    fn call_run_scheduler(a: &Store, b: SocketAddr, c: Option<String>) -> Result<()> { run_scheduler(a, b, c) }
    fn call_run_executor(a: &Store, b: &str, c: SocketAddr, d: Option<String>) -> Result<()> { run_executor(a, b, c, d) }
}
