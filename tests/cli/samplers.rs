//! Sampling on an inference server.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::crossing::{Crossing, STEP};
use crate::folder::assert_says;
use crate::mock_sampler::{self, Mock};
use crate::server::{Answer, serve};

pub(crate) fn on_server(crossing: Crossing, kind: &str) -> (Crossing, Arc<Mutex<Mock>>) {
    let (url, mock) = mock_sampler::start(&crossing.path("model"));
    crossing.edit("crossing.toml", |text| format!("{text}\n[sampler]\nkind = '{kind}'\nurl = '{url}/v1'\n"));
    (crossing, mock)
}

#[test]
fn each_policy_is_loaded_under_a_new_name_and_old_ones_are_unloaded() {
    for (kind, flags) in [("vllm", "--set sampler.sleep=true"), ("sglang", "")] {
        let (crossing, mock) = on_server(Crossing::quick(), kind);
        crossing.stages(
            "run",
            &format!("--steps 5 --set train.max_steps_off_policy=1 --set rollout.temperature=1.3 {flags}"),
        );
        assert_eq!(
            crossing.rows("select count(*), max(value) < 1e-3 from metrics where name = 'training/mismatch/max'"),
            json!([[5, true]])
        );
        let mock = mock.lock().unwrap();
        let count = |route: &str| mock.orders.iter().filter(|order| order.contains(route)).count();
        // Five policies sampled steps, of which two stay; two were evaluated, of which one does.
        assert_eq!(
            [
                count("/load_"),
                count("/unload_"),
                mock.adapters.len(),
                crossing.path("adapters").read_dir().unwrap().count()
            ],
            [7, 4, 3, 3]
        );
        assert!(
            mock.is_asleep == (kind == "vllm") && count("/sleep") == count("/wake_up") + usize::from(mock.is_asleep)
        );
        assert_eq!(
            mock.orders[0].starts_with("/sleep"),
            mock.is_asleep,
            "the trainer was loaded beside a server that is awake"
        );
    }
}

#[test]
fn a_worker_for_a_trained_policy_loads_no_weights() {
    let (crossing, _mock) = on_server(Crossing::quick(), "vllm");
    crossing.stages("prepare sft", "");
    assert!(!crossing.stages("rollout", "").contains("model: on"));
}

#[test]
fn a_server_that_ignores_the_adapter_or_the_temperature_stops_the_run() {
    let (crossing, mock) = on_server(Crossing::quick(), "vllm");
    mock.lock().unwrap().ignores_adapters = true;
    assert_says(
        &crossing.fails("run crossing.toml", 2),
        &["the server does not run crossing/sft: it ignores the adapter"],
    );
    assert_eq!(crossing.rows("select distinct phase from rollouts where source = 'sampled'"), json!([["base"]]));

    mock.lock().map(|mut mock| (mock.ignores_adapters, mock.gives_raw_logprobs) = (false, true)).unwrap();
    assert_says(
        &crossing.fails("run crossing.toml --set rollout.temperature=0.6 --set eval.temperature=1", 2),
        &["ignore the temperature", "--logprobs-mode"],
    );
    mock.lock().unwrap().max_model_len = 100;
    assert_says(&crossing.fails("run crossing.toml", 2), &["reads at most 100 tokens", "--max-model-len"]);
    assert_says(&crossing.fails("run crossing.toml --set rollout.top_p=0.9", 2), &["RL needs rollout.top_p = 1"]);
}

