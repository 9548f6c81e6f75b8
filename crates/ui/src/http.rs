//! The two routes: the page, which holds no data, and `/api`, which needs the token.

use std::sync::Arc;

use axum::Router;
use axum::body::to_bytes;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use rollbook_core::{BadInput, sha256};
use serde_json::Value;

use crate::api::Api;

const MAX_REQUEST_BYTES: usize = 2 << 20;

struct Served {
    api: Api,
    page: String,
    /// Hashes are compared, so that the time that takes tells nothing of the token.
    authorization_hash: String,
}

pub(crate) fn router(api: Api, token: &str) -> Router {
    let authorization_hash = sha256(format!("Bearer {token}").as_bytes());
    Router::new().fallback(handle).with_state(Arc::new(Served {
        api,
        page: rollbook_report::viewer(&Value::Null),
        authorization_hash,
    }))
}

async fn handle(State(served): State<Arc<Served>>, request: Request) -> Response {
    let guards = [
        (header::CACHE_CONTROL, "no-store"),
        (header::CONTENT_SECURITY_POLICY, "frame-ancestors 'none'"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (guards, route(served, request).await).into_response()
}

async fn route(served: Arc<Served>, request: Request) -> Result<Response, (StatusCode, String)> {
    let (head, body) = request.into_parts();
    if !is_from_own_page(&head.headers) {
        return Err((
            StatusCode::FORBIDDEN,
            "the viewer answers only its own page, at 127.0.0.1 or localhost".to_owned(),
        ));
    }
    match (&head.method, head.uri.path()) {
        (&Method::GET, "/") => return Ok(Html(served.page.clone()).into_response()),
        (&Method::POST, "/api") => {}
        _ => return Err((StatusCode::NOT_FOUND, "there is no such page".to_owned())),
    }
    if head.headers.get(header::AUTHORIZATION).is_none_or(|given| sha256(given.as_bytes()) != served.authorization_hash)
    {
        return Err((
            StatusCode::UNAUTHORIZED,
            "Open the address that `rollbook ui` printed, which has its token.".to_owned(),
        ));
    }
    let too_large = |_| (StatusCode::PAYLOAD_TOO_LARGE, format!("a request can have {MAX_REQUEST_BYTES} bytes"));
    let bytes = to_bytes(body, MAX_REQUEST_BYTES).await.map_err(too_large)?;
    let question = serde_json::from_slice(&bytes).map_err(|cause| (StatusCode::BAD_REQUEST, cause.to_string()))?;
    let answered = tokio::task::spawn_blocking(move || served.api.answer(question)).await;
    match answered.unwrap_or_else(|cause| Err(cause.into())) {
        Ok(answer) => Ok(([(header::CONTENT_TYPE, "application/json")], answer.to_string()).into_response()),
        Err(error) if error.is::<BadInput>() => Err((StatusCode::BAD_REQUEST, format!("{error:#}"))),
        Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))),
    }
}

/// Another site's name can be made to lead here, and its pages can post here. Any port will do, since one may be forwarded.
fn is_from_own_page(headers: &HeaderMap) -> bool {
    let Some(host) = headers.get(header::HOST).and_then(|host| host.to_str().ok()) else { return false };
    let is_loopback = host.parse::<Authority>().is_ok_and(|host| ["127.0.0.1", "localhost"].contains(&host.host()));
    is_loopback && headers.get(header::ORIGIN).is_none_or(|origin| *origin == format!("http://{host}"))
}
