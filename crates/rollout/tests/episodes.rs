//! The agent loop, with real templates and tools, and a scripted sampler that injects faults.

#![allow(clippy::unwrap_used)]

#[path = "../../../tests/support.rs"]
mod support;

use std::time::Duration;

use anyhow::{Result, anyhow};
use rollbook_chat::Chat;
use rollbook_core::{
    CallStatus, Completion, Episode, Finish, Record, Request, Rng, Role, Sampler, Sampling, Sequence, StopReason, Task,
};
use rollbook_env::{Environment, SqliteEnvironment};
use rollbook_rollout::{Budgets, Harness};
use serde_json::json;

const CALL: &str = r#"<tool_call>{"name": "look", "arguments": {}}</tool_call><|im_end|>"#;
const ANSWER: &str = "go<|im_end|>";
const ROOMY: Budgets = Budgets {
    turns: 9,
    tokens_per_turn: 200,
    tokens_per_episode: 2000,
    invalid_calls: 9,
    time: Duration::from_secs(3600),
};

struct Stage {
    chat: Chat,
    environment: SqliteEnvironment,
}

/// Says what `script` gives for each request, cut off as a real sampler would cut it.
struct Scripted<F> {
    script: F,
    context_length: usize,
    contexts: Vec<Vec<u32>>,
}

impl<F: FnMut(&Request<'_>) -> Result<Vec<u32>>> Sampler for Scripted<F> {
    fn context_length(&self) -> usize {
        self.context_length
    }

    fn computed_tokens(&self) -> usize {
        0
    }

    fn sample(&mut self, requests: &[Request<'_>]) -> Vec<Result<Completion>> {
        let answers = requests.iter().map(|request| {
            assert!(request.max_tokens > 0 && request.context.len() + request.max_tokens <= self.context_length);
            self.contexts.push(request.context.to_vec());
            let mut ids = (self.script)(request)?;
            ids.truncate(request.max_tokens);
            let finish = if request.stop_ids.contains(ids.last().unwrap()) { Finish::Stop } else { Finish::Length };
            Ok(Completion { logprobs: vec![0.01f32.ln(); ids.len()], ids, kept_ids: None, finish })
        });
        answers.collect()
    }
}

impl Stage {
    fn new() -> Self {
        let endless = "with recursive n(i) as (select 1 union all select i + 1 from n) select max(i) from n";
        let settings = json!({"tools": {
            "look": {"description": "", "sql": "select 'clear' as road", "one_row": true,
                     "parameters": {"type": "object", "additionalProperties": false}},
            "hang": {"description": "", "sql": endless},
        }});
        let environment =
            SqliteEnvironment::new(&serde_json::from_value(settings).unwrap(), 0, |_| unreachable!()).unwrap();
        let folder = tempfile::tempdir().unwrap();
        support::write_tiny_chat(folder.path(), "hermes");
        Self { chat: Chat::read(folder.path(), environment.tools(), &Record::new()).unwrap(), environment }
    }

    fn play(&self, sampler: &mut dyn Sampler, budgets: Budgets, episodes: u64) -> Vec<Episode> {
        let task = Task { task_id: "t".into(), system: None, prompt: "red".into() };
        let sampling = Sampling { temperature: 1.0, top_p: 1.0, top_k: 0 };
        let starts: Vec<_> = (0..episodes).map(|seed| (&task, seed)).collect();
        Harness { chat: &self.chat, environment: &self.environment, sampling, budgets }.play(sampler, &starts)
    }

    /// One episode of `turns`, the last of which repeats for ever. Also gives the context of each request.
    fn recite(&self, turns: &[Vec<u32>], budgets: Budgets, context_length: usize) -> (Episode, Vec<Vec<u32>>) {
        let mut turns = turns.iter().chain(std::iter::repeat(turns.last().unwrap()));
        let mut sampler = Scripted {
            script: |_: &Request<'_>| Ok(turns.next().unwrap().clone()),
            context_length,
            contexts: Vec::new(),
        };
        (self.play(&mut sampler, budgets, 1).remove(0), sampler.contexts)
    }

    fn say(&self, turns: &[&str], budgets: Budgets, context_length: usize) -> Episode {
        self.recite(
            &turns.iter().map(|text| self.chat.encode(text).unwrap()).collect::<Vec<_>>(),
            budgets,
            context_length,
        )
        .0
    }
}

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
    let (stage, ramble) = (Stage::new(), "x".repeat(300));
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
    let (stage, mut rng, mut failures) = (Stage::new(), Rng::new(0, "faults"), 0);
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
