//! The crossing, a task small enough for a two-layer model with random weights: look at the road, look
//! again if the tool is busy, then answer `stop` at a red light and `go` at a green one.

use rollbook_core::Rng;
use serde_json::json;

use crate::folder::Folder;
use crate::support::{read_json, tiny_model, write_tiny_chat};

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

/// One RL step, stage by stage.
pub(crate) const STEP: &str = "rollout score advantage train";

pub(crate) struct Crossing(Folder);

impl std::ops::Deref for Crossing {
    type Target = Folder;

    fn deref(&self) -> &Folder {
        &self.0
    }
}

impl Crossing {
    pub(crate) fn new() -> Self {
        let crossing = Self(Folder::new());
        write_tiny_chat(&crossing.path("model"), "hermes");
        let crossing = crossing.with_model("llama");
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

    /// Barely warmed up, on few tasks and with a reward that never ties: for tests of the machinery, and not of learning.
    /// Its steps are two commits of rollouts each, and its epochs end with step 2.
    pub(crate) fn quick() -> Self {
        let crossing = Self::new();
        let splits = ["val", "test", "val", "test"].into_iter().chain(["train"; 8]).zip(100..);
        let tasks: String = splits.map(|(split, id)| format!("{id},red,stop,{split}\n")).collect();
        crossing.write("tasks.csv", format!("id,light,expected,split\n{tasks}"));
        crossing.edit("demonstrations.jsonl", |text| text.split_inclusive('\n').take(8).collect());
        crossing.write("lottery.sql", "select rollout_id, seeded_random(rollout_id) as reward from rollouts");
        crossing.edit("crossing.toml", |text| {
            let text = text
                .replace("steps = 100", "steps = 2")
                .replace("group_size = 8", "group_size = 3\nmax_concurrency = 6");
            format!("{text}\n[score]\nreward = \"lottery.sql\"\n")
        });
        crossing
    }

    /// Gives it the weights of one of the tiny models.
    pub(crate) fn with_model(self, name: &str) -> Self {
        let weights = tiny_model(name);
        self.write("model/model.safetensors", std::fs::read(weights.join("model.safetensors")).unwrap());
        self.write("model/config.json", read_json(weights.join("config.json")).to_string());
        self
    }

    /// Puts `sections` in place of the declared tool.
    pub(crate) fn with_environment(self, sections: &str) -> Self {
        self.edit("crossing.toml", |text| {
            let start = text.find("[environment.").unwrap();
            let end = text.find("[sft]").unwrap();
            format!("{}{sections}\n{}", &text[..start], &text[end..])
        });
        self
    }

    pub(crate) fn success(&self, split: &str, phase: &str) -> f64 {
        self.number(&format!("select value from metrics where name = '{split}/success_rate' and phase = '{phase}'"))
    }

    /// Prepared and warmed up, with nothing sampled yet.
    pub(crate) fn warmed_up() -> Self {
        let crossing = Self::new();
        crossing.stages("prepare sft", "");
        crossing
    }

    /// Runs each stage as its own process, and returns what they logged.
    pub(crate) fn stages(&self, stages: &str, flags: &str) -> String {
        stages.split(' ').map(|stage| self.ok(&format!("{stage} crossing.toml {flags}")).1).collect()
    }
}
