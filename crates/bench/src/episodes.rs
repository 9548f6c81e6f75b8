//! Made-up episodes of a support agent. Words follow Zipf's law, each is one token, and no two turns are alike.

use rollbook_core::{
    Call, CallStatus, Episode, Message, Record, Rng, Role, Split, StopReason, ToolCall, Turn, content_hash,
};
use rollbook_store::rows::TaskRow;
use serde_json::{Value, json};

const WORDS: usize = 8000;
const FAMILIES: [&str; 4] = ["billing", "returns", "shipping", "accounts"];
const TOOLS: [&str; 5] = ["find_order", "find_customer", "read_policy", "track_parcel", "list_payments"];
const ACTIONS: [&str; 5] = ["refund", "reship", "credit", "deny", "escalate"];

pub(crate) struct Language(Vec<String>);

/// Some words, and their tokens.
struct Speech(String, Vec<u32>);

impl Language {
    pub(crate) fn new() -> Self {
        let mut rng = Rng::new(0, "words");
        // Common words are short.
        let word =
            |rank: usize| (0..2 + (rank + 1).ilog2() / 2).map(|_| char::from(b'a' + rng.below(26) as u8)).collect();
        Self((0..WORDS).map(word).collect())
    }

    /// Says from `least` words to twice that.
    fn say(&self, least: usize, rng: &mut Rng) -> Speech {
        let ids = Vec::from_iter((0..least + rng.below(least)).map(|_| (WORDS as f64).powf(rng.uniform()) as u32 - 1));
        Speech(Vec::from_iter(ids.iter().map(|&id| &*self.0[id as usize])).join(" "), ids)
    }

    fn opening(&self, task: usize) -> [Speech; 2] {
        [self.say(150, &mut Rng::new(0, FAMILIES[task % 4])), self.say(25, &mut Rng::new(task as u64, "prompt"))]
    }

    /// It is wrong in each field with the chance `slips`.
    fn answer(task: usize, slips: f64, rng: &mut Rng) -> Value {
        let mut of_task = Rng::new(task as u64, "answer");
        let mut pick =
            |bound| (of_task.below(bound) + usize::from(rng.uniform() < slips) * (1 + rng.below(bound - 1))) % bound;
        json!({"order_id": format!("A{:06}", pick(1_000_000)), "action": ACTIONS[pick(5)], "amount": pick(500)})
    }

    pub(crate) fn task(&self, run: &str, task: usize) -> TaskRow {
        let [system, prompt] = self.opening(task).map(|speech| speech.0);
        TaskRow {
            run_id: run.to_owned(),
            task_id: format!("task-{task:05}"),
            split: Some(Split::Train),
            family: Some(FAMILIES[task % 4].to_owned()),
            system: Some(system),
            input: json!({"prompt": prompt}).to_string(),
            expected: Some(Self::answer(task, 0.0, &mut Rng::named("")).to_string()),
            content_hash: content_hash(&prompt),
            prompt,
        }
    }

    /// Up to four calls, and then an answer, which a few leave without its tag or unfinished.
    pub(crate) fn episode(&self, task: usize, slips: f64, rng: &mut Rng) -> Episode {
        let [system, prompt] = self.opening(task);
        let mut episode = Episode::new(vec![Message::new(Role::System, system.0), Message::new(Role::User, prompt.0)]);
        let mut context_ids = [system.1, prompt.1].concat();
        let calls = rng.below(5);
        let luck = rng.uniform();
        for turn in 0..=calls {
            let Speech(thought, mut sampled_ids) = self.say(8, rng);
            let mut message = Message::new(Role::Assistant, "");
            let tool = TOOLS[rng.below(5)];
            let arguments = Record::from_iter([("id".to_owned(), json!(task))]);
            let (formal, result) = match turn < calls {
                true => (format!("{tool} {}", json!(arguments)), Some(self.say(25, &mut Rng::new(task as u64, tool)))),
                false if luck < 0.06 => (Self::answer(task, slips, rng).to_string(), None),
                false => (format!("<final_output>{}</final_output>", Self::answer(task, slips, rng)), None),
            };
            let free = sampled_ids.len();
            sampled_ids.extend(
                formal.as_bytes().chunks(3).map(|bytes| {
                    bytes.iter().fold(0, |id, &byte| (id * 131 + u32::from(byte)) % 40_000) + WORDS as u32
                }),
            );
            // A policy is nearly sure of a call's syntax, and no two of its probabilities are the same.
            let logprobs = (0..sampled_ids.len())
                .map(|at| (rng.uniform().max(1e-9).ln() * if at < free { 1.0 } else { 1e-3 }) as f32)
                .collect();
            let parent_turn = turn.checked_sub(1);
            let message_index = episode.messages.len();
            episode.turns.push(Turn {
                parent_turn,
                context_ids: std::mem::take(&mut context_ids),
                sampled_ids,
                logprobs,
                kept_ids: None,
            });
            let Some(Speech(found, ids)) = result else {
                episode.messages.push(Message { content: format!("{thought} {formal}"), ..message });
                break;
            };
            let found = json!({"record": found}).to_string();
            episode.calls.push(Call {
                turn,
                message_index,
                result_index: Some(message_index + 1),
                name: Some(tool.to_owned()),
                arguments: json!(arguments).to_string(),
                result: Some(found.clone()),
                status: CallStatus::Ok,
                seconds: Some(0.01 * rng.uniform()),
                ..Call::default()
            });
            message.content = thought;
            message.tool_calls = vec![ToolCall { name: tool.to_owned(), arguments }];
            context_ids = ids;
            episode.messages.extend([message, Message::new(Role::Tool, found)]);
        }
        let stop_reason =
            [StopReason::EnvironmentError, StopReason::TurnTokenLimit].get((luck * 100.0) as usize).copied();
        Episode {
            stop_reason: stop_reason.unwrap_or(StopReason::Completed),
            seconds: Some(5.0 * rng.uniform()),
            ..episode
        }
    }
}
