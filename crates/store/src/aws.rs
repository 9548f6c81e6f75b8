//! AWS credentials, looked for in the order of the AWS CLI. `docs/store.md` states the chain.

use std::collections::HashMap;
use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use chrono::{DateTime, TimeDelta, Utc};
use object_store::CredentialProvider;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsAuthorizer, AwsCredential};
use object_store::client::HttpRequest;
use rollbook_core::{BlameInput, refuse, shell_word};
use serde::Deserialize;

/// Credentials are fetched again when they have less than this left.
const MARGIN: TimeDelta = TimeDelta::minutes(5);

type Profile = HashMap<String, String>;

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Gives a client's settings from the environment, and then from the profile, which the library does not read.
pub(crate) fn builder() -> Result<AmazonS3Builder> {
    let named = variable("AWS_PROFILE").or_else(|| variable("AWS_DEFAULT_PROFILE"));
    let name = named.as_deref().unwrap_or("default");
    let mut profile = section("AWS_CONFIG_FILE", "config", name);
    profile.extend(section("AWS_SHARED_CREDENTIALS_FILE", "credentials", name));

    let mut builder = AmazonS3Builder::from_env();
    for (setting, key) in [("region", Key::Region), ("endpoint_url", Key::Endpoint)] {
        if let Some(value) = profile.get(setting).filter(|_| builder.get_config_value(&key).is_none()) {
            builder = builder.with_config(key, value);
        }
    }
    let endpoint = [Key::S3Endpoint, Key::Endpoint].iter().find_map(|key| builder.get_config_value(key));
    let builder = builder.with_allow_http(endpoint.is_some_and(|endpoint| endpoint.starts_with("http://")));
    with_credentials(builder, &profile, named.as_deref())
}

fn with_credentials(builder: AmazonS3Builder, profile: &Profile, named: Option<&str>) -> Result<AmazonS3Builder> {
    let name = named.unwrap_or("default");
    let is_set = |key| builder.get_config_value(&key).is_some();
    if is_set(Key::AccessKeyId) || variable("AWS_SKIP_SIGNATURE").is_some_and(|value| value == "true") {
        return Ok(builder);
    }
    // Saved keys beside a role are only those that assume it.
    if let Some(setting) =
        ["role_arn", "sso_session", "sso_start_url", "login_session"].into_iter().find(|key| profile.contains_key(*key))
    {
        let command = format!("aws configure export-credentials --format process --profile {}", shell_word(name));
        let source =
            format!("the AWS profile `{name}` has `{setting}`, for which rollbook asks version 2 of the AWS CLI");
        return Ok(builder.with_credentials(Program::ask(command).blame(source)?));
    }
    if is_set(Key::WebIdentityTokenFile) && is_set(Key::RoleArn) {
        return Ok(builder);
    }
    if let Some((id, secret)) = profile.get("aws_access_key_id").zip(profile.get("aws_secret_access_key")) {
        let builder = builder.with_access_key_id(id).with_secret_access_key(secret);
        return Ok(profile.get("aws_session_token").into_iter().fold(builder, AmazonS3Builder::with_token));
    }
    if let Some(command) = profile.get("credential_process") {
        let source = format!("the `credential_process` of the AWS profile `{name}`");
        return Ok(builder.with_credentials(Program::ask(command.clone()).blame(source)?));
    }
    // Going on would act as whoever the machine is, and not as the profile.
    if named.is_some() && profile.is_empty() {
        refuse!("the AWS profile `{name}` is in neither ~/.aws/config nor ~/.aws/credentials");
    }
    if is_set(Key::ContainerCredentialsFullUri) && !is_set(Key::ContainerAuthorizationTokenFile) {
        let source =
            "for AWS_CONTAINER_CREDENTIALS_FULL_URI with no token file, rollbook asks version 2 of the AWS CLI";
        let program = Program::ask("aws configure export-credentials --format process".to_owned());
        return Ok(builder.with_credentials(program.blame(source)?));
    }
    let is_container = is_set(Key::ContainerCredentialsFullUri) || is_set(Key::ContainerCredentialsRelativeUri);
    if !is_container && variable("AWS_EC2_METADATA_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        refuse!(
            "there are no AWS credentials in the environment or in the profile `{name}`, and AWS_EC2_METADATA_DISABLED is set"
        );
    }
    Ok(builder)
}

