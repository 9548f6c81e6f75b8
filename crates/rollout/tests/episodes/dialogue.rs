//! Which of an agent's calls become its episode, when it retries, hangs up, or calls other models and other rollouts.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, Mutex};

use rollbook_core::{Episode, Request, Role, StopReason};
use serde_json::{Value, json};

use crate::client::{Client, play, result_of, user, with_agent};
use crate::server::{Answer, serve};
use crate::{ANSWER, Budgets, CALL, ROOMY, Scripted, Stage, assert_trained_as_sampled};

fn said(episode: &Episode) -> Vec<&str> {
    episode.messages.iter().filter(|message| message.role != Role::Assistant).map(|message| &*message.content).collect()
}

/// The agent's first call is answered with `first`, a tool call. It hangs up on its second while that is being sampled,
/// and then `go_on` gets that call's body. Gives the episode, and the context of each turn that was sampled.
fn with_hang_up(first: &str, go_on: fn(&Client, Value) -> u16) -> (Stage, Episode, Vec<Vec<u32>>) {
    let meeting = Arc::new(Barrier::new(2));
    let with_sampler = meeting.clone();
    let stage = with_agent("hermes", json!({}), move |client| {
        let call = client.say(&[&user("red")]);
        let tools = json!([{"type": "function", "function": {"name": "look", "parameters": {}}}]);
        let body = json!({"messages": [user("red"), call, result_of(&call)], "tools": tools});
        let (address, path) = client.text("/base_url").trim_start_matches("http://").split_once('/').unwrap();
        let mut stream = TcpStream::connect(address).unwrap();
        let head = format!(
            "host: {address}\r\nauthorization: {}\r\ncontent-length: {}",
            client.bearer(),
            body.to_string().len()
        );
        write!(stream, "POST /{path}/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}").unwrap();
        with_sampler.wait();
        stream.shutdown(Shutdown::Write).unwrap();
        // The gateway closes its side once it has seen the client go.
        stream.read_to_end(&mut Vec::new()).ok();
        std::thread::sleep(std::time::Duration::from_millis(200));
        with_sampler.wait();
        go_on(&client, body)
    });
    let mut count = 0;
    let script = |_: &Request<'_>| {
        count += 1;
        if count == 2 {
            meeting.wait();
            meeting.wait();
        }
        stage.chat.encode(if count < 3 { first } else { ANSWER })
    };
    let mut sampler = Scripted { script, context_length: 9999, contexts: Vec::new() };
    let episode = stage.play(&mut sampler, ROOMY, 1).remove(0);
    let contexts = sampler.contexts;
    (stage, episode, contexts)
}

#[test]
fn a_turn_that_was_never_received_is_left_out() {
    let (stage, episode, contexts) = with_hang_up(CALL, |_, _| 200);
    assert_eq!((contexts.len(), assert_trained_as_sampled(&episode, &contexts[..1])), (2, 1));
    assert_eq!((said(&episode), episode.messages.len(), episode.calls.len()), (vec!["red", "clear"], 3, 1));
    assert!(stage.agent.unwrap().take_notes()[0].contains("stopped waiting for 1 turns"));

    let (_, episode, mut contexts) = with_hang_up(CALL, |client, mut body| {
        body["messages"].as_array_mut().unwrap().push(user("hurry"));
        client.post("chat/completions", body).0
    });
    contexts.remove(1);
    assert_eq!(assert_trained_as_sampled(&episode, &contexts), 1);
    assert_eq!((said(&episode), episode.final_text()), (vec!["red", "clear", "hurry"], Some("go")));
}

#[test]
fn a_crash_on_a_time_out_is_not_blamed_on_a_bad_call_that_the_agent_had_outlived() {
    let (_, episode, _) = with_hang_up(&CALL.replace("look", "fly"), |_, _| 500);
    assert_eq!(episode.stop_reason, StopReason::AgentError);
}

#[test]
fn a_retry_gets_the_turn_that_it_missed_and_nothing_is_sampled_twice() {
    let (_, episode, contexts) = with_hang_up(CALL, |client, body| {
        let url = format!("{}/chat/completions", client.text("/base_url"));
        let retry = |count| {
            let headers = [("authorization", &*client.bearer()), ("x-stainless-retry-count", count)];
            client.send(&url, &headers, &body.to_string()).1["choices"].take()
        };
        assert_eq!(retry("1"), retry("2"));
        200
    });
    assert_eq!((episode.stop_reason, episode.turns.len()), (StopReason::Completed, 2));
    assert_eq!(assert_trained_as_sampled(&episode, &contexts), 1);
}

#[test]
fn a_shorter_retry_does_not_erase_a_budgets_stop() {
    let budgets = Budgets { tokens_per_episode: 40, ..ROOMY };
    let (_, episode, _) = play("hermes", &[ANSWER], budgets, |client| {
        let ask = |text: &str| client.post("chat/completions", json!({"messages": [user(text)]})).0;
        assert_eq!([ask("red"), ask(&"red ".repeat(50)), ask("red")], [200, 400, 400]);
        client.post("complete-rollout", json!({"reward": 0.5})).0
    });
    assert_eq!((episode.stop_reason, episode.turns.len()), (StopReason::EpisodeTokenLimit, 1));
    assert!(episode.agent_report.is_some());
}

