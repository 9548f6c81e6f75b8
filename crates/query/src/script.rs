//! The SQL files that stages run: built in, or the user's own.

use std::path::Path;

use anyhow::Result;
use rollbook_core::{BlameInput, did_you_mean, fingerprint, refuse};
use serde_json::{Value, json};

use crate::functions;

/// What a script computes. Each kind has a folder under `sql/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScriptKind {
    /// A training reward.
    Reward,
    /// Success on held-out tasks.
    Evaluation,
    /// Advantages from rewards.
    Advantage,
    /// Which rollouts of a step to leave out.
    Filter,
    /// Metrics.
    Metrics,
}

macro_rules! built_in {
    ($($kind:ident $folder:literal $name:literal,)*) => {
        [$((ScriptKind::$kind, $name, include_str!(concat!("../../../sql/", $folder, "/", $name, ".sql")))),*]
    };
}

const BUILT_IN: &[(ScriptKind, &str, &str)] = &built_in![
    Reward "rewards" "strict",
    Reward "rewards" "dense",
    Evaluation "evals" "exact_match",
    Advantage "advantages" "grpo",
    Filter "batches" "live_groups",
    Metrics "metrics" "step",
    Metrics "metrics" "held_out",
];

/// One query.
#[derive(Clone, Debug)]
pub struct Script {
    /// The stem of its file.
    pub name: String,
    /// Its SQL.
    pub text: String,
    /// What errors call it.
    pub place: String,
}

impl Script {
    /// `choice` is the name of a built-in script, or the path of a `.sql` file relative to `folder`.
    pub fn find(kind: ScriptKind, choice: &str, folder: &Path) -> Result<Self> {
        let path = folder.join(choice);
        if let Some(stem) = path.file_stem().filter(|_| choice.to_lowercase().ends_with(".sql")) {
            let text = std::fs::read_to_string(&path).blame(path.display())?;
            // An editor's byte-order mark or line endings make no new version.
            let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
            return Ok(Self { name: stem.to_string_lossy().into(), text, place: path.display().to_string() });
        }
        let of_kind = || BUILT_IN.iter().filter(move |(known, ..)| *known == kind);
        let Some((_, name, text)) = of_kind().find(|(_, name, _)| *name == choice) else {
            let names: Vec<_> = of_kind().map(|(_, name, _)| *name).collect();
            refuse!(
                "`{choice}` is neither a .sql file nor built in ({}){}",
                names.join(", "),
                did_you_mean(choice, names)
            );
        };
        Ok(Self { name: name.to_string(), text: text.to_string(), place: format!("the built-in {name}.sql") })
    }

    /// A hash of all that decides the script's result: its text, our functions and `settings`.
    pub fn version(&self, settings: &Value) -> String {
        fingerprint(json!({"text": self.text, "functions": functions::VERSION, "settings": settings}))
    }
}
