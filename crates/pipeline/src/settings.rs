//! The keys of a pipeline file. `schemas/pipeline.json` is generated from these types.

use std::path::PathBuf;

use rollbook_core::{Record, StopReason};
use rollbook_env::EnvironmentSettings;
use rollbook_ingest::TaskSettings;
use rollbook_model::Precision;
use rollbook_train::Device;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A rollbook pipeline. Paths are relative to its file.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Settings {
    /// The run's name in the store. By default, the file's stem.
    pub name: Option<String>,
    /// The store's folder or URL. By default `ROLLBOOK_STORE`, or else `rollbook-store` in the working folder.
    pub store: Option<PathBuf>,
    /// Splits, task order, the adapter's start and every sampled token derive from this.
    #[serde(default)]
    pub seed: u64,
    pub model: ModelSettings,
    #[serde(default)]
    pub from: FromSettings,
    pub tasks: TaskSettings,
    #[serde(default)]
    pub environment: EnvironmentSettings,
    #[serde(default)]
    pub sft: SftSettings,
    #[serde(default)]
    pub rollout: RolloutSettings,
    #[serde(default)]
    pub score: ScoreSettings,
    #[serde(default)]
    pub advantage: AdvantageSettings,
    #[serde(default)]
    pub train: TrainSettings,
    #[serde(default)]
    pub optimizer: OptimizerSettings,
    #[serde(default)]
    pub eval: EvalSettings,
}

