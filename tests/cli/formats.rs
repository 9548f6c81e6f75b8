//! Training runs, evaluations and traces, in the shapes that their writers give them. `tests/logs` has the longer ones.

use std::io::Write;

use serde_json::{Value, json};
use zip::write::SimpleFileOptions;

use crate::folder::{Folder, assert_says};
use crate::logs::{episode, imported};
use crate::support::{items, read_json, repository};

/// Imports a file of `tests/logs` with no flags.
fn case(name: &str) -> Folder {
    let folder = Folder::new();
    folder.write(name, std::fs::read(repository().join("tests/logs").join(name)).unwrap());
    folder.ok(&format!("import {name} --run logs"));
    folder
}

/// Counts the rollouts, tasks, groups, messages and answered calls.
fn counts(folder: &Folder) -> Value {
    let sql = "select count(*), count(distinct task_id), count(distinct group_id), (select count(*) from messages) as m, \
               (select count(result) from tool_calls) as c from rollouts";
    folder.rows(sql)[0].take()
}

/// Lists an expression over each rollout and its logged score.
fn each(folder: &Folder, expression: &str, order: &str) -> Value {
    let from = "rollouts join rewards using (rollout_id) where reward_name = 'imported'";
    items(&folder.rows(&format!("select {expression} as listed from {from} order by {order}")))
        .iter()
        .map(|row| row[0].clone())
        .collect()
}

