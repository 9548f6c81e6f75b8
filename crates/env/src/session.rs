//! The way of one call through an episode's environment: checks, faults, recordings, and then a live tool.

use std::time::Instant;

use anyhow::{Result, ensure};
use rollbook_core::{CallStatus, Message, Record, Replay, Rng, Task, ToolCall};

use crate::environment::Environment;
use crate::{Allowance, Live, Outcome, Step};

/// The environment of one episode. Dropping it tears that down.
pub struct Session<'a> {
    environment: &'a Environment,
    task: &'a Task,
    /// Each toolset has one.
    live: Vec<Box<dyn Live + 'a>>,
    /// How often each tool has been called.
    calls: Vec<usize>,
}

/// What came of a call.
#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    /// `None` if there was no recording and no live tool. The policy did nothing wrong, and cannot be told anything true.
    pub outcome: Option<Outcome>,
    /// `None` if no recording was looked for.
    pub replay: Option<Replay>,
}

impl From<Outcome> for Answer {
    fn from(outcome: Outcome) -> Self {
        Self { outcome: Some(outcome), replay: None }
    }
}

impl Environment {
    /// Starts an episode. Nothing that happens in it reaches another.
    pub fn start<'a>(&'a self, task: &'a Task) -> Result<Session<'a>> {
        let live = self.toolsets.iter().map(|toolset| toolset.start(task)).collect::<Result<_>>()?;
        Ok(Session { environment: self, task, live, calls: vec![0; self.tools.len()] })
    }
}

impl Session<'_> {
    /// What the tools have to say at the start, which is appended to the prompt.
    pub fn observation(&self) -> String {
        self.live.iter().filter_map(|live| live.observation()).collect()
    }

    /// Gives the messages that the episode starts with.
    #[doc(hidden)]
    pub fn opening(&self) -> Vec<Message> {
        let mut messages = self.task.opening();
        let Some(Message { content: prompt, .. }) = messages.last_mut() else { return messages };
        let stored = self.task.input.get("prompt").and_then(|prompt| prompt.as_str());
        let stored = stored.filter(|stored| self.environment.has_seeded_tasks && prompt.contains(stored));
        match (self.live.iter().find_map(|live| live.opening()), stored) {
            (Some(posed), Some(stored)) => *prompt = prompt.replacen(stored, posed, 1),
            (Some(""), None) | (None, _) => {}
            (Some(posed), None) => *prompt += &format!("\n\n{posed}"),
        }
        *prompt += &self.observation();
        messages
    }

    fn steps(&self) -> &[Step] {
        self.live.iter().find_map(|live| live.steps()).unwrap_or_default()
    }

    /// Gives the reward of each step so far.
    #[doc(hidden)]
    pub fn rewards(&self) -> Vec<f64> {
        self.steps().iter().map(|step| step.reward).collect()
    }

    /// Whether the environment has said that the episode is over.
    #[doc(hidden)]
    pub fn is_done(&self) -> bool {
        self.steps().last().is_some_and(|step| step.is_done)
    }

    /// Gives the environment's answer to a turn that makes no call, if it takes that as an action.
    #[doc(hidden)]
    pub fn hear(&mut self, reply: &str, deadline: Instant) -> Result<Option<String>> {
        let allowance = self.allowance(deadline);
        let answer = self.live.iter_mut().find_map(|live| live.hear(reply, allowance).transpose()).transpose()?;
        Ok(answer.map(|outcome| allowance.bound(outcome).text))
    }

    /// Whether the episode is complete once a call of this tool succeeds.
    pub fn is_ended_by(&self, tool: &str) -> bool {
        let mut tools = self.environment.tools().iter().zip(&self.environment.tools);
        tools.any(|(spec, offered)| spec.name == tool && offered.settings.ends_episode)
    }

    fn allowance(&self, deadline: Instant) -> Allowance {
        Allowance { time: self.environment.call_time, deadline, bytes: self.environment.result_bytes }
    }

    /// Runs a call, giving up at `deadline`. The policy's mistakes are outcomes, which go back to it; an error
    /// means that the environment itself failed.
    pub fn call(&mut self, call: &ToolCall, deadline: Instant) -> Result<Answer> {
        let environment = self.environment;
        let allowance = self.allowance(deadline);
        let task_id = &self.task.task_id;
        let index = match environment.validators.check(call) {
            Ok(index) => index,
            Err(refusal) => return Ok(refusal.into()),
        };
        if let Some(fault) = self.fault(index, &call.name) {
            return Ok(fault.into());
        }
        let tool = &environment.tools[index];
        let recordings = &environment.recordings;
        let bounded = |outcome| allowance.bound(outcome);
        if let Some(recorded) = tool.is_replayed.then(|| recordings.find(task_id, call)).flatten() {
            return Ok(Answer { outcome: Some(bounded(recorded)), replay: Some(Replay::Hit) });
        }
        let steps_before = self.steps().len();
        let live = tool.toolset.map(|toolset| self.live[toolset].call(call, allowance).map(bounded)).transpose()?;
        ensure!(
            !tool.is_replayed || self.steps()[steps_before..].iter().all(|step| step.reward == 0.0 && !step.is_done),
            "`{}` earned a reward or ended the episode, which a recording cannot; remove its `key`",
            call.name
        );
        let outcome =
            live.map(|outcome| if tool.is_replayed { recordings.record(task_id, call, outcome) } else { Ok(outcome) });
        Ok(Answer { outcome: outcome.transpose()?, replay: tool.is_replayed.then_some(Replay::Miss) })
    }

    /// Faults are drawn per task and not per episode, so that a group's rollouts face the same luck.
    fn fault(&mut self, index: usize, name: &str) -> Option<Outcome> {
        let settings = &self.environment.tools[index].settings;
        let seed = self.environment.seed;
        let task_id = &self.task.task_id;
        self.calls[index] += 1;
        let number = self.calls[index];
        if number == 1 && Rng::new(seed, format_args!("busy/{name}/{task_id}")).uniform() < settings.busy_rate {
            return Some(Outcome::error(CallStatus::Busy, "busy, call again"));
        }
        let fails = Rng::new(seed, format_args!("error/{name}/{task_id}/{number}")).uniform() < settings.error_rate;
        fails.then(|| Outcome::failed("internal error"))
    }

    /// What the user says to `messages`, which end on the agent's reply. `None` ends the conversation.
    pub fn user_reply(&self, messages: &[Message], seed: u64, deadline: Instant) -> Result<Option<String>> {
        self.environment.user.as_ref().map_or(Ok(None), |user| user.reply(self.task, messages, seed, deadline))
    }

    /// Ends the episode, and gives its final state as JSON, if it has state. That has time of its own.
    pub fn finish(mut self) -> Result<Option<String>> {
        let allowance = self.allowance(Instant::now() + self.environment.call_time);
        let mut states = Vec::new();
        for live in &mut self.live {
            states.extend(live.final_state(allowance)?);
        }
        if states.len() < 2 {
            return Ok(states.pop());
        }
        let mut joined = Record::new();
        for state in states {
            joined.append(&mut serde_json::from_str(&state)?);
        }
        Ok(Some(serde_json::to_string(&joined)?))
    }
}
