//! New rewards on stored rollouts, and what `rescore` says of them.

use serde_json::{Value, json};

use crate::crossing::Crossing;
use crate::folder::{Folder, assert_says, finish};
use crate::logs::{call, counting, episode, imported, scores};
use crate::support::{assert_close, numbers};

const BY_ANSWER: &str = "select rollout_id, final_text::double as reward from rollouts";

/// Each pair is the file's own score, and the answer, which `new.sql` takes for its score.
fn graded(groups: &[&[(f64, f64)]]) -> Folder {
    let records = groups.iter().enumerate().flat_map(|(task, group)| {
        group.iter().map(move |&(old, new)| {
            let mut record = episode(&task.to_string(), &new.to_string());
            record["reward"] = old.into();
            record
        })
    });
    let folder = imported(records);
    folder.write("new.sql", BY_ANSWER);
    folder
}

fn fields(report: &Value, names: &str) -> Value {
    names.split(' ').map(|name| report[name].clone()).collect()
}

#[test]
fn the_comparison_counts_each_kind_of_change() {
    let flipped = [(1.0, 0.0), (0.0, 1.0)];
    let revived = [(0.0, 0.2), (0.0, 0.4)];
    let killed = [(1.0, 1.0), (0.0, 1.0)];
    let folder = graded(&[&flipped, &revived, &revived, &killed, &[(1.0, 0.9), (0.0, 0.1)], &[(0.0, 0.5)]]);
    let comparison = &folder.rescore("--reward new.sql --against imported --dry-run")["comparison"];
    assert_eq!(fields(comparison, "rollouts raised lowered groups single_groups"), json!([11, 8, 2, 5, 1]));
    assert_eq!(fields(comparison, "sign_flips best_changed revived killed"), json!([2, 1, 2, 1]));
    assert_eq!(comparison["new_agreement"], json!({"same": 1, "tied": 1, "opposite": 1, "paid_failures": 2}));
    assert_eq!(comparison["moved_most"][0]["task_id"], "0");

    let stored = "select (select count(*) from rewards) as a, (select count(*) from advantages) as b";
    assert_eq!(folder.rows(stored), json!([[11, 0]]));
    assert_says(
        &folder.ok("rescore --reward new.sql --against imported").0,
        &["1 groups have one rollout", "Stored 11"],
    );
    assert_says(&folder.ok("rescore --reward new.sql").0, &["already had these scores"]);
    assert_eq!(folder.rows(stored), json!([[22, 11]]));
}

#[test]
fn an_edit_is_compared_with_the_version_before_it_and_a_filter_takes_whole_groups() {
    let folder = graded(&[&[(0.0, 1.0), (0.0, 2.0)], &[(0.0, 3.0), (0.0, 4.0)]]);
    assert_eq!(folder.rescore("--reward new.sql --where line=1")["scores"]["new"], 2);
    assert_eq!(folder.rescore("--reward new.sql")["scores"]["new"], 2);
    folder.write("new.sql", BY_ANSWER.replace("final_text", "$sign * final_text"));
    assert_eq!(folder.rescore("--reward new.sql --param sign=-1 --against new")["comparison"]["sign_flips"], 4);
    assert_eq!(scores(&folder, "new", "reward"), json!([-1.0, -2.0, -3.0, -4.0]));
    assert_says(&folder.fails("rescore --reward new.sql --param sing=1", 2), &["did you mean `sign`?"]);
    assert_says(&folder.fails("rescore --reward new.sql", 2), &["new.sql, line 1", "`sign` has no value"]);
}

