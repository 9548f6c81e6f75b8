//! A user's Python functions and classes.

use std::time::{Duration, Instant};

use anyhow::Result;
use rollbook_core::{CallStatus, ToolCall};
use rollbook_env::Environment;
use serde_json::{Value, json};

use crate::{assert_fails, call, environment, task};

const TOOLS: &str = r#"
from __future__ import annotations
import asyncio, dataclasses, os, signal, time
from typing import Literal, Optional

@dataclasses.dataclass
class Point:
    x: float

def google(place: Point, tags: list[str], unit: Literal["km", "mi"] = "km", limit: Optional[int] = None, other=0):
    """Finds things.

    Args:
        place (Point): Where
            to look.
        tags: What for.

    Returns:
        Them.
    """
    print("noise")
    return {"x": place.x, "é": tags}

DONE = []

async def slow(places: Optional[list[Point]], seconds: float):
    await asyncio.sleep(seconds)
    DONE.append(places[0].x)
    return DONE

async def sphinx(text: str):
    """Runs it.

    :param str text: What to run.
    :return: Its value.
    """
    try:
        return eval(text)
    except ZeroDivisionError:
        raise
    except Exception:
        return "caught"

def numpy(text: Unknown):
    """Sums.

    Parameters
    ----------
    text : str
        The terms.
    """

class Counter:
    def __init__(self):
        self.count, self.api_key, self.file = 0, "hush", open(__file__)

    def reset(self, id):
        self.count = int(id)
        return f" From {id}."

    def add(self, by: int):
        """Adds."""
        self.count += by
        return self.count

    def run(self, text: str):
        return eval(text)

    @property
    def seen(self):
        return {2, 1}

    def get_reward(self):
        return self.count / 10
"#;

fn load(names: &[(&str, &str)]) -> (tempfile::TempDir, Result<Environment>) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tools.py");
    std::fs::write(&path, TOOLS).unwrap();
    let tools = Value::from_iter(
        names.iter().map(|(name, target)| (*name, json!({"python": format!("{}:{target}", path.display())}))),
    );
    (folder, environment(json!({"tools": tools, "max_call_seconds": 2, "max_result_bytes": 200}), json!([])))
}

fn text(code: &str) -> Value {
    json!({"text": code})
}

