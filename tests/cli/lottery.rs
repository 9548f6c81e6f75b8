//! The smallest run there is: a random model, twelve tasks, no warm-up, and a reward that is drawn by lot.

use serde_json::Value;

use crate::crossing::Crossing;
use crate::folder::finish;

const PIPELINE: &str = r#"
model = { name = "model", lora_rank = 4, device = "cpu" }
tasks.path = "tasks.csv"
rollout = { tasks_per_step = 2, group_size = 4, max_turns = 1, max_tokens_per_turn = 6 }
score.reward = "lottery.sql"
train = { steps = 2, learning_rate = 0.05 }
eval = { evaluation = "judge.sql", every = 2 }
"#;

/// It fails on the tasks whose ids are in the file `down`, and rejects only `v9`.
const JUDGE: &str = r#"
import os
def reward(rollout):
    assert not (os.path.exists("down") and rollout["task_id"][0] in open("down").read() and rollout["task_id"] != "v0"), "it is down"
    return rollout["task_id"] != "v9"
"#;

/// The pipeline is `p.toml`. Its tasks are `t0` to `t3` for training, `v0` to `v9` for validation, and `x0` for the test.
pub(crate) fn project() -> Crossing {
    let folder = Crossing::new();
    let splits = [("t", 4, "train"), ("v", 10, "val"), ("x", 1, "test")].into_iter();
    let tasks = splits.flat_map(|(letter, count, split)| {
        (0..count).map(move |number| format!("{letter}{number},{letter}{number} red,stop,{split}\n"))
    });
    folder.write("tasks.csv", format!("id,prompt,expected,split\n{}", String::from_iter(tasks)));
    folder.write("p.toml", PIPELINE);
    folder.write("lottery.sql", "select rollout_id, seeded_random(rollout_id) as reward from rollouts");
    folder.write("judge.sql", "-- checks the anwser\nselect rollout_id, task_id < 'v3' as reward from rollouts");
    folder.write("judge.py", JUDGE);
    folder
}

pub(crate) fn status(folder: &Crossing, run: &str) -> Value {
    folder.ok(&format!("status --run {run} --format json")).0.parse::<Value>().unwrap()[0].take()
}

/// Gives the command that an error advises, without the program's name.
pub(crate) fn advised_command(error: &str) -> Option<&str> {
    error.lines().find_map(|line| line.strip_prefix("  rollbook "))
}

/// Runs the binary through a shell, which reads `words` as a user's would.
pub(crate) fn in_shell(folder: &Crossing, before: &str, words: &str) -> std::process::Command {
    let binary = folder.command("");
    let mut shell = std::process::Command::new("bash");
    shell.envs(binary.get_envs().filter_map(|(name, value)| Some((name, value?)))).current_dir(folder.path(""));
    shell.args(["-c", &format!("{before}\nexec \"$0\" {words}")]).arg(binary.get_program());
    shell
}

#[track_caller]
pub(crate) fn follow(folder: &Crossing, error: &str) -> String {
    finish(&mut in_shell(folder, "", advised_command(error).expect(error)), 0).0
}
