//! What can be timed, and the result.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use rollbook_core::{Episode, Progress};
use rollbook_train::Placement;
use serde::Serialize;

/// Whose speed is measured.
#[derive(Clone, Debug)]
pub enum Subject {
    /// A pipeline file.
    Pipeline(PathBuf),
    /// A model on the hub or in a folder, on made-up tasks.
    Model(String),
    /// Random weights of a named shape, on made-up tasks.
    Shape(String),
}

/// What is timed.
#[derive(Clone, Debug)]
pub enum Work {
    /// An update on this many sequences of this many tokens, which share nothing.
    Train([usize; 2]),
    /// An update on the episodes in a file.
    Batch(PathBuf),
    /// Sampling this many sequences of this many tokens, after short prompts that differ.
    Decode([usize; 2]),
    /// An RL step of the pipeline, through the store.
    Step,
}

/// The repeat of one work that took the median time.
#[derive(Clone, Debug, Serialize)]
pub struct Timing {
    /// The work, as the command line names it.
    pub work: String,
    /// The hardware.
    pub device: String,
    /// The precision of the weights.
    pub precision: rollbook_model::Precision,
    /// Its time.
    pub seconds: f64,
    /// The tokens of all its sequences, as if they shared nothing.
    pub rollout_tokens: usize,
    /// The tokens among those that were sampled.
    pub sampled_tokens: usize,
    /// The tokens that went through the model, in sampling and again in training.
    pub computed_tokens: usize,
    /// The share of a step's time that was neither sampling nor the update.
    pub store_share: Option<f64>,
    /// What the longest training pass was expected to take.
    pub estimated_bytes: usize,
    /// The most that was in use on one GPU.
    pub gpu_bytes: Option<usize>,
}

/// What RL has had the model do.
#[doc(hidden)]
#[derive(Clone, Copy, Default)]
pub struct Effort {
    pub seconds: f64,
    /// The part of those in which the sampler waited for a commit.
    pub commit_seconds: f64,
    pub rollout_tokens: usize,
    pub sampled_tokens: usize,
    pub computed_tokens: usize,
}

impl std::ops::AddAssign for Effort {
    fn add_assign(&mut self, other: Self) {
        self.seconds += other.seconds;
        self.commit_seconds += other.commit_seconds;
        self.rollout_tokens += other.rollout_tokens;
        self.sampled_tokens += other.sampled_tokens;
        self.computed_tokens += other.computed_tokens;
    }
}

impl Effort {
    /// Adds the tokens of `episodes`.
    pub fn add_episodes<'a>(&mut self, episodes: impl Iterator<Item = &'a Episode>) {
        for turn in episodes.flat_map(|episode| &episode.turns) {
            self.rollout_tokens += turn.context_ids.len() + turn.sampled_ids.len();
            self.sampled_tokens += turn.sampled_ids.len();
        }
    }
}

/// One repeat of a work.
#[doc(hidden)]
pub struct Repeat {
    seconds: f64,
    effort: Effort,
}

/// Calls `once` to warm up, and then `repeats` times. Gives the repeat that took the median time.
#[doc(hidden)]
pub fn median_of(
    work: &Work,
    repeats: usize,
    progress: &dyn Progress,
    mut once: impl FnMut() -> Result<Effort>,
) -> Result<Repeat> {
    let mut timed = Vec::new();
    for done in 0..=repeats.max(1) {
        progress.advance(&work.name(), done as u64, repeats as u64 + 1);
        let started = Instant::now();
        let effort = once()?;
        if done > 0 {
            timed.push(Repeat { seconds: started.elapsed().as_secs_f64(), effort });
        }
    }
    progress.advance(&work.name(), 1, 1);
    timed.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    Ok(timed.swap_remove(timed.len() / 2))
}

impl Repeat {
    pub fn timing(self, work: &Work, placement: &Placement) -> Timing {
        let Self { seconds, effort } = self;
        Timing {
            work: work.name(),
            device: placement.device.clone(),
            precision: placement.precision,
            seconds,
            rollout_tokens: effort.rollout_tokens,
            sampled_tokens: effort.sampled_tokens,
            computed_tokens: effort.computed_tokens,
            store_share: matches!(work, Work::Step)
                .then(|| 1.0 - (effort.seconds - effort.commit_seconds).max(0.0) / seconds),
            estimated_bytes: placement.bytes,
            gpu_bytes: None,
        }
    }
}

impl Work {
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Train([sequences, tokens]) => format!("train {sequences}x{tokens}"),
            Self::Batch(path) => format!("batch {}", path.file_stem().unwrap_or_default().display()),
            Self::Decode([sequences, tokens]) => format!("decode {sequences}x{tokens}"),
            Self::Step => "step".to_owned(),
        }
    }
}
