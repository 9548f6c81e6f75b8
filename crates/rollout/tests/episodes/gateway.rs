//! Outside agents, through the gateway.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rollbook_core::{CallStatus, Role, StopReason};
use rollbook_rollout::Budgets;
use serde_json::{Value, json};

use crate::client::{Client, play, result_of, user};
use crate::{ANSWER, CALL, ROOMY, assert_trained_as_sampled};

#[test]
fn resent_history_maps_back_to_the_sampled_ids() {
    let odd = r#"he¦llo <tool_call>{"name":"look",  "arguments":{"b":1,"a":2}}</tool_call><|im_end|>"#;
    let (_, episode, contexts) = play("hermes", &[odd, ANSWER], ROOMY, |client| {
        let mut call = client.say(&[&user("red")]);
        call["tool_calls"][0]["function"]["arguments"] = r#"{ "a": 2, "b": 1 }"#.into();
        assert_eq!(client.say(&[&user("red"), &call, &result_of(&call)])["content"], "go");
        200
    });
    assert_eq!((assert_trained_as_sampled(&episode, &contexts), episode.final_text()), (1, Some("go")));
    assert_eq!((episode.calls[0].status, episode.calls[0].result.as_deref()), (CallStatus::Ok, Some("clear")));
}

#[test]
fn edited_history_starts_a_branch_and_text_put_in_the_policys_mouth_carries_no_loss() {
    let (stage, episode, contexts) = play("hermes", &[CALL, ANSWER], ROOMY, |client| {
        let (red, call) = (user("red"), client.say(&[&user("red")]));
        let mut answer = client.say(&[&red, &call, &result_of(&call)]);
        answer["content"] = "stop".into();
        let again = client.say(&[&red, &call, &result_of(&call), &answer, &user("sure?")]);
        client.say(&[&user("a summary")]);
        client.say(&[&red, &call, &result_of(&call), &answer, &user("sure?"), &again, &user("really?")]);
        200
    });
    assert_eq!(
        Vec::from_iter(episode.turns.iter().map(|turn| turn.parent_turn)),
        [None, Some(0), Some(0), None, Some(2)]
    );
    assert_eq!(assert_trained_as_sampled(&episode, &contexts), 3);
    assert!(stage.chat.decode(&contexts[4]).unwrap().contains("assistant\nstop<|im_end|>"));
    let said = episode.messages.iter().filter(|message| message.role != Role::Assistant);
    assert_eq!(
        Vec::from_iter(said.map(|message| &*message.content)),
        ["red", "clear", "sure?", "a summary", "really?"]
    );
}

#[test]
fn reasoning_that_the_agent_drops_is_left_to_the_template() {
    let turns = [format!("<think>a</think>{CALL}"), format!("<think>b</think>{ANSWER}")];
    let (_, episode, contexts) = play("hermes", &[&turns[0], &turns[1]], ROOMY, |client| {
        let mut call = client.say(&[&user("red")]);
        assert_eq!(call["reasoning_content"].take(), "a");
        let answer = client.say(&[&user("red"), &call, &result_of(&call)]);
        client.say(&[&user("red"), &call, &result_of(&call), &answer, &user("green")]);
        200
    });
    assert_eq!(Vec::from_iter(episode.turns.iter().map(|turn| turn.parent_turn)), [None, Some(0), None]);
    assert_eq!(assert_trained_as_sampled(&episode, &contexts), 2);
}

#[test]
fn a_stop_text_ends_the_turn_and_no_later_token_is_kept() {
    let (stage, episode, contexts) = play("hermes", &["act¦ Seen: made up<|im_end|>", ANSWER], ROOMY, |client| {
        let mut first = client.post("chat/completions", json!({"messages": [user("red")], "stop": "Seen:"})).1;
        let acted = first["choices"][0]["message"].take();
        assert_eq!(acted["content"], "act");
        client.post("chat/completions", json!({"messages": [user("red"), acted, user("Seen: clear")]})).0
    });
    assert_eq!(stage.chat.decode(&episode.turns[0].sampled_ids).unwrap(), "act Seen:");
    assert_eq!(assert_trained_as_sampled(&episode, &contexts), 2);
}

