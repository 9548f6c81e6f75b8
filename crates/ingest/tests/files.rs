//! Task files and demonstrations, clean and as people save them.

#![allow(clippy::unwrap_used)]

use anyhow::Result;
use polars::prelude::*;
use rollbook_core::{BadInput, Role, Split};
use rollbook_ingest::{PreparedTask, read_demonstrations, read_tasks};
use serde_json::{Value, json};

const CLEAN: &str =
    "task_id,prompt,expected,split\n007,\"Café, please\",01,train\n8,\"Two\nlines\",no,val\n9,Third,yes,test\n";

fn read(name: &str, bytes: impl AsRef<[u8]>, mut settings: Value, seed: u64) -> Result<Vec<PreparedTask>> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), bytes).unwrap();
    settings["path"] = json!(folder.path().join(name));
    read_tasks(&serde_json::from_value(settings).unwrap(), None, seed)
}

fn essentials(name: &str, bytes: impl AsRef<[u8]>) -> Value {
    read(name, bytes, json!({}), 0)
        .unwrap()
        .iter()
        .map(|task| json!([task.task_id, task.prompt, task.expected, task.split]))
        .collect()
}

fn refusal(name: &str, bytes: impl AsRef<[u8]>, settings: Value) -> String {
    let error = read(name, bytes, settings, 0).unwrap_err();
    assert!(error.is::<BadInput>(), "{error:#}");
    format!("{error:#}")
}

#[test]
fn every_format_and_way_of_saving_gives_the_same_tasks() {
    let expected = json!([
        ["007", "Café, please", "01", "train"],
        ["8", "Two\nlines", "no", "val"],
        ["9", "Third", "yes", "test"]
    ]);
    let records = expected
        .as_array()
        .unwrap()
        .iter()
        .map(|row| json!({"task_id": row[0], "prompt": row[1], "expected": row[2], "split": row[3]}));
    let records: Vec<_> = records.collect();
    let jsonl: String = records.iter().map(|record| format!("{record}\n")).collect();
    let separated = |separator| CLEAN.replace(", ", "§").replace(',', separator).replace('§', ", ");
    let mut parquet = Vec::new();
    ParquetWriter::new(&mut parquet)
        .finish(&mut JsonReader::new(std::io::Cursor::new(json!(records).to_string())).finish().unwrap())
        .unwrap();
    assert_eq!(essentials("t.parquet", parquet), expected);
    for (name, text) in [
        ("t.csv", CLEAN.to_owned()),
        ("t.CSV", format!("\u{feff}{}", CLEAN.replace('\n', "\r\n"))),
        ("t.csv", separated(";")),
        ("t.tsv", separated("\t")),
        ("t.csv", format!("Tasks, as of May\n\n{}\n,,,\n", CLEAN.replace("train\n", "train\n\n"))),
        (
            "t.csv",
            CLEAN
                .replace("task_id,prompt,expected,split", "Task ID, Prompt ,EXPECTED,Split")
                .replace(",val", ",Validation"),
        ),
        (
            "t.csv",
            CLEAN
                .replace("task_id", "\"Last, first\",task_id")
                .replace("\n007", "\nx,007")
                .replace("\n8", "\nx,8")
                .replace("\n9", "\nx,9"),
        ),
        ("t.json", serde_json::to_string_pretty(&records).unwrap()),
        ("t.jsonl", jsonl.clone()),
        ("t.jsonl", format!("\u{feff}{}", jsonl.replace("}\n", "}\r\n\r\n"))),
    ] {
        assert_eq!(essentials(name, &text), expected, "{text}");
    }
}

#[test]
fn one_tasks_answer_never_takes_the_shape_of_anothers() {
    let answers = [json!({"a": 1}), json!({"b": [2.5]}), json!({"a": "one"})];
    let lines = answers
        .iter()
        .zip(["train", "val", "test"])
        .map(|(answer, split)| json!({"prompt": split, "split": split, "expected": answer}).to_string());
    let tasks = read("t.jsonl", lines.collect::<String>(), json!({}), 0).unwrap();
    assert!(tasks.iter().flat_map(|task| &task.expected).eq(&answers));
}

#[test]
fn parquet_gives_each_answer_its_own_fields_and_passes_over_binary_columns() {
    let rows = json!([
        {"ID": 1, "prompt": "a", "split": "train", "expected": {"a": 1}},
        {"ID": 2, "prompt": "b", "split": "val", "expected": {"b": 2}},
        {"ID": 3, "prompt": "c", "split": "test", "expected": {"a": 3}},
    ]);
    let mut frame = JsonReader::new(std::io::Cursor::new(rows.to_string())).finish().unwrap();
    frame.with_column(Column::new("image".into(), [&b"\xff"[..]; 3])).unwrap();
    let mut bytes = Vec::new();
    ParquetWriter::new(&mut bytes).finish(&mut frame).unwrap();
    let task = read("t.parquet", &bytes, json!({"prompt": "{{ prompt }}{{ ID }}"}), 0).unwrap().remove(1);
    assert_eq!(json!([task.task_id, task.prompt, task.expected]), json!(["2", "b2", {"b": 2}]));
    assert!(refusal("t.parquet", &bytes, json!({"prompt": "{{ image }}"})).contains("the column `image` holds"));
}

