//! The SQL files that stages run: built in, or the user's own.

use std::path::Path;

use anyhow::Result;
use rollbook_core::{BlameInput, Record, did_you_mean, read_text, refuse};

const MAX_QUERY_BYTES: usize = 1 << 20;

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
    /// Which tasks a step draws.
    Curriculum,
    /// A rule of `diagnose`.
    Diagnostic,
    /// Metrics.
    Metrics,
    /// Anything that a person asks of the whole store.
    Query,
}

macro_rules! built_in {
    ($($kind:ident $folder:literal $name:literal $(or $alias:literal)?,)*) => {
        [$((ScriptKind::$kind, &[$name $(, $alias)?], include_str!(concat!("../../../sql/", $folder, "/", $name, ".sql")))),*]
    };
}

const BUILT_IN: &[(ScriptKind, &[&str], &str)] = &built_in![
    Reward "rewards" "strict",
    Reward "rewards" "dense",
    Reward "rewards" "costs",
    Reward "rewards" "progress",
    Reward "rewards" "tool_order",
    Reward "rewards" "annealed",
    Reward "rewards" "final_state",
    Reward "rewards" "last_result",
    Reward "rewards" "reported",
    Reward "rewards" "gold_rows",
    Reward "rewards" "math",
    Reward "rewards" "weighted",
    Evaluation "evals" "exact_match",
    Evaluation "evals" "marked",
    Advantage "advantages" "grpo" or "group_based",
    Advantage "advantages" "dr_grpo",
    Advantage "advantages" "rloo",
    Advantage "advantages" "grpo_passk",
    Advantage "advantages" "opo",
    Advantage "advantages" "gpg",
    Advantage "advantages" "reinforce_pp",
    Advantage "advantages" "reinforce_pp_baseline",
    Advantage "advantages" "monte_carlo",
    Advantage "advantages" "group_based_per_turn",
    Advantage "advantages" "gdpo",
    Curriculum "batches" "epochs",
    Curriculum "batches" "live_tasks",
    Curriculum "batches" "learnable_band",
    Curriculum "batches" "easy_to_hard",
    Curriculum "batches" "weighted_families",
    Filter "batches" "live_groups",
    Metrics "metrics" "step",
    Metrics "metrics" "held_out",
    Metrics "metrics" "turns",
    Metrics "metrics" "breakdown",
    Metrics "metrics" "components",
    Diagnostic "diagnostics" "paid_behaviour",
    Diagnostic "diagnostics" "ignored_field",
    Diagnostic "diagnostics" "costs_outweigh_success",
    Diagnostic "diagnostics" "wrong_for_some_tasks",
    Diagnostic "diagnostics" "reward_hacking",
    Diagnostic "diagnostics" "several_answers",
    Diagnostic "diagnostics" "same_answer",
    Diagnostic "diagnostics" "unlike_expected",
    Diagnostic "diagnostics" "tools_abandoned",
    Diagnostic "diagnostics" "tools_looped",
    Diagnostic "diagnostics" "sudden_behaviour",
    Diagnostic "diagnostics" "flat_reward",
    Diagnostic "diagnostics" "no_signal",
    Diagnostic "diagnostics" "collapse",
    Diagnostic "diagnostics" "unstable_updates",
    Diagnostic "diagnostics" "stalled",
    Diagnostic "diagnostics" "truncation",
    Diagnostic "diagnostics" "turn_budget",
    Diagnostic "diagnostics" "fluent_and_wrong",
    Diagnostic "diagnostics" "families_compete",
    Diagnostic "diagnostics" "environment_drift",
    Diagnostic "diagnostics" "too_little_exploration",
    Diagnostic "diagnostics" "ranked_by_cost",
    Diagnostic "diagnostics" "failures",
    Diagnostic "diagnostics" "teaching",
    Diagnostic "diagnostics" "unaudited",
    Query "metrics" "pass_rates",
    Query "metrics" "paired",
    Query "lineage" "trained_on",
    Query "lineage" "learned_from",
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
    /// The value of each `$name` in it.
    pub params: Record,
}

impl Script {
    /// SQL that comes from no file.
    pub fn new(place: &str, text: &str) -> Self {
        // An editor's byte-order mark or line endings make no new version.
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let text = if text.contains('\n') { text } else { text.replace('\r', "\n") };
        Self { name: String::new(), text, place: place.to_owned(), params: Record::new() }
    }

    /// `given` is SQL itself, the path of a `.sql` file relative to `folder`, or the name of a built-in query.
    pub fn of_query(place: &str, given: &str, folder: &Path) -> Result<Self> {
        let is_file = given.to_lowercase().ends_with(".sql") && (!given.contains(' ') || folder.join(given).exists());
        match is_file || Self::is_built_in(ScriptKind::Query, given) {
            true => Self::find(ScriptKind::Query, given, folder),
            false => Ok(Self::new(place, given)),
        }
    }

    /// Whether a script of this kind and name comes with rollbook.
    pub fn is_built_in(kind: ScriptKind, name: &str) -> bool {
        Self::built_in(kind).contains(&name)
    }

    /// The names of those that do.
    pub fn built_in<'a>(kind: ScriptKind) -> Vec<&'a str> {
        BUILT_IN.iter().filter(|(known, ..)| *known == kind).flat_map(|(_, names, _)| *names).copied().collect()
    }

    /// `choice` is the name of a built-in script, or the path of a `.sql` file relative to `folder`.
    pub fn find(kind: ScriptKind, choice: &str, folder: &Path) -> Result<Self> {
        let path = folder.join(choice);
        if let Some(stem) = path.file_stem().filter(|_| choice.to_lowercase().ends_with(".sql")) {
            let text = read_text(&path).blame(path.display())?;
            let script = Self { name: stem.to_string_lossy().into(), ..Self::new(&path.display().to_string(), &text) };
            return script.check_size().map(|()| script);
        }
        let Some((.., text)) = BUILT_IN.iter().find(|(known, names, _)| *known == kind && names.contains(&choice))
        else {
            let names = Self::built_in(kind);
            refuse!(
                "`{choice}` is neither a .sql file nor built in ({}){}",
                names.join(", "),
                did_you_mean(choice, names)
            );
        };
        Ok(Self { name: choice.to_owned(), ..Self::new(&format!("the built-in {choice}.sql"), text) })
    }

    /// Gives the text of the built-in script of its name.
    pub(crate) fn shipped_text(&self) -> Option<&'static str> {
        BUILT_IN.iter().find(|(_, names, _)| names.contains(&self.name.as_str())).map(|&(.., text)| text)
    }

    pub(crate) fn check_size(&self) -> Result<()> {
        if self.text.len() > MAX_QUERY_BYTES {
            refuse!("{}: a query can have at most {MAX_QUERY_BYTES} bytes", self.place);
        }
        Ok(())
    }
}