/// Declares a section whose every key has a default, with the default beside the key.
macro_rules! sections {
    ($($(#[$about:meta])* $name:ident { $($(#[$meaning:meta])* $key:ident: $kind:ty = $default:expr,)* })*) => {$(
        $(#[$about])*
        #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        pub(crate) struct $name {
            $($(#[$meaning])* pub $key: $kind,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: $default,)* }
            }
        }
    )*};
}

sections! {
    /// The base model and its adapter.
    ModelSettings {
        /// A model on the Hugging Face hub, or a folder that holds one. It must be set.
        name: String = String::new(),
        /// A branch, tag or commit on the hub. The run keeps the commit that it first found there.
        revision: String = "main".into(),
        /// `auto`, `cpu` or `cuda`.
        device: Device = Device::Auto,
        /// `bf16` or `f32`. By default `bf16` on a GPU, and on a CPU for weights that were saved so.
        precision: Option<Precision> = None,
        /// The rank of the adapter on every linear layer.
        lora_rank: usize = 16,
        /// The adapter is scaled by `lora_alpha / lora_rank`.
        lora_alpha: f64 = 32.0,
        /// Further variables for the chat template, such as `enable_thinking = false`.
        template_options: Record = Record::new(),
    }

    /// What the run starts from, if not the base model.
    FromSettings {
        /// `RUN@STEP`: fork from the policy that a run in the store had after that step.
        policy: Option<String> = None,
        /// Whether a fork takes on the optimizer's state too.
        optimizer: bool = true,
        /// The folder of a PEFT adapter. Its rank and scale replace those under `[model]`.
        adapter: Option<PathBuf> = None,
    }

    /// The warm-up: cross-entropy on the assistant's tokens in demonstrations.
    SftSettings {
        /// A file of `{"messages": [...]}` in OpenAI's chat format. With neither this nor `query`, there is no warm-up.
        demonstrations: Option<PathBuf> = None,
        /// A query, or a `.sql` file of one, whose column `rollout_id` names stored rollouts to imitate.
        query: Option<String> = None,
        /// Updates.
        steps: usize = 80,
        /// Demonstrations per update.
        batch_size: usize = 8,
        /// The peak rate. It falls linearly over the second half of the updates.
        learning_rate: f64 = 6e-4,
        /// The rate rises linearly over this many updates.
        warmup_steps: usize = 4,
    }

    /// Sampling episodes. The budgets hold for evaluation too.
    RolloutSettings {
        /// Groups per RL step.
        tasks_per_step: usize = 8,
        /// Rollouts per group.
        group_size: usize = 8,
        /// Above 0.
        temperature: f64 = 1.0,
        /// 1 keeps every token.
        top_p: f64 = 1.0,
        /// 0 keeps every token.
        top_k: usize = 0,
        /// Model calls per episode.
        max_turns: usize = 16,
        /// Sampled tokens per turn.
        max_tokens_per_turn: usize = 1024,
        /// Tokens in the conversation, with prompts and tool results.
        max_tokens_per_episode: usize = 8192,
        /// Calls per episode that are malformed, name no tool or have invalid arguments.
        max_invalid_calls: usize = 3,
        /// Time per episode, which it shares with the episodes beside it.
        max_seconds: f64 = 1800.0,
        /// Episodes sampled at once, in whole groups. They share one KV cache and one commit.
        max_concurrency: usize = 64,
    }

    /// The training reward.
    ScoreSettings {
        /// A shipped reward, or a `.sql`, `.py` or `.toml` file.
        reward: String = "strict".into(),
        /// The reward's parameters.
        params: Record = Record::new(),
        /// Give null to a rollout that a program or a model fails on, and go on.
        skip_failed: bool = false,
        /// Stop reasons that get no reward, so that those rollouts are neither trained on nor compared with.
        abstain_on: Vec<StopReason> = vec![StopReason::TimeLimit],
    }

    /// From rewards to advantages.
    AdvantageSettings {
        /// `grpo` or a `.sql` file.
        method: String = "grpo".into(),
    }

    /// Reinforcement learning: one PPO update per step.
    TrainSettings {
        /// RL steps.
        steps: usize = 50,
        /// The rate after the warm-up.
        learning_rate: f64 = 4e-5,
        /// The rate rises linearly over this many updates.
        warmup_steps: usize = 4,
        /// PPO's lower bound on the ratio of the trainer's probability to the sampler's.
        clip_low: f64 = 0.8,
        /// Its upper bound.
        clip_high: f64 = 1.2,
        /// Rollouts of a policy more than this many updates old are never trained on.
        max_steps_off_policy: usize = 3,
        /// Training stops if, on the same weights, sampler and trainer differ by more nats per token than this.
        max_mismatch: f64 = 0.05,
        /// Which rollouts to leave out: `live_groups` or a `.sql` file.
        filter: String = "live_groups".into(),
        /// The metrics of each step's rollouts: `step` or a `.sql` file.
        metrics: String = "step".into(),
    }

    /// AdamW, for both the warm-up and RL.
    OptimizerSettings {
        /// The decay of the mean gradient.
        beta1: f64 = 0.9,
        /// The decay of the mean squared gradient.
        beta2: f64 = 0.95,
        /// Decoupled weight decay.
        weight_decay: f64 = 0.0,
        /// A gradient with a larger norm is scaled down to this.
        max_grad_norm: f64 = 1.0,
        /// Tokens per forward pass, counting shared ones once. It sets memory and speed, and not the gradient.
        micro_batch_tokens: usize = 1024,
    }

    /// Success on held-out tasks.
    EvalSettings {
        /// `exact_match`, or a `.sql`, `.py` or `.toml` file. A score of 1 is a success.
        evaluation: String = "exact_match".into(),
        /// The evaluation's parameters.
        params: Record = Record::new(),
        /// As `score.skip_failed`.
        skip_failed: bool = false,
        /// Validate after every this many RL steps, and after the last.
        every: usize = 10,
        /// Rollouts per held-out task.
        group_size: usize = 1,
        /// By default, that of training. 0 is greedy.
        temperature: Option<f64> = None,
        /// By default, that of training.
        top_p: Option<f64> = None,
        /// By default, that of training.
        top_k: Option<usize> = None,
        /// The metrics of held-out rollouts: `held_out` or a `.sql` file.
        metrics: String = "held_out".into(),
    }
}

#[cfg(test)]
mod generated;
