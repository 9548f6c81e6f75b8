//! A MinIO server of the test's own, which it can stop.

use std::process::{Command, Stdio};
use std::time::Duration;

use rollbook_core::Rng;
use serde_json::json;

use crate::folder::{Folder, Running, assert_says, finish, wait_until};
use crate::logs::episode;
use crate::lottery::project;
use crate::server::free_port;

const SECRET: &str = "a-secret-of-the-test";

struct Minio {
    data: tempfile::TempDir,
    port: u16,
    process: Option<Running>,
}

impl Minio {
    fn new() -> Self {
        let mut minio = Self { data: tempfile::tempdir().unwrap(), port: free_port(), process: None };
        minio.start();
        wait_until(|| minio.make_bucket());
        minio
    }

    fn start(&mut self) {
        let mut server = Command::new("minio");
        server.args(["server", "--quiet", "--address", &format!("127.0.0.1:{}", self.port)]).arg(self.data.path());
        server.envs([
            ("MINIO_ROOT_USER", "rollbook"),
            ("MINIO_ROOT_PASSWORD", SECRET),
            ("MINIO_UPDATE", "off"),
            ("MINIO_BROWSER", "off"),
            ("MINIO_PROMETHEUS_AUTH_TYPE", "public"),
        ]);
        self.process = Some(Running(server.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()));
    }

    fn make_bucket(&self) -> bool {
        let mut curl = Command::new("curl");
        curl.args([
            "-fs",
            "--noproxy",
            "127.0.0.1",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "--user",
            &format!("rollbook:{SECRET}"),
        ]);
        curl.args(["-X", "PUT", &format!("http://127.0.0.1:{}/tests", self.port)]).status().unwrap().success()
    }

    /// Only the profile in the folder's `config` can give the command credentials.
    fn command(&self, folder: &Folder, words: &str) -> Command {
        let mut command = folder.command(&format!("{words} --store s3://tests/store"));
        std::env::vars()
            .filter(|(name, _)| name.starts_with("AWS_"))
            .for_each(|(name, _)| _ = command.env_remove(name));
        command
            .envs([("AWS_CONFIG_FILE", folder.path("config")), ("AWS_SHARED_CREDENTIALS_FILE", folder.path("none"))]);
        command
            .env("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}", self.port))
            .env("AWS_EC2_METADATA_DISABLED", "true");
        command
    }
}

fn save_keys(folder: &Folder) {
    folder.write("config", format!("[default]\naws_access_key_id = rollbook\naws_secret_access_key = {SECRET}\n"));
}

#[test]
#[ignore = "needs MinIO, and takes two minutes"]
fn a_run_waits_out_an_outage_of_two_minutes() {
    let mut minio = Minio::new();
    let folder = project();
    save_keys(&folder);
    let log = std::fs::File::create(folder.path("log")).unwrap();
    let mut run =
        Running(minio.command(&folder, "run p.toml --steps 8").stdout(Stdio::null()).stderr(log).spawn().unwrap());
    wait_until(|| folder.read("log").contains("step 1:"));
    minio.process = None;
    std::thread::sleep(Duration::from_secs(120));
    assert!(!folder.read("log").contains("step 8:") && run.0.try_wait().unwrap().is_none(), "{}", folder.read("log"));
    minio.start();
    assert_eq!(run.exit_code(), Some(0), "{}", folder.read("log"));

    folder.ok("run p.toml --steps 8 --store unbroken");
    finish(&mut minio.command(&folder, "export --policy p@8 -o adapter"), 0);
    let weights = |path: &str| std::fs::read(folder.path(path).join("adapter_model.safetensors")).unwrap();
    assert!(weights("adapter") == weights("unbroken/policies/p/rl-0008"));
    finish(&mut minio.command(&folder, "verify"), 0);
}

#[test]
#[ignore = "needs MinIO"]
fn a_large_file_goes_up_in_parts_and_comes_back_whole() {
    let minio = Minio::new();
    let folder = Folder::new();
    save_keys(&folder);
    // Noise does not shrink to one part.
    let mut rng = Rng::new(0, "noise");
    let noise = String::from_iter((0..2_500_000).map(|_| format!("{:016x}", rng.bits())));
    let mut record = episode("a", "1");
    record["messages"][1]["reasoning"] = noise.as_str().into();
    folder.write_lines("logs.jsonl", [record]);
    finish(&mut minio.command(&folder, "import logs.jsonl --run logs"), 0);
    let sql = "select length(reasoning), right(reasoning, 9) from messages where role = 'assistant'";
    let rows = finish(minio.command(&folder, "sql --format csv").arg(sql), 0).0;
    assert_eq!(rows.lines().last().unwrap(), format!("{},{}", noise.len(), &noise[noise.len() - 9..]));
    let metrics = ureq::get(format!("http://127.0.0.1:{}/minio/metrics/v3/api/requests", minio.port))
        .config()
        .proxy(None)
        .build();
    let metrics = metrics.call().unwrap().body_mut().read_to_string().unwrap();
    assert_says(&metrics, &[r#"minio_api_requests_total{name="PutObjectPart""#]);
}

#[test]
#[ignore = "needs MinIO"]
fn credentials_come_from_a_process_or_are_refused_by_name() {
    let minio = Minio::new();
    let folder = Folder::new();
    folder.write_lines("logs.jsonl", [episode("a", "1")]);
    let printed = json!({"Version": 1, "AccessKeyId": "rollbook", "SecretAccessKey": SECRET, "Expiration": "2001-01-01T00:00:00+00:00"});
    folder.write("aws", format!("#!/bin/sh\necho \"$@\" >> asked; echo '{printed}'"));
    finish(Command::new("chmod").arg("+x").arg(folder.path("aws")), 0);
    folder.write("config", "[default]\ncredential_process = ./aws mine\n[profile sso]\nsso_session = work\n[profile role]\nrole_arn = arn\naws_access_key_id = x\naws_secret_access_key = y");
    finish(&mut minio.command(&folder, "import logs.jsonl --run logs"), 0);
    assert!(folder.read("asked").lines().count() > 1, "credentials that have expired are not fetched again");

    // A stand-in for the AWS CLI comes first on the path.
    let path = format!("{}:{}", folder.path("").display(), std::env::var("PATH").unwrap());
    let status = |profile: &str, code| {
        finish(minio.command(&folder, "status").env("AWS_PROFILE", profile).env("PATH", &path), code)
    };
    assert_says(&status("role", 0).0, &["1 imported rollouts"]);
    assert_says(&folder.read("asked"), &["configure export-credentials --format process --profile role"]);
    folder.write("aws", "#!/bin/sh\nexit 255");
    assert_says(&status("sso", 2).1, &["the AWS profile `sso` has `sso_session`", "AWS CLI", "gave no credentials"]);
    assert_says(&status("typo", 2).1, &["the AWS profile `typo` is in neither"]);

    folder.write("google.json", r#"{"type": "external_account"}"#);
    let mut on_google = folder.command("status --store gs://bucket/store");
    assert_says(
        &finish(on_google.env("GOOGLE_APPLICATION_CREDENTIALS", "google.json"), 2).1,
        &["google.json: rollbook cannot use federated"],
    );
}
