//! One conversation, in each of the gateway's protocols.

use rollbook_core::{CallStatus, StopReason};
use rollbook_rollout::Agent;
use serde_json::{Value, json};

use crate::client::{Client, play, result_of, user};
use crate::support::{python_with, repository};
use crate::{ANSWER, ROOMY, Stage, assert_trained_as_sampled};

/// It has reasoning, text and two calls, in a spelling and in tokens that no template would give.
const FIRST: &str = r#"<think>h¦m</think>he¦llo <tool_call>{"name":"look",  "arguments":{"b":1}}</tool_call><tool_call>{"name":"look","arguments":{}}</tool_call><|im_end|>"#;

fn ok(client: &Client, path: &str, body: Value) -> Value {
    let (status, answer) = client.post(path, body);
    assert_eq!(status, 200, "{answer}");
    answer
}

fn in_chat(client: &Client) {
    let system = json!({"role": "system", "content": "drive"});
    let turn = client.say(&[&system, &user("red")]);
    let second = json!({"role": "tool", "tool_call_id": turn["tool_calls"][1]["id"], "content": "clear"});
    client.say(&[&system, &user("red"), &turn, &result_of(&turn), &second]);
}

/// `history` makes the second request of the first response, and of the results of its calls.
fn in_responses(client: &Client, history: fn(&Value, Vec<Value>) -> Value) {
    let ask = |mut body: Value| {
        body["instructions"] = "drive".into();
        body["tools"] = json!([{"type": "function", "name": "look", "parameters": {}}]);
        ok(client, "responses", body)
    };
    let first = ask(json!({"input": "red"}));
    let output = first["output"].as_array().unwrap();
    let kinds = Vec::from_iter(output.iter().map(|item| item["type"].as_str().unwrap()));
    assert_eq!(kinds, ["reasoning", "message", "function_call", "function_call"]);
    let result = |call: &Value| json!({"type": "function_call_output", "call_id": call["call_id"], "output": "clear"});
    let second = ask(history(&first, output[2..].iter().map(result).collect()));
    assert_eq!(second["output"][0]["content"][0]["text"], "go");
}

fn resent(first: &Value, results: Vec<Value>) -> Value {
    json!({"input": ([vec![user("red")], first["output"].as_array().unwrap().clone(), results].concat())})
}

fn by_response(first: &Value, results: Vec<Value>) -> Value {
    json!({"previous_response_id": first["id"], "input": results})
}

fn by_items(first: &Value, results: Vec<Value>) -> Value {
    let items = first["output"].as_array().unwrap().iter();
    let references = items.map(|item| json!({"type": "item_reference", "id": item["id"]})).collect();
    json!({"input": ([vec![user("red")], references, results].concat())})
}

fn in_messages(client: &Client) {
    let ask = |route: &str, messages: Value| {
        let body = json!({"system": [{"type": "text", "text": "drive"}], "tools": [{"name": "look", "input_schema": {}}], "messages": messages});
        let url = format!("{}/{route}", client.text("/base_url"));
        client.send(&url, &[("x-api-key", client.text("/api_key"))], &body.to_string()).1
    };
    let count = ask("messages/count_tokens", json!([user("red")]));
    let first = ask("messages", json!([user("red")]));
    assert_eq!((&first["stop_reason"], &first["usage"]["input_tokens"]), (&json!("tool_use"), &count["input_tokens"]));
    let blocks = first["content"].as_array().unwrap();
    let result = |call: &Value| json!({"type": "tool_result", "tool_use_id": call["id"], "content": "clear"});
    let results = Vec::from_iter(blocks[2..].iter().map(result));
    let history = json!([user("red"), {"role": "assistant", "content": blocks}, {"role": "user", "content": results}]);
    assert_eq!(ask("messages", history)["content"], json!([{"type": "text", "text": "go"}]));
}

fn in_a_thread(client: &Client) {
    let tools = json!([{"name": "look", "input_schema": {}}]);
    let begun = json!({"system": "drive", "tools": tools, "messages": [user("red")], "thread": {"type": "create"}});
    let first = ok(client, "messages", begun);
    let result = |call: &Value| json!({"type": "tool_result", "tool_use_id": call["id"], "content": "clear"});
    let results = Vec::from_iter(first["content"].as_array().unwrap()[2..].iter().map(result));
    let mut next = json!({"messages": [{"role": "user", "content": results}]});
    assert_eq!(client.post("messages", next.clone()).1["error"]["message"], "a tool's result follows no call");
    next["thread"] = json!({"type": "continue", "previous_message_id": "msg_0"});
    assert_eq!(client.post("messages", next.clone()).1["error"]["details"]["error_code"], "thread_not_found");
    next["thread"]["previous_message_id"] = first["id"].clone();
    ok(client, "messages", next);
}