#[test]
fn bad_files_are_refused_by_file_place_and_cause() {
    for (name, text, cause) in [
        (
            "t.csv",
            CLEAN.replace("prompt", "promt"),
            "t.csv: line 1: there is no column `prompt` among: task_id, promt, expected, split; did you mean `promt`?",
        ),
        ("t.csv", CLEAN.replace("Third", "Third, unquoted"), "t.csv: line 5 has more values"),
        ("t.csv", CLEAN.replace("Third", "\"Third"), "line 5: a quote is not closed"),
        ("t.csv", CLEAN.replace("Third", r#""Reply "yes" or "no"""#), "line 5: a quoted value goes on"),
        ("t.csv", CLEAN.replace("Third", r#""Say \"hi\" now""#), "line 5: a quoted value goes on"),
        ("t.csv", CLEAN.replace("Third", r#""Hi" she said"#), "line 5: a quoted value goes on"),
        ("t.csv", CLEAN.replace(",test", ",test,,3"), "line 5 has more values"),
        (
            "t.jsonl",
            r#"{"id": 1.2e19, "prompt": "a", "expected": 1}"#.into(),
            "line 1: the id 1.2e+19 has been saved as a float",
        ),
        (
            "t.csv",
            CLEAN.replace(",yes", ",").replace("train\n", "train\n\n"),
            "t.csv, line 6: the expected answer `expected` is empty",
        ),
        ("t.csv", CLEAN.replace("Third", ""), "t.csv, line 5: `prompt` is empty"),
        ("t.csv", CLEAN.replace(",test", ",holdout"), "t.csv, line 5: the split `holdout`"),
        ("t.csv", CLEAN.replace("\n9,", "\n8,"), "the same id, `8`"),
        ("t.csv", CLEAN.replace("Third", "two  LINES"), "line 5: this test task overlaps the val task at"),
        ("t.csv", format!("{CLEAN}Exported in May\n"), "t.csv: line 6 has one value"),
        ("t.csv", format!("{CLEAN}Total,,3,\n"), "t.csv: line 6 looks like a row of totals"),
        ("t.csv", "task_id,prompt,expected\n".into(), "t.csv: it has no rows"),
        ("t.jsonl", "{\"prompt\": \"a\", \"expected\": 1}\n\n{\"prompt\": \n".into(), "t.jsonl: the record on line 3"),
        (
            "t.jsonl",
            "{\"prompt\": [{\"role\": \"user\"}], \"expected\": 1}".into(),
            "t.jsonl, line 1: `prompt`: message 1: it has no `content`",
        ),
        ("t.json", "[".repeat(9999), "t.json"),
        ("t.parquet", CLEAN.into(), "t.parquet"),
        ("t.xlsx", CLEAN.into(), "must end in .csv"),
    ] {
        let error = refusal(name, text, json!({}));
        assert!(error.contains(cause), "{error}");
    }
    assert!(refusal("t.csv", b"prompt,expected\nCaf\xe9,1\n", json!({})).contains("t.csv: line 2 is not UTF-8"));
}

#[test]
fn the_expected_answer_cannot_reach_the_prompt() {
    for prompt in ["{{ expected }}", "{% if Expected %}x{% endif %}"] {
        assert!(refusal("t.csv", CLEAN, json!({"prompt": prompt})).contains("holds the expected answer"));
    }
    let task =
        read("t.csv", CLEAN, json!({"expected": ["expected"], "prompt": "Say {{ task_id }}"}), 0).unwrap().remove(0);
    assert_eq!(
        (task.prompt.as_str(), task.expected, task.input.contains_key("expected")),
        ("Say 007", Some(json!({"expected": "01"})), false)
    );
}

#[test]
fn splits_follow_the_seed_and_the_content_alone() {
    let splits = |count: usize, seed| -> Vec<Split> {
        let rows: String = (0..count).map(|row| format!("{row},Task {},1\n", row / 2)).collect();
        let tasks = read("t.csv", format!("id,prompt,expected\n{rows}"), json!({"test_share": 0.2}), seed).unwrap();
        tasks.iter().map(|task| task.split).collect()
    };
    let all = splits(2000, 1);
    let count = |split| all.iter().filter(|&&own| own == split).count();
    assert!((150..250).contains(&count(Split::Val)) && (330..470).contains(&count(Split::Test)));
    assert!(all.chunks(2).all(|copies| copies[0] == copies[1]));
    assert_eq!(splits(500, 1), all[..500]);
    assert_ne!(splits(500, 2), all[..500]);
}

#[test]
fn a_held_out_split_is_never_empty_and_never_overlaps_another_file() {
    let only_training = CLEAN.replace(",val", ",train");
    assert!(
        refusal("t.csv", &only_training, json!({"val_share": 0.0}))
            .contains("none of the 3 tasks falls in the val split")
    );
    let val = tempfile::Builder::new().suffix(".jsonl").tempfile().unwrap();
    for (task, cause) in [
        (r#"{"id": "007", "prompt": "New", "expected": 1}"#, "same id"),
        (r#"{"prompt": "café, please", "expected": 1}"#, "same prompt"),
    ] {
        std::fs::write(&val, task).unwrap();
        assert!(refusal("t.csv", &only_training, json!({"val_path": val.path()})).contains(cause));
    }
}

#[test]
fn demonstrations_pair_results_with_calls_and_name_their_faults() {
    let file = tempfile::Builder::new().suffix(".jsonl").tempfile().unwrap();
    let read = |messages: Value| {
        std::fs::write(&file, json!({"messages": messages}).to_string()).unwrap();
        read_demonstrations(file.path())
    };
    let user = json!({"role": "User", "content": [{"type": "text", "text": "hello"}]});
    let calls = json!({"role": "assistant", "content": null, "tool_calls": [
        {"id": "a", "function": {"name": "f", "arguments": "{\"x\": 1}"}}, {"id": "b", "function": {"name": "g", "arguments": {}}},
    ]});
    let result = |id| json!({"role": "tool", "tool_call_id": id, "content": id});

    let episode = read(json!([user, calls, result("b"), result("a"), {"role": "assistant", "content": "go"}]))
        .unwrap()
        .remove(0)
        .episode;
    let seen = episode.to_imitate(Some("Be brief."));
    assert_eq!((seen[0].role, episode.final_text()), (Role::System, Some("go")));
    assert_eq!(
        episode.calls.iter().map(|call| json!([call.arguments, call.result])).collect::<Value>(),
        json!([["{\"x\":1}", "a"], ["{}", "b"]])
    );
    // Templates drop the ids, so the results must stand in the order of their calls.
    assert_eq!([&seen[3].content, &seen[4].content], ["a", "b"]);

    for (messages, cause) in [
        (json!([user]), "line 1: the conversation has no assistant message"),
        (json!([user, calls, result("c")]), "line 1: message 3 is a tool result that answers no call"),
        (json!([user, {"role": "robot"}]), "line 1: message 2: the role `robot` is not"),
    ] {
        let error = format!("{:#}", read(messages).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn quotes_within_a_value_and_numbers_too_long_for_a_float_are_read_as_written() {
    let quoted = CLEAN.replace("Third", r#"A 5" nail"#).replace(",yes,", r#","Say ""hi""" ,"#);
    assert_eq!(essentials("t.csv", quoted)[2], json!(["9", r#"A 5" nail"#, r#"Say "hi""#, "test"]));
    let long = |last| format!("1234567890123456789012{last}");
    let lines = ["train", "val", "test"].iter().enumerate().map(|(last, split)| {
        format!(r#"{{"id": {0}, "prompt": "{split}", "expected": {0}, "split": "{split}"}}"#, long(last))
    });
    assert_eq!(essentials("t.jsonl", String::from_iter(lines))[1], json!([long(1), "val", long(1), "val"]));
}

#[test]
fn a_date_beyond_any_calendar_is_passed_over_unless_it_is_used() {
    let rows = json!(["train", "val", "test"].map(|split| json!({"prompt": split, "split": split, "expected": 1})));
    let mut frame = JsonReader::new(std::io::Cursor::new(rows.to_string())).finish().unwrap();
    let micros = DataType::Datetime(TimeUnit::Microseconds, None);
    frame.with_column(Column::new("day".into(), [2_932_896, 0, -719_162]).cast(&DataType::Date).unwrap()).unwrap();
    frame.with_column(Column::new("until".into(), [0, i32::MAX, 0]).cast(&DataType::Date).unwrap()).unwrap();
    frame.with_column(Column::new("at".into(), [0, 0, i64::MAX]).cast(&micros).unwrap()).unwrap();
    // This is what Polars makes of the year 9999 in INT96.
    let nanos = DataType::Datetime(TimeUnit::Nanoseconds, None);
    frame.with_column(Column::new("spark".into(), [0, i64::MAX, 0]).cast(&nanos).unwrap()).unwrap();
    let mut bytes = Vec::new();
    ParquetWriter::new(&mut bytes).finish(&mut frame).unwrap();
    let tasks = read("t.parquet", &bytes, json!({"prompt": "{{ day }}"}), 0).unwrap();
    assert_eq!(Vec::from_iter(tasks.iter().map(|task| &task.prompt)), ["9999-12-31", "1970-01-01", "0001-01-01"]);
    assert!(refusal("t.parquet", &bytes, json!({"prompt": "{{ spark }}"})).contains("row 2: the column `spark`"));
    assert!(
        refusal("t.parquet", &bytes, json!({"prompt": "{{ at }}"})).contains("row 3: the column `at` holds a date")
    );
}
