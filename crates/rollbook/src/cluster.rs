//! `rollbook cluster`, and `--cluster`.

use std::net::SocketAddr;

use anyhow::Result;
#[cfg(feature = "cluster")]
use rollbook_cluster::{connect, run_executor, run_scheduler};

use crate::args::StoreArg;

#[derive(clap::Subcommand)]
pub(crate) enum Role {
    /// Plan queries, and hand their parts to executors
    Scheduler {
        #[command(flatten)]
        store: StoreArg,
        /// Whoever can reach it can read the store
        #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:50050")]
        listen: SocketAddr,
        /// Its name as other machines see it
        #[arg(long)]
        host: Option<String>,
    },
    /// Run parts of queries
    Executor {
        #[command(flatten)]
        store: StoreArg,
        /// The scheduler
        #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:50050")]
        scheduler: String,
        /// It takes the next port too. Whoever can reach them can read the store
        #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:50051")]
        listen: SocketAddr,
        /// Its name as other machines see it
        #[arg(long)]
        host: Option<String>,
    },
}

#[derive(clap::Args)]
pub(crate) struct ClusterArg {
    /// Run the SQL on the scheduler at this address, as in http://127.0.0.1:50050
    #[arg(long, value_name = "URL")]
    cluster: Option<String>,
}

impl ClusterArg {
    pub(crate) fn connect(&self) -> Result<()> {
        self.cluster.as_deref().map_or(Ok(()), connect)
    }
}

pub(crate) fn run(role: Role) -> Result<()> {
    let (Role::Scheduler { listen, host, .. } | Role::Executor { listen, host, .. }) = &role;
    if listen.ip().is_unspecified() && host.is_none() {
        rollbook_core::refuse!("it listens on every address, so --host must say which the others are to use");
    }
    match role {
        Role::Scheduler { store, listen, host } => run_scheduler(&store.open()?, listen, host),
        Role::Executor { store, scheduler, listen, host } => run_executor(&store.open()?, &scheduler, listen, host),
    }
}

#[cfg(not(feature = "cluster"))]
fn connect(_: &str) -> Result<()> {
    rollbook_core::refuse!("this build has no cluster mode; build rollbook with --features cluster")
}

#[cfg(not(feature = "cluster"))]
fn run_scheduler(_: &rollbook_store::Store, _: SocketAddr, _: Option<String>) -> Result<()> {
    connect("")
}

#[cfg(not(feature = "cluster"))]
fn run_executor(_: &rollbook_store::Store, _: &str, _: SocketAddr, _: Option<String>) -> Result<()> {
    connect("")
}
