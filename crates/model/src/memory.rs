//! How much memory a model needs, from its shape alone, and how to spend what is left.

use crate::config::{Config, Projection};
use crate::head::CHUNK;
use crate::kernels::{Kernels, Precision};

const F32: usize = 4;

/// The memory that may be used to save work.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// Bytes of activations kept for the backward pass. The layers that do not fit are computed again.
    pub activations: usize,
    /// Tokens in the sampler's cache. Past this, it forgets, and takes fewer requests at once.
    pub cached_tokens: usize,
}

impl Budget {
    pub(crate) const UNLIMITED: Self = Self { activations: usize::MAX, cached_tokens: usize::MAX };
}

/// An estimate of the bytes that a job needs.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// The frozen weights, and the adapter with its gradients, optimizer and checkpoint.
    resident: usize,
    /// One training pass that computes every layer again.
    pass: usize,
    /// The activations of every layer in that pass.
    activations: usize,
    /// One token in the sampler's cache, with room for that to grow.
    cached_token: usize,
    tokens: usize,
}

impl Config {
    /// What one layer keeps of one token for the backward pass.
    pub(crate) fn activation_bytes(&self, rank: usize) -> usize {
        let (queries, keys) = (self.heads * self.head_size, self.kv_heads * self.head_size);
        let before_norms = if self.head_norms { queries + keys } else { 0 };
        F32 * (before_norms
            + 2 * queries
            + 2 * keys
            + self.heads
            + self.hidden
            + 2 * self.mlp
            + Projection::COUNT * rank)
    }
}

impl Footprint {
    /// `tokens` is the most that go through the model together.
    pub fn new<K: Kernels>(config: &Config, precision: Precision, rank: usize, tokens: usize) -> Self {
        let Config { layers, hidden, mlp, heads, vocab_size, .. } = *config;
        let (tokens, linears, table) = (K::bucket(tokens), config.linears(), vocab_size * hidden);
        let frozen = layers * linears.iter().map(|linear| linear.inputs * linear.outputs).sum::<usize>();
        let adapter = layers * rank * linears.iter().map(|linear| linear.inputs + linear.outputs).sum::<usize>();
        let tables = if config.tied_head { 1 } else { 2 };

        let inputs = F32 * tokens * hidden * (layers + 4);
        let layer = tokens * (config.activation_bytes(rank) + F32 * (3 * mlp + 4 * hidden));
        let scores = 4 * F32 * tokens * heads * K::blocking(config.attention_heads()).max_queries;
        let head = precision.bytes() * table + 4 * F32 * CHUNK * vocab_size;
        let cached = 2 * layers * config.kv_heads * config.head_size * K::cache_precision(precision).bytes();
        Self {
            resident: precision.bytes() * (frozen + tables * table) + 12 * F32 * adapter,
            pass: inputs + layer + scores + head,
            activations: layers * tokens * config.activation_bytes(rank),
            cached_token: (cached + F32 * hidden) * 3 / 2,
            tokens,
        }
    }

    /// With less than this, the job cannot run.
    pub fn least(&self) -> usize {
        self.resident + self.pass.max(self.tokens * self.cached_token)
    }

    /// What the longest training pass takes under `budget`.
    pub fn training(&self, budget: Budget) -> usize {
        self.resident + self.pass + self.activations.min(budget.activations)
    }

    /// Shares out half of what is spare on a device of `memory` bytes, since an allocator keeps what it has freed.
    pub fn budget(&self, memory: usize, max_activations: usize) -> Budget {
        let spare = memory.saturating_sub(self.least()) / 2;
        Budget { activations: spare.min(max_activations), cached_tokens: self.tokens + spare / self.cached_token }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::{Cpu, Portable};
    use crate::random::Shape;

    #[test]
    fn qwen3_8b_with_long_episodes_is_planned_within_one_card_and_linearly() {
        let config = Shape::named("qwen3-8b").unwrap().config().unwrap();
        let footprint = |tokens| Footprint::new::<Portable<Cpu>>(&config, Precision::Bf16, 16, tokens);
        let (long, card) = (footprint(16_384), 79 << 30);
        let budget = long.budget(card, usize::MAX);
        // Its model card gives 8.2 billion parameters.
        assert!((16_300_000_000..19_000_000_000).contains(&long.resident));
        assert!(long.training(budget) < card * 9 / 10 && budget.cached_tokens > 4 * 16_384);
        assert!(footprint(32_768).pass <= 2 * long.pass);
    }
}
