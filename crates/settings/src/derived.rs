//! What the keys come to, in the types of the crates that use them.

use std::time::Duration;

use anyhow::Result;
use rollbook_core::{BlameInput, Sampling};
use rollbook_journal::Limits;
use rollbook_model::{Lora, ModelFiles};
use rollbook_rollout::{Budgets, SamplerKind};
use rollbook_train::{AdamWSettings, Clip, Hardware, Job, Loss, Schedule};

use crate::fullness::Fullness;
use crate::settings::{ModelSettings, RolloutSettings, Settings};

impl Settings {
    /// Whether the environment makes the tasks, so that no file has them.
    pub fn makes_tasks(&self) -> bool {
        self.environment.openenv.seeds.is_some() || self.uses_verifiers()
    }

    /// Whether the environment follows a standard by which it gives its own rewards.
    pub fn has_own_rewards(&self) -> bool {
        self.environment.openenv.is_set() || self.uses_verifiers()
    }

    pub fn uses_verifiers(&self) -> bool {
        !self.verifiers.taskset.is_empty()
    }

    pub fn limits(&self) -> Limits {
        let train = &self.train;
        let eval = &self.eval;
        Limits {
            steps: train.steps,
            max_steps_off_policy: train.max_steps_off_policy,
            eval_every: eval.every,
            patience: eval.patience,
            diagnose_every: self.diagnose.every,
        }
    }

    pub fn loss(&self) -> Loss {
        let train = &self.train;
        let plain = Loss::plain(self.train.loss);
        let low = train.clip_low.unwrap_or(plain.clip.low);
        let high = train.clip_high.unwrap_or(plain.clip.high);
        Loss {
            clip: Clip { low, high, dual: train.dual_clip },
            aggregation: train.aggregation.unwrap_or(plain.aggregation),
            norm_length: train.norm_length.unwrap_or(self.rollout.max_tokens_per_episode),
            kl: (train.kl_coefficient > 0.0).then_some((train.kl_estimator, train.kl_coefficient)),
            entropy_bonus: train.entropy_bonus,
            max_decoupled_weight: train.decoupled.then_some(train.max_decoupled_weight),
            ..plain
        }
    }

    pub fn rl_schedule(&self) -> Schedule {
        Schedule { peak: self.train.learning_rate, warmup: self.train.warmup_steps, total: None }
    }

    pub fn adamw(&self, learning_rate: f64) -> AdamWSettings {
        let optimizer = &self.optimizer;
        AdamWSettings {
            learning_rate,
            betas: [optimizer.beta1, optimizer.beta2],
            weight_decay: optimizer.weight_decay,
            max_grad_norm: optimizer.max_grad_norm,
        }
    }

    pub fn eval_sampling(&self) -> Sampling {
        Sampling {
            temperature: self.eval.temperature.unwrap_or(self.rollout.temperature),
            top_p: self.eval.top_p.unwrap_or(self.rollout.top_p),
            top_k: self.eval.top_k.unwrap_or(self.rollout.top_k),
        }
    }

    /// Names the model that samples, if that cannot be trained.
    pub fn fixed_model(&self) -> Option<&str> {
        self.sampler.kind.is_fixed().then(|| self.sampler.model.as_deref().unwrap_or(&self.model.name))
    }

    /// Says what a model that reads `context_length` tokens must have room for.
    pub fn job(&self, context_length: usize) -> Job {
        let episode = self.rollout.max_tokens_per_episode.min(context_length);
        let step = episode * self.rollout.tasks_per_step * self.rollout.group_size;
        let tokens = episode.max(self.optimizer.micro_batch_tokens.min(step));
        Job { precision: self.model.precision, rank: self.model.lora_rank, tokens }
    }

    /// `samplers` is how many stages may be sampling while the trainer works.
    pub fn hardware(&self, samplers: usize) -> Hardware {
        Hardware {
            device: self.model.device,
            kernels: self.model.kernels,
            training: self.model.devices.clone(),
            sampling: self.model.sampling_devices.clone(),
            samplers_beside: if self.sampler.kind == SamplerKind::BuiltIn { samplers } else { 0 },
        }
    }
}

impl ModelSettings {
    /// Gives the model as these settings have it read and adapted.
    pub fn applied_to(&self, mut files: ModelFiles) -> Result<ModelFiles> {
        files.config.quantize(self.quantize);
        files.config.allow_bf16_attention(self.bf16_attention);
        if self.lora_experts {
            files.config.adapt_experts().blame("model.lora_experts is set")?;
        }
        Ok(files)
    }

    pub fn lora(&self) -> Lora {
        Lora { rank: self.lora_rank, alpha: self.lora_alpha }
    }
}

impl RolloutSettings {
    /// Says how full a step must be, if it is to draw further tasks.
    pub fn fullness(&self) -> Option<Fullness> {
        let live_groups = self.live_groups?;
        let max_groups = self.max_tasks_per_step.unwrap_or(live_groups.max(self.tasks_per_step).saturating_mul(4));
        Some(Fullness { live_groups, max_groups })
    }

    pub fn sampling(&self) -> Sampling {
        Sampling { temperature: self.temperature, top_p: self.top_p, top_k: self.top_k }
    }

    pub fn budgets(&self) -> Budgets {
        Budgets {
            turns: self.max_turns,
            tokens_per_turn: self.max_tokens_per_turn,
            tokens_per_episode: self.max_tokens_per_episode,
            invalid_calls: self.max_invalid_calls,
            time: Duration::from_secs_f64(self.max_seconds),
        }
    }
}
