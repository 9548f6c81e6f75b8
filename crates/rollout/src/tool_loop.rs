//! rollbook's own agent: take a turn, answer its calls, and go on until the policy and the user are done.

use std::convert::Infallible;
use std::time::Instant;

use anyhow::anyhow;
use rollbook_chat::{Chat, Malformed};
use rollbook_core::{CallStatus, Message, Role, StopReason, Task, ToolCall, Turn};
use rollbook_env::{Environment, Outcome, Session};
use serde_json::json;

use crate::recorder::{Prompt, Recorder, Stop, environment_failed};

pub(crate) fn play(chat: &Chat, environment: &Environment, task: &Task, recorder: &mut Recorder<'_>) -> Stop {
    recorder.episode.messages = task.opening();
    let mut session = match environment.start(task) {
        Ok(session) => session,
        Err(cause) => return environment_failed(cause),
    };
    // It may have waited for other episodes to give up their sessions.
    if environment.gives_rewards() {
        recorder.restart_clock();
    }
    recorder.episode.messages = session.opening();
    // The n-th assistant message belongs to turn n, even if it came with the prompt.
    let examples = recorder.episode.messages.iter().filter(|message| message.role == Role::Assistant).count();
    recorder.episode.turns.resize(examples, Turn::default());
    let mut first_steps = vec![0; examples];
    let Err(stop) = converse(chat, environment, &mut session, recorder, &mut first_steps);
    if environment.gives_rewards() {
        first_steps.truncate(recorder.episode.turns.len());
        recorder.episode.agent_report = Some(report(&session, &first_steps));
    }
    match session.finish().map(|state| recorder.episode.final_state = state) {
        Err(cause) if !stop.0.is_failure() => environment_failed(cause),
        _ => stop,
    }
}

/// Writes the environment's rewards as an agent would report them, with each turn's steps added up.
fn report(session: &Session<'_>, first_steps: &[usize]) -> String {
    let of_steps = session.rewards();
    let ends = first_steps.iter().skip(1).copied().chain([of_steps.len()]);
    let of_turns =
        first_steps.iter().zip(ends).map(|(&first, end)| of_steps[first..end].iter().fold(0.0, |a, b| a + b));
    let rewards = Some(Vec::from_iter(of_turns)).filter(|rewards| !rewards.is_empty());
    json!({"rewards": rewards, "metrics": {"done": f64::from(session.is_done())}}).to_string()
}

/// `first_steps` gets, for each turn, how many steps the environment had taken before it.
fn converse(
    chat: &Chat,
    environment: &Environment,
    session: &mut Session<'_>,
    recorder: &mut Recorder<'_>,
    first_steps: &mut Vec<usize>,
) -> Result<Infallible, Stop> {
    let last_turn = recorder.episode.turns.len() + recorder.budgets.turns.saturating_sub(1);
    let mut parent = None;
    loop {
        let messages = recorder.episode.messages.clone();
        let turn = recorder.episode.turns.len();
        first_steps.push(session.rewards().len());
        let taken = recorder.take_turn(&Prompt { chat, messages: &messages, parent, max_tokens: None, stops: &[] })?;
        taken.cut_by.map_or(Ok(()), Err)?;
        parent = taken.is_closed.then_some([turn, messages.len()]);

        let attempts = taken.reply.calls;
        let said = attempts.is_empty().then(|| respond(session, recorder, &taken.reply.message.content)).transpose()?;
        // Only an environment that gives rewards can say which call will be the last.
        let can_end = environment.gives_rewards() && !attempts.is_empty()
            || attempts.iter().flatten().any(|call| session.is_ended_by(&call.name));
        if turn >= last_turn && !can_end {
            return Err(StopReason::TurnLimit.into());
        }
        recorder.episode.messages.extend(said.map(|text| Message::new(Role::User, text)));
        // In order, since a later call may depend on what an earlier one wrote.
        for (index, attempt) in (recorder.episode.calls.len() - attempts.len()..).zip(&attempts) {
            answer(session, recorder, index, attempt)?;
            let has_succeeded = recorder.episode.calls[index].status == CallStatus::Ok;
            if session.is_done() || has_succeeded && attempt.as_ref().is_ok_and(|call| session.is_ended_by(&call.name))
            {
                return Err(StopReason::Completed.into());
            }
        }
        if turn >= last_turn {
            return Err(StopReason::TurnLimit.into());
        }
        if recorder.episode.calls.iter().filter(|call| call.status.is_invalid()).count()
            > recorder.budgets.invalid_calls
        {
            return Err(StopReason::InvalidCallLimit.into());
        }
    }
}

/// Gives what the environment or the user says to a turn that makes no call.
fn respond(session: &mut Session<'_>, recorder: &Recorder<'_>, reply: &str) -> Result<String, Stop> {
    let deadline = recorder.deadline();
    let said = match session.hear(reply, deadline).map_err(environment_failed)? {
        Some(_) if session.is_done() => None,
        Some(_) if Instant::now() >= deadline => return Err(StopReason::TimeLimit.into()),
        Some(observation) => Some(observation),
        None => session.user_reply(&recorder.episode.messages, recorder.seed, deadline).map_err(environment_failed)?,
    };
    Ok(said.ok_or(StopReason::Completed)?)
}

fn answer(
    session: &mut Session<'_>,
    recorder: &mut Recorder<'_>,
    index: usize,
    attempt: &Result<ToolCall, Malformed>,
) -> Result<(), Stop> {
    let started = Instant::now();
    let deadline = recorder.deadline();
    let in_time = || if Instant::now() < deadline { Ok(()) } else { Err(StopReason::TimeLimit.into()) };
    in_time()?;
    let answer = match attempt {
        Ok(call) => session.call(call, deadline).map_err(environment_failed)?,
        Err(malformed) => Outcome::error(CallStatus::Malformed, format!("malformed call: {}", malformed.cause)).into(),
    };
    let call = &mut recorder.episode.calls[index];
    let messages = &mut recorder.episode.messages;
    call.replay = answer.replay;
    let Some(outcome) = answer.outcome else {
        let cause = anyhow!("there is no recording of {} {}", call.name.as_deref().unwrap_or_default(), call.arguments);
        return Err(Stop(StopReason::ReplayMiss, Some(cause)));
    };
    call.result_index = Some(messages.len());
    call.seconds = Some(started.elapsed().as_secs_f64());
    messages.push(Message::new(Role::Tool, &outcome.text));
    call.status = outcome.status;
    call.result = Some(outcome.text);
    in_time()
}
