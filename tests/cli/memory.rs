//! Memory that must not grow with the job.

use std::io::Write;
use std::process::Command;

use serde_json::{Value, json};

use crate::folder::{Folder, assert_says, finish};
use crate::logs::call;
use crate::lottery::project;

/// Runs a command that must end with `code`, and gives its peak in megabytes and its errors.
fn peak(command: &Command, code: i32) -> (usize, String) {
    let script = "import resource, subprocess, sys
code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
sys.exit(code)";
    let mut measured = Command::new("python3");
    measured.args(["-c", script]).arg(command.get_program()).args(command.get_args());
    measured
        .envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .current_dir(command.get_current_dir().unwrap());
    let (megabytes, errors) = finish(&mut measured, code);
    (megabytes.trim().parse().unwrap(), errors)
}

/// Imports episodes of 4 MB each.
fn import_long(folder: &Folder, run: &str, count: usize) {
    let mut file = std::fs::File::create(folder.path("long.jsonl")).unwrap();
    let calls = Vec::from_iter((0..40).flat_map(|turn| call("bash", "{}", &format!("{turn:09} ").repeat(10_000))))
        .iter()
        .map(Value::to_string)
        .collect::<Vec<_>>()
        .join(",");
    for number in 0..count {
        writeln!(
            file,
            r#"{{"task_id": {}, "messages": [{{"role": "user", "content": "{number}"}}, {calls}]}}"#,
            number / 2
        )
        .unwrap();
    }
    folder.ok(&format!("import long.jsonl --run {run}"));
}

#[test]
#[ignore = "takes a minute"]
fn neither_a_program_nor_a_grouping_holds_every_long_rollout() {
    let folder = Folder::new();
    import_long(&folder, "few", 10);
    import_long(&folder, "many", 50);
    folder.write("one.py", "def reward(rollout):\n    return 1");
    let rescoring = |flags: &str, code| {
        peak(folder.command(&format!("rescore --dry-run {flags}")).env("ROLLBOOK_SQL_MEMORY_MB", "128"), code)
    };
    let few = rescoring("--run few --reward one.py", 0).0;
    let many = rescoring("--run many --reward one.py", 0).0;
    assert!(many < few + 160, "{few} MB, and then {many}");

    folder.write("sum.sql", "select rollout_id, sum(length(content)) as reward from messages group by 1");
    folder.write(
        "all.sql",
        "select rollout_id, string_agg(content, ' ') like '%secret%' as reward from messages group by 1",
    );
    let plain = rescoring("--run many --reward sum.sql", 0).0;
    let (gathering, error) = rescoring("--run many --reward all.sql", 1);
    assert_says(&error, &["ROLLBOOK_SQL_MEMORY_MB"]);
    assert!(gathering < plain + 384, "{plain} MB, and then {gathering}");
}

#[test]
#[ignore = "takes a minute"]
fn a_record_of_ten_million_token_ids_is_imported_in_little_memory() {
    let folder = Folder::new();
    let mut ids = String::from("0");
    let turns = (0..200).map(|turn| {
        ids.extend((0..500).map(|place| format!(",{}", turn * 7 + place)));
        format!(r#"{{"role":"user","content":"more"}},{{"role":"assistant","content":"s","prompt_token_ids":[{ids}],"token_ids":[1,2,3]}}"#)
    });
    folder.write("log.jsonl", format!(r#"{{"messages":[{}]}}"#, Vec::from_iter(turns).join(",")));
    let (megabytes, _) = peak(&folder.command("import log.jsonl --run logs"), 0);
    assert!(megabytes < 620, "{megabytes}");
    assert_eq!(folder.rows("select count(*), max(cardinality(context_ids)) from turns"), json!([[200, 100_001]]));
}

#[test]
fn a_huge_prompt_is_refused_without_being_tokenized() {
    let folder = project();
    folder.edit("tasks.csv", |text| format!("{text}huge,{},stop,train\n", "red light ".repeat(400_000)));
    let (megabytes, error) = peak(&folder.command("prepare p.toml"), 2);
    assert_says(&error, &["the task `huge` opens with far more than"]);
    assert!(megabytes < 500, "{megabytes}");
}