#[test]
fn reports_can_be_repeated_in_either_spelling_and_a_late_one_changes_nothing() {
    let kept = Arc::new(Mutex::new(None));
    let keep = kept.clone();
    let (_stage, episode, _) = play("hermes", &[ANSWER], ROOMY, move |client| {
        *keep.lock().unwrap() = Some(client.clone());
        std::thread::spawn(move || {
            let id = client.text("/metadata/rolloutId");
            let bearer = client.bearer();
            let headers = [("authorization", &*bearer), ("X-Amzn-SageMaker-Trajectory-Id", id)];
            let post = |path: &str, body: Value| {
                client.send(&format!("{}/{path}", client.text("/metadata/endpoint")), &headers, &body.to_string()).0
            };
            let chat = json!({"model": "default", "messages": [user("red")]});
            let done = json!({"JobArn": "rollbook", "TrajectoryId": id, "Status": "ready"});
            let statuses = [
                post("v1/chat/completions", chat.clone()),
                post("v1/chat/completions", chat.clone()),
                client.post("update-reward", json!({"metrics": {"steps": 2}, "client_token": "a"})).0,
                client.post("update-reward", json!({"metrics": {"steps": 9}, "client_token": "a"})).0,
                post("complete-rollout", done.clone()),
                post("complete-rollout", json!({"Status": "failed"})),
                post("v1/chat/completions", chat),
                post("update-reward", json!({"Rewards": [1, 2, 3]})),
                post("update-reward", json!({"Rewards": ["high"]})),
            ];
            let rewards =
                if statuses == [200, 200, 200, 200, 200, 200, 400, 400, 400] { json!([0.25, 1]) } else { json!(-1) };
            post("update-reward", json!({"TrajectoryId": id, "Rewards": rewards}));
        });
        202
    });
    assert_eq!(
        (episode.stop_reason, episode.agent_report.as_deref()),
        (StopReason::Completed, Some(r#"{"rewards":[0.25,1.0],"metrics":{"steps":2.0}}"#))
    );
    let late = kept.lock().unwrap().take().unwrap();
    assert_eq!(late.post("update-reward", json!({"reward": 0})), (200, json!({"status": "skipped"})));
    assert_eq!(late.post("chat/completions", json!({"messages": [user("red")]})).1["error"]["code"], "rollout_ended");
}

#[test]
fn a_request_needs_its_own_rollouts_token_and_a_size_within_the_limit() {
    let (_, episode, _) = play("hermes", &[ANSWER], ROOMY, |client| {
        let url = format!("{}/chat/completions", client.text("/base_url"));
        let body = json!({"messages": [user("red")]}).to_string();
        let bearer = client.bearer();
        let image = json!({"role": "user", "content": [{"type": "image_url"}]});
        let statuses = [
            client.send(&url, &[], &body).0,
            client.send(&url, &[("authorization", "Bearer guess")], &body).0,
            client.send(&url.replace("g.0", "g.1"), &[("authorization", &bearer)], &body).0,
            client.post("chat/completions", json!({"messages": [user(&"x".repeat(5000))]})).0,
            client.send(&url, &[("authorization", &bearer)], &"[".repeat(4000)).0,
            client.post("chat/completions", json!({"messages": [image]})).0,
            client.post("chat/completions", json!({"messages": []})).0,
            client.post("embeddings", json!({})).0,
        ];
        assert!(
            url.starts_with("http://127.0.0.1:") && statuses == [401, 401, 401, 413, 400, 400, 400, 404],
            "{statuses:?}"
        );
        client.say(&[&user("red")]);
        200
    });
    assert_eq!((episode.stop_reason, episode.turns.len()), (StopReason::Completed, 1));
}

#[test]
fn an_agents_failure_is_not_the_policys_and_a_budget_is_not_the_agents() {
    let chat = |client: &Client| client.post("chat/completions", json!({"messages": [user("red")]})).0;
    let ending = |budgets, agent: Box<dyn Fn(Client) -> u16 + Send + Sync>| {
        let episode = play("hermes", &[ANSWER], budgets, agent).1;
        (episode.stop_reason, episode.error.unwrap_or_default())
    };
    let crashes = ending(ROOMY, Box::new(move |client| chat(&client) + 300));
    let reports = ending(
        ROOMY,
        Box::new(|client| client.post("complete-rollout", json!({"status": "failed", "error": client.bearer()})).0),
    );
    let is_silent = ending(ROOMY, Box::new(|_| 200));
    for ((reason, error), cause) in
        [(crashes, "answered 500"), (reports, "a failure: Bearer [redacted]"), (is_silent, "never called")]
    {
        assert!(reason == StopReason::AgentError && error.contains(cause), "{error}");
    }
    let short = |client: Client| client.post("chat/completions", json!({"messages": [user("red")], "max_tokens": 1})).0;
    assert_eq!(ending(ROOMY, Box::new(short)).0, StopReason::Completed);
    let gives_up = move |client: Client| {
        chat(&client);
        client.post("complete-rollout", json!({"status": "failed", "error": "cut off"})).0
    };
    assert_eq!(
        ending(Budgets { tokens_per_turn: 1, ..ROOMY }, Box::new(gives_up)),
        (StopReason::TurnTokenLimit, "cut off".into())
    );
    let goes_on = move |client: Client| std::iter::repeat_with(|| chat(&client)).find(|&status| status != 200).unwrap();
    assert_eq!(ending(ROOMY, Box::new(goes_on)).0, StopReason::TurnLimit);
    assert_eq!(ending(Budgets { tokens_per_episode: 3, ..ROOMY }, Box::new(goes_on)).0, StopReason::EpisodeTokenLimit);
    assert_eq!(
        ending(Budgets { time: Duration::from_secs(2), ..ROOMY }, Box::new(move |client| chat(&client) + 2)).0,
        StopReason::TimeLimit
    );
}
