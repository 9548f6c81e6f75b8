//! Episodes, with real templates and tools, and a scripted sampler that injects faults.

#![allow(clippy::unwrap_used)]

mod arena;
mod client;
mod dialogue;
mod gateway;
mod openenv;
mod protocols;
#[path = "../../../../tests/cli/server.rs"]
#[allow(dead_code)]
mod server;
#[path = "../../../../tests/support.rs"]
mod support;
mod tool_loop;

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use rollbook_chat::Chat;
use rollbook_core::{Completion, Episode, Finish, Record, Request, Sampler, Sampling, Sequence, Task};
use rollbook_env::{Environment, Inputs};
use rollbook_rollout::{Agent, Budgets, Harness, Policy, Start};
use serde_json::{Value, json};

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
    environment: Environment,
    agent: Option<Agent>,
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

fn task() -> Task {
    let input = serde_json::from_value(json!({"later": ["green", "amber"], "mood": "cross"})).unwrap();
    Task { task_id: "t".into(), system: None, prompt: "red".into(), input }
}

impl Stage {
    fn new() -> Self {
        let endless = "with recursive n(i) as (select 1 union all select i + 1 from n) select max(i) from n";
        let settings = json!({"tools": {
            "look": {"description": "", "sql": "select 'clear' as road", "one_row": true,
                     "parameters": {"type": "object", "additionalProperties": false}},
            "hang": {"description": "", "sql": endless},
        }});
        Self::with("hermes", settings)
    }

    fn with(template: &str, settings: Value) -> Self {
        let inputs =
            Inputs { seed: 0, folder: Path::new(""), read: &|_, _| unreachable!(), queried: Vec::new(), agent: None };
        let environment = Environment::new(&serde_json::from_value(settings).unwrap(), inputs).unwrap();
        let folder = tempfile::tempdir().unwrap();
        support::write_tiny_chat(folder.path(), template);
        Self { chat: Chat::read(folder.path(), environment.tools(), &Record::new()).unwrap(), environment, agent: None }
    }

    fn play(&self, sampler: &mut dyn Sampler, budgets: Budgets, episodes: u64) -> Vec<Episode> {
        self.play_task(&task(), sampler, budgets, episodes)
    }

    fn play_task(&self, task: &Task, sampler: &mut dyn Sampler, budgets: Budgets, episodes: u64) -> Vec<Episode> {
        let sampling = Sampling { temperature: 1.0, top_p: 1.0, top_k: 0 };
        let agent = self.agent.as_ref();
        let ids = Vec::from_iter((0..episodes).map(|number| format!("run/g/{number}")));
        let starts = Vec::from_iter((0..).zip(&ids).map(|(seed, id)| Start { id, task, seed }));
        Harness { chat: &self.chat, environment: &self.environment, agent, sampling, budgets }
            .play(Policy::Local(sampler), &starts)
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

/// Every sampled token is a target once, after just the tokens that the sampler was given. Returns the number of sequences.
#[track_caller]
fn assert_trained_as_sampled(episode: &Episode, contexts: &[Vec<u32>]) -> usize {
    let sequences = Sequence::from_turns(&episode.turns).unwrap();
    let mut trained = Vec::from_iter(
        sequences.iter().flat_map(|own| own.targets.iter().map(|target| own.ids[..=target.position].to_vec())),
    );
    assert_eq!(episode.turns.len(), contexts.len());
    let turns = episode.turns.iter().zip(contexts);
    let mut sampled = Vec::from_iter(turns.flat_map(|(turn, context)| {
        (1..=turn.sampled_ids.len()).map(|end| [context, &turn.sampled_ids[..end]].concat())
    }));
    trained.sort();
    sampled.sort();
    assert_eq!(trained, sampled);
    sequences.len()
}