#[test]
fn verl_and_trl_keep_their_steps_groups_and_calls() {
    let verl = case("trainer-dumps/1.jsonl");
    assert_eq!(counts(&verl), json!([4, 2, 2, 20, 4]));
    assert_eq!(each(&verl, "final_text", "line"), json!(["#### 12", "#### 11", "#### 3", "#### 3"]));
    let scores = &verl.rescore("--reward imported")["scores"];
    assert_eq!(json!([scores["mean"], scores["dead_groups"]]), json!([0.75, 1]));
    for name in ["completions.jsonl", "completions_00001.parquet"] {
        let trl = case(&format!("trainer-dumps/{name}"));
        assert_eq!(counts(&trl), json!([4, 1, 2, 8, 0]));
        assert_eq!(each(&trl, "step || ' ' || components", "line")[3], r#"50 {"accuracy_reward":1.0}"#);
        assert_eq!(trl.number("select count(advantage) from advantages where method = 'imported'"), 4.0);
        assert_eq!(trl.rescore("--reward imported --steps 50")["scores"]["rollouts"], 2);
        assert_eq!(trl.rescore("--reward imported")["scores"]["dead_groups"], 2);
        trl.assert_no_key_repeats();
    }
}

/// TRL 1.20's own line of code wrote this table, in which only some messages have calls.
#[test]
fn trl_with_tools_is_read_from_cells_of_json() {
    let folder = case("trl-tools/completions_00002.parquet");
    assert_eq!(counts(&folder), json!([2, 1, 1, 6, 1]));
    assert_eq!(each(&folder, "reward || ' ' || final_text", "line"), json!(["1.5 12", "0.0 No idea."]));
    assert_eq!(folder.rows("select name, arguments, result from tool_calls"), json!([["count", r#"{"bay":4}"#, "12"]]));
}

#[test]
fn only_a_breakage_voids_a_score_and_no_secret_within_text_is_stored() {
    let record = |error: Value| json!({"messages": episode("a", "1")["messages"], "reward": 0, "error": error, "client": r#"{"api_key": "sk-1"}"#});
    let pair = json!({"prompt": "q", "completion": "a", "step": 3, "id": 7, "reward": 1, "tokens": 120});
    let with_answer =
        json!({"step": 1, "prompt": "q", "completion": "a", "right": 0.5, "answer": 12.0, "advantage": 0.0});
    let folder = imported([
        with_answer,
        record("wrong answer".into()),
        record("ReadTimeout".into()),
        record(json!({"api_key": "sk-1", "status": 500})),
        pair,
    ]);
    assert_eq!(each(&folder, "reward", "line"), json!([0.5, 0.0, null, null, 1.0]));
    assert_eq!(folder.number("select count(*) from rollouts where concat(metadata, error) like '%sk-1%'"), 0.0);
}

#[test]
fn a_growing_run_adds_only_what_is_new_and_holds_its_validation_out() {
    let folder = Folder::new();
    let line = |step: usize, score: &str| {
        format!(
            r#"{{"input": "user\nQ\nassistant\n", "output": "A \ud83d", "gts": null, "score": {score}, "step": {step}, "acc": true}}"#
        )
    };
    folder.write("run/rollouts/1.jsonl", format!("{}\n{}\n", line(1, "1.0"), line(1, "1.0")));
    folder.write("run/rollouts/2.jsonl", format!("{}\n{:.40}", line(2, "NaN"), line(2, "0")));
    assert_says(&folder.ok("import run --run logs --skip-bad").0, &["Imported 3 rollouts", "1 bad"]);
    folder.write("run/rollouts/2.jsonl", format!("{}\n{}\n", line(2, "NaN"), line(2, "-Infinity")));
    folder.write("run/val_dumps/2.jsonl", line(2, "0.5"));
    assert_says(&folder.ok("import run --run logs").0, &["Imported 2 rollouts", "3 records were already"]);
    let rows = folder.rows("select step, is_training, count(*), count(distinct group_id), sum(reward) from graded_rollouts group by 1, 2 order by 1, 2");
    assert_eq!(rows, json!([[1, true, 2, 1, 2.0], [2, false, 1, 1, 0.5], [2, true, 2, 1, null]]));
    assert_eq!(each(&folder, "final_text || components", "step")[0], "A \u{fffd}{\"acc\":1.0}");
}

#[test]
fn the_plain_format_has_steps_and_groups_and_flags_find_them_elsewhere() {
    let record = |step, group| json!({"messages": episode("a", "1")["messages"], "step": step, "group_id": group, "at": {"n": "7", "g": group}});
    let folder = imported([record(1, "x"), record(1, "y"), record(2, "x"), record(2, "x")]);
    assert_eq!(counts(&folder), json!([4, 1, 3, 8, 0]));
    folder.ok("import logs.jsonl --run flags --step-at at.n --group-at at.g");
    assert_eq!(
        folder.rows("select max(step), count(distinct group_id) from rollouts where run_id = 'flags'"),
        json!([[7, 2]])
    );
    assert_says(
        &folder.fails("import logs.jsonl --run bad --step-at at.g", 2),
        &["line 1", "no whole number at `at.g`"],
    );
}

#[test]
fn stated_endings_win() {
    let results = case("failed-rollouts-scored/results.jsonl");
    results.rescore("--reward strict");
    let rows = results.rows(
        "select stop_reason, error is not null, reward from rollouts join rewards using (rollout_id) where reward_name = 'strict' order by task_id, 1",
    );
    let expected = json!([
        ["completed", false, 1.0],
        ["completed", false, 1.0],
        ["sampler_error", true, null],
        ["sampler_error", true, null],
        ["episode_token_limit", false, 0.0],
        ["time_limit", false, null],
        ["turn_token_limit", false, 0.0]
    ]);
    assert_eq!(rows, expected);
    assert_eq!(results.number("select count(reward) from rewards where reward_name = 'imported'"), 5.0);
    assert_eq!(case("failed-rollouts-scored/responses.jsonl").rescore("--reward strict")["scores"]["mean"], 0.5);
}

#[test]
fn inline_reasoning_is_no_answer() {
    let folder = case("think-text-graded/logs.jsonl");
    folder.rescore("--reward strict");
    assert_eq!(crate::logs::scores(&folder, "strict", "reward"), json!([1.0, 1.0, 0.0, 0.0]));
    assert_eq!(folder.number("select count(reasoning) from messages"), 3.0);
}

#[test]
fn other_spellings_of_a_message_are_read_and_an_unknown_one_is_reported() {
    assert_eq!(counts(&case("parts-imported-empty/parts.jsonl")), json!([2, 2, 2, 8, 2]));
    assert_eq!(
        case("parts-imported-empty/kwargs.jsonl").rows("select name, result from tool_calls"),
        json!([["count", "12"]])
    );
    assert_eq!(counts(&case("responses-items/rollouts.jsonl")), json!([2, 2, 2, 8, 2]));

    let calls = json!([{"name": "a", "args": {}}, {"name": "b", "args": {}}]);
    let by_name = json!([{"type": "ai", "tool_calls": calls}, {"role": "function", "name": "b", "content": "B"}, {"role": "tool", "name": "a", "error": "A"}]);
    let printed = "[{'from': 'human', 'value': \"it's\"}, {'from': 'gpt', 'value': 'so', 'x': None}]";
    let choices = ["1", "2"].map(|text| json!({"message": {"role": "assistant", "content": text}}));
    let folder = imported([
        json!({"messages": by_name}),
        json!({"messages": printed}),
        json!({"messages": [{"role": "user", "content": "n"}], "choices": choices}),
    ]);
    assert_eq!(
        folder.rows("select name, result, status from tool_calls order by 1"),
        json!([["a", "A", "error"], ["b", "B", "ok"]])
    );
    assert_eq!(each(&folder, "final_text", "line, 1"), json!([null, "so", "1", "2"]));

    folder.write_lines("odd.jsonl", [json!({"messages": [{"role": "user", "utterance": "Hello"}]})]);
    assert_says(
        &folder.ok("import odd.jsonl --run odd").1,
        &["1 of 1 rollouts have no message from the policy", "1 `utterance`"],
    );
}

#[test]
fn inspect_reads_the_same_from_json_and_from_either_kind_of_zip() {
    let check = |folder: &Folder| {
        assert_eq!(counts(folder), json!([2, 1, 1, 8, 2]));
        assert_eq!(each(folder, "reward", "1"), json!([0.0, 1.0]));
        assert_eq!(
            folder.rows("select name, status, result from tool_calls order by 2"),
            json!([["count", "error", "No answer in time."], ["count", "ok", "12"]])
        );
        assert_eq!(folder.rows("select family, expected from tasks"), json!([["crates", "\"12\""]]));
    };
    check(&case("inspect-log/log.json"));
    assert_eq!(each(&case("inspect-log/no-tools.json"), "reward", "1"), json!([1.0]));
    for method in [zip::CompressionMethod::Deflated, zip::CompressionMethod::Zstd] {
        let mut header = read_json(repository().join("tests/logs/inspect-log/log.json"));
        let mut samples = header["samples"].take();
        samples[0]["messages"][2]["content"] = "attachment://f00".into();
        samples[0]["attachments"] = json!({"f00": "12"});
        let folder = Folder::new();
        let mut archive = zip::ZipWriter::new(std::fs::File::create(folder.path("log.eval")).unwrap());
        for (name, content) in
            [("samples/1_epoch_1.json", &samples[0]), ("samples/1_epoch_2.json", &samples[1]), ("header.json", &header)]
        {
            archive.start_file(name, SimpleFileOptions::default().compression_method(method)).unwrap();
            write!(archive, "{content}").unwrap();
        }
        archive.finish().unwrap();
        folder.ok("import log.eval --run logs");
        check(&folder);
        folder.write("cut.eval", &std::fs::read(folder.path("log.eval")).unwrap()[..300]);
        assert_says(&folder.fails("import cut.eval --run logs", 2), &["cut.eval"]);
    }
}

#[test]
fn prime_rl_counts_an_episode_once_and_takes_its_advantage_from_the_later_copy() {
    let episode = |id: &str, score: f64, advantage: Value| {
        let nodes = json!([
            {"message": {"role": "user", "content": "Q"}, "token_ids": [1, 2], "mask": [false, false]},
            {"parent": 0, "message": {"role": "assistant", "content": "dropped"}},
            {"parent": 0, "message": {"role": "assistant", "content": "A"}, "token_ids": [3, 4, 5], "mask": [false, true, true], "logprobs": [-0.5, -0.25], "advantages": advantage},
        ]);
        let task = json!({"data": {"idx": 3, "answer": "A"}});
        let trace = json!({"id": id, "task": task, "nodes": nodes, "ok": true, "rewards": {"right": {"score": score, "weight": 2.0}, "judge": null}});
        json!({"id": format!("e{id}"), "env": {"name": "quiz"}, "task": task, "group": {"id": "g"}, "run": {"type": "train", "work": {"type": "train", "step": 4}}, "traces": [trace]})
    };
    let mut failed = episode("c", 0.0, Value::Null);
    failed["traces"] = json!([]);
    failed["errors"] = json!([{"type": "SandboxError", "message": "gone"}]);
    let folder = Folder::new();
    folder.write_lines(
        "rollouts/step_4/train/all/traces.jsonl",
        [episode("a", 1.0, Value::Null), episode("b", 0.0, Value::Null), failed],
    );
    assert_says(&folder.ok("import rollouts --run logs").1, &["2 rollouts have further conversations"]);
    folder.write_lines(
        "rollouts/step_5/train/effective/traces.jsonl",
        [episode("a", 1.0, json!([1.0, 1.0])), episode("b", 0.0, json!([-1.0, -1.0]))],
    );
    folder.ok("import rollouts --run logs");
    assert_eq!(counts(&folder), json!([3, 1, 1, 4, 0]));
    assert_eq!(
        each(&folder, "concat(step, ' ', reward, error)", "line"),
        json!(["4 2.0", "4 0.0", "4 SandboxError: gone"])
    );
    assert_eq!(folder.rows("select advantage from advantages order by 1"), json!([[-1.0], [1.0]]));
    assert_eq!(
        folder.rows("select context_ids, sampled_ids, logprobs from turns")[0],
        json!([[1, 2, 3], [4, 5], [-0.5, -0.25]])
    );
    folder.rescore("--reward imported");

    // Older files say their step only by their folder, and each environment numbers its examples from 0.
    let old = |environment| json!({"example_id": 0, "task": environment, "prompt": "Q", "completion": "A", "reward": 1, "metrics": {"f": 1}});
    for name in ["step_0/train_rollouts", "step_1/train_rollouts", "step_1/eval_rollouts"] {
        folder.write_lines(&format!("old/{name}.jsonl"), [old("x"), old("y")]);
    }
    folder.ok("import old --run old");
    let rows = folder.rows(
        "select step, split, count(distinct group_id) from rollouts where run_id = 'old' group by 1, 2 order by 1, 2",
    );
    assert_eq!(rows, json!([[0, "train", 2], [1, "train", 2], [1, "val", 2]]));
}

#[test]
fn art_keeps_its_groups_and_their_exceptions() {
    let trajectory = |reason| json!({"messages_and_choices": [{"role": "user", "content": "Q"}, {"finish_reason": reason, "index": 0, "message": {"role": "assistant", "content": "A"}}]});
    let mut paid = trajectory("stop");
    paid["reward"] = 1.into();
    let folder = Folder::new();
    folder.write_lines(
        "trajectories/train/0003.jsonl",
        [json!({"trajectories": [paid, trajectory("length")]}), json!({"trajectories": [paid]})],
    );
    let group = json!({"exceptions": [{"type": "APITimeoutError", "message": "slow"}]}).to_string();
    let row = |index| json!({"format_version": 2, "group_index": 0, "trajectory_index": index, "group_json": group, "trajectory_json": paid.to_string()});
    folder.write_lines("trajectories/train/0004.jsonl", [row(0), row(1)]);
    folder.ok("import trajectories --run logs");
    assert_eq!(counts(&folder), json!([6, 1, 3, 11, 0]));
    let expected = [
        "3 completed 1.0",
        "3 completed 1.0",
        "3 turn_token_limit 0.0",
        "4 completed 1.0",
        "4 completed 1.0",
        "4 sampler_error ",
    ];
    assert_eq!(each(&folder, "concat(step, ' ', stop_reason, ' ', reward)", "1"), json!(expected));
}

#[test]
fn a_trace_is_one_conversation_in_opentelemetry_and_in_langfuse() {
    let question = json!({"role": "user", "parts": [{"type": "text", "content": "Q"}]});
    let call =
        json!({"role": "assistant", "parts": [{"type": "tool_call", "id": "c", "name": "f", "arguments": {"x": 1}}]});
    let result = json!({"role": "tool", "parts": [{"type": "tool_call_response", "id": "c", "response": "down"}]});
    let reply = json!({"role": "assistant", "parts": [{"type": "text", "content": "A"}]});
    let turns = [(9, json!([question]), json!([call])), (11, json!([question, call, result]), json!([reply]))];

    let batch = |trace: &str, start: u8, status: u8, attributes: &[(&str, String)]| {
        let attributes =
            Vec::from_iter(attributes.iter().map(|(key, text)| json!({"key": key, "value": {"stringValue": text}})));
        let span = json!({"traceId": trace, "spanId": start, "parentSpanId": "r", "startTimeUnixNano": start.to_string(), "status": {"code": status}, "attributes": attributes});
        json!({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})
    };
    let chats = turns.iter().rev().map(|(start, input, output)| {
        batch(
            "t",
            *start,
            0,
            &[("gen_ai.input.messages", input.to_string()), ("gen_ai.output.messages", output.to_string())],
        )
    });
    let tool = batch("t", 10, 2, &[("gen_ai.operation.name", "execute_tool".into()), ("gen_ai.tool.name", "f".into())]);
    let otel = Folder::new();
    otel.write_lines("spans.jsonl", chats.chain([tool, batch("other", 1, 0, &[("http.method", "GET".into())])]));
    assert_says(&otel.ok("import spans.jsonl --run logs").1, &["left out 1 traces that record no model's messages"]);

    let generation = |(start, input, output): &(u8, Value, Value)| json!({"id": start, "traceId": "t", "type": "GENERATION", "startTime": format!("{start:02}"), "input": input.to_string(), "output": output});
    let failure = json!({"id": "f", "traceId": "t", "type": "TOOL", "name": "f", "startTime": "10", "level": "ERROR"});
    let observations = Vec::from_iter(turns.iter().map(generation).chain([failure]));
    let langfuse =
        imported([json!({"trace": {"scores": [{"name": "right", "value": 1}]}, "observations": observations})]);
    assert_eq!(each(&langfuse, "reward", "1"), json!([1.0]));
    for folder in [otel, langfuse, imported(observations)] {
        assert_eq!(counts(&folder), json!([1, 1, 1, 4, 1]));
        assert_eq!(
            folder.rows("select final_text, arguments, status from rollouts join tool_calls using (rollout_id)"),
            json!([["A", r#"{"x":1}"#, "error"]])
        );
    }

    // The earlier conventions number each message's fields.
    let numbered = [
        ("gen_ai.prompt.0.role", "user"),
        ("gen_ai.prompt.0.content", "Q"),
        ("gen_ai.completion.0.role", "assistant"),
        ("gen_ai.completion.0.content", "A"),
        ("gen_ai.completion.0.finish_reason", "length"),
    ];
    let old = imported([batch("t", 1, 0, &numbered.map(|(key, text)| (key, text.to_owned())))]);
    assert_eq!(old.rows("select turn_count, stop_reason from rollouts"), json!([[1, "turn_token_limit"]]));
}
