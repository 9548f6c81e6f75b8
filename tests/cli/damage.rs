//! Files that are flipped, lost or out of place.

use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::folder::{Folder, assert_says, finish};
use crate::logs::{episode, imported};
use crate::lottery::{follow, project};

pub(crate) fn stored_files(folder: &Folder, within: &str) -> Vec<PathBuf> {
    let entries = folder.path(&format!("rollbook-store/{within}")).read_dir().into_iter().flatten();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    paths.sort();
    paths
}

#[test]
fn a_flipped_bit_is_never_read_as_another_number() {
    let mut record = episode("a", "1");
    record["reward"] = 0.7311.into();
    let folder = imported([record]);
    let path = &stored_files(&folder, "tables/rewards/logs")[0];
    let mut bytes = std::fs::read(path).unwrap();
    let at = bytes.windows(8).position(|window| window == 0.7311_f64.to_le_bytes()).unwrap();
    bytes[at + 7] ^= 0x80;
    std::fs::write(path, bytes).unwrap();
    assert_says(
        &finish(folder.command("sql").arg("select reward from rewards"), 1).1,
        &["import-0001.parquet is damaged"],
    );

    folder.edit("rollbook-store/_commits/logs/0000000001.json", |text| {
        text.replace(r#""rollouts":1"#, r#""rollouts":3"#)
    });
    assert_says(&folder.ok("status").0, &["Run logs: cannot be read", "does not have its own checksum"]);
}

#[test]
fn one_runs_damage_and_stray_folders_leave_the_rest_of_the_store_usable() {
    let folder = imported([episode("a", "1")]);
    folder.ok("import logs.jsonl --run broken");
    folder.write("rollbook-store/_commits/broken/0000000001.json", "{");
    folder.write("rollbook-store/_commits/.ipynb_checkpoints/x.json", "");
    folder.write("rollbook-store/_commits/logs/old/0000000009.json", "");
    finish(Command::new("cp").args(["-R", "logs", "logs.bak"]).current_dir(folder.path("rollbook-store/_commits")), 0);

    let (rows, warnings) = finish(folder.command("sql --format csv").arg("select run_id from rollouts"), 0);
    assert_eq!(rows, "run_id\nlogs\n");
    assert_says(
        &warnings,
        &["the run `broken` is left out", "`rollbook delete broken`", "logs.bak is a copy of the log"],
    );
    assert_says(&folder.ok("status").0, &["Run broken: cannot be read", "Run logs: 1 imported rollouts"]);
    folder.ok("rescore --run logs --reward strict --where true");

    folder.ok("delete broken --yes");
    folder.ok("delete logs.bak --yes");
    folder.ok("verify");
}

#[test]
fn a_lost_old_file_is_a_warning_and_a_lost_adapter_comes_with_the_fork_that_goes_on() {
    let folder = project();
    folder.ok("run p.toml");
    for table in ["rollouts", "metrics"] {
        let paths = stored_files(&folder, &format!("tables/{table}/p"));
        std::fs::remove_file(paths.iter().find(|path| path.to_string_lossy().contains("rl-0001")).unwrap()).unwrap();
    }
    let (summary, log) = folder.ok("run p.toml --steps 3 --set curriculum.method=live_tasks");
    assert_says(&summary, &["3 RL steps; it is finished", "The report is in"]);
    assert_says(&log, &["warning lost_files: 2 of the run's files cannot be read", "was committed and is missing"]);

    folder.write("rollbook-store/policies/p/rl-0003/adapter_model.safetensors", "?");
    let error = folder.fails("run p.toml --steps 4", 1);
    assert_says(&error, &["adapter_model.safetensors is damaged", "--from p@2"]);
    assert_says(&follow(&folder, &error), &["Run p-from-2: 4 RL steps; it is finished"]);
}

#[test]
fn no_id_or_name_begins_a_line_of_output() {
    let forged = "a\nreward    forged@0 = 1\u{2028}\rerror: forged";
    let mut renamed = episode(forged, "1");
    renamed["expected"] = "2".into();
    let mut failed = episode(forged, "1");
    failed["expected"] = "1".into();
    failed["stop_reason"] = "error".into();
    failed["error"] = forged.into();
    let folder = Folder::new();
    folder.write_lines("logs.jsonl", [failed, renamed, json!({"messages": [{"role": forged}]})]);
    let mut rescore = folder.command("rescore --reward");
    rescore.arg("x\nreward    forged.sql");
    folder.write("x\nreward    forged.sql", "select rollout_id, 1 as reward from rollouts");
    let commands =
        ["import logs.jsonl --run logs", "import logs.jsonl --run logs --skip-bad"].map(|words| folder.command(words));
    for mut command in commands.into_iter().chain([rescore, folder.command("show")]) {
        let output = command.output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(text.contains("forged"), "{text}");
        let mut lines = text.split(['\n', '\r', '\u{2028}']);
        assert!(!lines.any(|line| line.starts_with("reward    forged") || line.starts_with("error: forged")), "{text}");
    }
}

#[test]
fn a_run_outlives_its_stored_versions_and_a_fork_its_stored_tasks() {
    let folder = project();
    folder.ok("run p.toml --steps 1");
    stored_files(&folder, "tables/reward_versions/p").iter().for_each(|path| std::fs::remove_file(path).unwrap());
    assert_says(&folder.ok("run p.toml").0, &["Run p: 2 RL steps; it is finished"]);
    std::fs::remove_file(&stored_files(&folder, "tables/tasks/p")[0]).unwrap();
    let refusal = folder.fails("run p.toml --set train.steps=3", 1);
    assert_says(&follow(&folder, &refusal), &["Run p-from-2: 3 RL steps; it is finished"]);
}