#[test]
fn with_a_fifth_of_requests_failing_each_sample_is_one_row_and_no_failure_is_a_reward() {
    for (kind, retries) in [("vllm", 0), ("sglang", 4)] {
        let (crossing, mock) = on_server(Crossing::warmed_up(), kind);
        mock.lock().unwrap().failure_rate = 0.2;
        let log = crossing.stages(
            &format!("{STEP} {STEP}"),
            &format!("--set sampler.max_retries={retries} --set rollout.tasks_per_step=8"),
        );
        assert_eq!(crossing.rows("select count(*), count(distinct rollout_id) from rewards"), json!([[128, 128]]));
        let fates = "select stop_reason = 'sampler_error', reward is null, bool_or(excluded_reason is null), count(*)
                     from rollouts join rewards on rewards.rollout_id = rollouts.rollout_id join batches on batches.rollout_id = rollouts.rollout_id group by 1, 2 order by 1";
        let fates = crossing.rows(fates);
        assert_eq!(fates, json!([[false, false, true, fates[0][3]], [true, true, false, fates[1][3]]]));
        // Retries leave only the 400s, which are a quarter of the failures.
        assert!(if retries == 0 { 30..70 } else { 4..25 }.contains(&fates[1][3].as_i64().unwrap()), "{fates}");
        assert_says(&log, &["episodes failed, and get no reward"]);

        mock.lock().unwrap().failure_rate = 1.0;
        assert_says(
            &crossing.fails("rollout crossing.toml --set sampler.max_retries=0", 1),
            &["all 32 episodes failed"],
        );
    }
}

#[test]
fn a_server_that_restarts_is_sent_its_adapter_again_and_fails_only_the_episodes_under_way() {
    let (crossing, mock) = on_server(Crossing::warmed_up(), "vllm");
    mock.lock().unwrap().turns_before_restart = Some(20);
    crossing.stages(
        "rollout",
        "--set rollout.tasks_per_step=12 --set rollout.group_size=4 --set rollout.max_concurrency=8",
    );
    assert_eq!(mock.lock().unwrap().orders, ["/v1/load_lora_adapter"; 2]);
    let count = |condition| crossing.number(&format!("select count(*) from rollouts where step = 1 and {condition}"));
    assert_eq!(count("source = 'sampled' and split = 'train'"), 48.0);
    assert!(count("stop_reason = 'sampler_error'") <= 8.0);
}

/// It looks at the road once, and then says what the light calls for.
fn teacher(body: &Value) -> Option<Answer> {
    let messages = body["messages"].as_array().unwrap();
    let call = json!({"id": "x", "function": {"name": "look", "arguments": "{}"}});
    let last = messages.last().unwrap();
    assert!(
        body["tools"][0]["function"]["name"] == "look"
            && (last["role"] == "user" || last["tool_call_id"] == messages[messages.len() - 2]["tool_calls"][0]["id"])
    );
    let answer = if messages[0]["content"].as_str().unwrap().contains("red") { "stop" } else { "go" };
    let message = match last["content"].as_str().unwrap().contains("clear") {
        true => json!({"role": "assistant", "content": format!("<final_output>{answer}</final_output>")}),
        false => json!({"role": "assistant", "content": null, "tool_calls": [call]}),
    };
    Answer::json(200, json!({"choices": [{"message": message, "finish_reason": "stop"}]}))
}

fn chat_flags(url: &str) -> String {
    format!("--set name=teacher --set sampler.kind=chat --set sampler.model=big --set sampler.url={url}")
}

#[test]
fn a_chat_endpoint_is_a_reference_and_a_source_of_demonstrations() {
    let crossing = Crossing::new();
    let url = serve(|request| teacher(&serde_json::from_slice(&request.body).unwrap()));
    let log = crossing
        .stages("run", &format!("{} --set rollout.tasks_per_step=20 --set rollout.group_size=2", chat_flags(&url)));
    assert_says(&log, &["big is a fixed policy", "40 fixed_policy", "base succeeds on 100.0%"]);
    assert_eq!(crossing.rows("select base_model, (select count(*) from turns) from policies"), json!([["big", 0]]));

    crossing.edit("crossing.toml", |text| {
        text.replace(
            "demonstrations = \"demonstrations.jsonl\"",
            "query = \"select rollout_id from rewards where reward = 1\"",
        )
    });
    crossing.stages("prepare sft eval", "");
    assert!(crossing.number("select value from metrics where phase = 'sft' and name = 'test/success_rate'") > 0.8);
    assert_eq!(crossing.number("select count(*) from batches join rollouts using (rollout_id) where batches.step = 0 and split <> 'train' and excluded_reason is null"), 0.0);
    assert_says(&crossing.ok("compare crossing@base teacher").0, &["teacher/base is better"]);
}

