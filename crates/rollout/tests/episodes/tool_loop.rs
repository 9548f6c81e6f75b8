//! rollbook's own agent loop.

use std::time::Duration;

use anyhow::anyhow;
use rollbook_core::{CallStatus, Request, Rng, Role, Sequence, StopReason};
use rollbook_rollout::Budgets;
use serde_json::json;

use crate::server::{Answer, serve};
use crate::{ANSWER, CALL, ROOMY, Scripted, Stage, assert_trained_as_sampled};

#[test]
fn odd_splits_survive_into_the_next_prompt_and_the_trainers_input() {
    let stage = Stage::new();
    let odd = ["he", "llo", "é", CALL].map(|piece| stage.chat.encode(piece).unwrap()).concat();
    assert_ne!(odd, stage.chat.encode(&format!("helloé{CALL}")).unwrap());
    assert_eq!(stage.chat.encode("é").unwrap().len(), 2);

    let answer = stage.chat.encode(ANSWER).unwrap();
    let (episode, contexts) = stage.recite(&[odd.clone(), answer.clone()], ROOMY, 9999);
    assert_eq!(episode.messages[1].content, "helloé");
    assert_eq!(episode.turns[0].sampled_ids, odd);
    let result = stage.chat.encode("\n<|im_start|>user\n<tool_response>{\"road\":\"clear\"}</tool_response><|im_end|>\n<|im_start|>assistant\n").unwrap();
    assert_eq!(contexts[1], [contexts[0].clone(), odd.clone(), result].concat());

    let [sequence] = &Sequence::from_turns(&episode.turns).unwrap()[..] else { panic!("the turns must merge") };
    assert_eq!(sequence.ids, [contexts[1].clone(), answer.clone()].concat());
    assert!(sequence.targets.iter().map(|target| sequence.ids[target.position]).eq([odd, answer].concat()));
    assert_eq!(
        sequence.targets.last().unwrap().sampler_logprob,
        Some(0.01f32.ln()),
        "an unlikely stop token keeps its own"
    );
}

#[test]
fn each_budget_has_its_own_stop_reason() {
    let stage = Stage::new();
    let ramble = "x".repeat(300);
    let hang = r#"<tool_call>{"name": "hang", "arguments": {}}</tool_call><|im_end|>"#;
    for (text, budgets, context_length, reason) in [
        (CALL, ROOMY, 9999, StopReason::TurnLimit),
        (&ramble, ROOMY, 9999, StopReason::TurnTokenLimit),
        (&ramble, Budgets { tokens_per_episode: 60, ..ROOMY }, 9999, StopReason::EpisodeTokenLimit),
        (CALL, Budgets { tokens_per_episode: 60, ..ROOMY }, 9999, StopReason::EpisodeTokenLimit),
        (&ramble, ROOMY, 60, StopReason::ContextLimit),
        (CALL, ROOMY, 60, StopReason::ContextLimit),
        (hang, Budgets { time: Duration::from_millis(200), ..ROOMY }, 9999, StopReason::TimeLimit),
        ("<tool_call>?<|im_end|>", Budgets { invalid_calls: 2, ..ROOMY }, 9999, StopReason::InvalidCallLimit),
    ] {
        let episode = stage.say(&[text], budgets, context_length);
        assert_eq!((episode.stop_reason, episode.final_text(), &episode.error), (reason, None, &None));
    }
}

#[test]
fn a_cut_off_call_is_a_length_stop_and_gets_no_stop_token() {
    let stage = Stage::new();
    let episode = stage.say(&[CALL], Budgets { tokens_per_turn: 2, ..ROOMY }, 9999);
    assert_eq!((episode.stop_reason, episode.calls.len()), (StopReason::TurnTokenLimit, 0));
    assert_eq!(episode.turns[0].sampled_ids, stage.chat.encode(CALL).unwrap()[..2]);
}

