//! The keys of a pipeline file. `schemas/pipeline.json` is generated from these types.

use std::path::PathBuf;

use anyhow::Result;
use rollbook_audit::{DiagnoseSettings, MlflowSettings, TensorBoardSettings};
use rollbook_core::{Record, StopReason, refuse, sections};
use rollbook_env::EnvironmentSettings;
use rollbook_ingest::TaskSettings;
use rollbook_model::Precision;
use rollbook_rollout::{AgentSettings, SamplerSettings, VerifiersSettings};
use rollbook_train::{Aggregation, Device, KernelSet, KlEstimator, Surrogate};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A rollbook pipeline. Paths are relative to its file.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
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
    #[serde(default)]
    pub tasks: TaskSettings,
    #[serde(default)]
    pub environment: EnvironmentSettings,
    #[serde(default)]
    pub agent: AgentSettings,
    #[serde(default)]
    pub verifiers: VerifiersSettings,
    #[serde(default)]
    pub sampler: SamplerSettings,
    #[serde(default)]
    pub sft: SftSettings,
    #[serde(default)]
    pub curriculum: CurriculumSettings,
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
    #[serde(default)]
    pub check: CheckSettings,
    #[serde(default)]
    pub diagnose: DiagnoseSettings,
    #[serde(default)]
    pub mlflow: MlflowSettings,
    #[serde(default)]
    pub tensorboard: TensorBoardSettings,
    #[serde(default)]
    pub schedule: ScheduleSettings,
}

/// One reward, or several to add up.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a reward's name or file, or a list of them")]
pub enum RewardChoice {
    One(String),
    List(Vec<String>),
}

impl RewardChoice {
    /// Writes it with its weights, as a flag would give it.
    pub fn written(&self, weights: &[f64]) -> Result<String> {
        let parts = match self {
            Self::One(choice) if weights.is_empty() => return Ok(choice.clone()),
            Self::One(choice) => std::slice::from_ref(choice),
            Self::List(choices) => choices,
        };
        if parts.is_empty() || !weights.is_empty() && weights.len() != parts.len() {
            refuse!("it lists {} rewards, and `weights` has {}", parts.len(), weights.len());
        }
        let weights = weights.iter().chain(std::iter::repeat(&1.0));
        Ok(Vec::from_iter(weights.zip(parts).map(|(weight, choice)| format!("{weight} * {choice}"))).join(" + "))
    }
}

/// The frozen policy of a KL penalty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reference {
    /// The warmed-up policy, or with no warm-up, the base one.
    Sft,
    /// The policy before any warm-up.
    Base,
}

