//! The crossing, a task small enough for a two-layer model with random weights: look at the road, look
//! again if the tool is busy, then answer `stop` at a red light and `go` at a green one.

use std::path::PathBuf;
use std::process::{Command, Output};

use rollbook_core::Rng;
use serde_json::{Value, json};

use crate::support::{read_json, repository, write_tiny_chat};

const PIPELINE: &str = r#"
[model]
name = "model"
device = "cpu"
lora_rank = 8

[tasks]
path = "tasks.csv"
prompt = "{{ id }} {{ light }}"
val_share = 0.15
test_share = 0.3

[environment.tools.look]
description = "Looks at the road."
sql = "select 'clear' as road"
one_row = true
busy_rate = 0.3

[sft]
demonstrations = "demonstrations.jsonl"
steps = 100
learning_rate = 5e-3

[rollout]
tasks_per_step = 4
group_size = 8
max_turns = 4
max_tokens_per_turn = 6

[train]
steps = 3
learning_rate = 5e-4
warmup_steps = 1

[eval]
every = 100
"#;

pub(crate) struct Crossing(tempfile::TempDir);

impl Crossing {
    pub(crate) fn new() -> Self {
        let crossing = Self(tempfile::tempdir().unwrap());
        let weights = repository().join("tests/vectors/tiny/llama");
        write_tiny_chat(&crossing.path("model"), "hermes");
        crossing.write("model/model.safetensors", std::fs::read(weights.join("model.safetensors")).unwrap());
        crossing.write("model/config.json", read_json(weights.join("config.json")).to_string());
        crossing.write("crossing.toml", PIPELINE);

        let lights = [("red", "stop"), ("green", "go")];
        let tasks = (100..400).map(|id| format!("{id},{},{}\n", lights[id % 2].0, lights[id % 2].1));
        crossing.write("tasks.csv", format!("id,light,expected\n{}", tasks.collect::<String>()));

        // The demonstrations keep to the format, but a quarter give the wrong answer.
        let mut rng = Rng::new(0, "demonstrations");
        let look = |result: &str| {
            [
                json!({"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}),
                json!({"role": "tool", "content": result}),
            ]
        };
        let demonstrations = (400..528).map(|id| {
            let mut messages = vec![json!({"role": "user", "content": format!("{id} {}", lights[id % 2].0)})];
            messages.extend((rng.uniform() < 0.3).then(|| look(r#"{"error":"busy, call again"}"#)).into_iter().flatten());
            messages.extend(look(r#"{"road":"clear"}"#));
            messages.push(json!({"role": "assistant", "content": format!("<final_output>{}</final_output>", lights[(id + usize::from(id / 2 % 4 == 0)) % 2].1)}));
            format!("{}\n", json!({"messages": messages}))
        });
        crossing.write("demonstrations.jsonl", demonstrations.collect::<String>());
        crossing
    }

    /// Prepared and warmed up, with nothing sampled yet.
    pub(crate) fn warmed_up() -> Self {
        let crossing = Self::new();
        crossing.stages("prepare sft", "");
        crossing
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    pub(crate) fn edit(&self, name: &str, change: impl FnOnce(String) -> String) {
        self.write(name, change(std::fs::read_to_string(self.path(name)).unwrap()));
    }

    /// The binary, in the task's folder, with words that are split at spaces.
    pub(crate) fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rollbook"));
        command
            .current_dir(self.0.path())
            .env_remove("ROLLBOOK_STORE")
            .env_remove("CARGO_PKG_NAME")
            .args(words.split_whitespace());
        command
    }

    /// Standard output and standard error of a command that must succeed.
    pub(crate) fn ok(&self, words: &str) -> (String, String) {
        finish(&mut self.command(words), 0)
    }

    /// Standard error of a command that must end with `code`.
    pub(crate) fn fails(&self, words: &str, code: i32) -> String {
        finish(&mut self.command(words), code).1
    }

    /// Runs each stage as its own process, and returns what they logged.
    pub(crate) fn stages(&self, stages: &str, flags: &str) -> String {
        stages.split(' ').map(|stage| self.ok(&format!("{stage} crossing.toml {flags}")).1).collect()
    }

    /// The rows of a query, each as a list of values.
    pub(crate) fn rows_in(&self, store: &str, sql: &str) -> Value {
        let (json, _) = finish(self.command("sql --format json --store").args([store, sql]), 0);
        let rows: Vec<rollbook_core::Record> = serde_json::from_str(&json).unwrap();
        rows.into_iter().map(|row| row.into_values().collect::<Value>()).collect()
    }

    pub(crate) fn rows(&self, sql: &str) -> Value {
        self.rows_in("rollbook-store", sql)
    }

    pub(crate) fn number(&self, sql: &str) -> f64 {
        self.rows(sql)[0][0].as_f64().unwrap()
    }
}

#[track_caller]
pub(crate) fn finish(command: &mut Command, code: i32) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert_eq!(status.code(), Some(code), "{command:?}\n{stdout}\n{stderr}");
    (stdout, stderr)
}
