//! What must stay the same for the life of a run.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// The value that each pin had when the run was prepared.
pub type Pins = BTreeMap<Pin, String>;

/// One thing that a run cannot change. Its stored name is part of the store's format; how errors word it is not.
///
/// A run that lacks a pin counts as damaged, so a new pin needs a value for the runs that began before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Pin {
    #[serde(rename = "model.lora_alpha")]
    LoraAlpha,
    #[serde(rename = "model.lora_experts")]
    LoraExperts,
    #[serde(rename = "model.lora_rank")]
    LoraRank,
    #[serde(rename = "model.name or model.revision")]
    ModelSource,
    #[serde(rename = "model.quantize")]
    Quantize,
    #[serde(rename = "model.template_options")]
    TemplateOptions,
    #[serde(rename = "seed")]
    Seed,
    #[serde(rename = "tasks.query, or how its rows are read,")]
    TaskQuery,
    #[serde(rename = "tasks.val_share or tasks.test_share")]
    HeldOutShares,
    #[serde(rename = "the demonstrations")]
    Demonstrations,
    #[serde(rename = "the environment's tools or fixtures")]
    Environment,
    #[serde(rename = "the evaluation")]
    Evaluation,
    #[serde(rename = "the model's files")]
    ModelFiles,
    #[serde(rename = "the policy on a fixed sampler")]
    FixedPolicy,
    #[serde(rename = "what the run starts from")]
    Start,
}

impl Pin {
    /// Its value in a run that began with `pins`, which may be from before there was this one.
    pub fn among(self, pins: &Pins) -> Option<&str> {
        let earlier = match self {
            Self::LoraExperts => Some("false"),
            Self::Quantize => Some("none"),
            _ => None,
        };
        pins.get(&self).map(String::as_str).or(earlier)
    }

    /// Whether a run's policies are of no use under another value.
    pub(crate) fn voids_policies(self) -> bool {
        matches!(
            self,
            Self::LoraAlpha
                | Self::LoraExperts
                | Self::LoraRank
                | Self::ModelSource
                | Self::ModelFiles
                | Self::FixedPolicy
                | Self::Start
        )
    }
}

impl fmt::Display for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::LoraAlpha => "model.lora_alpha",
            Self::LoraExperts => "model.lora_experts",
            Self::LoraRank => "model.lora_rank",
            Self::ModelSource => "model.name or model.revision",
            Self::Quantize => "model.quantize",
            Self::TemplateOptions => "model.template_options",
            Self::Seed => "seed",
            Self::TaskQuery => "tasks.query, or how its rows are read,",
            Self::HeldOutShares => "tasks.val_share or tasks.test_share",
            Self::Demonstrations => "the demonstrations",
            Self::Environment => "the environment's tools or fixtures",
            Self::Evaluation => "the evaluation",
            Self::ModelFiles => "the model's files",
            Self::FixedPolicy => "the policy on a fixed sampler",
            Self::Start => "what the run starts from",
        })
    }
}
