//! Posting JSON to a server, with retries and within limits.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow};
use rollbook_core::{BadInput, refuse};
use serde_json::Value;
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};
use url::{Host, Url};

use crate::semaphore::Semaphore;

const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const MAX_REPLY_BYTES: u64 = 64 << 20;

/// How hard a server may be pressed. The fields are named as the keys that set them.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For one request, to the end of its answer.
    pub max_seconds: f64,
    /// After a failure that may pass.
    pub max_retries: u32,
    /// Requests under way.
    pub max_concurrency: usize,
    /// Retries count too.
    pub max_requests_per_second: Option<f64>,
}

/// Gives the headers that authorise a request, from its URL and body.
pub type Signer = Box<dyn Fn(&str, &str) -> Result<Vec<(String, String)>> + Send + Sync>;

/// A server's address, key and limits.
pub struct Endpoint {
    url: String,
    api_key_env: Option<String>,
    header: Option<(&'static str, String)>,
    signer: Option<Signer>,
    limits: Limits,
    agent: Agent,
    semaphore: Semaphore,
    /// The earliest time for the next request.
    next: Mutex<Instant>,
}

enum Failure {
    /// Worth another try, after as long as the server asks.
    Passing(anyhow::Error, Option<Duration>),
    Lasting(anyhow::Error),
}

/// Checks an address, and tells whether it is on this machine, where no proxy could reach it.
pub fn is_loopback(url: &str) -> Result<bool> {
    let Some(parsed) = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme())) else {
        refuse!("`url` must be an http:// or https:// address");
    };
    if url.contains('@') {
        refuse!("`url` must hold no password; name the variable that has the key in `api_key_env`");
    }
    Ok(match parsed.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    })
}

/// The key in the variable that `api_key_env` names.
pub fn key_from(api_key_env: Option<&str>) -> Result<Option<String>> {
    // The name is not shown, in case the key itself was put there.
    match api_key_env.map(std::env::var) {
        None => Ok(None),
        Some(Ok(key)) if !key.trim().is_empty() => Ok(Some(key.trim().to_owned())),
        Some(_) => refuse!("the environment variable that `api_key_env` names is not set"),
    }
}

impl Endpoint {
    /// Checks the settings, and sends nothing.
    pub fn new(url: &str, api_key_env: Option<&str>, limits: Limits) -> Result<Self> {
        let Limits { max_seconds, max_retries, max_concurrency, max_requests_per_second } = limits;
        if !(0.001..=604_800.0).contains(&max_seconds) {
            refuse!("max_seconds is {max_seconds}, and must be from 0.001 to 604800");
        } else if max_retries > 20 {
            refuse!("max_retries is {max_retries}, and must be at most 20");
        } else if !(1..=4096).contains(&max_concurrency) {
            refuse!("max_concurrency is {max_concurrency}, and must be from 1 to 4096");
        } else if max_requests_per_second.is_some_and(|rate| !(0.001..=1e6).contains(&rate)) {
            refuse!("max_requests_per_second must be from 0.001 to a million");
        }
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            .max_redirects(0);
        Ok(Self {
            agent: if is_loopback(url)? { config.proxy(None) } else { config }.build().into(),
            url: url.to_owned(),
            api_key_env: api_key_env.map(str::to_owned),
            header: None,
            signer: None,
            limits,
            semaphore: Semaphore::new(max_concurrency),
            next: Mutex::new(Instant::now()),
        })
    }

    /// An OpenAI-compatible chat endpoint, from its base URL or its whole one.
    pub fn for_chat(url: &str, api_key_env: Option<&str>, limits: Limits) -> Result<Self> {
        let whole = format!("{}/chat/completions", url.trim_end_matches('/'));
        Self::new(if url.contains("/chat/completions") { url } else { &whole }, api_key_env, limits)
    }

    /// Sends one more header with each request.
    pub fn with_header(self, name: &'static str, value: String) -> Self {
        Self { header: Some((name, value)), ..self }
    }

    #[doc(hidden)]
    pub fn with_signer(self, signer: Option<Signer>) -> Self {
        Self { signer, ..self }
    }

    /// Fails if its key is not set.
    pub fn check(&self) -> Result<()> {
        key_from(self.api_key_env.as_deref()).map(drop)
    }

    /// As [`Self::post_for`], for an answer in JSON.
    pub fn post(&self, path: &str, body: &Value, deadline: Option<Instant>) -> Result<Value> {
        self.post_for(path, body, deadline, |_, text| as_json(text))
    }

    /// Gets the JSON at its URL with `path` appended, in one try.
    #[doc(hidden)]
    pub fn get(&self, path: &str) -> Result<Value> {
        let key = key_from(self.api_key_env.as_deref())?;
        match self.send(path, None, key.as_deref(), None) {
            Ok((_, text)) => as_json(&text),
            Err(Failure::Lasting(cause) | Failure::Passing(cause, _)) => Err(cause),
        }
    }

