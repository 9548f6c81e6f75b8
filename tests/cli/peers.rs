//! Other programs read what rollbook writes.

use std::path::PathBuf;

use rollbook_core::Rng;
use rollbook_store::Table;
use serde_json::{Value, json};

use crate::crossing::Crossing;
use crate::folder::STORE;
use crate::logs::{episode, imported};
use crate::support::{ask_peer, assert_close, ids, items, numbers, repository};

/// Python gives a policy's stored log-probabilities under each of `folders`, and others under the base model.
fn check_logprobs(crossing: &Crossing, policy: &str, folders: &[PathBuf]) {
    let episodes = crossing.rows(&format!(
        "select array_agg(context_ids order by turn), array_agg(sampled_ids order by turn), array_agg(logprobs order by turn)
         from turns where policy_version = '{policy}' group by rollout_id"
    ));
    let mut sequences = Vec::new();
    let mut sampled = Vec::new();
    let mut stored = Vec::new();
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

    let all = [folders, &[crossing.path("model")]].concat();
    let answer = ask_peer("peft_logprobs.py", &json!({"folders": all, "sequences": sequences}));
    let under =
        |model: usize| Vec::from_iter(sampled.iter().map(|&(row, at)| answer[model][row][at].as_f64().unwrap()));
    for (model, folder) in folders.iter().enumerate() {
        assert_close(&under(model), &stored, [1e-4, 0.0], &folder.display().to_string());
    }
    assert!(under(folders.len()).iter().zip(&stored).any(|(base, stored)| (base - stored).abs() > 0.1));
}

#[test]
#[ignore = "needs Python with transformers and PEFT"]
fn peft_and_transformers_load_a_trained_policy_and_give_the_stored_logprobs() {
    let crossing = Crossing::warmed_up();
    crossing.stages("rollout score advantage train rollout", "");
    crossing.ok("export --policy crossing@1 -o adapter");
    crossing.ok("export --policy crossing@1 --merged -o merged");
    let in_store = crossing.local_store(STORE).join("policies/crossing/rl-0001");
    check_logprobs(&crossing, "crossing/rl-0001", &[in_store, crossing.path("adapter"), crossing.path("merged")]);
}

#[test]
#[ignore = "needs Python with transformers"]
fn transformers_splits_text_for_an_exported_adapter_as_training_did() {
    let crossing = Crossing::quick();
    // The class has rules of its own, and so passes over this one.
    crossing.edit("model/tokenizer.json", |text| text.replacen('{', r#"{"normalizer": {"type": "NFKC"},"#, 1));
    let settings = r#"{"eos_token": "<|endoftext|>", "tokenizer_class": "GPT2Tokenizer"}"#;
    crossing.write("model/tokenizer_config.json", settings);
    crossing.stages("prepare sft", "");
    crossing.ok("export --policy crossing@sft -o adapter");
    let is_split_alike = || {
        let question = json!({"folder": crossing.path("adapter"), "text": "x² is red."});
        let ids = ask_peer("auto_tokenizer.py", &question);
        ids["chosen"] == ids["plain"]
    };
    assert!(is_split_alike());

    crossing.write("adapter/tokenizer_config.json", settings);
    assert!(!is_split_alike());
}

#[test]
#[ignore = "needs Python with transformers and PEFT"]
fn a_run_starts_from_an_adapter_that_peft_made() {
    let crossing = Crossing::new();
    ask_peer("peft_adapter.py", &json!({"model": crossing.path("model"), "adapter": crossing.path("theirs")}));
    crossing.edit("crossing.toml", |text| text.replace("demonstrations = ", "# "));
    crossing.write("long.sql", "select rollout_id, sum(sampled_ids[1]) as reward from turns group by 1");
    crossing.stages("prepare rollout score advantage train", "--from theirs --set score.reward=long.sql");
    check_logprobs(&crossing, "crossing/base", &[crossing.path("theirs")]);
    assert!(crossing.number("select value from metrics where name = 'training/mismatch/max'") < 1e-3);
}

#[test]
#[ignore = "needs Python with DuckDB"]
fn duckdb_reads_every_table_by_glob() {
    let crossing = Crossing::new();
    crossing.write_lines("logs.jsonl", [episode("100", "stop")]);
    crossing.write("turns.py", "def reward(rollout):\n    return [0.5] * rollout['turn_count']");
    crossing.ok("import logs.jsonl --run logs");
    crossing.ok("rescore --reward turns.py");
    crossing.edit("tasks.csv", |text| text.replace("expected", "answer"));
    crossing.ok("run crossing.toml --set rollout.top_p=0.99 --set tasks.expected=answer");
    let mut queries = Vec::new();
    let mut expected = Vec::new();
    // A table with no rows has no file to match.
    for Table { name, key, .. } in Table::all()
        .unwrap()
        .iter()
        .filter(|table| !["corrections", "findings", "marks", "promotions", "routes"].contains(&table.name))
    {
        let glob = crossing.local_store(STORE).join(format!("tables/{name}/**/*.parquet"));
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

#[test]
#[ignore = "needs Python with DuckDB"]
fn duckdb_counts_what_rescore_does_for_a_lenient_parser_against_the_strict_one() {
    let mut rng = Rng::new(0, "answers");
    let records = (0..600).map(|index| {
        let order = (index / 3).to_string();
        let id = [&*order, "0"][rng.below(2)];
        let action = ["deny", "Deny", "refund"][rng.below(3)];
        let answer = json!({"order_id": id, "action": action});
        let texts =
            [format!("<final_output>{answer}</final_output>"), format!("So: {answer}"), "I give up.".to_owned()];
        let mut record = episode(&order, &texts[rng.below(5).saturating_sub(2)]);
        record["expected"] = json!({"order_id": order, "action": "deny"});
        record
    });
    let folder = imported(records);
    folder.write("lenient.sql", std::fs::read(repository().join("pipelines/refund-desk-lenient.sql")).unwrap());
    let ours = folder.rescore("--reward lenient.sql --against strict")["comparison"].take();
    let theirs = ask_peer("duckdb_rescore.py", &json!({"store": folder.local_store(STORE), "run": "logs"}));
    for name in ["rollouts", "raised", "lowered", "groups", "sign_flips", "best_changed", "revived", "killed"] {
        assert_eq!(ours[name], theirs[name], "{name}");
    }
    assert!(["sign_flips", "revived", "killed"].iter().all(|name| ours[name] != 0), "{ours}");
}