#[test]
fn an_episode_that_finishes_at_every_limit_is_complete() {
    let stage = Stage::new();
    let tokens = Sequence::from_turns(&stage.say(&[CALL, ANSWER], ROOMY, 9999).turns).unwrap()[0].ids.len();
    let exact = Budgets { turns: 2, tokens_per_turn: 4, tokens_per_episode: tokens, invalid_calls: 0, ..ROOMY };
    assert_eq!(stage.say(&[CALL, ANSWER], exact, tokens).final_text(), Some("go"));
}

#[test]
fn bad_calls_go_back_to_the_model_and_are_its_own_doing() {
    let stage = Stage::new();
    for (json, status) in [
        (r#"{"name": "look", "argu"#, CallStatus::Malformed),
        (r#"{"name": "look", "arguments": 3}"#, CallStatus::Malformed),
        (r#"{"name": "leap", "arguments": {}}"#, CallStatus::UnknownTool),
        (r#"{"name": "look", "arguments": {"at": 1}}"#, CallStatus::InvalidArguments),
    ] {
        let episode = stage.say(&[&format!("<tool_call>{json}</tool_call>{CALL}"), ANSWER], ROOMY, 9999);
        assert_eq!(episode.stop_reason, StopReason::Completed);
        assert_eq!(episode.calls.iter().map(|call| call.status).collect::<Vec<_>>(), [status, CallStatus::Ok]);
        let told = &episode.messages[2];
        assert!(told.role == Role::Tool && told.content.starts_with(r#"{"error":"#) && !told.content.contains("clear"));
        assert!(status != CallStatus::Malformed || episode.calls[0].arguments == json);
    }
}

#[test]
fn a_sampler_that_fails_a_fifth_of_its_calls_ends_only_those_episodes() {
    let stage = Stage::new();
    let mut rng = Rng::new(0, "faults");
    let mut failures = 0;
    let script = |request: &Request<'_>| {
        if rng.uniform() < 0.2 {
            failures += 1;
            return Err(anyhow!("the connection was cut"));
        }
        stage.chat.encode(if request.context.len() < 30 { CALL } else { ANSWER })
    };
    let episodes = stage.play(&mut Scripted { script, context_length: 9999, contexts: Vec::new() }, ROOMY, 50);
    let (failed, finished): (Vec<_>, Vec<_>) =
        episodes.iter().partition(|episode| episode.stop_reason == StopReason::SamplerError);
    assert!(failures > 5 && failed.len() == failures && finished.len() == 50 - failures);
    assert!(failed.iter().all(|episode| episode.error.as_deref() == Some("the connection was cut")));
    assert!(finished.iter().all(|episode| episode.final_text() == Some("go") && episode.turns.len() == 2));
}

#[test]
fn a_template_that_drops_earlier_reasoning_trains_each_token_once_under_its_own_context() {
    let stage = Stage::with(
        "hermes",
        json!({"user": {"script": "later"}, "tools": {"look": {"description": "", "sql": "select 1"}}}),
    );
    let turns =
        [format!("<think>a</think>{CALL}"), format!("<think>b</think>{ANSWER}"), format!("<think>c</think>{ANSWER}")];
    let (episode, contexts) = stage.recite(&turns.map(|text| stage.chat.encode(&text).unwrap()), ROOMY, 9999);
    assert_eq!(Vec::from_iter(episode.turns.iter().map(|turn| turn.parent_turn)), [None, Some(0), None, None]);
    assert_eq!(assert_trained_as_sampled(&episode, &contexts), 3);
    let [second, third] = [1, 2].map(|turn| stage.chat.decode(&contexts[turn]).unwrap());
    assert!(second.contains("<think>a") && !third.contains("<think>") && third.contains("green"), "{third}");
}

#[test]
fn a_scripted_user_speaks_until_the_script_ends_and_carries_no_loss() {
    let stage = Stage::with("hermes", json!({"user": {"script": "later"}}));
    let (episode, contexts) = stage.recite(&[stage.chat.encode(ANSWER).unwrap()], ROOMY, 9999);
    assert_eq!(
        Vec::from_iter(episode.messages.iter().map(|message| &*message.content)),
        ["red", "go", "green", "go", "amber", "go"]
    );
    assert_eq!((assert_trained_as_sampled(&episode, &contexts), episode.final_text()), (1, Some("go")));
    assert_eq!(stage.say(&[ANSWER], Budgets { turns: 2, ..ROOMY }, 9999).stop_reason, StopReason::TurnLimit);
}

#[test]
fn a_model_plays_the_user_from_its_own_side_and_its_failure_is_not_the_policys() {
    let url = serve(|request| {
        let messages = serde_json::from_slice::<serde_json::Value>(&request.body).unwrap()["messages"].take();
        let seen = Vec::from_iter(
            messages.as_array().unwrap().iter().map(|message| format!("{} {}", message["role"], message["content"])),
        )
        .join(" ")
        .replace('"', "");
        let (status, text) =
            match seen.split_once("user Hello. ").filter(|(system, _)| system.contains("Be cross.")).unwrap().1 {
                "assistant red user go" => (200, "Why?"),
                "assistant red user go assistant Why? user go" => (200, "Fine. ###STOP###"),
                _ => (400, ""),
            };
        Answer::json(status, json!({"choices": [{"message": {"content": text}}]}))
    });
    let user = json!({"url": url, "model": "m", "prompt": "Be {{ mood }}."});
    let stage = Stage::with("hermes", json!({"user": user, "tools": {"look": {"description": "", "sql": "select 1"}}}));
    let episode = stage.say(&[CALL, ANSWER], ROOMY, 9999);
    assert_eq!(
        (episode.stop_reason, episode.messages.len(), &*episode.messages[4].content),
        (StopReason::Completed, 6, "Why?")
    );
    assert_eq!(stage.say(&["stop<|im_end|>"], ROOMY, 9999).stop_reason, StopReason::EnvironmentError);
}

#[test]
fn an_episode_that_runs_out_of_time_keeps_its_final_state() {
    let endless = "with recursive n(i) as (select 1 union all select i + 1 from n) select max(i) from n";
    let tools = json!({"look": {"description": "", "sql": "insert into looks values (1)"}, "hang": {"description": "", "sql": endless}});
    let stage = Stage::with("hermes", json!({"setup": "create table looks (n)", "tools": tools}));
    let episode =
        stage.say(&[CALL, &CALL.replace("look", "hang")], Budgets { time: Duration::from_secs(2), ..ROOMY }, 9999);
    assert_eq!(
        (episode.stop_reason, episode.final_state.as_deref()),
        (StopReason::TimeLimit, Some(r#"{"looks":[{"n":1}]}"#))
    );
}

#[test]
fn a_tool_that_ends_the_episode_does_so_only_if_it_succeeds_and_even_in_the_last_turn() {
    let stage =
        Stage::with("hermes", json!({"tools": {"query": {"description": "", "run": "sql", "ends_episode": true}}}));
    let [good, bad] = ["select 1", "select x"].map(|query| {
        format!("<tool_call>{}</tool_call><|im_end|>", json!({"name": "query", "arguments": {"query": query}}))
    });
    for (turns, stop_reason, statuses) in [
        ([&good, &bad], StopReason::Completed, vec![CallStatus::Ok]),
        ([&bad, &good], StopReason::Completed, vec![CallStatus::Error, CallStatus::Ok]),
        ([&bad, &bad], StopReason::TurnLimit, vec![CallStatus::Error; 2]),
    ] {
        let episode = stage.say(&turns.map(String::as_str), Budgets { turns: 2, ..ROOMY }, 9999);
        assert_eq!(
            (episode.stop_reason, Vec::from_iter(episode.calls.iter().map(|call| call.status))),
            (stop_reason, statuses)
        );
    }
}