#[test]
#[ignore = "needs Python"]
fn a_schema_comes_from_the_signature_and_any_style_of_docstring() {
    let (_folder, environment) = load(&[("find", "google"), ("sphinx", "sphinx"), ("numpy", "numpy")]);
    let environment = environment.unwrap();
    let of_text = |text: Value| json!({"type": "object", "properties": {"text": text}, "required": ["text"]});
    let properties = json!({
        "place": {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"], "description": "Where to look."},
        "tags": {"type": "array", "items": {"type": "string"}, "description": "What for."},
        "unit": {"type": "string", "enum": ["km", "mi"]},
        "limit": {"type": ["integer", "null"]},
        "other": {},
    });
    let expected = json!([
        {"name": "find", "description": "Finds things.", "parameters": {"type": "object", "properties": properties, "required": ["place", "tags"]}},
        {"name": "sphinx", "description": "Runs it.", "parameters": of_text(json!({"type": "string", "description": "What to run."}))},
        {"name": "numpy", "description": "Sums.", "parameters": of_text(json!({"description": "The terms."}))},
    ]);
    assert_eq!(json!(environment.tools()), expected);
    let task = task(1);
    let mut session = environment.start(&task).unwrap();
    assert_eq!(
        call(&mut session, "find", json!({"place": {"x": 1.5}, "tags": ["a"]})).text,
        r#"{"x": 1.5, "é": ["a"]}"#
    );
    assert_eq!(call(&mut session, "sphinx", json!({"text": "1", "more": 2})).status, CallStatus::InvalidArguments);
}

#[test]
#[ignore = "needs Python"]
fn the_model_sees_exceptions_and_limits_and_never_a_dead_worker() {
    let (_folder, environment) = load(&[("run", "sphinx")]);
    let environment = environment.unwrap();
    let task = task(1);
    let mut session = environment.start(&task).unwrap();
    let first_process = call(&mut session, "run", text("os.getpid()")).text;
    assert_fails(call(&mut session, "run", text("1 / 0")), "ZeroDivisionError: division by zero");
    assert_fails(call(&mut session, "run", text("'x' * 999")), "over 200 bytes");
    assert_fails(call(&mut session, "run", text("time.sleep(999)")), "out of time");
    assert_eq!(call(&mut environment.start(&task).unwrap(), "run", text("os.getpid()")).text, first_process);

    let deaf = "signal.signal(signal.SIGALRM, signal.SIG_IGN), time.sleep(999)";
    assert_fails(call(&mut session, "run", text(deaf)), "out of time");
    let crash = ToolCall { name: "run".into(), arguments: serde_json::from_value(text("os._exit(7)")).unwrap() };
    let error = format!("{:#}", session.call(&crash, Instant::now() + Duration::from_secs(60)).unwrap_err());
    assert!(error.contains("tools.py:sphinx: its process ended (exit status: 7)"), "{error}");
    assert_eq!(call(&mut session, "run", text("6 * 7")).text, "42");
}

#[test]
#[ignore = "needs Python"]
fn an_asynchronous_call_that_ran_out_of_time_does_not_go_on() {
    let (_folder, environment) = load(&[("slow", "slow")]);
    let environment = environment.unwrap();
    let task = task(1);
    let mut session = environment.start(&task).unwrap();
    assert_fails(call(&mut session, "slow", json!({"places": [{"x": 1}], "seconds": 2.2})), "out of time");
    assert_eq!(call(&mut session, "slow", json!({"places": [{"x": 2}], "seconds": 0.4})).text, "[2]");
}

#[test]
#[ignore = "needs Python"]
fn each_episode_has_its_own_instance_whose_data_is_its_final_state() {
    let (_folder, environment) = load(&[("counter", "Counter")]);
    let environment = environment.unwrap();
    assert_eq!(Vec::from_iter(environment.tools().iter().map(|tool| tool.name.as_str())), ["add", "run"]);
    let one = task(1);
    let two = task(2);
    for _ in 0..2 {
        let mut first = environment.start(&one).unwrap();
        let mut second = environment.start(&two).unwrap();
        assert_eq!(first.observation(), " From 1.");
        assert_eq!(call(&mut first, "add", json!({"by": 3})).text, "4");
        assert_eq!(call(&mut second, "add", json!({"by": 1})).text, "3");
        let crash = ToolCall { name: "run".into(), arguments: serde_json::from_value(text("os._exit(1)")).unwrap() };
        assert!(second.call(&crash, Instant::now() + Duration::from_secs(60)).is_err());
        assert_eq!(first.finish().unwrap().unwrap(), r#"{"count":4,"seen":[1,2],"reward":0.4}"#);
    }
}

#[test]
#[ignore = "needs Python"]
fn a_wrong_name_is_refused_and_an_edit_changes_the_fingerprint() {
    for (target, cause) in
        [("gogle", "defines: Point, google"), ("Counter.add", "name its class"), ("os", "no function")]
    {
        let error = format!("{:#}", load(&[("tool", target)]).1.err().unwrap());
        assert!(error.contains("environment.tools.tool") && error.contains(cause), "{error}");
    }
    let (folder, before) = load(&[("run", "sphinx")]);
    let path = folder.path().join("tools.py");
    std::fs::write(&path, TOOLS.replace("caught", "seen")).unwrap();
    let tools = json!({"run": {"python": format!("{}:sphinx", path.display())}});
    assert_ne!(environment(json!({"tools": tools}), json!([])).unwrap().fingerprint(), before.unwrap().fingerprint());
}
