//! Where a store is: in a local folder, or under a prefix of a bucket.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use object_store::aws::AmazonS3ConfigKey;
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::path::Path as ObjectPath;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};
use rollbook_core::{BlameInput, refuse};
use serde_json::Value;
use url::Url;

use crate::aws;

/// This limits one request, which carries at most one part of a large file.
const TIMEOUT: &str = "5 minutes";
/// It is longer than a request may take, so that one which hangs is sent again.
const RETRY_FOR: Duration = Duration::from_secs(15 * 60);

pub(crate) enum Location<'a> {
    Folder(&'a Path),
    Bucket(Bucket),
}

pub(crate) struct Bucket {
    /// This client waits out an outage.
    pub objects: Arc<dyn ObjectStore>,
    /// This one gives up within seconds, since a first request that fails usually has a wrong address.
    pub first_contact: Arc<dyn ObjectStore>,
    /// Whether a copy is whole once the server has answered. Azure's may still be under way.
    pub copies_at_once: bool,
}

/// Whether a store's location is a URL, and so is relative to no folder.
pub fn is_url(location: &Path) -> bool {
    location.to_string_lossy().contains("://")
}

type Connect = Box<dyn Fn(RetryConfig) -> object_store::Result<Box<dyn ObjectStore>>>;

impl<'a> Location<'a> {
    pub(crate) fn parse(location: &'a Path) -> Result<Self> {
        let Some((text, (scheme, rest))) = location.to_str().and_then(|text| Some((text, text.split_once("://")?)))
        else {
            return Ok(Self::Folder(location));
        };
        if scheme == "file" {
            return Ok(Self::Folder(Path::new(rest)));
        }
        // Until this has passed, no message may show more of the URL than its scheme.
        if rest.contains(['@', '?', '#']) {
            refuse!("a store's URL is {scheme}://bucket/prefix and no more; credentials come from the environment");
        }
        let url = Url::parse(text).blame(text)?;
        let connect = connector(&url)?;
        let prefix = ObjectPath::from_url_path(url.path()).blame(text)?;
        let client = |retry| anyhow::Ok(Arc::new(PrefixStore::new(connect(retry).blame(text)?, prefix.clone())));
        Ok(Self::Bucket(Bucket {
            objects: client(RetryConfig {
                max_retries: usize::MAX,
                retry_timeout: RETRY_FOR,
                ..RetryConfig::default()
            })?,
            first_contact: client(RetryConfig::default())?,
            copies_at_once: url.scheme() != "az",
        }))
    }
}

fn connector(url: &Url) -> Result<Connect> {
    let root = format!("{}://{}", url.scheme(), url.host_str().unwrap_or_default());
    let timeout = ClientConfigKey::Timeout;
    Ok(match url.scheme() {
        "s3" => {
            let builder = aws::builder()?.with_config(AmazonS3ConfigKey::Client(timeout), TIMEOUT).with_url(root);
            Box::new(move |retry| Ok(Box::new(builder.clone().with_retry(retry).build()?)))
        }
        "gs" => {
            check_google_credentials()?;
            let builder = GoogleCloudStorageBuilder::from_env().with_config(GoogleConfigKey::Client(timeout), TIMEOUT);
            Box::new(move |retry| Ok(Box::new(builder.clone().with_url(&root).with_retry(retry).build()?)))
        }
        "az" => {
            let builder = MicrosoftAzureBuilder::from_env().with_config(AzureConfigKey::Client(timeout), TIMEOUT);
            Box::new(move |retry| Ok(Box::new(builder.clone().with_url(&root).with_retry(retry).build()?)))
        }
        scheme => refuse!("a store is a folder, or an s3://, gs:// or az:// URL; {scheme}:// is not supported"),
    })
}

/// The library reads two kinds of Google's credentials, and calls any other kind a mistake in the JSON.
fn check_google_credentials() -> Result<()> {
    let usual = || Some(env::home_dir()?.join(".config/gcloud/application_default_credentials.json"));
    let Some(path) = env::var_os("GOOGLE_APPLICATION_CREDENTIALS").map(PathBuf::from).or_else(usual) else {
        return Ok(());
    };
    let saved: Option<Value> = std::fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok());
    match saved.as_ref().and_then(|saved| saved["type"].as_str()) {
        None | Some("service_account" | "authorized_user") => Ok(()),
        Some(kind) => refuse!(
            "{}: rollbook cannot use federated or impersonated credentials (`{kind}`); use a service account's key, \
             `gcloud auth application-default login`, or the machine's own account",
            path.display()
        ),
    }
}
