//! Where a store is: in a local folder, or under a prefix of a bucket.

use std::collections::HashMap;
use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as S3Key};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::path::Path as ObjectPath;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};
use rollbook_core::{BlameInput, refuse};
use url::Url;

/// This limits one request. The library's 30 s would cut off a large checkpoint on a slow line.
const TIMEOUT: &str = "30 minutes";
const RETRY_FOR: Duration = Duration::from_secs(60);

pub(crate) enum Location<'a> {
    Folder(&'a Path),
    Bucket(Arc<dyn ObjectStore>),
}

/// Whether a store's location is a URL, and so is relative to no folder.
pub fn is_url(location: &Path) -> bool {
    location.to_string_lossy().contains("://")
}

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
        let root = format!("{}://{}", url.scheme(), url.host_str().unwrap_or_default());
        let retry = RetryConfig { retry_timeout: RETRY_FOR, ..RetryConfig::default() };
        let timeout = ClientConfigKey::Timeout;
        let bucket: Box<dyn ObjectStore> = match url.scheme() {
            "s3" => {
                let builder = s3()?.with_config(S3Key::Client(timeout), TIMEOUT);
                Box::new(builder.with_url(root).with_retry(retry).build().blame(text)?)
            }
            "gs" => {
                let builder =
                    GoogleCloudStorageBuilder::from_env().with_config(GoogleConfigKey::Client(timeout), TIMEOUT);
                Box::new(builder.with_url(root).with_retry(retry).build().blame(text)?)
            }
            "az" => {
                let builder = MicrosoftAzureBuilder::from_env().with_config(AzureConfigKey::Client(timeout), TIMEOUT);
                Box::new(builder.with_url(root).with_retry(retry).build().blame(text)?)
            }
            _ => refuse!("a store is a folder, or an s3://, gs:// or az:// URL; {scheme}:// is not supported"),
        };
        Ok(Self::Bucket(Arc::new(PrefixStore::new(bucket, ObjectPath::from_url_path(url.path()).blame(text)?))))
    }
}

/// The environment, and then what `aws configure` saved, which the library does not read.
fn s3() -> Result<AmazonS3Builder> {
    let mut builder = AmazonS3Builder::from_env();
    let has_keys = builder.get_config_value(&S3Key::AccessKeyId).is_some();
    let named = env::var("AWS_PROFILE").ok();
    let profile = named.as_deref().unwrap_or("default");
    let mut saved = section("AWS_CONFIG_FILE", "config", profile);
    saved.extend(section("AWS_SHARED_CREDENTIALS_FILE", "credentials", profile));
    // Going on would act as whoever the machine is, and not as the profile.
    if named.is_some() && !has_keys && !saved.contains_key("aws_access_key_id") {
        refuse!(
            "the AWS profile `{profile}` has no saved keys; run: eval \"$(aws configure export-credentials --format env)\""
        );
    }
    for (name, key, is_set) in [
        ("aws_access_key_id", S3Key::AccessKeyId, has_keys),
        ("aws_secret_access_key", S3Key::SecretAccessKey, has_keys),
        ("aws_session_token", S3Key::Token, has_keys),
        ("region", S3Key::Region, builder.get_config_value(&S3Key::Region).is_some()),
        ("endpoint_url", S3Key::Endpoint, builder.get_config_value(&S3Key::Endpoint).is_some()),
    ] {
        if let Some(value) = saved.get(name).filter(|_| !is_set) {
            builder = builder.with_config(key, value);
        }
    }
    let mut endpoints =
        [S3Key::S3Endpoint, S3Key::Endpoint].into_iter().filter_map(|key| builder.get_config_value(&key));
    let is_plain_http = endpoints.next().is_some_and(|endpoint| endpoint.starts_with("http://"));
    Ok(builder.with_allow_http(is_plain_http))
}

/// The settings of one profile in one of AWS's two files.
fn section(variable: &str, name: &str, profile: &str) -> HashMap<String, String> {
    let path = env::var_os(variable).map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".aws").join(name)));
    let text = path.and_then(|path| std::fs::read_to_string(path).ok()).unwrap_or_default();
    let headings = [format!("[{profile}]"), format!("[profile {profile}]")];
    let lines = text.lines().map(str::trim).skip_while(|line| !headings.iter().any(|heading| heading == line)).skip(1);
    let settings = lines.take_while(|line| !line.starts_with('[')).filter_map(|line| line.split_once('='));
    settings.map(|(key, value)| (key.trim().to_lowercase(), value.trim().to_owned())).collect()
}
