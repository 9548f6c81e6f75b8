//! rollbook's own agent: take a turn, answer its calls, and go on until the policy and the user are done.

use std::convert::Infallible;
use std::time::Instant;

use anyhow::anyhow;
use rollbook_chat::{Chat, Malformed};
use rollbook_core::{CallStatus, Message, Role, StopReason, Task, ToolCall, Turn};
use rollbook_env::{Environment, Outcome, Session};

use crate::recorder::{Prompt, Recorder, Stop, environment_failed};

pub(crate) fn play(chat: &Chat, environment: &Environment, task: &Task, recorder: &mut Recorder<'_>) -> Stop {
    recorder.episode.messages = task.opening();
    let mut session = match environment.start(task) {
        Ok(session) => session,
        Err(cause) => return environment_failed(cause),
    };
    if let Some(prompt) = recorder.episode.messages.last_mut() {
        prompt.content += &session.observation();
    }
    // The n-th assistant message belongs to turn n, even if it came with the prompt.
    let examples = recorder.episode.messages.iter().filter(|message| message.role == Role::Assistant).count();
    recorder.episode.turns.resize(examples, Turn::default());
    let Err(stop) = converse(chat, &mut session, recorder);
    match session.finish().map(|state| recorder.episode.final_state = state) {
        Err(cause) if !stop.0.is_failure() => environment_failed(cause),
        _ => stop,
    }
}

fn converse(chat: &Chat, session: &mut Session<'_>, recorder: &mut Recorder<'_>) -> Result<Infallible, Stop> {
    let last_turn = recorder.episode.turns.len() + recorder.budgets.turns.saturating_sub(1);
    let mut parent = None;
    loop {
        let messages = recorder.episode.messages.clone();
        let turn = recorder.episode.turns.len();
        let taken = recorder.take_turn(&Prompt { chat, messages: &messages, parent, max_tokens: None, stops: &[] })?;
        taken.cut_by.map_or(Ok(()), Err)?;
        parent = taken.is_closed.then_some([turn, messages.len()]);

        let attempts = taken.reply.calls;
        let mut said = None;
        if attempts.is_empty() {
            let reply = session.user_reply(&recorder.episode.messages, recorder.seed, recorder.deadline());
            said = Some(reply.map_err(environment_failed)?.ok_or(StopReason::Completed)?);
        }
        let can_end = attempts.iter().flatten().any(|call| session.is_ended_by(&call.name));
        if turn >= last_turn && !can_end {
            return Err(StopReason::TurnLimit.into());
        }
        recorder.episode.messages.extend(said.map(|text| Message::new(Role::User, text)));
        // In order, since a later call may depend on what an earlier one wrote.
        for (index, attempt) in (recorder.episode.calls.len() - attempts.len()..).zip(&attempts) {
            answer(session, recorder, index, attempt)?;
            let has_succeeded = recorder.episode.calls[index].status == CallStatus::Ok;
            if has_succeeded && attempt.as_ref().is_ok_and(|call| session.is_ended_by(&call.name)) {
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
