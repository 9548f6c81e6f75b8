//! Published models with their real weights, against transformers and PEFT.

use rollbook_chat::Chat;
use rollbook_core::{Message, Record, Role, Sampler, Sequence, ToolCall, ToolSpec};
use rollbook_model::{ModelFiles, Native, Precision};
use serde_json::{Value, json};

use crate::reference::check_lora;
use crate::support::*;
use crate::{base_logprobs, check_greedy, load, request, sampler};

const GRANITE: &str = "ibm-granite/granite-4.0-350m";

fn from_hub(name: &str) -> ModelFiles {
    ModelFiles::from_hub(name, "main", &|_, _, _| {}).unwrap()
}

fn mean_gap(one: &[impl Into<f64> + Copy], other: &[impl Into<f64> + Copy]) -> f64 {
    one.iter().zip(other).map(|(&one, &other)| (one.into() - other.into()).abs()).sum::<f64>() / one.len() as f64
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct"]
fn reference_smollm2_rendering_logprobs_and_greedy_output() {
    let expected = read_json(vectors().join("smollm2.json"));
    let [name, revision] = ["model", "revision"].map(|key| expected[key].as_str().unwrap());
    let files = ModelFiles::from_hub(name, revision, &|_, _, _| {}).unwrap();
    let model = load::<Native>(&files, Precision::F32);
    let chat = Chat::read(&files.folder, &[], &Record::new()).unwrap();
    let in_bf16 = load::<Native>(&files, files.saved_precision().unwrap());
    assert!(!items(&expected["conversations"]).is_empty());
    for case in items(&expected["conversations"]) {
        let message = |saved: &Value| {
            Message::new(serde_json::from_value(saved["role"].clone()).unwrap(), saved["content"].as_str().unwrap())
        };
        let mut messages: Vec<_> = items(&case["messages"]).iter().map(message).collect();
        let text = chat.render(&messages, true).unwrap();
        let tokens = ids(&case["token_ids"]);
        assert_eq!(text, case["text"]);
        assert_eq!(chat.encode(&text).unwrap(), tokens);
        assert_close(
            &base_logprobs(&model, &[case["token_ids"].clone()]),
            &numbers(&case["logprobs"]),
            [1e-3, 0.0],
            "logprobs",
        );
        check_greedy(&model, &tokens, &case["greedy"], 1e-3);
        let rounded = base_logprobs(&in_bf16, &[case["token_ids"].clone()]);
        let exact = numbers(&case["logprobs"]);
        assert_close(&rounded, &exact, [0.25, 0.0], "logprobs in bf16");
        let mean = rounded.iter().zip(&exact).map(|(&a, b)| (f64::from(a) - b).abs()).sum::<f64>() / exact.len() as f64;
        assert!((1e-4..0.03).contains(&mean), "bf16 is off by {mean} on average");

        // Built turn by turn, the conversation has the same tokens, and the same ones carry loss.
        messages.push(Message::new(Role::Assistant, "Done."));
        let sequence = Sequence::from_turns(&chat.demonstrate(&messages).unwrap()).unwrap().remove(0);
        assert_eq!(sequence.ids[..tokens.len()], tokens);
        let mask =
            (0..tokens.len()).map(|index| u32::from(sequence.targets.iter().any(|target| target.position == index)));
        assert_eq!(mask.collect::<Vec<_>>(), ids(&case["assistant_mask"]));
    }
}

/// Checks a conversation with a call, and gives the model's format and the call.
fn check_conversation(name: &str) -> (Chat, ToolCall) {
    let mut files = from_hub(name);
    let parameters = json!({"type": "object", "properties": {"city": {"type": "string"}}});
    let tool = ToolSpec { name: "weather".into(), description: "Gives the <weather> & é.".into(), parameters };
    let call = ToolCall { name: "weather".into(), arguments: Record::from_iter([("city".into(), "Århus".into())]) };
    let said = [
        (Role::System, "Be brief."),
        (Role::User, "Rain in Århus?"),
        (Role::Assistant, ""),
        (Role::Tool, "dry"),
        (Role::Assistant, "No."),
    ];
    let mut messages = said.map(|(role, text)| Message::new(role, text));
    let mut saved = said.map(|(role, text)| json!({"role": role, "content": text}));
    saved[2]["tool_calls"] = json!([{"type": "function", "function": call}]);
    messages[2].tool_calls.push(call.clone());

    let folder = tempfile::tempdir().unwrap();
    let tools = json!([{"type": "function", "function": tool}]);
    let chat = Chat::read(&files.folder, &[tool], &Record::new()).unwrap();
    let template = chat.template_with_tool_prompt().unwrap();
    let question = json!({"folder": folder.path(), "seed": 0, "model": files.folder, "messages": saved, "tools": tools, "template": template});
    ask_peer("model_vectors.py", &json!([question]));
    let expected = read_json(folder.path().join("expected.json"));

    let turns = chat.demonstrate(&messages).unwrap();
    let turn_by_turn = Sequence::from_turns(&turns).unwrap();
    // The template ends on a newline, which follows the last turn.
    assert_eq!([&turn_by_turn[0].ids[..], &chat.encode("\n").unwrap()].concat(), ids(&expected["input_ids"][0]));
    assert_eq!(chat.reply(&turns[0].sampled_ids).unwrap().calls, [Ok(call.clone())]);

    check_lora::<Native>(folder.path(), Precision::F32, [1e-3, 1e-3]);
    let exact = numbers(&expected["logprobs"]);
    let theirs = mean_gap(&numbers(&expected["logprobs_in_bf16"]), &exact);
    let gap = |files: &ModelFiles| {
        mean_gap(&base_logprobs(&load::<Native>(files, Precision::Bf16), items(&expected["input_ids"])), &exact)
    };
    let ours = gap(&files);
    println!("in bf16, rollbook is off by {ours} nats on average, and transformers by {theirs}");
    assert!((1e-4..theirs.min(0.08)).contains(&ours));

    // With experts, the gap would mostly say which side's rounding changed a route.
    if !files.config.has_experts() {
        files.config.allow_bf16_attention(true);
        let with_bf16_attention = gap(&files);
        println!("attending in bf16, as transformers does, it is off by {with_bf16_attention}");
        assert!((1e-4..theirs).contains(&with_bf16_attention));
    }
    (chat, call)
}

#[test]
#[ignore = "downloads Granite 4.0 350M, and needs Python with transformers and PEFT"]
fn granite_has_the_tokens_logprobs_and_gradients_of_transformers_and_peft() {
    let (chat, call) = check_conversation(GRANITE);
    let as_text = r#"<tool_call>{"name": "weather", "arguments": "{\"city\": \"Århus\"}"}</tool_call>"#;
    assert_eq!(chat.parse(as_text).calls, [Ok(call)]);
}

#[test]
#[ignore = "downloads Granite 3.1 1B, and needs Python with transformers and PEFT"]
fn granites_mixture_of_experts_has_the_tokens_logprobs_and_gradients_of_transformers_and_peft() {
    check_conversation("ibm-granite/granite-3.1-1b-a400m-instruct");
}

#[test]
#[ignore = "downloads Granite 4.0 350M"]
fn quantised_granite_stays_near_bf16_on_what_that_samples() {
    let mut files = from_hub(GRANITE);
    let chat = Chat::read(&files.folder, &[], &Record::new()).unwrap();
    let questions = [
        "Why is the sky blue?",
        "Write a SQL query that finds each city's oldest resident.",
        "Write a Python function that merges two sorted lists.",
        "A train covers 150 km in 100 minutes. How fast is it? Show your steps.",
    ];
    let prompts = questions.map(|text| chat.context(&[Message::new(Role::User, text)]).unwrap().ids);
    let requests = Vec::from_iter((0..16).map(|seed| rollbook_core::Request {
        max_tokens: 48,
        stop_ids: chat.stop_ids(),
        ..request(&prompts[seed % prompts.len()], 1.0, seed as u64)
    }));
    let turns = Vec::from_iter(
        sampler(&load::<Native>(&files, Precision::Bf16)).sample(&requests).into_iter().map(Result::unwrap),
    );
    let exact = Vec::from_iter(turns.iter().flat_map(|turn| turn.logprobs.clone()));
    for (bits, bounds) in [(8, 0.001..0.06), (4, 0.06..0.6)] {
        files.config.quantize(Some(bits));
        let model = load::<Native>(&files, Precision::Bf16);
        let rounded = requests.iter().zip(&turns).flat_map(|(request, turn)| {
            base_logprobs(&model, &[json!([request.context, &turn.ids].concat())]).split_off(request.context.len() - 1)
        });
        let rounded = Vec::from_iter(rounded);
        let gap = mean_gap(&rounded, &exact);
        let kl = exact.iter().zip(&rounded).map(|(exact, rounded)| exact - rounded).sum::<f32>() / exact.len() as f32;
        println!(
            "in {bits} bits, {} tokens are off by {gap:.4} nats on average, and the KL divergence is {kl:.4}",
            exact.len()
        );
        assert!(bounds.contains(&gap));
    }
}
