//! Seeded damage to every kind of file that is parsed here. `ROLLBOOK_TEST_SEEDS` sets how many are tried.

#![allow(clippy::unwrap_used)]

use rollbook_core::{BadInput, Rng};
use rollbook_ingest::{Layout, LogFile, read_records};
use serde_json::{Value, json};

const PIECES: [&[u8]; 14] = [
    b"\"",
    b"\\",
    b"{",
    b"}",
    b"[",
    b"]",
    b",",
    b":",
    b"\n",
    b"\r",
    b"\xff",
    "é".as_bytes(),
    b"NaN",
    b"123456789012345678901234",
];

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("ROLLBOOK_TEST_SEEDS").map_or(300, |count| count.parse().unwrap())
}

fn damaged(text: &str, rng: &mut Rng) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    for _ in 0..=rng.below(3) {
        let start = rng.below(bytes.len());
        let end = bytes.len().min(start + rng.below(3));
        bytes.splice(start..end, PIECES[rng.below(PIECES.len())].repeat(rng.below(2)));
    }
    bytes.truncate(if rng.below(8) == 0 { rng.below(bytes.len()) } else { bytes.len() });
    bytes
}

fn records(answers: [&str; 5]) -> Vec<Value> {
    let record = |(task, answer)| json!({"task_id": task, "messages": [{"role": "user", "content": "a \"[q]\\"}, {"role": "assistant", "content": answer}]});
    answers.into_iter().enumerate().map(record).collect()
}

/// Gives the same records in every layout.
fn layouts(records: &[Value]) -> [String; 5] {
    [
        records.iter().map(|record| format!("{record}\n")).collect(),
        records.iter().map(|record| format!("{record:#}\n")).collect(),
        json!(records).to_string(),
        format!("{:#}", json!(records)),
        format!("{:#}", json!({"simulations": records, "info": {"a": 1}})),
    ]
}

/// Gives the task of each record, and `None` for each bad one.
fn tasks(bytes: &[u8]) -> anyhow::Result<Vec<Option<String>>> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let mut tasks = Vec::new();
    LogFile { path: file.path().into(), is_found: false }.read(&Layout::default(), &mut |entry| {
        tasks.push(entry.ok().map(|record| record.task_id));
        Ok(())
    })?;
    Ok(tasks)
}

#[test]
fn a_bad_value_costs_only_its_own_record() {
    let expected = [None, Some(1), None, Some(3), None].map(|task| task.map(|task: u8| task.to_string()));
    let deep = "[".repeat(200) + &"]".repeat(200);
    for bad in [&b"nan"[..], b"1e999", br#""\ud8""#, b"\"\xff\"", b"[1,,2]", b"'a'", br#""a "b" c""#, deep.as_bytes()] {
        for text in layouts(&records(["BAD", "a", "BAD", "b", "BAD"])) {
            let bytes = Vec::from_iter(text.split("\"BAD\"").map(str::as_bytes)).join(bad);
            assert_eq!(tasks(&bytes).unwrap(), expected, "{}", String::from_utf8_lossy(&bytes));
        }
    }
}

/// Each of these once passed several records off as one bad one.
#[test]
fn a_stray_bracket_or_quote_hides_no_record() {
    let [lines, in_a_row, list, spaced_list, enveloped] = layouts(&records(["a"; 5]));
    for flawed in [
        spaced_list.replacen("\"a\"\n", "\"a\"{\n", 1),
        spaced_list.replacen("\"content\"", "\" \"content\"", 1),
        list.replacen("\":1", "\"\":1", 1),
        list.replacen("\\\"", "\\\n\"", 1),
        list.replacen("{\"task_id\":3", "[{\"task_id\":3", 1),
        in_a_row.replacen("]\\\\", "]\\:\\", 1),
        enveloped.replacen('[', "{[", 1),
    ] {
        match tasks(flawed.as_bytes()) {
            Ok(found) => assert_eq!(found.iter().flatten().count(), 4, "{flawed}"),
            Err(refusal) => assert!(refusal.to_string().contains("not even --skip-bad"), "{refusal}"),
        }
    }
    let found = tasks(lines.replacen("\":1", "\"\":1", 1).as_bytes()).unwrap();
    assert_eq!(Vec::from_iter(found.iter().map(Option::is_some)), [true, false, true, true, true]);
}

#[test]
fn a_damaged_log_is_refused_or_has_every_record_accounted_for() {
    for seed in seeds() {
        let mut rng = Rng::new(seed, "logs");
        for text in layouts(&records(["a"; 5])) {
            let at = rng.below(text.len());
            let one_flaw = [&text.as_bytes()[..at], PIECES[rng.below(PIECES.len())], &text.as_bytes()[at..]].concat();
            match tasks(&one_flaw) {
                // With the way to its list spoiled, nothing in the file is a record.
                Ok(found) if at <= text.find('[').unwrap() && found.iter().all(Option::is_none) => {}
                Ok(found) => {
                    assert!(
                        found.iter().flatten().count() >= 4,
                        "seed {seed}: {found:?} in {:?}",
                        String::from_utf8_lossy(&one_flaw)
                    )
                }
                Err(error) => assert!(error.is::<BadInput>() && error.to_string().contains(", line "), "{error:#}"),
            }
            assert!(tasks(&damaged(&text, &mut rng)).err().is_none_or(|error| error.is::<BadInput>()));
        }
    }
}

#[test]
fn a_damaged_table_is_read_or_refused() {
    let folder = tempfile::tempdir().unwrap();
    let tables = [
        ("t.csv", "Title\nid;prompt\n1;\"a \"\"é\"\"\nb\"\n2;c\n"),
        ("t.jsonl", "{\"id\": 1, \"prompt\": \"é\"}\n{\"id\": [2]}"),
    ];
    for seed in seeds() {
        for (name, text) in tables {
            let path = folder.path().join(name);
            std::fs::write(&path, damaged(text, &mut Rng::new(seed, name))).unwrap();
            assert!(read_records(&path, &["prompt"]).err().is_none_or(|error| error.is::<BadInput>()));
        }
    }
}

#[test]
fn any_values_come_back_from_csv_as_they_were_written() {
    let file = tempfile::Builder::new().suffix(".csv").tempfile().unwrap();
    for seed in seeds() {
        let mut rng = Rng::new(seed, "values");
        let values = Vec::from_iter((0..6).map(|_| {
            format!("a{}z", String::from_iter((0..4).map(|_| ["\"", ",", "\n", "\\", "é", ";", " "][rng.below(7)])))
        }));
        let cells = Vec::from_iter(values.iter().map(|value| format!("\"{}\"", value.replace('"', "\"\""))));
        std::fs::write(&file, format!("x,y\n{}", Vec::from_iter(cells.chunks(2).map(|row| row.join(","))).join("\n")))
            .unwrap();
        let read =
            read_records(file.path(), &["x", "y"]).unwrap().into_iter().flat_map(|(_, record)| record.into_values());
        assert_eq!(Value::from_iter(read), json!(values));
    }
}
