//! What can be timed, and the result.

use std::path::PathBuf;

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
    /// Of the weights.
    pub precision: rollbook_model::Precision,
    /// Its time.
    pub seconds: f64,
    /// The tokens of all its sequences, as if they shared nothing.
    pub rollout_tokens: usize,
    /// Those among them that were sampled.
    pub sampled_tokens: usize,
    /// The tokens that went through the model, in sampling and again in training.
    pub computed_tokens: usize,
    /// Of a step: the share of its time that was neither sampling nor the update.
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
    pub rollout_tokens: usize,
    pub sampled_tokens: usize,
    pub computed_tokens: usize,
}

impl Work {
    #[doc(hidden)]
    pub fn name(&self) -> String {
        match self {
            Self::Train([sequences, tokens]) => format!("train {sequences}x{tokens}"),
            Self::Batch(path) => format!("batch {}", path.file_stem().unwrap_or_default().display()),
            Self::Decode([sequences, tokens]) => format!("decode {sequences}x{tokens}"),
            Self::Step => "step".to_owned(),
        }
    }
}
