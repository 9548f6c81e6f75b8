//! The gateway's routes. A request that has its rollout's key goes to that rollout's thread.

use std::net::SocketAddr;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use axum::body::{Body, Bytes, to_bytes};
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use rollbook_core::{BlameInput, sha256};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use super::call::{Attempt, DEFAULT_MODEL, Letter, Refusal, Sender};
use super::keys::{Claims, Keys, Rollout};
use super::other_models::OtherModels;
use super::protocol::Protocol;
use super::report::field;

const TRAJECTORY_HEADER: &str = "x-amzn-sagemaker-trajectory-id";
/// OpenAI's and Anthropic's clients count their tries here, from 0.
const RETRY_HEADER: &str = "x-stainless-retry-count";
const TIME_TO_SEND: Duration = Duration::from_secs(60);
/// A report may have its key in its body, which must then be read before the sender is known.
const MAX_STRANGERS_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
enum Route {
    Call(Protocol),
    CountTokens(Protocol),
    Embeddings,
    Models,
    Complete,
    Reward,
}

impl Route {
    fn of(method: &Method, path: &str) -> Option<Self> {
        Some(match (method, path) {
            (&Method::POST, "chat/completions") => Self::Call(Protocol::Chat),
            (&Method::POST, "responses") => Self::Call(Protocol::Responses),
            (&Method::POST, "messages") => Self::Call(Protocol::Messages),
            (&Method::POST, "responses/input_tokens") => Self::CountTokens(Protocol::Responses),
            (&Method::POST, "messages/count_tokens") => Self::CountTokens(Protocol::Messages),
            (&Method::POST, "embeddings") => Self::Embeddings,
            (&Method::POST, "complete-rollout") => Self::Complete,
            (&Method::POST, "update-reward") => Self::Reward,
            (&Method::GET, "models") => Self::Models,
            _ => return None,
        })
    }

    fn is_report(self) -> bool {
        matches!(self, Self::Complete | Self::Reward)
    }
}

struct Shared {
    keys: Mutex<Keys>,
    other_models: OtherModels,
    max_request_bytes: usize,
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

/// It listens until it is dropped.
pub(crate) struct Gateway {
    pub address: SocketAddr,
    shared: Arc<Shared>,
    runtime: Option<Runtime>,
}

impl Gateway {
    pub(crate) fn start(listen: &str, max_request_bytes: usize, other_models: OtherModels) -> Result<Self> {
        let runtime = Runtime::new()?;
        let shared = Arc::new(Shared { keys: Mutex::default(), other_models, max_request_bytes });
        let listener =
            runtime.block_on(tokio::net::TcpListener::bind(listen)).blame(format!("cannot listen on {listen}"))?;
        let address = listener.local_addr()?;
        let router = axum::Router::new().fallback(handle).with_state(shared.clone());
        runtime.spawn(axum::serve(listener, router).into_future());
        Ok(Self { address, shared, runtime: Some(runtime) })
    }

    /// Requests that bear `key` arrive here. An empty `id` serves those that name no rollout.
    pub(crate) fn open(&self, id: &str, key: &str) -> Receiver<Letter> {
        lock(&self.shared.keys).open(id, key)
    }

    pub(crate) fn close(&self, key: &str) {
        lock(&self.shared.keys).close(key);
    }
}

impl Drop for Gateway {
    /// Another model's server may still be thinking, and nobody waits for it any more.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_timeout(Duration::from_secs(1));
        }
    }
}

async fn handle(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let whole = head.uri.path();
    if whole == "/health" {
        return as_json(&json!({"status": "ok"}));
    }
    let under_rollout = whole.strip_prefix("/rollouts/").and_then(|rest| rest.split_once('/'));
    let (id, path) = under_rollout.map_or((None, whole), |(id, rest)| (Some(id), rest));
    let path = path.trim_matches('/').trim_start_matches("v1/");
    let route = Route::of(&head.method, path);
    let answered = match admit(&shared, &head, id, route, body).await {
        Ok(request) => answer(shared, path, request).await,
        Err(refusal) => Err(refusal),
    };
    answered.unwrap_or_else(|refusal| {
        let protocol = if path.starts_with("messages") { Protocol::Messages } else { Protocol::Chat };
        (StatusCode::from_u16(refusal.status).unwrap_or_default(), as_json(&protocol.error(&refusal))).into_response()
    })
}

/// A request whose rollout is known.
struct Admitted {
    route: Route,
    rollout: Rollout,
    body: Value,
    attempt: Attempt,
}

