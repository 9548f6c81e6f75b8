//! Random sequences of edits, outages, forks, losses and kills. `ROLLBOOK_TEST_SEEDS` sets how many are tried.

use std::collections::BTreeMap;
use std::time::Duration;

use rollbook_core::{Rng, sha256};
use rollbook_store::Table;
use serde_json::Value;

use crate::crossing::Crossing;
use crate::damage::stored_files;
use crate::folder::Running;
use crate::lottery::{advised_command, in_shell, project, status};

const MISHAPS: usize = 5;

/// Someone who runs one command again and again, and does whatever its errors say.
struct User {
    folder: Crossing,
    rng: Rng,
    run: String,
    /// The command, less `--steps`.
    command: String,
    steps: usize,
    /// What each run held when it was forked from.
    parents: BTreeMap<String, Contents>,
}

#[derive(Debug, PartialEq)]
struct Contents {
    hashes: Vec<String>,
    current_rewards: Value,
}

impl User {
    fn contents(&self, run: &str) -> Contents {
        let files = Table::all()
            .unwrap()
            .iter()
            .flat_map(|table| stored_files(&self.folder, &format!("tables/{}/{run}", table.name)));
        let current = format!(
            "select rollout_id, reward_version, reward from current_rewards where rollout_id like '{run}/%' order by 1, 2"
        );
        Contents {
            hashes: files.map(|path| sha256(&std::fs::read(path).unwrap())).collect(),
            current_rewards: self.folder.rows(&current),
        }
    }

    fn move_to(&mut self, command: &str) {
        self.parents.insert(self.run.clone(), self.contents(&self.run));
        self.run = command.split("name=").nth(1).unwrap().split(' ').next().unwrap().to_owned();
        self.command =
            command.split(" --steps ").next().unwrap().replace(&format!(" --set train.steps={}", self.steps), "");
    }

    fn suffer(&mut self, round: usize) -> &'static str {
        let folder = &self.folder;
        let task = self.rng.below(3);
        let edit_task = |letter: &str| {
            folder.edit("tasks.csv", |text| {
                text.replace(&format!(",{letter}{task} "), &format!(",{letter}{task} {round} "))
            })
        };
        let kinds = [
            "comment",
            "evaluation",
            "reward",
            "drop",
            "correction",
            "held-out task",
            "outage",
            "kill",
            "loss",
            "fork",
        ];
        let kind = kinds[self.rng.below(kinds.len())];
        match kind {
            "comment" => folder.edit("lottery.sql", |text| format!("-- {round}\n{text}")),
            "evaluation" => folder.edit("judge.py", |text| {
                format!("{text} and rollout['task_id'] != 'v{task}'").replace("\"v9\"\n", "\"v9\"")
            }),
            "reward" => folder.edit("lottery.sql", |text| text.replace("seeded_random", "1 - seeded_random")),
            "drop" => folder.edit("tasks.csv", |text| {
                text.split_inclusive('\n').filter(|line| !line.starts_with(&format!("t{task},"))).collect()
            }),
            "correction" => edit_task("t"),
            "held-out task" => edit_task("v"),
            "outage" => folder.write("down", "vtx"),
            "kill" => {
                let words = format!("{} --steps {}", self.command, self.steps + 1);
                let _killed = Running(in_shell(folder, "exec >killed.log 2>&1", &words).spawn().unwrap());
                std::thread::sleep(Duration::from_millis(self.rng.below(4000) as u64));
            }
            "loss" => {
                let files = stored_files(folder, &format!("tables/messages/{}", self.run));
                std::fs::remove_file(&files[self.rng.below(files.len())]).unwrap();
            }
            _ => {
                let step = self.steps - self.rng.below(2);
                let name = format!("fork{round}");
                folder.edit("lottery.sql", |text| text.replace("seeded_random", "2 * seeded_random"));
                self.move_to(&format!("run p.toml --from {}@{step} --set name={name}", self.run));
            }
        }
        kind
    }

    /// Trains one more step, and follows advice until that is done.
    fn go_on(&mut self) {
        self.steps += 1;
        let mut flags = String::new();
        for _ in 0..6 {
            let output = in_shell(&self.folder, "", &format!("{} --steps {}{flags}", self.command, self.steps))
                .output()
                .unwrap();
            let log = String::from_utf8(output.stderr).unwrap();
            let Some((_, error)) = log.split_once("error: ").filter(|_| !output.status.success()) else {
                assert!(output.status.success(), "{log}");
                return;
            };
            println!("  {error}");
            if let Some(command) = advised_command(error) {
                self.steps = command
                    .split(" --steps ")
                    .nth(1)
                    .map_or(self.steps, |rest| rest.split(' ').next().unwrap().parse().unwrap());
                self.move_to(command);
            } else if let Some(flag) =
                [" --accept-evaluation", " --accept-reward"].into_iter().find(|flag| error.contains(flag))
            {
                flags += flag;
            } else {
                assert!(error.contains("Run it again"), "{error}");
                std::fs::remove_file(self.folder.path("down")).unwrap();
            }
        }
        panic!("the advice leads nowhere");
    }
}

#[test]
#[ignore = "takes a minute"]
fn every_sequence_of_mishaps_ends_finished_and_changes_no_parent() {
    for seed in 0..std::env::var("ROLLBOOK_TEST_SEEDS").map_or(2, |count| count.parse().unwrap()) {
        let folder = project();
        folder.edit("p.toml", |text| text.replace("judge.sql", "judge.py"));
        let mut user = User {
            folder,
            rng: Rng::new(seed, "mishaps"),
            run: "p".into(),
            command: "run p.toml".into(),
            steps: 0,
            parents: BTreeMap::new(),
        };
        user.go_on();
        for round in 0..MISHAPS {
            println!("seed {seed}: {}", user.suffer(round));
            user.go_on();
            assert_eq!(status(&user.folder, &user.run)["steps"], user.steps);
        }
        // An evaluation whose rollouts were lost can never be scored, and is all that may be left.
        let end = status(&user.folder, &user.run);
        let mut pending = end["pending_evaluations"].as_array().unwrap().iter();
        assert!(
            end["is_finished"] == true
                || pending.len() > 0 && pending.all(|cause| cause.to_string().contains("cannot be read")),
            "{end}"
        );
        for (run, contents) in &user.parents {
            assert_eq!(user.contents(run), *contents, "{run}");
        }
    }
}
