//! Tools from an MCP server, over standard input and output or over HTTP.

use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rmcp::model::{CallToolRequestParams, CallToolResult, ErrorCode};
use rmcp::service::{RoleClient, RunningService, ServiceError, serve_client};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rollbook_core::{Task, ToolCall, ToolSpec, did_you_mean, refuse};
use rollbook_remote::{Process, Semaphore, is_loopback, key_from, without_secrets};
use serde_json::{Value, json};
use tokio::net::unix::pipe;
use tokio::runtime::Runtime;
use tokio::time::{timeout, timeout_at};

use crate::mcp_lines::{self, MAX_MESSAGE_BYTES};
use crate::settings::McpSettings;
use crate::{Allowance, Live, Outcome, Toolset};

const TIME_TO_START: Duration = Duration::from_secs(120);
const TIME_TO_CLOSE: Duration = Duration::from_secs(2);
/// These errors say that the server, or the way to it, is broken. Any other turns down a call that the policy got wrong.
const BREAKDOWNS: [ErrorCode; 3] = [ErrorCode::INTERNAL_ERROR, ErrorCode::PARSE_ERROR, ErrorCode::INVALID_REQUEST];

pub(crate) struct McpServer {
    name: String,
    settings: McpSettings,
    folder: PathBuf,
    /// Whether each episode should have a session of its own, and the server gives none.
    pub lacks_sessions: bool,
    /// The one connection to a server without state, while it works.
    shared: Mutex<Option<Arc<Connection>>>,
    /// A process is slowest while it starts.
    semaphore: Semaphore,
    runtime: Arc<Runtime>,
}

struct Connection {
    client: RunningService<RoleClient, ()>,
    process: Option<Process>,
    /// This is set if a reply could not be read, which ends the connection.
    flaw: Arc<OnceLock<String>>,
    runtime: Arc<Runtime>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.runtime.block_on(self.client.close_with_timeout(TIME_TO_CLOSE)).ok();
    }
}

fn last_words(process: Option<&Process>) -> String {
    process
        .map(Process::last_words)
        .filter(|words| !words.is_empty())
        .map_or(String::new(), |words| format!("; it said: {words}"))
}

impl McpServer {
    /// Connects once, to list the tools.
    pub(crate) fn new(name: &str, settings: &McpSettings, folder: PathBuf) -> Result<(Self, Vec<ToolSpec>)> {
        if settings.command.is_empty() == settings.url.is_none() {
            refuse!("environment.mcp.{name}: set either `command` or `url`");
        }
        let runtime = Arc::new(Runtime::new()?);
        let shared = Mutex::default();
        let semaphore = Semaphore::per_core();
        let mut server = Self {
            name: name.to_owned(),
            settings: settings.clone(),
            folder,
            lacks_sessions: false,
            shared,
            semaphore,
            runtime,
        };
        let mut connection = server.connection();
        // The client library does not say when a missing session is why it gave up.
        if connection.is_err() && settings.stateful && settings.url.is_some() {
            server.lacks_sessions = true;
            connection = server.connection();
        }
        let connection = connection?;
        let listed = server
            .runtime
            .block_on(async { anyhow::Ok(timeout(TIME_TO_START, connection.client.list_all_tools()).await??) });
        let listed = listed.with_context(|| format!("the MCP server `{name}` did not list its tools"))?;
        let mut specs = Vec::from_iter(listed.into_iter().map(|tool| ToolSpec {
            name: tool.name.into(),
            description: tool.description.unwrap_or_default().into(),
            parameters: Value::Object((*tool.input_schema).clone()),
        }));
        // A server need not list them in the same order twice.
        specs.sort_by(|a, b| a.name.cmp(&b.name));
        if let Some(chosen) = &settings.tools {
            let names = || specs.iter().map(|spec| spec.name.as_str());
            if let Some(unknown) = chosen.iter().find(|tool| names().all(|name| name != *tool)) {
                refuse!("environment.mcp.{name}: the server has no tool `{unknown}`{}", did_you_mean(unknown, names()));
            }
            specs.retain(|spec| chosen.contains(&spec.name));
        }
        Ok((server, specs))
    }

    fn connection(&self) -> Result<Arc<Connection>> {
        let connect = || {
            self.semaphore
                .pass(|| self.connect())
                .map(Arc::new)
                .with_context(|| format!("the MCP server `{}`", self.name))
        };
        if self.settings.stateful {
            return connect();
        }
        let mut shared = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        let connection = shared.take().map_or_else(connect, Ok)?;
        Ok(shared.insert(connection).clone())
    }

