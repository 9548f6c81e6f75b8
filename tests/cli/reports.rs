//! A real MLflow server.

use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::crossing::Crossing;
use crate::folder::{Running, assert_says, finish, wait_until};
use crate::server::{Answer, free_port, serve};
use crate::support::{items, repository};

/// MLflow's dependencies clash with those of the other peers, so it has a Python of its own.
fn python() -> Command {
    Command::new(std::env::var("ROLLBOOK_REPORT_PYTHON").unwrap_or("python3".into()))
}

fn ask(script: &str, arguments: &[&str]) -> Value {
    let mut command = python();
    command.arg(repository().join("tests/peers").join(script)).args(arguments).env("MLFLOW_DISABLE_TELEMETRY", "true");
    serde_json::from_str(&finish(command.env("NO_PROXY", "127.0.0.1"), 0).0).unwrap()
}

#[test]
fn an_mlflow_outage_stops_no_training() {
    let crossing = Crossing::quick();
    let url = serve(|_| Answer::json(503, json!({})));
    let (summary, log) = crossing.ok(&format!("run crossing.toml --set mlflow.url={url}"));
    assert_says(&(summary + &log), &["mlflow: not sent, and training goes on", "it is finished"]);
    assert_says(&crossing.fails(&format!("mlflow --url {url}"), 1), &["503"]);
}

#[test]
#[ignore = "needs Python with MLflow"]
fn mlflows_own_client_reads_back_one_copy_of_every_metric_and_trace() {
    let crossing = Crossing::quick();
    let port = free_port().to_string();
    let url = format!("http://127.0.0.1:{port}");
    let mut server = python();
    server.args(["-m", "uvicorn", "mlflow.server.fastapi_app:app", "--host", "127.0.0.1", "--port", &port]);
    server.env("_MLFLOW_SERVER_FILE_STORE", format!("sqlite:///{}", crossing.path("mlflow.db").display()));
    server.env("_MLFLOW_SERVER_ARTIFACT_ROOT", crossing.path("artifacts")).env("MLFLOW_DISABLE_TELEMETRY", "true");
    let _server =
        Running(server.current_dir(crossing.path("")).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    let get = |path: &str| ureq::get(format!("{url}/{path}")).config().proxy(None).build().call().is_ok();
    wait_until(|| get("api/2.0/mlflow/experiments/get?experiment_id=0"));

    // Two steps are sent as they are made, and the third afterwards.
    let log = crossing.stages("run", &format!("--steps 2 --set mlflow.url={url} --set mlflow.traces=2"));
    assert!(!log.contains("not sent"), "{log}");
    crossing.stages("run", "");
    let send = || crossing.ok(&format!("mlflow --url {url} --traces 2")).0;
    assert!(!send().contains("sent 0 commits") && send().contains("sent 0 commits"));
    // This also makes the server forget how far it had got, as a sender that was killed would leave it.
    let first = ask("mlflow_reader.py", &[&url]);
    assert!(!send().contains("sent 0 commits"));
    assert_eq!(ask("mlflow_reader.py", &[&url]), first);

    let stored = crossing.rows("select step, value from metrics where name = 'rollout/reward/mean' order by step");
    assert_eq!((&first["runs"], &first["metrics"]["rollout/reward/mean"]), (&json!(1), &stored));
    let values = first["metrics"].as_object().unwrap().values().map(|history| items(history).len());
    assert_eq!(values.sum::<usize>() as f64, crossing.number("select count(*) from metrics"));
    assert_eq!((&first["params"]["train.learning_rate"], &first["status"]), (&json!("0.0005"), &json!("FINISHED")));

    let rounds = crossing.number("select count(distinct (phase, step, split)) from rollouts where source = 'sampled'");
    assert_eq!(first["traces"].as_object().unwrap().len() as f64, 2.0 * rounds);
    let id = "crossing/rl-0003-train/g0000/1";
    let said = crossing
        .rows(&format!("select content from messages where rollout_id = '{id}' and role = 'assistant' order by turn"));
    assert_eq!(Value::from_iter(items(&first["traces"][id]).iter().map(|text| json!([text]))), said);

    // The reader takes the newest run. A fork's first step trains on its parent's rollouts.
    crossing.stages("prepare score advantage train", "--from crossing@1 --set train.max_steps_off_policy=0");
    send();
    let fork = ask("mlflow_reader.py", &[&url]);
    let traced = Vec::from_iter(fork["traces"].as_object().unwrap().keys());
    assert!(traced.len() == 2 && traced.iter().all(|id| id.starts_with("crossing/rl-0002-train/")), "{traced:?}");
}

#[test]
#[ignore = "needs MLflow"]
fn a_server_on_files_behind_a_password_gets_every_metric_though_it_takes_no_traces() {
    const PASSWORD: &str = "a password: of the test";
    let folder = crate::lottery::project();
    let port = free_port();
    let url = format!("http://127.0.0.1:{port}");
    folder.write("auth.ini", format!("[mlflow]\ndefault_permission = READ\ndatabase_uri = sqlite:///auth.db\nadmin_username = admin\nadmin_password = {PASSWORD}\n"));
    let mut server = python();
    server.args([
        "-m",
        "uvicorn",
        "--factory",
        "mlflow.server.auth:create_app",
        "--host",
        "127.0.0.1",
        "--port",
        &port.to_string(),
    ]);
    server.envs([
        ("MLFLOW_AUTH_CONFIG_PATH", "auth.ini"),
        ("MLFLOW_FLASK_SERVER_SECRET_KEY", "of the test"),
        ("_MLFLOW_SGI_NAME", "uvicorn"),
    ]);
    server.envs([("MLFLOW_ALLOW_FILE_STORE", "true"), ("MLFLOW_DISABLE_TELEMETRY", "true")]);
    server
        .env("_MLFLOW_SERVER_FILE_STORE", folder.path("mlruns"))
        .env("_MLFLOW_SERVER_ARTIFACT_ROOT", folder.path("artifacts"));
    let mut server = Running(server.current_dir(folder.path("")).stdout(Stdio::null()).spawn().unwrap());
    folder.ok("run p.toml");
    wait_until(|| {
        assert!(server.0.try_wait().unwrap().is_none());
        ureq::get(format!("{url}/health")).config().proxy(None).build().call().is_ok()
    });

    let send = |password: &str, code| {
        let login = [("MLFLOW_TRACKING_USERNAME", "admin"), ("MLFLOW_TRACKING_PASSWORD", password)];
        finish(folder.command(&format!("mlflow --url {url}")).envs(login), code).1
    };
    assert_says(&send("a wrong password", 2), &["answered 401"]);
    assert_says(&send(PASSWORD, 0), &["The server takes no traces"]);
    let experiments = folder.path("mlruns").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let runs = experiments.flat_map(|path| path.read_dir()).flatten().map(|entry| entry.unwrap().path());
    let curves =
        Vec::from_iter(runs.filter_map(|run| std::fs::read_to_string(run.join("metrics/rollout/reward/mean")).ok()));
    let sent = curves[0].lines().map(|line| json!([line.split(' ').nth(1).unwrap().parse::<f64>().unwrap()]));
    assert_eq!(
        Value::from_iter(sent),
        folder.rows("select value from metrics where name = 'rollout/reward/mean' order by step")
    );
}
