//! Downloads from the Hugging Face hub into the cache that its Python clients use.

use std::env;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rollbook_core::refuse;
use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

/// Reports a file's name, the bytes received and the bytes in all.
pub(crate) type OnDownload<'a> = &'a dyn Fn(&str, u64, u64);

/// One model on the hub, at one commit.
pub(crate) struct Snapshot {
    name: String,
    pub commit: String,
    pub folder: PathBuf,
    /// Holds an empty file for each that the commit is known to lack, so that a cached model needs no network.
    absent: PathBuf,
}

impl Snapshot {
    /// Resolves `revision` (a branch, tag or commit). A full commit hash needs no network.
    pub(crate) fn find(name: &str, revision: &str) -> Result<Self> {
        let commit = if is_commit(revision) {
            revision.to_owned()
        } else {
            let response = request(Method::HEAD, name, revision, "config.json")?;
            let commit = response.headers().get("x-repo-commit").and_then(|value| value.to_str().ok());
            match commit.filter(|commit| is_commit(commit)) {
                Some(commit) => commit.to_owned(),
                None => refuse!("`{name}` is not a folder, and the hub has no such model at revision `{revision}`"),
            }
        };
        let repository = cache()?.join(format!("models--{}", name.replace('/', "--")));
        let (folder, absent) = (repository.join("snapshots").join(&commit), repository.join(".no_exist").join(&commit));
        Ok(Self { name: name.to_owned(), commit, folder, absent })
    }

    /// Puts `file` in the snapshot's folder, unless it is there already or the model has none.
    pub(crate) fn fetch(&self, file: &str, on_download: OnDownload<'_>) -> Result<()> {
        let path = self.folder.join(file);
        if path.exists() || self.absent.join(file).exists() {
            return Ok(());
        }
        let response = request(Method::GET, &self.name, &self.commit, file)?;
        if response.status() == 404 {
            std::fs::create_dir_all(&self.absent)?;
            return Ok(std::fs::write(self.absent.join(file), "")?);
        }
        let saved = save(response.into_body(), &self.folder, &path, &|done, total| on_download(file, done, total));
        saved.with_context(|| format!("cannot download {file} of {} to {}", self.name, self.folder.display()))
    }
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> Result<PathBuf> {
    let caches = variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = variable("HF_HOME").map(PathBuf::from).or(caches.map(|caches| caches.join("huggingface")));
    home.context("there is no home folder to keep models in; set HF_HOME")
}

fn cache() -> Result<PathBuf> {
    variable("HF_HUB_CACHE").map_or_else(|| Ok(home()?.join("hub")), |folder| Ok(folder.into()))
}

/// Gives a success or a 404. The token is not passed on when a redirect is followed to another host.
fn request(method: Method, name: &str, revision: &str, file: &str) -> Result<Response<Body>> {
    let agent: Agent = Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .http_status_as_error(false)
        .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_global(Some(Duration::from_secs(6 * 3600)))
        .build()
        .into();
    let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
    let revision = revision.replace('/', "%2F");
    let url = format!("{}/{name}/resolve/{revision}/{file}", endpoint.trim_end_matches('/'));
    let mut request = Request::builder().method(method).uri(url);
    if let Some(token) = variable("HF_TOKEN").or_else(|| std::fs::read_to_string(home().ok()?.join("token")).ok()) {
        request = request.header("authorization", format!("Bearer {}", token.trim()));
    }
    let response = agent
        .run(request.body(())?)
        .with_context(|| format!("cannot reach the Hugging Face hub for {file} of {name}"))?;
    match response.status().as_u16() {
        200 | 404 => Ok(response),
        401 | 403 => refuse!(
            "`{name}` is not a folder, and the hub denies access to it; check the name, or set HF_TOKEN for a gated model"
        ),
        status => bail!("the Hugging Face hub answered {status} for {file} of {name}"),
    }
}

/// Writes beside `path` and renames, so that an interrupted download is never taken for the file.
fn save(body: Body, folder: &Path, path: &Path, on_bytes: &dyn Fn(u64, u64)) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    let mut partial = tempfile::NamedTempFile::new_in(folder)?;
    let (total, mut done) = (body.content_length().unwrap_or(0), 0);
    let mut body = body.into_reader();
    while let count @ 1.. = std::io::copy(&mut body.by_ref().take(1 << 22), &mut partial)? {
        done += count;
        on_bytes(done, total.max(done));
    }
    partial.as_file().sync_all()?;
    partial.persist(path)?;
    Ok(())
}