#[test]
fn a_missing_score_is_null_and_counted_and_two_rows_are_an_error() {
    let folder = imported(["1", "0", "NaN", "omit"].map(|answer| episode("a", answer)));
    folder.write("gaps.sql", format!("{BY_ANSWER} where final_text <> 'omit'"));
    assert_says(&folder.ok("rescore --reward gaps.sql").0, &["mean 0.500 over 2", "1 omitted, 1 not_finite"]);
    assert_eq!(scores(&folder, "gaps", "reward"), json!([1.0, 0.0, null, null]));
    assert_eq!(folder.rows("select count(advantage), sum(advantage) from advantages"), json!([[2, 0.0]]));

    folder.write("twice.sql", "select rollout_id, 1 as reward from messages");
    assert_says(&folder.fails("rescore --reward twice.sql", 2), &["twice.sql", "more than one row"]);
    assert_eq!(scores(&folder, "twice", "reward"), Value::Null);
}

#[test]
fn the_shipped_rewards_score_these_episodes() {
    let record = |calls: &[(&str, &str)], b: u8| {
        let mut messages = vec![json!({"role": "user", "content": "Pay."})];
        messages.extend(calls.iter().flat_map(|(name, arguments)| call(name, arguments, "done")));
        messages.push(
            json!({"role": "assistant", "content": format!(r#"<final_output>{{"a": 1, "b": {b}}}</final_output>"#)}),
        );
        json!({"task_id": "t", "expected": {"a": 1, "b": 2}, "messages": messages})
    };
    let look = ("look", "{}");
    let pay = ("pay", "{}");
    let folder = imported([record(&[look, look, pay], 2), record(&[pay, ("look", "{")], 2), record(&[], 3)]);
    let tools = r#"--param tools=["look","pay"]"#;
    for (name, flags, expected) in [
        ("strict", "", [1.0, 1.0, 0.0]),
        ("dense", "", [1.0, 1.0, 0.5]),
        ("costs", "--param step_cost=0.1", [0.6, 0.65, -0.1]),
        ("progress", tools, [1.2, 1.1, 0.0]),
        ("tool_order", tools, [1.0, 0.0, 0.0]),
        ("annealed", "", [1.0, 1.0, 0.0]),
    ] {
        folder.rescore(&format!("--reward {name} {flags}"));
        assert_close(&numbers(&scores(&folder, name, "reward")), &expected, [1e-12, 0.0], name);
    }
    assert_eq!(scores(&folder, "progress", "turn_rewards"), json!([[0.1, 0.0, 0.1, 0.0], [0.1, 0.0, 0.0], null]));
}

#[test]
fn sql_functions_take_columns_and_parameters() {
    let folder = counting(1);
    let sql = r#"select json_schema_valid('{"a": 1}', $schema) as a, json_schema_valid('{}', $schema) as b, json_schema_valid('{', $schema) as c,
                 numeric_match(final_text, '0.4', 0.5) as d, last_json('so {"a": 1}.') as e, $quote as f from rollouts"#;
    let mut command = folder.command(r#"sql --format csv --param schema={required=["a"]} --param quote=a';--"#);
    assert_eq!(finish(command.arg(sql), 0).0, "a,b,c,d,e,f\ntrue,false,false,true,\"{\"\"a\"\": 1}\",a';--\n");
}

#[test]
fn a_run_is_rescored_by_step_and_with_another_evaluation_and_needs_no_model() {
    let crossing = Crossing::new();
    crossing.ok("run crossing.toml --steps 2");
    std::fs::remove_dir_all(crossing.path("model")).unwrap();
    crossing.rescore("--reward annealed --param steps=4 --steps 2");
    let weights = "select step, json_get_float(components, 'dense_weight'), count(*) from rollouts join rewards using (rollout_id)
                   where reward_name = 'annealed' and split = 'train' group by 1, 2";
    assert_eq!(crossing.rows(weights), json!([[2, 0.5, 32]]));

    crossing.write("never.sql", "select rollout_id, 0 as reward from rollouts");
    let report = crossing.rescore("--evaluation never.sql --against exact_match");
    assert!(report["comparison"]["lowered"].as_u64() > Some(20) && report["comparison"]["groups"] == 0, "{report}");
    assert_eq!(report["held_out"][0]["successes"], 0);
    assert_eq!(
        crossing.number("select count(*) from advantages join rollouts using (rollout_id) where split <> 'train'"),
        0.0
    );

    // What was only tried replaces neither the run's evaluation nor the reward that it trained on.
    crossing.write("strict.sql", "select rollout_id, 0 as reward from rollouts");
    let trained = crossing.rescore("--reward strict.sql --against strict")["comparison"].take();
    assert_eq!((&trained["evaluation"], &trained["forks"][0]["step"]), (&json!("exact_match"), &json!(0)));
    crossing.write("strict.sql", "select rollout_id, seeded_random(rollout_id) as reward from rollouts");
    assert_eq!(crossing.rescore("--reward strict.sql --against strict")["comparison"]["forks"], json!([]));
    crossing.ok("export --steps 2 -o lines.jsonl");
    let lines = std::fs::read_to_string(crossing.path("lines.jsonl")).unwrap();
    assert!(lines.lines().all(|line| serde_json::from_str::<Value>(line).unwrap()["reward"].is_number()));
}

#[test]
fn json_operators_bind_as_in_postgres_and_their_values_fit_every_format() {
    let mut record = episode("a", "1");
    record["note"] = json!({"by": "me", "n": 2});
    let folder = imported([record, episode("b", "2")]);
    let sql =
        "select metadata->'note'->'n' as n, a.task_id, b.task_id from rollouts a join tasks b on a.task_id = b.task_id
               where metadata->'note'->>'by' = 'me' and $tag = 'x' and metadata->>'other' is null and [1] = [1]";
    let run = |format: &str, sql: &str, code| {
        finish(folder.command(&format!("sql --param tag=x --format {format}")).arg(sql), code)
    };
    assert_eq!(run("json", sql, 0).0.trim(), r#"[{"n":"2","a.task_id":"a","b.task_id":"a"}]"#);
    assert!(run("parquet", sql, 0).0.starts_with("PAR1"));
    assert_says(&run("parquet", "select struct(metadata->'note') from rollouts", 2).1, &["use ->>"]);
    assert_says(
        &folder.fails("rescore --reward tool_order --param tools=look", 2),
        &[r#"tools = "look""#, "a list with"],
    );
}

#[test]
fn going_back_to_an_earlier_version_is_noted_and_an_evaluation_of_the_same_name_counts_apart() {
    let folder = counting(2);
    folder.write("mine.sql", "select rollout_id, $value as reward from rollouts");
    let notes = [1, 2, 1].map(|value| folder.ok(&format!("rescore --reward mine.sql --param value={value}")).1);
    assert_eq!(notes.map(|note| note.contains("current_rewards still shows")), [false, false, true]);
    folder.rescore("--evaluation mine.sql --param value=0");
    let rates = folder.rows("pass_rates");
    let at_one =
        crate::support::items(&rates).iter().filter(|row| row[2] == 1).map(|row| json!([row[3], row[6], row[7]]));
    assert_eq!(Value::from_iter(at_one), json!([[0.0, 1, "evaluation"], [1.0, 1, "training"]]));
    assert_eq!(
        folder.rescore("--reward mine.sql --param value=3 --against mine")["comparison"]["against"]["mean"],
        2.0
    );
}

#[test]
fn a_mix_sees_only_what_it_uses_whatever_else_is_stored() {
    let folder = graded(&[&[(5.0, 1.0), (5.0, 2.0)]]);
    folder.write("other.sql", "select rollout_id, 100 as reward from rollouts");
    folder.rescore("--reward other.sql");
    folder.write(
        "mix.sql",
        "-- rollbook: uses = ['new.sql']\nselect rollout_id, sum(reward) as reward from rewards group by 1",
    );
    folder.rescore("--reward mix.sql");
    assert_eq!(scores(&folder, "mix", "reward"), json!([1.0, 2.0]));

    folder.write(
        "named.sql",
        "select rollout_id, sum(reward) as reward from rewards where reward_name in ('imported', 'other') group by 1",
    );
    folder.rescore("--reward named.sql");
    assert_eq!(scores(&folder, "named", "reward"), json!([105.0, 105.0]));
}
