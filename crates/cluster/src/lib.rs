//! Apache DataFusion Ballista, with rollbook's functions and one store.
//!
//! A cluster only reads. The process that sends a query chooses its files, and commits its result.
//!
//! So an executor that dies loses nothing: its work goes to others. A query that finds no executor is cancelled, and fails.

mod codec;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ballista_core::extension::{SessionConfigExt, SessionStateExt};
use ballista_core::registry::BallistaFunctionRegistry;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_scheduler::cluster::{BallistaCluster, ClusterState};
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::{create_scheduler, start_grpc_service};
use ballista_scheduler::scheduler_server::SchedulerServer;
use datafusion::error::DataFusionError;
use datafusion::execution::FunctionRegistry;
use datafusion::prelude::SessionConfig;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use rollbook_core::refuse;
use rollbook_query::engine::{runtime, session, use_engine};
use rollbook_store::Store;
use url::Url;

use crate::codec::Codec;

/// A plan holds its list of files, and the rewards that it compares.
const MAX_MESSAGE_BYTES: u32 = 256 << 20;
const HEARTBEAT_SECONDS: u64 = 2;
/// After this silence, an executor's work goes to others.
const TIMEOUT_SECONDS: u64 = 20;

fn external(error: anyhow::Error) -> DataFusionError {
    DataFusionError::External(error.into())
}

fn host_and_port(url: &str) -> Result<(String, u16)> {
    let parsed = Url::parse(url)
        .ok()
        .filter(|url| url.scheme() == "http" && url.username().is_empty() && url.password().is_none());
    match parsed.as_ref().and_then(|url| url.host_str().zip(url.port())) {
        Some((host, port)) => Ok((host.to_owned(), port)),
        None => refuse!("a scheduler's address is written as http://HOST:PORT"),
    }
}

/// Has the scheduler at `url` run this process's queries from now on.
pub fn connect(url: &str) -> Result<()> {
    let (host, port) = host_and_port(url)?;
    let url = format!("http://{host}:{port}");
    std::net::TcpStream::connect(format!("{host}:{port}")).with_context(|| format!("no scheduler answers at {url}"))?;
    use_engine(Box::new(move |mut state| {
        // Ballista leaves out its own settings once any is set, and replaces the functions.
        let config = state
            .config()
            .clone()
            .with_repartition_joins(true)
            .upgrade_for_ballista()
            .with_ballista_logical_extension_codec(Arc::new(Codec));
        *state.config_mut() = config.with_ballista_grpc_client_max_message_size(MAX_MESSAGE_BYTES as usize);
        let functions = state.scalar_functions().clone();
        let mut state = state.upgrade_for_ballista(url.clone())?;
        functions.into_values().try_for_each(|function| state.register_udf(function).map(drop))?;
        Ok(state)
    }));
    Ok(())
}

/// Plans queries over `store`, and hands their parts to executors. `host` is its name as they see it.
pub fn run_scheduler(store: &Store, listen: SocketAddr, host: Option<String>) -> Result<()> {
    let shared_store = store.clone();
    let config = SchedulerConfig {
        bind_host: listen.ip().to_string(),
        bind_port: listen.port(),
        external_host: host.unwrap_or(listen.ip().to_string()),
        executor_timeout_seconds: TIMEOUT_SECONDS,
        expire_dead_executor_interval_seconds: HEARTBEAT_SECONDS,
        grpc_server_max_decoding_message_size: MAX_MESSAGE_BYTES,
        grpc_server_max_encoding_message_size: MAX_MESSAGE_BYTES,
        override_logical_codec: Some(Arc::new(Codec)),
        override_session_builder: Some(Arc::new(move |config: SessionConfig| {
            session(&shared_store, config).map(|context| context.state()).map_err(external)
        })),
        ..SchedulerConfig::default()
    };
    let cluster = store.block_on(BallistaCluster::new_from_config(&config))?;
    let executors = cluster.cluster_state();
    let shared_store = store.clone();
    let scheduler = store.block_on(create_scheduler(cluster, Arc::new(config)))?;
    let watched = scheduler.clone();
    std::thread::spawn(move || cancel_stranded_jobs(&watched, &*executors, &shared_store));
    store.block_on(start_grpc_service(listen, scheduler)).context("the scheduler")
}

/// Ballista lets a job that comes to an empty cluster wait for ever.
fn cancel_stranded_jobs(
    scheduler: &SchedulerServer<LogicalPlanNode, PhysicalPlanNode>,
    executors: &dyn ClusterState,
    store: &Store,
) {
    let mut since = Instant::now();
    loop {
        std::thread::sleep(Duration::from_secs(HEARTBEAT_SECONDS));
        let jobs = scheduler.state.task_manager.get_running_job_cache();
        if jobs.is_empty() || !executors.executor_heartbeats().is_empty() {
            since = Instant::now();
        } else if since.elapsed().as_secs() >= TIMEOUT_SECONDS {
            // One that fails to be cancelled is still there the next time.
            jobs.keys().for_each(|job| _ = store.block_on(scheduler.cancel_job(job.clone())));
        }
    }
}

/// Runs parts of queries over `store`, and listens on the port of `listen` and the next.
pub fn run_executor(store: &Store, scheduler: &str, listen: SocketAddr, host: Option<String>) -> Result<()> {
    let (scheduler_host, scheduler_port) = host_and_port(scheduler)?;
    let shared_store = store.clone();
    let scratch = tempfile::tempdir()?;
    let functions = BallistaFunctionRegistry::from(&session(store, SessionConfig::new())?.state());
    let config = ExecutorProcessConfig {
        bind_host: listen.ip().to_string(),
        external_host: Some(host.unwrap_or(listen.ip().to_string())),
        port: listen.port(),
        grpc_port: listen.port().checked_add(1).context("an executor needs the next port too")?,
        scheduler_host,
        scheduler_port,
        work_dir: Some(scratch.path().display().to_string()),
        executor_heartbeat_interval_seconds: HEARTBEAT_SECONDS,
        grpc_max_decoding_message_size: MAX_MESSAGE_BYTES,
        grpc_max_encoding_message_size: MAX_MESSAGE_BYTES,
        override_function_registry: Some(Arc::new(functions)),
        override_runtime_producer: Some(Arc::new(move |_| runtime(&shared_store).map_err(external))),
        ..ExecutorProcessConfig::default()
    };
    store.block_on(start_executor_process(Arc::new(config))).context("the executor")
}
