//! Episodes in an OpenEnv environment, on the real server.

use std::time::Duration;

use rollbook_core::{CallStatus, Request, StopReason};
use serde_json::{Value, json};

use crate::support::{python_with, repository};
use crate::{ANSWER, Budgets, ROOMY, Scripted, Stage};

/// The server has room for two sessions, and drops a client that leaves a ping unanswered for two seconds.
fn stage(settings: Value) -> Stage {
    let flags =
        "-B -m uvicorn openenv_crossing:steps --port $PORT --ws-ping-interval 0.2 --ws-ping-timeout 2 --app-dir";
    let mut command = vec![python_with("OPENENV")];
    command.extend(flags.split(' ').map(str::to_owned));
    command.push(repository().join("tests/peers").display().to_string());
    let mut openenv = settings;
    openenv["command"] = command.into();
    Stage::with("hermes", json!({"openenv": openenv, "max_call_seconds": 5}))
}

fn drive(metres: &[i64]) -> String {
    let call = |metres| format!(r#"<tool_call>{{"name": "step", "arguments": {{"metres": {metres}}}}}</tool_call>"#);
    String::from_iter(metres.iter().map(call)) + "<|im_end|>"
}

fn rewards(report: Option<&str>) -> Value {
    serde_json::from_str::<Value>(report.unwrap()).unwrap()["rewards"].take()
}

#[test]
#[ignore = "needs OpenEnv, in the Python that ROLLBOOK_OPENENV_PYTHON names"]
fn each_turn_earns_its_steps_rewards_until_the_environment_is_done() {
    let stage = stage(json!({}));
    let schema = &stage.environment.tools()[0].parameters;
    assert_eq!(schema["properties"], json!({"metres": {"minimum": 0, "type": "integer"}}));

    let turns = [drive(&[2, 3]), drive(&[-1]), drive(&[5, 9])];
    let episode = stage.say(&turns.each_ref().map(String::as_str), Budgets { turns: 3, ..ROOMY }, 9999);
    assert_eq!(episode.stop_reason, StopReason::Completed);
    assert_eq!(rewards(episode.agent_report.as_deref()), json!([0.5, 0.0, 0.5]));
    let statuses = Vec::from_iter(episode.calls.iter().map(|call| call.status));
    use CallStatus::{InvalidArguments, Ok, Unanswered};
    assert_eq!(statuses, [Ok, Ok, InvalidArguments, Ok, Unanswered]);
    assert_eq!(episode.calls[0].result.as_deref(), Some(r#"{"view":"clear","left":8}"#));
    assert_eq!(episode.final_state.as_deref(), Some(r#"{"step_count":0}"#));

    let cut = stage.say(&[&drive(&[1])], Budgets { turns: 2, ..ROOMY }, 9999);
    assert_eq!((cut.stop_reason, rewards(cut.agent_report.as_deref())), (StopReason::TurnLimit, json!([0.1, 0.1])));
    let unlucky = stage.say(&[&drive(&[1]), &drive(&[13])], ROOMY, 9999);
    assert_eq!((unlucky.stop_reason, unlucky.calls[1].status), (StopReason::Completed, InvalidArguments));
    let idle = stage.say(&[ANSWER], ROOMY, 9999);
    assert_eq!((idle.stop_reason, rewards(idle.agent_report.as_deref())), (StopReason::Completed, json!([0.0])));
}

#[test]
#[ignore = "needs OpenEnv, in the Python that ROLLBOOK_OPENENV_PYTHON names"]
fn more_episodes_than_sessions_take_turns_with_one_seed_and_outlast_a_slow_sampler() {
    let stage = stage(json!({"reply": "metres"}));
    let mut pause = Duration::from_secs(3);
    let script = |_: &Request<'_>| {
        std::thread::sleep(std::mem::take(&mut pause));
        stage.chat.encode("5<|im_end|>")
    };
    let episodes = stage.play(&mut Scripted { script, context_length: 9999, contexts: Vec::new() }, ROOMY, 7);
    for episode in &episodes {
        assert_eq!((episode.stop_reason, &episode.error), (StopReason::Completed, &None));
        assert_eq!(rewards(episode.agent_report.as_deref()), json!([0.5, 0.5]));
        assert_eq!(episode.messages, episodes[0].messages);
    }
    assert!(episodes[0].messages[0].content.starts_with("red\n\n{\"view\":\"road "));
    assert_eq!(episodes[0].messages[2].content, r#"{"view":"clear","left":5}"#);
}

#[test]
#[ignore = "needs OpenEnv, in the Python that ROLLBOOK_OPENENV_PYTHON names"]
fn a_broken_environment_fails_its_episode_and_a_bad_action_does_not() {
    let play = |stage: &Stage, fault: &str| {
        let mut task = crate::task();
        task.input.insert("reset".to_owned(), json!({"fault": fault}));
        let script = |_: &Request<'_>| stage.chat.encode(&drive(&[10]));
        stage.play_task(&task, &mut Scripted { script, context_length: 9999, contexts: Vec::new() }, ROOMY, 1).remove(0)
    };
    let strict = stage(json!({}));
    for (fault, cause) in [
        ("reset", "no road today"),
        ("raises", "a pothole"),
        ("observation", "metres"),
        ("dies", "session"),
        ("hangs", "max_call_seconds"),
    ] {
        let episode = play(&strict, fault);
        assert_eq!(episode.stop_reason, StopReason::EnvironmentError, "{fault}");
        assert!(episode.error.as_ref().unwrap().contains(cause), "{:?}", episode.error);
    }
    assert_eq!(play(&strict, "lingers").stop_reason, StopReason::EnvironmentError);
    let script = |_: &Request<'_>| strict.chat.encode(&drive(&[10]));
    for episode in strict.play(&mut Scripted { script, context_length: 9999, contexts: Vec::new() }, ROOMY, 2) {
        assert_eq!((episode.stop_reason, episode.error), (StopReason::Completed, None));
    }

    let lenient = stage(json!({"tell_errors": true, "reply": "metres"}));
    let episode = lenient.say(&["far<|im_end|>", "10<|im_end|>"], ROOMY, 9999);
    assert!(episode.messages[2].content.contains("metres: Input should be a valid integer"), "{:?}", episode.messages);
    assert_eq!(rewards(episode.agent_report.as_deref()), json!([0.0, 1.0]));
    let lenient = stage(json!({"tell_errors": true}));
    assert_eq!(play(&lenient, "raises").calls[0].result.as_deref(), Some(r#"{"error":"a pothole"}"#));
}