#[test]
fn every_protocol_gives_the_same_tokens_and_the_same_episode() {
    let ways: [fn(&Client); 6] = [
        in_a_thread,
        in_chat,
        |client| in_responses(client, resent),
        |client| in_responses(client, by_response),
        |client| in_responses(client, by_items),
        in_messages,
    ];
    let episodes = ways.map(|way| {
        let (_, episode, contexts) = play("hermes", &[FIRST, ANSWER], ROOMY, move |client| {
            way(&client);
            200
        });
        assert_eq!((episode.stop_reason, assert_trained_as_sampled(&episode, &contexts)), (StopReason::Completed, 1));
        (episode.turns, episode.messages, episode.calls)
    });
    assert!(episodes[0].2.iter().map(|call| call.status).eq([CallStatus::Ok; 2]));
    episodes.iter().for_each(|episode| assert_eq!(*episode, episodes[0]));
}

#[test]
#[ignore = "needs OpenAI's and Anthropic's clients, in the Python that ROLLBOOK_SDK_PYTHON names"]
fn answers_and_events_fit_the_types_of_the_protocols_own_clients() {
    let settings = serde_json::from_value(json!({"command": [python_with("SDK"), "strict_clients.py"]})).unwrap();
    let agent = Agent::new(&settings, &repository().join("tests/peers")).unwrap();
    let stage = Stage { agent: Some(agent), ..Stage::with("hermes", json!({})) };
    let episode = stage.say(&[&FIRST.replace('¦', "")], ROOMY, 9999);
    assert_eq!((episode.stop_reason, episode.error), (StopReason::Completed, None));
    let parents = episode.turns.iter().map(|turn| turn.parent_turn);
    assert!(parents.eq([None, Some(0), None, Some(2), None, Some(4), None, Some(6)]));
}

#[test]
fn what_cannot_be_answered_is_refused_in_the_protocols_own_shape_and_costs_no_turn() {
    let (_, episode, _) = play("hermes", &["act¦ Seen: more<|im_end|>"], ROOMY, |client| {
        let image = json!([{"role": "user", "content": [{"type": "image"}]}]);
        for (path, body, cause) in [
            ("responses", json!({"input": "red", "previous_response_id": "resp_0"}), "no response `resp_0`"),
            ("responses", json!({"input": "red", "tools": [{"type": "web_search"}]}), "web_search"),
            ("responses", json!({"input": image}), "input[0]: only text"),
            ("responses", json!({"input": [7]}), "input[0]"),
            ("responses", json!([]), "`input`"),
            ("messages", json!({"messages": image}), "messages[0]: only text"),
            ("messages", json!({"messages": [user("red"), {"role": "assistant", "content": "{"}]}), "cannot be begun"),
            ("messages", json!({"messages": [user("red")], "max_tokens": 0}), "at least 1"),
            ("chat/completions", json!({"messages": [user("red")], "response_format": {"type": "regex"}}), "`regex`"),
        ] {
            let (status, answer) = client.post(path, body);
            assert!(status == 400 && answer["error"]["message"].as_str().unwrap().contains(cause), "{answer}");
            assert_eq!(answer["type"] == "error", path == "messages");
        }
        let stopped = ok(&client, "messages", json!({"messages": [user("red")], "stop_sequences": ["Seen:"]}));
        assert_eq!([&stopped["stop_reason"], &stopped["stop_sequence"]], ["stop_sequence", "Seen:"]);
        200
    });
    assert_eq!((episode.stop_reason, episode.turns.len()), (StopReason::Completed, 1));
}

#[test]
fn a_schema_is_shown_and_a_reply_that_breaks_it_is_the_policys_failure() {
    let schema = json!({"type": "object", "required": ["go"]});
    let format = json!({"type": "json_schema", "schema": schema, "json_schema": {"schema": schema}});
    for (path, body) in [
        ("chat/completions", json!({"messages": [user("red")], "response_format": format})),
        ("responses", json!({"input": "red", "text": {"format": format}})),
        ("messages", json!({"messages": [user("red")], "output_config": {"format": format}})),
    ] {
        for (reply, status, reason) in [
            ("go", 500, StopReason::InvalidCallLimit),
            (r#"{"stop":1}"#, 500, StopReason::InvalidCallLimit),
            (r#"<tool_call>{"name":"fly","arguments":{}}</tool_call>"#, 500, StopReason::InvalidCallLimit),
            (r#"{"go":1}"#, 500, StopReason::AgentError),
            ("go", 200, StopReason::Completed),
        ] {
            let body = body.clone();
            let (stage, episode, contexts) = play("hermes", &[&format!("{reply}<|im_end|>")], ROOMY, move |client| {
                ok(&client, path, body.clone());
                status
            });
            assert!(stage.chat.decode(&contexts[0]).unwrap().contains(&schema.to_string()));
            assert_eq!(episode.stop_reason, reason, "{path} {reply}");
        }
    }
}