    /// Episodes that still hold it go on with it, and later ones get another.
    fn retire(&self, connection: &Arc<Connection>) {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner).take_if(|shared| Arc::ptr_eq(shared, connection));
    }

    fn connect(&self) -> Result<Connection> {
        let mut process = None;
        let flaw = Arc::<OnceLock<String>>::default();
        let started = self.runtime.block_on(async {
            let Some(url) = &self.settings.url else {
                let mut command = Process::command(&self.settings.command, &self.folder)?;
                let child =
                    &mut process.insert(Process::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?).child;
                let (input, output) = child.stdin.take().zip(child.stdout.take()).context("it has no pipes")?;
                let read = mcp_lines::checked(pipe::Receiver::from_owned_fd(output.into())?, flaw.clone());
                let write = pipe::Sender::from_owned_fd(input.into())?;
                let transport = AsyncRwTransport::new_client(read, write).with_max_line_length(MAX_MESSAGE_BYTES);
                return anyhow::Ok(timeout(TIME_TO_START, serve_client((), transport)).await);
            };
            // This fails only if there is a provider already.
            rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
            let http = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).pool_max_idle_per_host(0);
            let http = if is_loopback(url)? { http.no_proxy() } else { http }.build()?;
            let mut config = StreamableHttpClientTransportConfig::with_uri(url.as_str());
            config.auth_header = key_from(self.settings.api_key_env.as_deref())?;
            // A new session in place of a lost one would silently have lost the episode's state.
            config.reinit_on_expired_session = !self.settings.stateful;
            config.allow_stateless = !self.settings.stateful || self.lacks_sessions;
            Ok(timeout(TIME_TO_START, serve_client((), StreamableHttpClientTransport::with_client(http, config))).await)
        })?;
        let client = started
            .map_err(|_| "it did not answer in time".to_owned())
            .and_then(|started| started.map_err(|cause| flaw.get().cloned().unwrap_or(cause.to_string())));
        let client = client
            .map_err(|cause| anyhow!("cannot connect: {}{}", without_secrets(&cause), last_words(process.as_ref())))?;
        Ok(Connection { client, process, flaw, runtime: self.runtime.clone() })
    }
}

impl Toolset for McpServer {
    fn start<'a>(&'a self, _: &'a Task) -> Result<Box<dyn Live + 'a>> {
        Ok(Box::new(Episode { server: self, connection: None }))
    }
}

struct Episode<'a> {
    server: &'a McpServer,
    /// `None` until the first call.
    connection: Option<Arc<Connection>>,
}

impl Live for Episode<'_> {
    fn call(&mut self, call: &ToolCall, allowance: Allowance) -> Result<Outcome> {
        let server = self.server;
        let own = self.connection.take().filter(|_| self.server.settings.stateful);
        let connection = self.connection.insert(own.map_or_else(|| server.connection(), Ok)?);
        let mut request = CallToolRequestParams::new(call.name.clone());
        request.arguments = Some(call.arguments.clone());
        match server
            .runtime
            .block_on(async { timeout_at(allowance.end().into(), connection.client.call_tool(request)).await })
        {
            Ok(Ok(result)) => Ok(outcome(result)),
            // The server is there, and turns this call down.
            Ok(Err(ServiceError::McpError(refusal))) if !BREAKDOWNS.contains(&refusal.code) => {
                Ok(Outcome::failed(refusal.message))
            }
            Ok(Err(cause)) => {
                server.retire(connection);
                let cause = without_secrets(connection.flaw.get().unwrap_or(&cause.to_string()));
                let words = last_words(connection.process.as_ref());
                Err(anyhow!("the MCP server `{}` failed: {cause}{words}", server.name))
            }
            Err(_) => {
                server.retire(connection);
                Ok(Allowance::out_of_time())
            }
        }
    }
}

/// The model reads text, so other content is only named.
fn outcome(result: CallToolResult) -> Outcome {
    let parts = result.content.iter().map(|block| {
        let block = json!(block);
        let text = block["text"].as_str().or(block["resource"]["text"].as_str());
        text.map_or_else(|| format!("[{}]", block["type"].as_str().unwrap_or_default()), str::to_owned)
    });
    let text = match (Vec::from_iter(parts), result.structured_content) {
        (parts, Some(structured)) if parts.is_empty() => structured.to_string(),
        (parts, _) => parts.join("\n"),
    };
    if result.is_error == Some(true) { Outcome::failed(text) } else { Outcome::ok(text) }
}
