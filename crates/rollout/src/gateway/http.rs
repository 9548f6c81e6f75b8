//! The gateway's routes. A request that has its rollout's token goes to that rollout's thread.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use axum::body::to_bytes;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use rollbook_core::{BlameInput, sha256};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use super::report::field;
use crate::openai::as_events;

const TRAJECTORY_HEADER: &str = "x-amzn-sagemaker-trajectory-id";
const TIME_TO_SEND: Duration = Duration::from_secs(60);
/// How many ended rollouts are remembered, so that a repeated report is still answered.
const MAX_ENDED: usize = 65_536;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Action {
    Chat,
    Complete,
    Reward,
}

/// An HTTP status, the code of an error, and its message.
pub(crate) struct Refusal(pub u16, pub &'static str, pub String);

impl Refusal {
    pub(crate) fn invalid(cause: impl std::fmt::Display) -> Self {
        Self(400, "invalid_request", format!("{cause:#}"))
    }

    /// Clients try a 409 again, and this will never pass.
    pub(crate) fn ended() -> Self {
        Self(400, "rollout_ended", "this rollout has ended".to_owned())
    }
}

/// A request, and the way back.
pub(crate) struct Letter {
    pub action: Action,
    pub body: Value,
    pub answer: oneshot::Sender<Result<Value, Refusal>>,
}

#[derive(Default)]
struct Routes {
    /// By a hash of the token, so that the time of a look-up tells nothing of it: the rollout's id and its mailbox.
    known: HashMap<String, (String, Sender<Letter>)>,
    ended: VecDeque<String>,
}

struct Shared {
    routes: Mutex<Routes>,
    max_request_bytes: usize,
}

impl Shared {
    fn routes(&self) -> MutexGuard<'_, Routes> {
        self.routes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// It listens until it is dropped.
pub(crate) struct Gateway {
    pub address: SocketAddr,
    shared: Arc<Shared>,
    _runtime: Runtime,
}

impl Gateway {
    pub(crate) fn start(listen: &str, max_request_bytes: usize) -> Result<Self> {
        let runtime = Runtime::new()?;
        let shared = Arc::new(Shared { routes: Mutex::default(), max_request_bytes });
        let listener =
            runtime.block_on(tokio::net::TcpListener::bind(listen)).blame(format!("cannot listen on {listen}"))?;
        let address = listener.local_addr()?;
        let router = axum::Router::new().fallback(handle).with_state(shared.clone());
        runtime.spawn(axum::serve(listener, router).into_future());
        Ok(Self { address, shared, _runtime: runtime })
    }

    /// Requests that bear `token` arrive here. An empty `id` serves those that name no rollout.
    pub(crate) fn open(&self, id: &str, token: &str) -> Receiver<Letter> {
        let (sender, letters) = mpsc::channel();
        self.shared.routes().known.insert(sha256(token.as_bytes()), (id.to_owned(), sender));
        letters
    }

    pub(crate) fn close(&self, token: &str) {
        let mut routes = self.shared.routes();
        routes.ended.push_back(sha256(token.as_bytes()));
        if let Some(oldest) = (routes.ended.len() > MAX_ENDED).then(|| routes.ended.pop_front()).flatten() {
            routes.known.remove(&oldest);
        }
    }
}

async fn handle(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    route(&shared, request).await.unwrap_or_else(|Refusal(status, code, message)| {
        let kind = if status < 500 { "invalid_request_error" } else { "server_error" };
        let body = json!({"error": {"message": message, "type": kind, "code": code}});
        (StatusCode::from_u16(status).unwrap_or_default(), as_json(&body)).into_response()
    })
}

fn as_json(body: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

async fn route(shared: &Shared, request: Request) -> Result<Response, Refusal> {
    let (head, body) = request.into_parts();
    let path = head.uri.path();
    let text = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
    if path == "/health" {
        return Ok(as_json(&json!({"status": "ok"})));
    }
    let (in_path, path) = path
        .strip_prefix("/rollouts/")
        .and_then(|rest| rest.split_once('/'))
        .map_or((None, path), |(id, rest)| (Some(id), rest));
    let token = text("authorization").and_then(|value| value.split_once(' ')).map_or("", |(_, token)| token.trim());
    let unauthorised = || Refusal(401, "invalid_api_key", "the bearer token is not this rollout's".to_owned());
    let (id, mailbox) = shared.routes().known.get(&sha256(token.as_bytes())).cloned().ok_or_else(unauthorised)?;

    let action = match (&head.method, path.trim_matches('/').trim_start_matches("v1/")) {
        (&Method::POST, "chat/completions") => Action::Chat,
        (&Method::POST, "complete-rollout") => Action::Complete,
        (&Method::POST, "update-reward") => Action::Reward,
        (&Method::GET, "models") => {
            let model = json!({"id": "default", "object": "model", "created": 0, "owned_by": "rollbook"});
            return Ok(as_json(&json!({"object": "list", "data": [model]})));
        }
        _ => {
            return Err(Refusal(
                404,
                "not_found",
                "POST to chat/completions, complete-rollout or update-reward".to_owned(),
            ));
        }
    };
    let most = shared.max_request_bytes;
    let too_large =
        || Refusal(413, "request_too_large", format!("a request can have {most} bytes, and take a minute to send"));
    let bytes = tokio::time::timeout(TIME_TO_SEND, to_bytes(body, most))
        .await
        .ok()
        .and_then(Result::ok)
        .ok_or_else(too_large)?;
    let body: Value =
        serde_json::from_slice(if bytes.is_empty() { b"{}" } else { &bytes }).map_err(Refusal::invalid)?;
    let in_body = field(&body, "trajectory_id").and_then(Value::as_str);
    if [in_path, text(TRAJECTORY_HEADER), in_body].into_iter().flatten().any(|named| named != id) {
        return Err(unauthorised());
    }

    let is_streamed = body["stream"] == true;
    let with_usage = body["stream_options"]["include_usage"] == true;
    let (answer, answered) = oneshot::channel();
    mailbox.send(Letter { action, body, answer }).ok();
    match (answered.await, action) {
        (Ok(completion), Action::Chat) if is_streamed => {
            Ok(([(header::CONTENT_TYPE, "text/event-stream")], as_events(completion?, with_usage)).into_response())
        }
        (Ok(answer), _) => Ok(as_json(&answer?)),
        (Err(_), Action::Chat) => Err(Refusal::ended()),
        (Err(_), _) => Ok(as_json(&json!({"status": "skipped"}))),
    }
}
