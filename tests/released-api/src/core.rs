//! `rollbook-core`.

use std::collections::HashMap;
use std::fmt::Display;
use std::time::Instant;

use anyhow::Result;
use rollbook_core::{
    BadInput, BlameInput, Call, CallStatus, Completion, Episode, Finish, Gated, Message, Missing, Phase, Record,
    Replay, Request, Rng, Role, Sampler, Sampling, Score, Sequence, Sha256Writer, Split, StopReason, Target, Task,
    ToolCall, ToolSpec, Turn, content_hash, did_you_mean, fingerprint, sha256, staleness, tagged, value_at,
};
use serde_json::Value;

#[rustfmt::skip]
mod uses {
    use super::*;

    fn call_refuse() -> anyhow::Result<()> { rollbook_core::refuse!("no") }

    fn call_did_you_mean<'a>(a: &str, b: impl IntoIterator<Item = &'a str>) -> String { did_you_mean(a, b) }
    fn blame_input_blame<T, X: BlameInput<T>>(a: X, b: impl Display) -> anyhow::Result<T> { X::blame(a, b) }
    fn call_sha256(a: &[u8]) -> String { sha256(a) }
    fn call_fingerprint(a: Value) -> String { fingerprint(a) }
    fn sha256_writer_finish(a: Sha256Writer) -> String { Sha256Writer::finish(a) }
    fn episode_to_imitate<'s>(a: &'s Episode, b: Option<&str>) -> Vec<Message> { Episode::to_imitate(a, b) }
    fn call_value_at<'a>(a: &'a Value, b: &str) -> Option<&'a Value> { value_at(a, b) }
    fn match_role(a: Role) { match a { Role::System { .. } | Role::User { .. } | Role::Assistant { .. } | Role::Tool { .. } => {} } }
    fn read_message(a: Message) { let _: Role = a.role; let _: String = a.content; let _: Option<String> = a.reasoning; let _: Vec<ToolCall> = a.tool_calls; let _: Record = a.metadata; }
    fn read_tool_call(a: ToolCall) { let _: String = a.name; let _: Record = a.arguments; }
    fn read_tool_spec(a: ToolSpec) { let _: String = a.name; let _: String = a.description; let _: Value = a.parameters; }
    fn message_new(a: Role, b: impl Into<String>) -> Message { Message::new(a, b) }
    fn message_is_imitated<'s>(a: &'s Message) -> bool { Message::is_imitated(a) }
    fn episode_openai_messages<'s>(a: &'s Episode) -> Vec<Value> { Episode::openai_messages(a) }
    fn call_staleness(a: &HashMap<String, String>, b: &str, c: &str) -> Option<usize> { staleness(a, b, c) }
    fn match_phase(a: Phase) { match a { Phase::Base { .. } | Phase::Sft { .. } | Phase::Rl { .. } => {} } }
    fn rng_new(a: u64, b: impl Display) -> Rng { Rng::new(a, b) }
    fn rng_named(a: &str) -> Rng { Rng::named(a) }
    fn rng_bits<'s>(a: &'s mut Rng) -> u64 { Rng::bits(a) }
    fn rng_uniform<'s>(a: &'s mut Rng) -> f64 { Rng::uniform(a) }
    fn rng_below<'s>(a: &'s mut Rng, b: usize) -> usize { Rng::below(a, b) }
    fn rng_shuffle<'s, T>(a: &'s mut Rng, b: &mut [T]) { Rng::shuffle(a, b) }
    fn rng_epochs(a: u64, b: &str, c: usize) { Rng::epochs(a, b, c); }
    fn match_stop_reason(a: StopReason) { match a { StopReason::Completed { .. } | StopReason::TurnLimit { .. } | StopReason::TurnTokenLimit { .. } | StopReason::EpisodeTokenLimit { .. } | StopReason::ContextLimit { .. } | StopReason::TimeLimit { .. } | StopReason::InvalidCallLimit { .. } | StopReason::SamplerError { .. } | StopReason::EnvironmentError { .. } | StopReason::AgentError { .. } | StopReason::ReplayMiss { .. } | StopReason::Unknown { .. } => {} } }
    fn match_call_status(a: CallStatus) { match a { CallStatus::Ok { .. } | CallStatus::Busy { .. } | CallStatus::Error { .. } | CallStatus::Malformed { .. } | CallStatus::UnknownTool { .. } | CallStatus::InvalidArguments { .. } | CallStatus::Unanswered { .. } => {} } }
    fn match_replay(a: Replay) { match a { Replay::Hit { .. } | Replay::Miss { .. } => {} } }
    fn read_call(a: Call) { let _: usize = a.turn; let _: usize = a.call_index; let _: usize = a.message_index; let _: Option<usize> = a.result_index; let _: Option<String> = a.call_id; let _: Option<String> = a.name; let _: String = a.arguments; let _: Option<String> = a.result; let _: CallStatus = a.status; let _: Option<f64> = a.seconds; let _: Option<Replay> = a.replay; }
    fn read_turn(a: Turn) { let _: Option<usize> = a.parent_turn; let _: Vec<u32> = a.context_ids; let _: Vec<u32> = a.sampled_ids; let _: Vec<f32> = a.logprobs; let _: Option<Vec<Vec<u32>>> = a.kept_ids; }
    fn read_episode(a: Episode) { let _: Vec<Message> = a.messages; let _: Vec<Call> = a.calls; let _: Vec<Turn> = a.turns; let _: StopReason = a.stop_reason; let _: Option<String> = a.error; let _: Option<f64> = a.seconds; let _: Option<String> = a.final_state; let _: Option<String> = a.agent_report; }
    fn stop_reason_is_failure(a: StopReason) -> bool { StopReason::is_failure(a) }
    fn call_status_is_invalid(a: CallStatus) -> bool { CallStatus::is_invalid(a) }
    fn episode_new(a: Vec<Message>) -> Episode { Episode::new(a) }
    fn episode_final_text<'s>(a: &'s Episode) -> Option<&'s str> { Episode::final_text(a) }
    fn episode_policy_calls<'s>(a: &'s Episode) { Episode::policy_calls(a); }
    fn episode_prompt<'s>(a: &'s Episode) -> Option<&'s str> { Episode::prompt(a) }
    fn call_well_formed<'s>(a: &'s Call) -> Option<ToolCall> { Call::well_formed(a) }
    fn read_sampling(a: Sampling) { let _: f64 = a.temperature; let _: f64 = a.top_p; let _: usize = a.top_k; }
    fn read_request<'a>(a: Request<'a>) { let _: &'a [u32] = a.context; let _: usize = a.max_tokens; let _: &'a [u32] = a.stop_ids; let _: Sampling = a.sampling; let _: u64 = a.seed; let _: Instant = a.deadline; }
    fn match_finish(a: Finish) { match a { Finish::Stop { .. } | Finish::Length { .. } | Finish::Deadline { .. } => {} } }
    fn read_completion(a: Completion) { let _: Vec<u32> = a.ids; let _: Vec<f32> = a.logprobs; let _: Option<Vec<Vec<u32>>> = a.kept_ids; let _: Finish = a.finish; }
    fn sampler_context_length<'s, X: Sampler>(a: &'s X) -> usize { <X as Sampler>::context_length(a) }
    fn sampler_computed_tokens<'s, X: Sampler>(a: &'s X) -> usize { <X as Sampler>::computed_tokens(a) }
    fn sampler_sample<'s, X: Sampler>(a: &'s mut X, b: &[Request<'_>]) -> Vec<anyhow::Result<Completion>> { <X as Sampler>::sample(a, b) }
    fn sampling_truncates<'s>(a: &'s Sampling) -> bool { Sampling::truncates(a) }
    fn read_score(a: Score) { let _: Result<f64, Missing> = a.reward; let _: Option<Vec<f64>> = a.turn_rewards; let _: Record = a.components; }
    fn match_missing(a: Missing) { match a { Missing::Failure { .. } | Missing::StopReason { .. } | Missing::Omitted { .. } | Missing::Null { .. } | Missing::NotFinite { .. } | Missing::Unreadable { .. } | Missing::ScorerFailed { .. } => {} } }
    fn missing_for_ending(a: StopReason, b: &[StopReason]) -> Option<Missing> { Missing::for_ending(a, b) }
    fn score_of(a: Option<f64>) -> Score { Score::of(a) }
    fn score_of_parts(a: &[(Option<usize>, Option<f64>)], b: usize) -> Option<Score> { Score::of_parts(a, b) }
    fn read_sequence(a: Sequence) { let _: Vec<u32> = a.ids; let _: Vec<Target> = a.targets; }
    fn read_target(a: Target) { let _: usize = a.position; let _: usize = a.turn; let _: Option<f32> = a.sampler_logprob; let _: Option<Vec<u32>> = a.kept_ids; }
    fn sequence_from_turns(a: &[Turn]) -> Result<Vec<Sequence>> { Sequence::from_turns(a) }
    fn sequence_inputs<'s>(a: &'s Sequence) -> &'s [u32] { Sequence::inputs(a) }
    fn call_tagged<'a>(a: &'a str, b: &str) -> Option<&'a str> { tagged(a, b) }
    fn call_content_hash(a: &str) -> String { content_hash(a) }
    fn match_split(a: Split) { match a { Split::Train { .. } | Split::Val { .. } | Split::Test { .. } => {} } }
    fn read_task(a: Task) { let _: String = a.task_id; let _: Option<String> = a.system; let _: String = a.prompt; let _: Record = a.input; }
    fn task_opening<'s>(a: &'s Task) -> Vec<Message> { Task::opening(a) }
}
