//! Episodes that begin and end one by one.

use std::time::Duration;

use rollbook_core::{Request, Sampling, StopReason, Task};
use rollbook_rollout::{Budgets, Harness, Manner, Policy, Start};

use crate::{ANSWER, CALL, ROOMY, Scripted, Stage, task};

#[test]
fn episodes_begin_and_take_all_their_turns_while_another_waits_for_its_tool() {
    let Stage { chat, environment, .. } = &Stage::new();
    let script = |request: &Request<'_>| {
        let context = chat.decode(request.context)?;
        chat.encode(&match context.contains("green") {
            true => CALL.replace("look", "hang"),
            false => (if context.contains("clear") { ANSWER } else { CALL }).to_owned(),
        })
    };
    let mut sampler = Scripted { script, context_length: 9999, contexts: Vec::new() };
    let sampling = Sampling { temperature: 1.0, top_p: 1.0, top_k: 0 };
    let budgets = Budgets { time: Duration::from_secs(4), ..ROOMY };
    let harness = Harness { chat, environment, agent: None, sampling, budgets };
    let manner = Manner { wants_routes: false, is_continuous: true };
    let endings = harness.with_arena(Policy::Local(&mut sampler), manner, |arena| {
        arena.begin(&Start { id: "slow", task: &Task { prompt: "green".into(), ..task() }, seed: 0 });
        let mut endings = Vec::new();
        for seed in 1..3 {
            arena.begin(&Start { id: "quick", task: &task(), seed });
            endings.extend(arena.next_ended());
        }
        endings.extend(std::iter::from_fn(|| arena.next_ended()));
        endings
    });
    let endings = Vec::from_iter(endings.iter().map(|(number, ended)| (*number, ended.episode.stop_reason)));
    assert_eq!(endings, [(1, StopReason::Completed), (2, StopReason::Completed), (0, StopReason::TimeLimit)]);
}