    /// Posts to its URL with `path` appended, and gives `read` the status and text of a success. If that cannot read
    /// them, it is tried again. An error that is [`BadInput`] would befall every request.
    pub fn post_for<T>(
        &self,
        path: &str,
        body: &Value,
        deadline: Option<Instant>,
        read: impl Fn(u16, &str) -> Result<T>,
    ) -> Result<T> {
        let body = body.to_string();
        let key = key_from(self.api_key_env.as_deref())?;
        let mut retries = 0;
        loop {
            let sent = self.semaphore.pass(|| self.send(path, Some(&body), key.as_deref(), deadline));
            match sent.and_then(|(status, text)| read(status, &text).map_err(|cause| Failure::Passing(cause, None))) {
                Ok(answer) => return Ok(answer),
                Err(Failure::Lasting(cause)) => return Err(cause),
                Err(Failure::Passing(cause, asked)) => {
                    let wait = asked.unwrap_or(FIRST_WAIT * (1 << retries)).min(LONGEST_WAIT);
                    if retries == self.limits.max_retries || deadline.is_some_and(|end| Instant::now() + wait >= end) {
                        return Err(if retries == 0 {
                            cause
                        } else {
                            cause.context(format!("after {retries} retries"))
                        });
                    }
                    // A server's answer and its address may hold a secret, so neither is logged.
                    tracing::debug!(retries, ?wait, "a request failed, and will be sent again");
                    std::thread::sleep(wait);
                    retries += 1;
                }
            }
        }
    }

    fn keep_pace(&self) {
        let Some(rate) = self.limits.max_requests_per_second else { return };
        let mut next = self.next.lock().unwrap_or_else(PoisonError::into_inner);
        std::thread::sleep(next.saturating_duration_since(Instant::now()));
        *next = Instant::now() + Duration::from_secs_f64(rate.recip());
    }

    /// Sends one request, which is a GET if it has no `body`.
    fn send(
        &self,
        path: &str,
        body: Option<&str>,
        key: Option<&str>,
        deadline: Option<Instant>,
    ) -> Result<(u16, String), Failure> {
        let left = || deadline.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
        if !left().is_zero() {
            self.keep_pace();
        }
        let limit = left().clamp(Duration::from_millis(1), Duration::from_secs_f64(self.limits.max_seconds));
        let url = if path.is_empty() { self.url.clone() } else { format!("{}{path}", self.url.trim_end_matches('/')) };
        let request = if body.is_some() { self.agent.post(&url) } else { self.agent.get(&url).force_send_body() };
        let mut request = request.config().timeout_global(Some(limit)).build().content_type("application/json");
        let body = body.unwrap_or_default();
        let signed = self.signer.as_ref().map_or(Ok(Vec::new()), |sign| sign(&url, body)).map_err(Failure::Lasting)?;
        if let Some((name, value)) = &self.header {
            request = request.header(*name, value);
        }
        if let Some(key) = key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        for (name, value) in &signed {
            request = request.header(name, value);
        }
        let passing = |cause: ureq::Error| Failure::Passing(anyhow!("no answer: {cause}"), None);
        let mut response = request.send(body).map_err(passing)?;
        let text = response
            .body_mut()
            .with_config()
            .limit(MAX_REPLY_BYTES)
            .lossy_utf8(true)
            .read_to_string()
            .map_err(passing)?;
        // Servers quote a key that they refuse. A short one is a local server's placeholder, which an answer may hold by chance.
        let status = response.status().as_u16();
        let secret = key.filter(|key| status >= 300 || key.len() >= 12);
        let text = secret.map_or(text.clone(), |key| text.replace(key, "[redacted]"));
        let secrets =
            signed.iter().filter(|(name, _)| status >= 300 && (name == "authorization" || name.ends_with("token")));
        let text =
            secrets.fold(text, |text, (_, value)| text.replace(value.trim_start_matches("Basic "), "[redacted]"));
        let cause = format!("the server answered {status}: {text:.300}");
        match status {
            200..300 => Ok((status, text)),
            408 | 409 | 429 | 500.. => {
                let asked = response.headers().get("retry-after").and_then(|wait| retry_after(wait.to_str().ok()?));
                Err(Failure::Passing(anyhow!(cause), asked))
            }
            300..=399 | 401..=405 => Err(Failure::Lasting(BadInput(cause).into())),
            _ => Err(Failure::Lasting(anyhow!(cause))),
        }
    }
}

fn as_json(text: &str) -> Result<Value> {
    serde_json::from_str(text).map_err(|_| anyhow!("the answer is not JSON: {text:.300}"))
}

/// The header holds seconds, or a date.
fn retry_after(header: &str) -> Option<Duration> {
    let date = || Some(httpdate::parse_http_date(header).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    header.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).or_else(date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        assert_eq!(retry_after("1.5"), Some(Duration::from_millis(1500)));
        assert_eq!(retry_after("Sun, 06 Nov 1994 08:49:37 GMT"), Some(Duration::ZERO));
        assert!(retry_after("Fri, 31 Dec 9999 23:59:59 GMT") > Some(LONGEST_WAIT));
        assert_eq!([retry_after("-1"), retry_after("soon")], [None; 2]);
    }
}
