//! Requests for one file on the hub, which are tried again, and go on from where they broke off.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rollbook_core::{BadInput, refuse};
use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

/// Failures in a row that brought no further byte.
const MAX_FAILURES: u32 = 4;
/// It doubles with each of those.
const FIRST_PAUSE: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 400 });
/// A connection that stalls shows only by taking this long. One that is merely slow loses nothing by being cut.
const TIME_FOR_BODY: Duration = Duration::from_secs(600);

/// A file on the hub.
pub(crate) struct Remote<'a> {
    pub url: String,
    pub token: Option<&'a str>,
    /// The name of its model.
    pub model: &'a str,
}

/// What came of asking for a file.
pub(crate) enum Fetched {
    Saved,
    /// The hub says that the commit has no such file, which cannot change.
    NotInCommit,
    /// Any other 404.
    NotFound,
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// `progress` says how far the work has come.
fn with_retries<T>(progress: impl Fn() -> u64, attempt: impl Fn() -> Result<T>) -> Result<T> {
    let mut furthest = progress();
    let mut failures = 0;
    loop {
        let error = match attempt() {
            Err(error) if !error.is::<BadInput>() => error,
            outcome => return outcome,
        };
        failures = if progress() > furthest { 0 } else { failures + 1 };
        furthest = furthest.max(progress());
        if failures == MAX_FAILURES {
            return Err(error);
        }
        std::thread::sleep(FIRST_PAUSE * 2u32.pow(failures));
    }
}

impl Remote<'_> {
    /// The commit that the URL's revision points to, if there is one.
    pub(crate) fn commit(&self) -> Result<Option<String>> {
        with_retries(|| 0, || Ok(header(&self.request(Method::HEAD, 0)?, "x-repo-commit").map(str::to_owned)))
    }

    /// Writes beside `path` and renames, so that an interrupted download is never taken for the file.
    pub(crate) fn save(&self, path: &Path, on_bytes: &dyn Fn(u64, u64)) -> Result<Fetched> {
        let partial_path = path.with_added_extension("incomplete");
        let length = || partial_path.metadata().map_or(0, |file| file.len());
        with_retries(length, || {
            let start = length();
            let response = self.request(Method::GET, start)?;
            if response.status() == 404 {
                let is_certain = header(&response, "x-error-code") == Some("EntryNotFound");
                return Ok(if is_certain { Fetched::NotInCommit } else { Fetched::NotFound });
            }
            std::fs::create_dir_all(path.with_file_name(""))?;
            let partial = File::options().create(true).append(true).open(&partial_path)?;
            partial.lock()?;
            if path.exists() {
                std::fs::remove_file(&partial_path).ok();
                return Ok(Fetched::Saved);
            }
            ensure!(length() == start, "another process is writing {}", partial_path.display());
            append(response, &partial, on_bytes)?;
            std::fs::rename(&partial_path, path)?;
            Ok(Fetched::Saved)
        })
    }

    /// Asks for the bytes from `start` on. The token is not passed on when a redirect leads to another host.
    fn request(&self, method: Method, start: u64) -> Result<Response<Body>> {
        let agent: Agent = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_per_call(Some(TIME_FOR_BODY))
            .build()
            .into();
        let mut request = Request::builder().method(method).uri(&self.url);
        if let Some(token) = self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        let response = agent.run(request.body(())?)?;
        match response.status().as_u16() {
            200 | 206 | 404 | 416 => Ok(response),
            401 | 403 => refuse!(
                "`{}` is not a folder, and the hub denies access to it; check the name, or set HF_TOKEN for a gated model",
                self.model
            ),
            status => bail!("the Hugging Face hub answered {status}"),
        }
    }
}

/// Completes `partial` from the answer to a request for its rest. A server may send the whole file instead.
fn append(response: Response<Body>, mut partial: &File, on_bytes: &dyn Fn(u64, u64)) -> Result<()> {
    let mut done = partial.metadata()?.len();
    let continues =
        header(&response, "content-range").is_some_and(|range| range.starts_with(&format!("bytes {done}-")));
    if !continues {
        partial.set_len(0)?;
        done = 0;
        ensure!(response.status() == 200, "the Hugging Face hub did not send the bytes that were asked for");
    }
    let body = response.into_body();
    let total = done + body.content_length().unwrap_or(0);
    let mut body = body.into_reader();
    while let count @ 1.. = std::io::copy(&mut body.by_ref().take(1 << 22), &mut partial)? {
        done += count;
        on_bytes(done, total.max(done));
    }
    Ok(partial.sync_all()?)
}
