//! How much memory a model needs, from its shape alone, and how to spend what is left.

use rollbook_kernels::internal::BLOCK;

use crate::adapter::Lora;
use crate::architecture::{FeedForward, LayerKind, Mixer};
use crate::config::Config;
use crate::experts::EXPERTS_AT_ONCE;
use crate::kernels::Kernels;
use crate::linears::LinearShape;
use crate::precision::Precision;

const F32: usize = 4;
/// An adapter's size is taken this many times by its factors and their gradients,
const DEVICE_COPIES: usize = 5;
/// and this many by its parameters, its optimizer and a checkpoint.
const HOST_COPIES: usize = 7;
/// One where the turn begins, one where it stands, one that is being written, and one where its context forks.
pub(crate) const SNAPSHOTS_PER_TURN: usize = 4;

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
    /// The adapter's parameters.
    adapter: usize,
    /// One training pass that computes every layer again.
    pass: usize,
    /// The activations of every layer in that pass.
    activations: usize,
    /// One token in the sampler's cache, with room for that to grow.
    cached_token: usize,
    /// The cache that one episode needs, in tokens.
    tokens: usize,
    /// How many samplers keep a cache during a training pass.
    samplers_beside: usize,
    largest_buffer: usize,
    /// One token in the largest of the cache's tables, with room for that to grow.
    widest_cached_row: usize,
}

impl Config {
    /// What one layer keeps of one token for the backward pass.
    pub(crate) fn activation_bytes(&self, layer: LayerKind, rank: usize) -> usize {
        let mixer = match layer.mixer {
            Mixer::Attention { .. } => {
                let queries = self.heads * self.head_size;
                let keys = self.kv_heads * self.head_size;
                let before_norms = if self.attention.head_norms { queries + keys } else { 0 };
                let gates = if self.attention.output_gate { queries + rank } else { 0 };
                before_norms + gates + 2 * queries + 2 * keys + self.heads + 4 * rank
            }
            Mixer::Recurrent(recurrence) => {
                let [queries, keys, values] = recurrence.widths();
                queries + keys + 3 * values + 2 * recurrence.heads.value_heads + 7 * rank
            }
        };
        let feed_forward = match layer.feed_forward {
            FeedForward::Dense { width } => 2 * width + 3 * rank,
            FeedForward::Experts(experts) => {
                let shared = experts.shared_width.map_or(0, |width| 2 * width + 4 * rank);
                experts.count + shared + experts.active * (2 * experts.width + 2 * rank + 4)
            }
        };
        F32 * (mixer + self.hidden + feed_forward)
    }

    /// What a pass over `tokens` needs while it is in this layer, beside the layer's input.
    fn working_bytes<K: Kernels>(&self, layer: LayerKind, precision: Precision, rank: usize, tokens: usize) -> usize {
        let mixer = match layer.mixer {
            Mixer::Attention { .. } => 4 * K::attention_bytes(self.attention_heads(), tokens),
            Mixer::Recurrent(recurrence) => {
                F32 * tokens * 4 * recurrence.widths().iter().sum::<usize>() + K::scan_bytes(recurrence.heads, tokens)
            }
        };
        // On a CPU the backward pass transposes the matrices that it is at, and a GPU widens a quantised one.
        let (per_token, weights) = match layer.feed_forward {
            FeedForward::Dense { width } => (3 * width, 2 * width * self.hidden),
            FeedForward::Experts(experts) => {
                let width = experts.width.max(experts.shared_width.unwrap_or(0));
                (EXPERTS_AT_ONCE * (2 * width + 2 * self.hidden), EXPERTS_AT_ONCE * 2 * experts.width * self.hidden)
            }
        };
        let feed_forward = F32 * tokens * (per_token + 4 * self.hidden) + precision.bytes() * weights;
        tokens * self.activation_bytes(layer, rank) + mixer + feed_forward
    }

