//! The Python package, the manual's notebook, and TensorBoard's files.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::crossing::Crossing;
use crate::folder::{Folder, STORE, assert_says, finish};
use crate::support::{items, python_with, repository};

/// Runs a script of `tests/peers` with the package and the binary that are under test.
fn in_python(python: &str, folder: &Folder, script: &str, argument: &Path) -> String {
    let binaries = Path::new(env!("CARGO_BIN_EXE_rollbook")).with_file_name("");
    let mut command = Command::new(python);
    command.arg(repository().join("tests/peers").join(script)).arg(argument).current_dir(folder.path(""));
    command.env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()));
    command.env("PYTHONPATH", repository().join("python")).env("PYTHONDONTWRITEBYTECODE", "1");
    command.env("HF_HUB_OFFLINE", "1").env("HF_HUB_DISABLE_TELEMETRY", "1");
    finish(command.env("ROLLBOOK_STORE", folder.store(STORE)).env("TMPDIR", folder.path("")), 0).0
}

fn python(folder: &Folder, script: &str, argument: &Path) -> String {
    in_python(&python_with("NOTEBOOK"), folder, script, argument)
}

#[test]
#[ignore = "needs Python with TRL"]
fn the_callback_records_and_audits_a_trl_run_as_it_trains() {
    let crossing = Crossing::new();
    in_python(&crate::support::python(), &crossing, "trl_callback.py", &crossing.path("model"));
}

#[test]
#[ignore = "needs pyarrow, in the Python that ROLLBOOK_NOTEBOOK_PYTHON names"]
fn the_package_runs_queries_and_rescores_with_errors_as_exceptions() {
    python(&Crossing::quick(), "use_package.py", Path::new(""));
}

#[test]
#[ignore = "needs Jupyter, in the Python that ROLLBOOK_NOTEBOOK_PYTHON names"]
fn the_manuals_notebook_finds_the_hack() {
    let outputs = python(&Folder::new(), "run_notebook.py", &repository().join("docs/notebook.ipynb"));
    assert_says(&outputs, &["Imported 1152 rollouts", "'step': 36", "pays for listing several answers", "sign_flips"]);
}

#[test]
#[ignore = "needs TensorBoard, in the Python that ROLLBOOK_NOTEBOOK_PYTHON names"]
fn tensorboard_reads_one_copy_of_every_metric() {
    let crossing = Crossing::quick();
    crossing.stages("run", "--steps 2 --set tensorboard.folder=logs");
    assert_says(&crossing.ok("tensorboard --logdir logs").0, &["crossing: wrote 0 values"]);
    crossing.stages("run", "");
    assert!(!crossing.ok("tensorboard --logdir logs").0.contains("wrote 0 "));

    let read: Value =
        serde_json::from_str(&python(&crossing, "tensorboard_reader.py", &crossing.path("logs"))).unwrap();
    let curves = read["crossing"].as_object().unwrap();
    assert_eq!(
        curves.values().map(|curve| items(curve).len()).sum::<usize>() as f64,
        crossing.number("select count(*) from metrics")
    );
    let stored = crossing.rows("select step, value from metrics where name = 'rollout/reward/mean' order by step");
    let in_f32 = items(&stored).iter().map(|point| json!([point[0], f64::from(point[1].as_f64().unwrap() as f32)]));
    assert_eq!(curves["rollout/reward/mean"], Value::from_iter(in_f32));

    crossing.ok("delete crossing --yes");
    crossing.stages("prepare", "--set seed=1");
    assert_says(&crossing.fails("tensorboard --logdir logs", 2), &["another run of that name"]);
}