#[test]
fn only_calls_to_the_policy_are_trained_on() {
    // Each call is its model, and whether it offers tools.
    type Calls = &'static [(&'static str, bool)];
    let cases: [(Value, Calls, &[&str]); 7] = [
        (json!([]), &[("a", false), ("a", false)], &["0", "1"]),
        (json!([]), &[("judge", true), ("default", false)], &["1"]),
        (json!([]), &[("a", true), ("judge", false), ("a", false)], &["0", "2"]),
        (json!([]), &[("guard", false), ("a", true)], &[]),
        (json!([]), &[("a", false), ("judge", false)], &[]),
        (json!(["a", "b"]), &[("judge", true), ("a", false), ("b", false)], &["1", "2"]),
        (json!(["a"]), &[("b", true)], &[]),
    ];
    for (policy_models, calls, trained) in cases {
        let stage = with_agent("hermes", json!({"policy_models": policy_models}), move |client| {
            for (number, (model, has_tools)) in calls.iter().enumerate() {
                let tools = has_tools.then(|| json!([{"function": {"name": "look"}}]));
                let body = json!({"model": model, "messages": [user(&number.to_string())], "tools": tools});
                assert_eq!(client.post("chat/completions", body).0, 200);
            }
            200
        });
        let episode = stage.say(&[ANSWER], ROOMY, 9999);
        assert_eq!(episode.turns.len(), trained.len());
        match &episode.error {
            Some(cause) => assert!(trained.is_empty() && cause.contains("say in agent.policy_models")),
            None => assert_eq!(said(&episode), trained),
        }
        assert_eq!(stage.agent.unwrap().take_notes().is_empty(), calls.len() == trained.len());
    }
}

#[test]
fn a_call_to_another_model_goes_to_its_server_without_the_rollouts_key() {
    let url = serve(|request| {
        Answer::json(
            200,
            json!({"head": format!("{} {:?}", request.path, request.headers), "body": String::from_utf8(request.body).unwrap()}),
        )
    });
    let stage = with_agent("hermes", json!({"other_models": {"judge": {"url": format!("{url}/v1")}}}), |client| {
        for path in ["chat/completions", "messages", "embeddings"] {
            let body = json!({"model": "judge", "input": "red"});
            let seen = client.post(path, body.clone()).1;
            let head = seen["head"].as_str().unwrap();
            assert!(head.contains(&format!("/v1/{path} ")) && !head.contains(client.text("/api_key")), "{head}");
            assert_eq!(seen["body"], body.to_string());
        }
        client.say(&[&user("red")]);
        200
    });
    let episode = stage.say(&[ANSWER], ROOMY, 9999);
    assert_eq!((episode.stop_reason, episode.turns.len()), (StopReason::Completed, 1));
}

#[test]
fn an_episode_whose_judge_never_answered_has_no_reward_whatever_the_agent_reports() {
    for (tries, reason) in [(1, StopReason::AgentError), (2, StopReason::Completed)] {
        let is_up = AtomicBool::new(false);
        let url = serve(move |_| Answer::json(if is_up.swap(true, Ordering::SeqCst) { 200 } else { 503 }, json!({})));
        let stage = with_agent("hermes", json!({"other_models": {"judge": {"url": url}}}), move |client| {
            client.say(&[&user("red")]);
            (0..tries).for_each(|_| _ = client.post("chat/completions", json!({"model": "judge"})));
            client.post("complete-rollout", json!({"reward": 0})).0
        });
        assert_eq!(stage.say(&[ANSWER], ROOMY, 9999).stop_reason, reason);
    }
}

#[test]
fn one_rollouts_key_opens_no_other_and_sagemakers_id_is_a_key() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let both = Arc::new(Barrier::new(2));
    let stage = with_agent("hermes", json!({}), move |client| {
        let response = client.post("responses", json!({"input": "red"})).1;
        seen.lock().unwrap().push((client.clone(), response["id"].clone()));
        both.wait();
        let (other, response) = seen.lock().unwrap().iter().find(|(other, _)| other.0 != client.0).cloned().unwrap();
        let root = client.text("/metadata/endpoint");
        let own_id = client.text("/metadata/rolloutId");
        let other_id = other.text("/rollout_id").replace('/', ".");
        let report = |bearer: &str, id: &str| {
            let body = json!({"TrajectoryId": id, "Rewards": [if id == own_id { 1 } else { -1 }]});
            client.send(&format!("{root}/update-reward"), &[("authorization", bearer)], &body.to_string()).0
        };
        let call = |header: &str, key: &str, path: &str| {
            let body = json!({"input": "red", "messages": [user("red")]}).to_string();
            client.send(&format!("{}/{path}", other.text("/base_url")), &[(header, key)], &body).0
        };
        let refused = [
            call("authorization", &client.bearer(), "chat/completions"),
            call("authorization", &client.bearer(), "responses"),
            call("x-api-key", client.text("/api_key"), "messages"),
            call("x-amzn-sagemaker-trajectory-id", own_id, "chat/completions"),
            report(&client.bearer(), &other_id),
            report("Bearer sagemaker-api-key-x", &other_id),
            report("Bearer sagemaker-api-key-x", &format!("{other_id}--{}", client.text("/api_key"))),
        ];
        let borrowed = client.post("responses", json!({"input": "red", "previous_response_id": response})).0;
        let own = report("Bearer sagemaker-api-key-x", own_id);
        both.wait();
        if (refused, borrowed, own) == ([401; 7], 400, 200) { 200 } else { 500 }
    });
    let script = |_: &Request<'_>| stage.chat.encode(ANSWER);
    for episode in stage.play(&mut Scripted { script, context_length: 9999, contexts: Vec::new() }, ROOMY, 2) {
        assert_eq!((episode.stop_reason, episode.turns.len()), (StopReason::Completed, 1));
        assert_eq!(episode.agent_report.as_deref(), Some(r#"{"rewards":[1.0],"metrics":{}}"#));
    }
}