sections! {
    /// The base model and its adapter.
    pub ModelSettings {
        /// A model on the Hugging Face hub, or a folder that holds one. It must be set.
        name: String = String::new(),
        /// A branch, tag or commit on the hub. The run keeps the commit that it first found there.
        revision: String = "main".into(),
        /// `auto`, `cpu` or `cuda`.
        device: Device = Device::Auto,
        /// The [GPUs](gpus.md#several-gpus) that train, each with a copy of the model. By default, the first.
        devices: Vec<usize> = Vec::new(),
        /// The GPUs that sample. By default, those that train.
        sampling_devices: Vec<usize> = Vec::new(),
        /// `tuned`, which are rollbook's own, or `portable`, which are burn's operations and much slower.
        kernels: KernelSet = KernelSet::Tuned,
        /// `bf16` or `f32`. By default `bf16` on a GPU, and on a CPU for weights that were saved so.
        precision: Option<Precision> = None,
        /// Whether a model in `bf16` [attends in bf16 too](models.md#attention-in-bf16), on a CPU where that is faster.
        bf16_attention: bool = false,
        /// `8` or `4`: keep the layers' weights in [that many bits](models.md#quantising), for sampler and trainer alike.
        quantize: Option<usize> = None,
        /// The rank of the adapter on every linear layer.
        lora_rank: usize = 16,
        /// The adapter is scaled by `lora_alpha / lora_rank`.
        lora_alpha: f64 = 32.0,
        /// Whether the adapter covers each of [a mixture's experts](models.md#mixtures-of-experts) too.
        lora_experts: bool = false,
        /// Further variables for the chat template, such as `enable_thinking = false`.
        template_options: Record = Record::new(),
    }

    /// What the run starts from, if not the base model.
    pub FromSettings {
        /// `RUN@STEP`: fork from the policy that a run in the store had after that step.
        policy: Option<String> = None,
        /// Whether a fork takes on the optimizer's state too.
        optimizer: bool = true,
        /// Whether a fork's first step trains on its parent's latest rollouts.
        rollouts: bool = true,
        /// The folder of a PEFT adapter. Its rank and scale replace those under `[model]`.
        adapter: Option<PathBuf> = None,
    }

    /// The warm-up: cross-entropy on the assistant's tokens in demonstrations.
    pub SftSettings {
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

    /// Which tasks each RL step draws.
    pub CurriculumSettings {
        /// `epochs`, `live_tasks`, `learnable_band`, `easy_to_hard`, `weighted_families` or a `.sql` file. By default `epochs`, or with `rollout.live_groups`, `live_tasks`.
        method: Option<String> = None,
        /// A SQL condition on the table `tasks`. Only training tasks that meet it are drawn.
        only: Option<String> = None,
        /// The method's parameters.
        params: Record = Record::new(),
    }

    /// Sampling episodes. The budgets hold for evaluation too.
    pub RolloutSettings {
        /// Groups per RL step.
        tasks_per_step: usize = 8,
        /// Draw further tasks until a step has this many groups whose rollouts differ in advantage. By default, none are.
        #[serde(skip_serializing_if = "Option::is_none")]
        live_groups: Option<usize> = None,
        /// With `live_groups`, the most groups in a step. By default four times the larger of that and `tasks_per_step`.
        #[serde(skip_serializing_if = "Option::is_none")]
        max_tasks_per_step: Option<usize> = None,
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
        /// Episodes sampled at once, in whole groups. It is also the size of a set, whose groups share one worker and one commit.
        max_concurrency: usize = 64,
        /// Whether episodes [join and leave the batch](architecture.md#the-sampler) one by one. By default they do, except with the built-in sampler on a GPU, where tokens would then depend on timing.
        #[serde(skip_serializing_if = "Option::is_none")]
        continuous_batching: Option<bool> = None,
    }

    /// The training reward.
    pub ScoreSettings {
        /// A shipped reward, a `.sql`, `.py` or `.toml` file, a function such as `rewards.py:correct`, or a list of these.
        reward: RewardChoice = RewardChoice::One("strict".into()),
        /// One for each reward in the list. By default, all are 1.
        weights: Vec<f64> = Vec::new(),
        /// The reward's parameters.
        params: Record = Record::new(),
        /// Give null to a rollout that a program or a model fails on, and go on.
        skip_failed: bool = false,
        /// Stop reasons that get no reward, so that those rollouts are neither trained on nor compared with.
        abstain_on: Vec<StopReason> = vec![StopReason::TimeLimit],
        /// In `run`, ask a program or a model about each group [as soon as it ends](rewards.md#scoring-while-sampling).
        while_sampling: bool = false,
    }

    /// From rewards to advantages.
    pub AdvantageSettings {
        /// A [shipped method](algorithms.md#advantages), or a `.sql` file.
        method: String = "grpo".into(),
        /// The method's parameters.
        params: Record = Record::new(),
    }

    /// Reinforcement learning.
    pub TrainSettings {
        /// RL steps.
        steps: usize = 50,
        /// The rate, once it has finished rising.
        learning_rate: f64 = 4e-5,
        /// The rate rises linearly over this many updates.
        warmup_steps: usize = 4,
        /// Optimizer updates per step, each on a part of its groups.
        updates_per_step: usize = 1,
        /// `ppo`, `cispo`, `importance_sampling` or `gspo`.
        loss: Surrogate = Surrogate::Ppo,
        /// The lower bound on the ratio of the trainer's probability to the sampler's. By default 0.8 for `ppo`, 0 for `cispo` and 0.9997 for `gspo`.
        clip_low: Option<f64> = None,
        /// The upper bound. By default 1.2, 6 and 1.0004.
        clip_high: Option<f64> = None,
        /// For `ppo`: above this ratio, a token with a negative advantage has no gradient either.
        dual_clip: Option<f64> = None,
        /// For `ppo`: clip against the policy at the start of the step, and weigh by that policy's ratio to the sampler.
        decoupled: bool = false,
        /// With `decoupled`, a token with a larger weight is not trained on.
        max_decoupled_weight: f64 = 5.0,
        /// `token-mean` (the default), `seq-mean-token-mean` (that of `gspo`), `seq-mean-token-sum-norm` or `token-sum`.
        aggregation: Option<Aggregation> = None,
        /// The fixed length of `seq-mean-token-sum-norm`. By default `rollout.max_tokens_per_episode`.
        norm_length: Option<usize> = None,
        /// The weight of the KL divergence to the reference.
        kl_coefficient: f64 = 0.0,
        /// `k1`, `k2` or `k3`.
        kl_estimator: KlEstimator = KlEstimator::K3,
        /// `sft` or `base`. With no warm-up they are the same.
        kl_reference: Reference = Reference::Sft,
        /// The weight of the entropy, as a bonus.
        entropy_bonus: f64 = 0.0,
        /// Rollouts of a policy more than this many steps old are never trained on. 0 is synchronous.
        max_steps_off_policy: usize = 3,
        /// Training stops if, on the same weights, sampler and trainer differ by more nats per token than this.
        max_mismatch: f64 = 0.05,
        /// Which rollouts to leave out: `live_groups` or a `.sql` file.
        filter: String = "live_groups".into(),
        /// The filter's parameters.
        filter_params: Record = Record::new(),
        /// The metrics of each step's rollouts: `step` or a `.sql` file.
        metrics: String = "step".into(),
    }

    /// AdamW, for both the warm-up and RL.
    pub OptimizerSettings {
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
        /// Keep the optimizer's state only for this many of the latest policies. By default, for all. Adapters always stay.
        keep_last: Option<usize> = None,
        /// With `keep_last`, keep it also after every this many steps. By default `eval.every`.
        keep_every: Option<usize> = None,
    }

    /// Success on held-out tasks.
    pub EvalSettings {
        /// `exact_match`, or anything that `score.reward` takes. A score of 1 or more is a success.
        evaluation: RewardChoice = RewardChoice::One("exact_match".into()),
        /// As `score.weights`.
        weights: Vec<f64> = Vec::new(),
        /// The evaluation's parameters.
        params: Record = Record::new(),
        /// As `score.skip_failed`.
        skip_failed: bool = false,
        /// Validate after every this many RL steps, and after the last.
        every: usize = 10,
        /// Stop training once this many validations in a row have found no better policy. By default, never.
        patience: Option<usize> = None,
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

    /// What `rollbook check` holds a pipeline to.
    pub CheckSettings {
        /// A file of the tools' definitions in production, in a form that `environment.specs` takes.
        production_tools: Option<PathBuf> = None,
        /// The OpenAI-compatible chat endpoint of a stronger model, to evaluate beside the baseline.
        reference_url: Option<String> = None,
        /// The model there.
        reference_model: Option<String> = None,
        /// The variable that holds its key.
        reference_api_key_env: Option<String> = None,
        /// Below this success there is too little to amplify.
        min_success: f64 = 0.05,
        /// Above this, RL adds little.
        max_success: f64 = 0.95,
        /// The share of the tasks that doing nothing, or an empty result, may pass without a warning.
        max_lazy_success: f64 = 0.05,
    }

    /// When `rollbook schedule` calls each stage: an interval such as `30s`, a cron line in local time, or `off`.
    pub ScheduleSettings {
        /// After its first call, it finds appended tasks.
        prepare: String = "10m".into(),
        /// The warm-up.
        sft: String = "2s".into(),
        /// Each call samples one step at most.
        rollout: String = "2s".into(),
        /// Each call scores every step that is waiting.
        score: String = "2s".into(),
        /// Each call takes every scored step.
        advantage: String = "2s".into(),
        /// Each call trains on every step that is ready.
        train: String = "2s".into(),
        /// Each call evaluates every policy that is due.
        eval: String = "2s".into(),
        /// Each call diagnoses if `diagnose.every` steps have passed, and then sends to MLflow.
        diagnose: String = "2s".into(),
    }
}

#[cfg(test)]
mod generated;