/// Reads the settings of one profile in one of AWS's two files.
fn section(path_variable: &str, file: &str, profile: &str) -> Profile {
    let path = variable(path_variable).map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".aws").join(file)));
    let text = path.and_then(|path| rollbook_core::read_text(&path).ok()).unwrap_or_default();
    let is_heading = |line: &&str| {
        let heading = line.trim().strip_prefix('[').and_then(|rest| rest.split_once(']'));
        heading.is_some_and(|(name, _)| name.trim().trim_start_matches("profile ").trim().trim_matches('"') == profile)
    };
    let lines = text.lines().skip_while(|line| !is_heading(line)).skip(1);
    let settings = lines.take_while(|line| !line.trim_start().starts_with('[')).filter_map(|line| line.split_once('='));
    settings.map(|(key, value)| (key.trim().to_lowercase(), value.trim().to_owned())).collect()
}

/// A command that prints credentials, as `credential_process` does.
struct Program {
    command: String,
    latest: Mutex<Printed>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Printed {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    expiration: Option<String>,
}

impl Program {
    fn ask(command: String) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { latest: Mutex::new(run(&command)?), command }))
    }

    fn current(&self) -> Result<Printed> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let end = latest.expiration.as_deref().map(DateTime::parse_from_rfc3339).transpose();
        if end.context("its `Expiration`")?.is_some_and(|end| end < Utc::now() + MARGIN) {
            *latest = run(&self.command)?;
        }
        Ok(latest.clone())
    }
}

/// The command and its output may hold secrets, so no error shows either. Its own errors go to the terminal.
fn run(command: &str) -> Result<Printed> {
    let output = Command::new("sh").args(["-c", command]).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "it gave no credentials ({})", output.status);
    serde_json::from_slice(&output.stdout)
        .map_err(|_| anyhow!("it did not print JSON with AccessKeyId and SecretAccessKey"))
}

impl std::fmt::Debug for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a credential process")
    }
}

#[async_trait::async_trait]
impl CredentialProvider for Program {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let failed =
            |error: anyhow::Error| object_store::Error::Generic { store: "credential_process", source: error.into() };
        let Printed { access_key_id, secret_access_key, session_token, .. } = self.current().map_err(failed)?;
        Ok(Arc::new(AwsCredential { key_id: access_key_id, secret_key: secret_access_key, token: session_token }))
    }
}

/// Signs requests to another AWS service with the same credentials.
pub struct AwsSigner {
    service: &'static str,
    region: String,
    credentials: object_store::aws::AwsCredentialProvider,
    runtime: tokio::runtime::Runtime,
}

impl AwsSigner {
    pub fn new(service: &'static str) -> Result<Self> {
        let builder = builder()?;
        let Some(region) = builder.get_config_value(&Key::Region) else { refuse!("signing for AWS needs AWS_REGION") };
        let credentials = builder.with_bucket_name("unused").build()?.credentials().clone();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { service, region, credentials, runtime })
    }

    /// Gives the headers that authorise a POST of `body` to `url`.
    pub fn headers(&self, url: &str, body: &str) -> Result<Vec<(String, String)>> {
        let credential = self.runtime.block_on(self.credentials.get_credential())?;
        let mut request = HttpRequest::new(body.to_owned().into());
        *request.method_mut() = "POST".parse()?;
        *request.uri_mut() = url.parse()?;
        AwsAuthorizer::new(&credential, self.service, &self.region).authorize(&mut request, None);
        request.headers().iter().map(|(name, value)| Ok((name.to_string(), value.to_str()?.to_owned()))).collect()
    }
}
