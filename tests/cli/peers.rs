//! Other programs read what rollbook writes.

use rollbook_store::Table;
use serde_json::{Value, json};

use crate::crossing::Crossing;
use crate::support::{ask_peer, assert_close, ids, items, numbers};

#[test]
#[ignore = "needs Python with transformers and PEFT"]
fn peft_loads_a_trained_adapter_and_gives_the_stored_logprobs() {
    let crossing = Crossing::warmed_up();
    crossing.stages("rollout score advantage train rollout", "");
    let episodes = crossing.rows(
        "select array_agg(context_ids order by turn), array_agg(sampled_ids order by turn), array_agg(logprobs order by turn)
         from turns where policy_version = 'crossing/rl-0001' group by rollout_id",
    );
    let (mut sequences, mut sampled, mut stored) = (Vec::new(), Vec::new(), Vec::new());
    for (index, episode) in items(&episodes).iter().enumerate() {
        let mut sequence = Vec::new();
        for (context, turn) in items(&episode[0]).iter().zip(items(&episode[1])) {
            sequence.extend(ids(context));
            sampled.extend((0..items(turn).len()).map(|offset| (index, sequence.len() + offset - 1)));
            sequence.extend(ids(turn));
        }
        sequences.push(sequence);
        stored.extend(numbers(&episode[2]));
    }
    assert_eq!(sequences.len(), 32);

    let answer = ask_peer(
        "peft_logprobs.py",
        &json!({"adapter": crossing.path("rollbook-store/policies/crossing/rl-0001"), "sequences": sequences}),
    );
    let [adapted, base] = ["adapted", "base"]
        .map(|key| sampled.iter().map(|&(row, column)| answer[key][row][column].as_f64().unwrap()).collect::<Vec<_>>());
    assert_close(&adapted, &stored, [1e-4, 0.0], "PEFT's logprobs");
    assert!(base.iter().zip(&stored).any(|(base, stored)| (base - stored).abs() > 1.0));
}

#[test]
#[ignore = "needs Python with DuckDB"]
fn duckdb_reads_every_table_by_glob() {
    let crossing = Crossing::new();
    crossing.ok("run crossing.toml --set rollout.top_p=0.99");
    let (mut queries, mut expected) = (Vec::new(), Vec::new());
    // A table with no rows has no file to match.
    for Table { name, key, .. } in Table::all().unwrap().into_iter().filter(|table| table.name != "findings") {
        let glob = crossing.path(&format!("rollbook-store/tables/{name}/**/*.parquet"));
        queries.push(format!("select * from '{}' order by {}", glob.display(), key.join(", ")));
        expected.push(crossing.rows(&format!("select * from {name} order by {}", key.join(", "))));
    }
    // DuckDB widens an f32, where we print its shortest spelling.
    fn narrowed(value: &Value) -> Value {
        match value {
            Value::Array(list) => list.iter().map(narrowed).collect(),
            Value::Number(number) if number.is_f64() => json!(number.as_f64().unwrap() as f32),
            other => other.clone(),
        }
    }
    let answers = ask_peer("duckdb_query.py", &json!(queries));
    for ((query, got), expected) in queries.iter().zip(items(&answers)).zip(&expected) {
        assert!(!items(expected).is_empty() && narrowed(got) == narrowed(expected), "{query}");
    }
}