async fn admit(
    shared: &Shared,
    head: &Parts,
    id_in_path: Option<&str>,
    route: Option<Route>,
    body: Body,
) -> Result<Admitted, Refusal> {
    let text = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
    let bearer = text("authorization").and_then(|value| value.split_once(' ')).map(|(_, key)| key.trim());
    let mut claims = Claims {
        keys: [text("x-api-key"), bearer].into_iter().flatten().collect(),
        ids: [id_in_path, text(TRAJECTORY_HEADER)].into_iter().flatten().collect(),
    };
    let unauthorised = || Refusal::new(401, "invalid_api_key", "the key is not this rollout's");
    let is_known = lock(&shared.keys).find(&claims).is_some();
    if !is_known && !route.is_some_and(Route::is_report) {
        return Err(unauthorised());
    }
    let route = route.ok_or_else(|| {
        Refusal::new(
            404,
            "not_found",
            "POST to chat/completions, responses, messages, complete-rollout or update-reward",
        )
    })?;
    let most = if is_known { shared.max_request_bytes } else { MAX_STRANGERS_BYTES };
    let read = read_body(body, most).await;
    let (bytes, body) = read.map_err(|refusal| if is_known { refusal } else { unauthorised() })?;
    claims.ids.extend(field(&body, "trajectory_id").and_then(Value::as_str));
    let rollout = lock(&shared.keys).find(&claims).ok_or_else(unauthorised)?;
    let attempt = Attempt { digest: sha256(&bytes), is_retry: text(RETRY_HEADER).is_some_and(|count| count != "0") };
    Ok(Admitted { route, rollout, body, attempt })
}

async fn read_body(body: Body, most: usize) -> Result<(Bytes, Value), Refusal> {
    let Ok(Ok(bytes)) = tokio::time::timeout(TIME_TO_SEND, to_bytes(body, most)).await else {
        let cause = format!("a request can have {most} bytes, and take a minute to send");
        return Err(Refusal::new(413, "request_too_large", cause));
    };
    let body = serde_json::from_slice(if bytes.is_empty() { b"{}" } else { &bytes }).map_err(Refusal::invalid)?;
    Ok((bytes, body))
}

async fn answer(shared: Arc<Shared>, path: &str, request: Admitted) -> Result<Response, Refusal> {
    let Admitted { route, rollout, body, attempt } = request;
    let is_streamed = body["stream"] == true;
    let history = || rollout.history.as_ref().ok_or_else(Refusal::ended);
    if !route.is_report() && body["model"].as_str().is_some_and(|model| shared.other_models.has(model)) {
        history()?;
        let path = path.to_owned();
        let forwarded = tokio::task::spawn_blocking(move || shared.other_models.forward(&path, &body)).await;
        let forwarded = forwarded.map_err(|_| Refusal::ended())?;
        let failure = forwarded.as_ref().err().map(|refusal| refusal.message.clone());
        rollout.mailbox.send(Letter::Forwarded { digest: attempt.digest, failure }).ok();
        return Ok(as_text(forwarded?, is_streamed));
    }
    let reported = |answer: Option<Result<(), Refusal>>| {
        Ok(as_json(&json!({"status": if answer.transpose()?.is_some() { "ok" } else { "skipped" }})))
    };
    match route {
        Route::Call(protocol) => {
            let call = protocol.read(&body, &lock(history()?))?;
            let answer = ask(&rollout, |client| Letter::Call(call, attempt, client)).await;
            let answer = answer.ok_or_else(Refusal::ended)??;
            let written = protocol.write(&answer, &body, &mut lock(history()?));
            Ok(if is_streamed { as_text(protocol.events(written, &body), true) } else { as_json(&written) })
        }
        Route::CountTokens(protocol) => {
            let call = protocol.read(&body, &lock(history()?))?;
            let count = ask(&rollout, |client| Letter::CountTokens(call, client)).await;
            Ok(as_json(&protocol.token_count(count.ok_or_else(Refusal::ended)??)))
        }
        Route::Complete => reported(ask(&rollout, |client| Letter::Complete(body, client)).await),
        Route::Reward => reported(ask(&rollout, |client| Letter::Reward(body, client)).await),
        Route::Models => Ok(as_json(&models())),
        Route::Embeddings => {
            let cause = "the policy makes no embeddings; give the model's server under agent.other_models";
            Err(Refusal::new(404, "model_not_found", cause))
        }
    }
}

/// Gives `None` if the rollout has ended. The server drops this future if the client hangs up, which closes the way back.
async fn ask<T>(rollout: &Rollout, letter: impl FnOnce(Sender<T>) -> Letter) -> Option<Result<T, Refusal>> {
    let (client, answered) = oneshot::channel();
    rollout.mailbox.send(letter(client)).ok();
    answered.await.ok()
}

/// It has the fields of OpenAI's list and of Anthropic's.
fn models() -> Value {
    let model = json!({
        "id": DEFAULT_MODEL, "object": "model", "created": 0, "owned_by": "rollbook",
        "type": "model", "display_name": DEFAULT_MODEL, "created_at": "1970-01-01T00:00:00Z",
    });
    json!({"object": "list", "data": [model], "has_more": false})
}

fn as_json(body: &Value) -> Response {
    as_text(body.to_string(), false)
}

fn as_text(text: String, is_streamed: bool) -> Response {
    ([(header::CONTENT_TYPE, if is_streamed { "text/event-stream" } else { "application/json" })], text).into_response()
}
