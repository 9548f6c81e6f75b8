//! Public logs of other tools give the counts that were computed from them independently.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::folder::{Folder, STORE};
use crate::support::{assert_close, items, read_json, repository};

const BASHKIT: &str = "--records-at results --messages-at trace.messages --task-id-at task.id --reward-at score.score --max-reward-at score.max_score";

fn traces() -> PathBuf {
    std::env::var_os("ROLLBOOK_TRACES").map_or_else(|| repository().join("../shared/data/traces"), PathBuf::from)
}

/// Each file, imported as the run `logs` of a store of its own, with what is expected of it.
fn each_file(check: impl Fn(&Folder, &str, &Value)) {
    let mut count = 0;
    for kind in traces().read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let expected =
            if kind.join("expected.json").exists() { read_json(kind.join("expected.json")) } else { json!({}) };
        for (name, expected) in expected.as_object().unwrap() {
            let folder = Folder::new();
            let flags = if name.starts_with("bashkit") { BASHKIT } else { "" };
            folder.write(name, std::fs::read(kind.join(name)).unwrap());
            folder.ok(&format!("import {name} --run logs {flags}"));
            check(&folder, name, expected);
            count += 1;
        }
    }
    assert!(count > 0);
}

fn counted(folder: &Folder, column: &str, table: &str) -> BTreeMap<String, u64> {
    let rows = folder.rows(&format!("select {column}, count(*) from {table} group by 1"));
    items(&rows).iter().map(|row| (row[0].as_str().unwrap().to_owned(), row[1].as_u64().unwrap())).collect()
}

/// Counts by a file's own names, under the roles that `docs/import.md` maps them to.
fn mapped(counts: &Value) -> BTreeMap<String, u64> {
    let ours = |name: &str| name.replace("tool_result", "tool").replace("agent", "assistant");
    counts.as_object().unwrap().iter().map(|(name, count)| (ours(name), count.as_u64().unwrap())).collect()
}

#[test]
#[ignore = "needs the public traces"]
fn every_public_trace_gives_its_expected_counts() {
    each_file(|folder, name, whole| {
        let expected = whole.get("last_row_per_env_index").unwrap_or(whole);
        let totals = "select (select count(*) from rollouts) as a, (select count(*) from tool_calls) as b, (select count(reward) from rewards) as c";
        assert_eq!(
            folder.rows(totals)[0],
            json!([expected["trajectories"], expected["tool_calls"], whole["rewarded"]]),
            "{name}"
        );
        let mut roles = mapped(&expected["messages_by_role"]);
        // ATIF keeps results inside the agent's steps.
        roles.extend(
            expected["tool_results"].as_u64().filter(|&count| count > 0).map(|count| ("tool".to_owned(), count)),
        );
        assert_eq!(counted(folder, "role", "messages"), roles, "{name}");
        if let Some(names) = expected.get("tool_calls_by_name") {
            assert_eq!(json!(counted(folder, "name", "tool_calls")), *names, "{name}");
            assert_eq!(counted(folder, "caller", "tool_calls"), mapped(&expected["tool_calls_by_role"]), "{name}");
        }

        let close = |key: &str, sql: &str, tolerance: f64| {
            if let Some(value) = expected.pointer(key).and_then(Value::as_f64) {
                assert_close(&[folder.number(sql)], &[value], [tolerance, 0.0], &format!("{name}{key}"));
            }
        };
        close("/mean_reward", "select avg(reward) from rewards", 1e-6);
        close("/tasks", "select count(distinct task_id) from rollouts", 0.0);
        let rates = std::fs::read_to_string(repository().join("sql/metrics/pass_rates.sql")).unwrap();
        close("/zero_variance_groups", &format!("select max(dead_groups) from ({rates})"), 0.0);
        for (k, (key, column)) in (1..=4).flat_map(|k| [(k, ("pass^k", "pass_power_k")), (k, ("pass@k", "pass_at_k"))])
        {
            close(&format!("/{key}/{k}"), &format!("select {column} from ({rates}) where k = {k}"), 5.1e-4);
        }
        if expected.get("sum_abs_sample_std_advantage").is_some() {
            folder.rescore("--reward imported");
            // Ours has 1e-6 in its denominator.
            close("/sum_abs_sample_std_advantage", "select sum(abs(advantage)) from advantages", 2e-3);
        }
    });
}

#[test]
#[ignore = "needs the public traces"]
fn export_and_then_import_loses_no_message_or_call() {
    each_file(|folder, name, _| {
        folder.ok("export -o exported.jsonl");
        folder.ok(&format!("import exported.jsonl --run logs --store {}", folder.store("again")));
        for (table, columns) in [
            ("messages", "message_index, turn, role, content, reasoning"),
            ("tool_calls", "message_index, turn, call_index, caller, name, arguments, result, result_index, status"),
            ("rewards", "reward, stop_reason, final_text"),
        ] {
            let rows = |store, id: &str| {
                let from = format!("{table} join rollouts using (rollout_id)");
                folder.rows_in(
                    store,
                    &format!("select {id} as id, task_id, {columns} from {from} order by id, {columns}"),
                )
            };
            let again = rows("again", "json_get_str(rollouts.metadata, 'rollout_id')");
            assert!(rows(STORE, "rollouts.rollout_id") == again, "{table} of {name}");
        }
    });
}

/// Each `console` block of the walk-through is a command and its output, and each `sql` block names its file.
#[test]
#[ignore = "needs the public traces"]
fn the_walk_through_shows_real_output_and_the_published_pass_rates() {
    let folder = Folder::new();
    let name = "gpt-4o-airline.json";
    folder.write(name, std::fs::read(traces().join("tau-bench").join(name)).unwrap());
    let manual = std::fs::read_to_string(repository().join("docs/rescore.md")).unwrap();
    let mut commands = 0;
    for (language, block) in manual.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n')) {
        let (first, rest) = block.split_once('\n').unwrap();
        if language == "sql" {
            folder.write(first.trim_start_matches("-- ").split(':').next().unwrap(), block);
        } else if language == "console" {
            assert_eq!(folder.ok(first.trim_start_matches("$ rollbook ")).0, rest, "{first}");
            commands += 1;
        }
    }
    assert!(commands >= 3);
    let rates = folder.rows("pass_rates");
    let published = items(&rates).iter().filter(|row| row[1] == "imported").map(|row| json!([row[3], row[5], row[6]]));
    assert_eq!(published.collect::<Vec<_>>(), [0.42, 0.273, 0.22, 0.2].map(|rate| json!([rate, 24, 50])));
}