    fn weight_bytes<K: Kernels>(&self, linear: &LinearShape, precision: Precision) -> usize {
        let is_mxfp4 = linear.is_of_experts() && self.experts().is_some_and(|experts| experts.is_mxfp4);
        let bits = if is_mxfp4 { Some(4) } else { self.quantize.filter(|_| linear.may_be_quantised()) };
        let row = match bits.filter(|_| K::KEEPS_QUANTISED) {
            Some(bits) => linear.inputs.div_ceil(BLOCK) * (BLOCK * bits / 8 + size_of::<u16>()),
            None => linear.inputs * precision.bytes(),
        };
        linear.matrices * linear.outputs * row
    }

    fn key_bytes<K: Kernels>(&self, precision: Precision) -> usize {
        let cached = if self.attends_in_bf16::<K>(precision) { Precision::Bf16 } else { K::cache_precision(precision) };
        self.kv_heads * self.head_size * cached.bytes()
    }

    /// One token in the sampler's cache.
    fn cached_token_bytes<K: Kernels>(&self, precision: Precision) -> usize {
        let attending = self.layers.iter().filter(|layer| matches!(layer.mixer, Mixer::Attention { .. })).count();
        let route = self.experts().map_or(0, |experts| size_of::<u16>() * experts.active * self.layers.len());
        2 * attending * self.key_bytes::<K>(precision) + F32 * self.hidden + route
    }

    /// How many cached tokens take the memory of one snapshot of the recurrent layers.
    pub(crate) fn snapshot_tokens<K: Kernels>(&self, precision: Precision) -> usize {
        let floats = self.layers.iter().map(|layer| match layer.mixer {
            Mixer::Recurrent(own) => {
                own.heads.value_heads * own.heads.state_size() + own.lags * own.widths().iter().sum::<usize>()
            }
            Mixer::Attention { .. } => 0,
        });
        (F32 * floats.sum::<usize>()).div_ceil(self.cached_token_bytes::<K>(precision))
    }
}

impl Footprint {
    /// `tokens` is the most that go through the model together.
    pub fn new<K: Kernels>(config: &Config, precision: Precision, rank: usize, tokens: usize) -> Self {
        let Config { layers, hidden, vocab_size, .. } = config;
        let tokens = K::bucket(tokens);
        let table = precision.bytes() * vocab_size * hidden;
        let tables = if config.tied_head { 1 } else { 2 };
        let linears = layers.iter().flat_map(|&layer| config.linears(layer));
        let frozen: usize = linears.map(|linear| config.weight_bytes::<K>(&linear, precision)).sum();
        let adapter: usize =
            Lora { rank, alpha: 1.0 }.shapes(config).iter().map(|(_, [rows, width])| rows * width).sum();

        let inputs = F32 * tokens * hidden * (layers.len() + 4);
        let layer = layers.iter().map(|&layer| config.working_bytes::<K>(layer, precision, rank, tokens)).max();
        let logits = F32 * K::LOGIT_ROWS * vocab_size;
        let products = layers.iter().flat_map(|&layer| config.products(layer, K::JOINS)).flatten();
        let widest = products.map(|product| product.outputs()).max().unwrap_or(0);
        let attention = K::attention_bytes(config.attention_heads(), tokens);
        let states = config.recurrence().map_or(0, |recurrence| K::scan_bytes(recurrence.heads, tokens) / 2);
        Self {
            resident: frozen + tables * table + (DEVICE_COPIES + HOST_COPIES) * F32 * adapter,
            adapter,
            pass: inputs + layer.unwrap_or(0) + table + 4 * logits,
            activations: layers.iter().map(|&layer| tokens * config.activation_bytes(layer, rank)).sum(),
            cached_token: config.cached_token_bytes::<K>(precision) * 3 / 2,
            tokens: tokens + SNAPSHOTS_PER_TURN * config.snapshot_tokens::<K>(precision),
            samplers_beside: 0,
            largest_buffer: (F32 * tokens * widest).max(attention).max(logits).max(states),
            widest_cached_row: config.key_bytes::<K>(precision).max(F32 * hidden) * 3 / 2,
        }
    }

    /// For a device that has memory of its own.
    #[doc(hidden)]
    pub fn without_host_part(self) -> Self {
        Self { resident: self.resident - HOST_COPIES * F32 * self.adapter, adapter: 0, ..self }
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
