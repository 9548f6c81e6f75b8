//! How much memory a model needs, from its shape alone, and how to spend what is left.

use crate::config::Config;
use crate::kernels::Kernels;
use crate::precision::Precision;
use crate::projections::{PROJECTIONS, Product};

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
    /// How many samplers keep a cache during a training pass.
    samplers_beside: usize,
    largest_buffer: usize,
    /// One token in the largest of the cache's tables, with room for that to grow.
    widest_cached_row: usize,
}

impl Config {
    /// What one layer keeps of one token for the backward pass.
    pub(crate) fn activation_bytes(&self, rank: usize) -> usize {
        let queries = self.heads * self.head_size;
        let keys = self.kv_heads * self.head_size;
        let before_norms = if self.head_norms { queries + keys } else { 0 };
        F32 * (before_norms + 2 * queries + 2 * keys + self.heads + self.hidden + 2 * self.mlp + PROJECTIONS * rank)
    }
}

impl Footprint {
    /// `tokens` is the most that go through the model together.
    pub fn new<K: Kernels>(config: &Config, precision: Precision, rank: usize, tokens: usize) -> Self {
        let Config { layers, hidden, mlp, vocab_size, .. } = *config;
        let tokens = K::bucket(tokens);
        let linears = config.linears();
        let table = vocab_size * hidden;
        let frozen = layers * linears.iter().map(|linear| linear.inputs * linear.outputs).sum::<usize>();
        let adapter = layers * rank * linears.iter().map(|linear| linear.inputs + linear.outputs).sum::<usize>();
        let tables = if config.tied_head { 1 } else { 2 };

        let inputs = F32 * tokens * hidden * (layers + 4);
        let layer = tokens * (config.activation_bytes(rank) + F32 * (3 * mlp + 4 * hidden));
        let attention = K::attention_bytes(config.attention_heads(), tokens);
        let logits = F32 * K::LOGIT_ROWS * vocab_size;
        let head = precision.bytes() * table + 4 * logits;
        let key = config.kv_heads * config.head_size * K::cache_precision(precision).bytes();
        let widest = config.products(K::JOINS).concat().iter().map(Product::outputs).max().unwrap_or(0);
        Self {
            resident: precision.bytes() * (frozen + tables * table) + 12 * F32 * adapter,
            pass: inputs + layer + 4 * attention + head,
            activations: layers * tokens * config.activation_bytes(rank),
            cached_token: (2 * layers * key + F32 * hidden) * 3 / 2,
            tokens,
            samplers_beside: 0,
            largest_buffer: (F32 * tokens * widest).max(attention).max(logits),
            widest_cached_row: key.max(F32 * hidden) * 3 / 2,
        }
    }

    /// For a device on which this many samplers keep their caches between one another's passes, and the trainer's.
    #[doc(hidden)]
    pub fn beside_samplers(self, samplers_beside: usize) -> Self {
        Self { samplers_beside, ..self }
    }

    /// The bytes of the largest buffer in a training pass.
    #[doc(hidden)]
    pub fn largest_buffer(&self) -> usize {
        self.largest_buffer
    }

    /// How many tokens a cache holds before one of its tables may take more than `bytes`.
    #[doc(hidden)]
    pub fn tokens_in_table(&self, bytes: usize) -> usize {
        (bytes / self.widest_cached_row).max(self.tokens)
    }

    /// With less than this, the job cannot run.
    pub fn least(&self) -> usize {
        let cache = self.tokens * self.cached_token;
        self.resident + (self.pass + self.samplers_beside * cache).max(cache)
    }

    /// What the longest training pass takes under `budget`.
    pub fn training(&self, budget: Budget) -> usize {
        self.resident + self.pass + self.activations.min(budget.activations)
    }

    /// Shares out half of what is spare on a device of `memory` bytes, since an allocator keeps what it has freed.
    pub fn budget(&self, memory: usize, max_activations: usize) -> Budget {
        let spare = memory.saturating_sub(self.least()) / 2 / (self.samplers_beside + 1);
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
        let long = footprint(16_384);
        let card = 79 << 30;
        let budget = long.budget(card, usize::MAX);
        // Its model card gives 8.2 billion parameters.
        assert!((16_300_000_000..19_000_000_000).contains(&long.resident));
        assert!(long.training(budget) < card * 9 / 10 && budget.cached_tokens > 4 * 16_384);
        assert!(footprint(32_768).pass <= 2 * long.pass);
    }
}