#[test]
fn requests_keep_to_the_limits_and_a_silent_server_fails_only_its_episodes() {
    let busy = AtomicUsize::new(0);
    let most = Arc::new(AtomicUsize::new(0));
    let arrivals = Arc::new(Mutex::new(Vec::new()));
    let seen_most = most.clone();
    let seen = arrivals.clone();
    let url = serve(move |request| {
        let is_first = seen.lock().map(|mut seen| (seen.push(Instant::now()), seen.len() == 1).1).unwrap();
        if is_first {
            std::thread::sleep(Duration::from_secs(600));
        }
        seen_most.fetch_max(busy.fetch_add(1, SeqCst) + 1, SeqCst);
        std::thread::sleep(Duration::from_millis(100));
        busy.fetch_sub(1, SeqCst);
        teacher(&serde_json::from_slice(&request.body).unwrap())
    });
    let crossing = Crossing::quick();
    let limits = "--set sampler.max_seconds=2 --set sampler.max_retries=0 --set sampler.max_concurrency=2";
    crossing.stages("prepare rollout", &format!("{} {limits}", chat_flags(&url)));
    assert_eq!(
        crossing.rows("select stop_reason, count(*) from rollouts where step = 1 group by 1 order by 1"),
        json!([["completed", 11], ["sampler_error", 1]])
    );
    assert!(most.load(SeqCst) <= 2);

    let before = arrivals.lock().unwrap().len();
    let started = Instant::now();
    crossing.stages("rollout", &format!("{} --set sampler.max_requests_per_second=8", chat_flags(&url)));
    let mut later = arrivals.lock().unwrap().split_off(before).into_iter().zip(0..);
    assert!(later.all(|(at, earlier)| at - started >= Duration::from_millis(125) * earlier));
}

#[test]
fn a_task_that_always_fails_gets_no_reward_and_blocks_no_step() {
    let doomed = Mutex::new(None);
    let url = serve(move |request| {
        let body: Value = serde_json::from_slice(&request.body).unwrap();
        if *doomed.lock().unwrap().get_or_insert(body["messages"][0].clone()) != body["messages"][0] {
            return teacher(&body);
        }
        Answer::json(
            200,
            json!({"choices": [{"message": {"role": "assistant", "content": ""}, "finish_reason": "abort"}]}),
        )
    });
    let crossing = Crossing::quick();
    let flags = format!(
        "{} --set score.reward=strict --set rollout.max_concurrency=3 --set sampler.api_key_env=KEY",
        chat_flags(&url)
    );
    for stage in ["prepare", "rollout", "score"] {
        // The key is a word of every answer.
        crate::folder::finish(crossing.command(&format!("{stage} crossing.toml {flags}")).env("KEY", "output"), 0);
    }
    assert_eq!(
        crossing.rows("select stop_reason, reward, count(*) from rollouts join rewards using (rollout_id) group by 1, 2 order by 1"),
        json!([["completed", 1.0, 9], ["sampler_error", null, 3]])
    );
}

#[test]
fn a_turn_of_llama_cpp_that_splits_a_character_keeps_its_tokens() {
    let crossing = Crossing::quick();
    let chat = rollbook_chat::Chat::read(&crossing.path("model"), &[], &rollbook_core::Record::new()).unwrap();
    let url = serve(move |request| {
        let body: Value = serde_json::from_slice(&request.body).unwrap();
        Answer::json(
            200,
            match &*request.path {
                "/detokenize" => json!({"content": chat.decode(&crate::support::ids(&body["tokens"])).unwrap()}),
                _ => json!({"tokens": [7, 8], "completion_probabilities": [{"prob": 0.5}], "stop_type": "eos"}),
            },
        )
    });
    crossing.stages("prepare rollout", &format!("--set sampler.kind=llama_cpp --set sampler.url={url}"));
    assert_eq!(
        crossing.rows("select distinct sampled_ids, coalesce(cardinality(logprobs), 0) from turns"),
        json!([[[7, 8], 0]])
    );
}
