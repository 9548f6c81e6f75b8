//! Logs as people save them, and as they break.

use std::io::Write;

use serde_json::{Value, json};

use crate::folder::{Folder, assert_says};
use crate::logs::{call, episode, imported};
use crate::support::repository;

const CALLS: &str = "select name, arguments, result, status from tool_calls order by turn, call_index";

#[test]
fn every_way_of_saving_a_log_gives_the_same_rollouts_and_adds_them_once() {
    let records = [episode("007", "é"), episode("007", "é"), episode("8", "x")];
    let folder = imported(records.clone());
    assert_eq!(
        folder.rows("select task_id, count(*) from rollouts group by 1 order by 1"),
        json!([["007", 2], ["8", 1]])
    );

    let plain = folder.read("logs.jsonl");
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(plain.as_bytes()).unwrap();
    folder.write("saved/a.jsonl.gz", gzip.finish().unwrap());
    folder.write("saved/b.jsonl", format!("\u{feff}\r\n{}", plain.replace('\n', "\r\n \r\n")));
    folder.write("saved/deep/c.json", format!("{:#}", json!(records)));
    folder.write("saved/d.JSON", records.map(|record| format!("{record:#}")).join("\n"));
    folder.write("saved/config.json", r#"{"seed": 1}"#);
    for (paths, known) in [("saved", 12), ("saved/*.jsonl*", 6), ("logs.jsonl ./logs.jsonl", 3)] {
        assert_says(&folder.ok(&format!("import {paths} --run logs")).0, &[&format!("{known} records were already")]);
    }
    assert_eq!(folder.number("select count(*) from rollouts"), 3.0);

    folder.edit("logs.jsonl", |text| format!("{text}{}", episode("8", "y")));
    assert_says(&folder.ok("import logs.jsonl --run logs").0, &["Imported 1 rollouts"]);
}

#[test]
fn a_bad_record_is_named_by_file_and_line_and_commits_nothing_unless_it_is_skipped() {
    let folder = Folder::new();
    for (bad, cause) in [
        (r#"{"messages": [{"role": "user", "content": "cut"#, "it is not JSON"),
        (r#"{"messages": [{"role": "wizard"}]}"#, "message 1: the role `wizard`"),
        (r#"{"messages": []}"#, "no messages"),
        (r#"{"messages": [{"role": "user"}], "reward": "high"}"#, "\"high\" is not a number"),
        (r#"{"messages": [{"role": "user"}], "a": NaN, "b": nan}"#, "at column 50"),
        (r#"{"run": {"chat": [{"role": "user"}]}}"#, "--messages-at run.chat"),
        (&("[".repeat(100_000) + &"]".repeat(100_000)), "recursion limit"),
    ] {
        folder.write("bad.jsonl", format!("{}\n\n{bad}\n{}\n", episode("a", "1"), episode("a", "2")));
        assert_says(&folder.fails("import bad.jsonl --run logs", 2), &["bad.jsonl, line 3", cause, "--skip-bad"]);
    }
    assert_eq!(folder.number("select count(*) from rollouts"), 0.0);
    assert_says(&folder.ok("import bad.jsonl --run logs --skip-bad").1, &["skipped bad.jsonl, line 3"]);
    assert_eq!(folder.rows("select rollout_count, bad_count from imports"), json!([[2, 1]]));
}

#[test]
fn one_conversation_reads_the_same_from_openai_anthropic_and_bedrock() {
    let uses = |write: fn(&str, u8) -> Value| vec![write("a", 1), write("b", 2)];
    let openai = json!([
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": null, "tool_calls": uses(|id, n| json!({"id": id, "function": {"name": "add", "arguments": format!("{{\"n\": {n}}}")}}))},
        {"role": "tool", "tool_call_id": "b", "content": "two", "is_error": true},
        {"role": "tool", "tool_call_id": "a", "content": "one"},
        {"role": "assistant", "content": "3"},
    ]);
    let anthropic = json!([
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": uses(|id, n| json!({"type": "tool_use", "id": id, "name": "add", "input": {"n": n}}))},
        {"role": "user", "content": [
            {"type": "tool_result", "tool_use_id": "b", "content": "two", "is_error": true},
            {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "one"}]},
        ]},
        {"role": "assistant", "content": [{"type": "text", "text": "3"}]},
    ]);
    let bedrock = json!([
        {"role": "user", "content": [{"text": "Add."}]},
        {"role": "assistant", "content": uses(|id, n| json!({"toolUse": {"toolUseId": id, "name": "add", "input": {"n": n}}}))},
        {"role": "user", "content": [
            {"toolResult": {"toolUseId": "b", "content": [{"text": "two"}], "status": "error"}},
            {"toolResult": {"toolUseId": "a", "content": [{"text": "one"}]}},
        ]},
        {"role": "assistant", "content": [{"text": "3"}]},
    ]);
    for (format, messages) in [("openai", openai), ("anthropic", anthropic), ("bedrock", bedrock)] {
        let folder = imported([json!({"system": "Be brief.", "messages": messages})]);
        assert_eq!(
            folder.rows(CALLS),
            json!([["add", r#"{"n":1}"#, "one", "ok"], ["add", r#"{"n":2}"#, "two", "error"]])
        );
        let whole = "select array_agg(role order by message_index), min(final_text), min(format) from messages, rollouts, imports";
        assert_eq!(
            folder.rows(whole),
            json!([[["system", "user", "assistant", "tool", "tool", "assistant"], "3", format]])
        );
    }
}

#[test]
fn a_reused_id_pairs_each_result_with_its_own_call() {
    let messages = [call("a", "{}", "first"), call("b", "{oops", "second"), call("c", "{}", "")].concat();
    let folder = imported([json!({"messages": messages[..5]})]);
    assert_eq!(
        folder.rows(CALLS),
        json!([["a", "{}", "first", "ok"], ["b", "{oops", "second", "malformed"], ["c", "{}", null, "unanswered"]])
    );
    assert_eq!(folder.rows("select reward, missing_reason from rewards"), json!([[null, "null"]]));
}

#[test]
fn tokens_and_unknown_fields_are_kept_and_keys_are_not() {
    let reply = |prompt: &[u32], ids: &[u32]| json!({"role": "assistant", "content": "go", "prompt_token_ids": prompt, "token_ids": ids, "logprobs": [-0.5], "cost": 2});
    let user = json!({"role": "user", "content": "?"});
    let folder = Folder::new();
    let messages = json!([user, reply(&[10, 11], &[12]), user, reply(&[10, 11, 12, 13], &[14])]);
    let shop = json!({"city": "Oslo", "api_key": "sk-123", "HF_TOKEN": "sk-123", "privateKey": "sk-123", "api-keys": ["sk-123"]});
    folder.write_lines("logs.jsonl", [json!({"messages": messages, "shop": shop})]);
    folder.write("tokenizer.json", std::fs::read(repository().join("tests/tiny/tokenizer.json")).unwrap());
    folder.ok("import logs.jsonl --run logs --tokenizer tokenizer.json");

    let turns = "select parent_turn, context_ids, sampled_ids, logprobs from turns order by turn";
    assert_eq!(folder.rows(turns), json!([[null, [10, 11], [12], [-0.5]], [0, [13], [14], [-0.5]]]));
    let vocabulary = crate::support::read_json(folder.path("tokenizer.json"))["model"]["vocab"].take();
    let decoded = folder.rows("select decode_tokens(sampled_ids, run_id) from turns where turn = 1");
    assert_eq!(vocabulary[decoded[0][0].as_str().unwrap()], 14);
    let fields = "select json_get_str(metadata, 'shop', 'city'), metadata like '%sk-123%' from rollouts";
    assert_eq!(folder.rows(fields), json!([["Oslo", false]]));
    assert_eq!(folder.number("select sum(json_get_int(metadata, 'cost')) from messages"), 4.0);
}

#[test]
fn two_tasks_with_one_id_share_no_group_across_files_and_no_answer_within_one() {
    let with_answer = |expected: &str| {
        let mut record = episode("0", "x");
        record["expected"] = expected.into();
        record
    };
    let folder = Folder::new();
    folder.write_lines("a.jsonl", ["a", "a"].map(with_answer));
    folder.write_lines("b.jsonl", ["b"].map(with_answer));
    folder.write_lines("mixed.jsonl", ["a", "b", "a"].map(with_answer));
    assert_says(&folder.ok("import a.jsonl b.jsonl --run apart").1, &["got a suffix"]);
    assert_says(&folder.ok("import mixed.jsonl --run mixed").1, &["1 task ids, such as `0`", "unlike tasks"]);
    let groups = "select expected, count(*), count(distinct json_get_str(metadata, 'expected')) from rollouts
                  join tasks using (run_id, task_id) group by group_id, expected order by 1";
    assert_eq!(folder.rows(groups), json!([["\"a\"", 2, 1], ["\"b\"", 1, 1], [null, 3, 2]]));

    let mut unanswered = episode("other", "x");
    unanswered["task_id"] = "0".into();
    folder.write_lines("c.jsonl", [unanswered]);
    for (run, files) in [("ac", "a.jsonl c.jsonl"), ("ca", "c.jsonl a.jsonl")] {
        folder.ok(&format!("import {files} --run {run}"));
        let answers = format!("select prompt, expected from tasks where run_id = '{run}' order by 1");
        assert_eq!(folder.rows(&answers), json!([["Do 0.", "\"a\""], ["Do other.", null]]));
    }

    folder.write_lines("d.jsonl", [episode("0", "x")]);
    folder.write_lines("e.jsonl", [episode("0", "y")]);
    let reworded = folder.ok("import c.jsonl d.jsonl --run cd").1;
    let alike = folder.ok("import d.jsonl e.jsonl --run de").1;
    assert_says(&reworded, &["1 task ids, such as `0`", "different prompts"]);
    assert!(!alike.contains("warning"), "{alike}");
}

#[test]
fn options_pass_over_other_files_in_a_folder_and_a_mistyped_one_commits_nothing() {
    let folder = Folder::new();
    folder
        .write("logs/eval.json", json!({"results": [{"chat": episode("a", "1")["messages"], "score": 1}]}).to_string());
    folder.write("logs/config.json", r#"{"seed": 1}"#);
    let import = "import logs --run logs --from openai --records-at results --messages-at chat";
    for flag in ["--reward-at", "--expected-at"] {
        assert_says(&folder.fails(&format!("{import} {flag} scor"), 2), &[flag, "`scor`"]);
    }
    let (summary, notes) = folder.ok(&format!("{import} --reward-at score"));
    assert_says(&(summary + &notes), &["Imported 1 ", "1 have a score", "passed over logs/config.json"]);

    folder.write("cut.jsonl", format!("{{\"messages\": [\n{}\n{}\n", episode("a", "1"), episode("a", "2")));
    let (summary, notes) = folder.ok("import cut.jsonl --run cut --skip-bad");
    assert_says(&(summary + &notes), &["Imported 2 ", "cut.jsonl, line 1"]);
}
