//! An OpenEnv server: starts it if it is a command, and opens as many sessions as it has room for.

use std::path::{Path, PathBuf};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rollbook_core::{Record, refuse};
use rollbook_remote::{Endpoint, Limits, LocalServer, is_loopback, key_from, without_secrets};
use serde_json::{Value, json};

use super::socket::Socket;
use crate::settings::OpenEnvSettings;

/// A reset may load a data set, or start a container.
const TIME_TO_RESET: Duration = Duration::from_secs(300);
/// How long a server may be full of other clients' sessions.
const TIME_TO_FIND_ROOM: Duration = Duration::from_secs(120);
const BETWEEN_TRIES: Duration = Duration::from_millis(200);
/// OpenEnv's own environments read their limit on sessions from this variable.
const SESSIONS_VARIABLE: &str = "MAX_CONCURRENT_ENVS";
const SESSIONS_ASKED_FOR: &str = "1024";

pub(super) struct Server {
    settings: OpenEnvSettings,
    folder: PathBuf,
    local: Option<LocalServer>,
    url: String,
    room: Mutex<Room>,
    freed: Condvar,
}

struct Room {
    taken: usize,
    /// The server tells this only once it is full.
    most: usize,
}

/// One session's place on the server.
struct Place<'a>(&'a Server);

/// One episode's own instance of the environment.
pub(super) struct Connection<'a> {
    socket: Socket,
    /// It is dropped after the socket has closed.
    place: Place<'a>,
}

impl Server {
    pub(super) fn new(settings: &OpenEnvSettings, folder: &Path) -> Result<Self> {
        let (local, url) = match (&settings.url, settings.command.is_empty()) {
            (Some(url), true) => (None, url.trim_end_matches('/').to_owned()),
            (None, false) => {
                let local = LocalServer::new()?;
                let url = local.url();
                (Some(local), url)
            }
            _ => refuse!("set either `command` or `url`"),
        };
        is_loopback(&url)?;
        let room = Mutex::new(Room { taken: 0, most: usize::MAX });
        Ok(Self { settings: settings.clone(), folder: folder.to_owned(), local, url, room, freed: Condvar::new() })
    }

    /// Starts the command, as it may have died since the last episode.
    fn wake(&self) -> Result<()> {
        let Some(local) = &self.local else { return Ok(()) };
        local.wake("the OpenEnv server", || {
            let port = local.port().to_string();
            let words = Vec::from_iter(self.settings.command.iter().map(|word| word.replace("$PORT", &port)));
            let mut command = rollbook_remote::Process::command(&words, &self.folder)?;
            if std::env::var_os(SESSIONS_VARIABLE).is_none() {
                command.env(SESSIONS_VARIABLE, SESSIONS_ASKED_FOR);
            }
            command.envs([("GRADIO_ANALYTICS_ENABLED", "False"), ("FASTMCP_CHECK_FOR_UPDATES", "off")]);
            Ok(command)
        })
    }

    /// Gives the JSON Schemas of its `action` and its `observation`.
    pub(super) fn schemas(&self) -> Result<Value> {
        self.wake()?;
        let limits = Limits { max_seconds: 60.0, max_retries: 0, max_concurrency: 1, max_requests_per_second: None };
        let endpoint = Endpoint::new(&self.url, self.settings.api_key_env.as_deref(), limits)?;
        endpoint.get("/schema").context("cannot get /schema")
    }

    fn room(&self) -> MutexGuard<'_, Room> {
        self.room.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_for_place(&self) -> Place<'_> {
        let is_full = |room: &mut Room| room.taken >= room.most;
        self.freed.wait_while(self.room(), is_full).unwrap_or_else(PoisonError::into_inner).taken += 1;
        Place(self)
    }

    /// If the server was dying of another episode, it is started again.
    fn open(&self, key: Option<&str>) -> Result<Socket> {
        self.wake()?;
        let process = self.local.as_ref().and_then(|local| Some((local, local.process_id()?)));
        let mut socket = Socket::open(&self.url, key);
        if socket.is_err() && process.is_some_and(|(local, id)| local.ends_soon(id)) {
            self.wake()?;
            socket = Socket::open(&self.url, key);
        }
        socket.map_err(|cause| self.broke(&cause))
    }

    /// Opens a session and resets it, once there is room. Gives the first observation too.
    pub(super) fn reset(&self, arguments: &Record) -> Result<(Connection<'_>, Value)> {
        let key = key_from(self.settings.api_key_env.as_deref())?;
        let mut waited = Duration::ZERO;
        loop {
            let place = self.wait_for_place();
            let socket = self.open(key.as_deref())?;
            let mut connection = Connection { socket, place };
            let request = json!({"type": "reset", "data": arguments});
            let Some(mut reply) = connection.ask(request, Instant::now() + TIME_TO_RESET)? else {
                bail!("the OpenEnv server did not reset within {} seconds", TIME_TO_RESET.as_secs());
            };
            if reply["type"] == "observation" {
                return Ok((connection, reply["data"].take()));
            }
            if reply["data"]["code"] != "CAPACITY_REACHED" || waited > TIME_TO_FIND_ROOM {
                bail!("the OpenEnv server did not reset: {}", complaint(&reply));
            }
            if let Some(most) = reply["data"]["max_sessions"].as_u64() {
                self.room().most = (most as usize).max(1);
            }
            drop(connection);
            std::thread::sleep(BETWEEN_TRIES);
            waited += BETWEEN_TRIES;
        }
    }

    fn broke(&self, cause: &anyhow::Error) -> anyhow::Error {
        let words = self.local.as_ref().map(LocalServer::last_words).filter(|words| !words.is_empty());
        let words = words.map_or(String::new(), |words| format!("; it said: {words}"));
        anyhow!("the OpenEnv server failed: {}{words}", without_secrets(&format!("{cause:#}")))
    }
}

impl Connection<'_> {
    /// Gives `None` if there is no reply by `deadline`.
    pub(super) fn ask(&mut self, request: Value, deadline: Instant) -> Result<Option<Value>> {
        self.socket.ask(request, deadline).map_err(|cause| self.place.0.broke(&cause))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.room().taken -= 1;
        self.0.freed.notify_one();
    }
}

/// Gives what an error from the server says.
pub(super) fn complaint(reply: &Value) -> String {
    let message = reply["data"]["message"].as_str().map_or_else(|| reply.to_string(), str::to_owned);
    let details = reply["data"]["errors"].as_array().into_iter().flatten().map(|error| {
        let path = error["loc"].as_array().into_iter().flatten().filter_map(Value::as_str);
        format!("; {}: {}", Vec::from_iter(path).join("."), error["msg"].as_str().unwrap_or_default())
    });
    format!("{:.600}", without_secrets(&(message + &String::from_iter(details))))
}
