//! What a layer is made of: a mixer, which looks at earlier tokens, and a feed-forward part, which does not.

use rollbook_kernels::internal::{Activation, DeltaHeads};

#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerKind {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Mixer {
    /// With a window, a token sees only that many: itself and its nearest ancestors.
    Attention {
        window: Option<usize>,
    },
    Recurrent(Recurrence),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum FeedForward {
    /// `width` is that of the gate.
    Dense {
        width: usize,
    },
    Experts(Experts),
}

/// A gated DeltaNet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Recurrence {
    pub heads: DeltaHeads,
    /// How many ancestors its convolution reads beside the token itself.
    pub lags: usize,
}

impl Recurrence {
    /// The widths of its queries, keys and values.
    pub(crate) fn widths(self) -> [usize; 3] {
        let keys = self.heads.key_heads * self.heads.key_size;
        [keys, keys, self.heads.value_heads * self.heads.value_size]
    }
}

/// A mixture of experts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Experts {
    pub family: ExpertFamily,
    pub count: usize,
    /// How many each token goes to.
    pub active: usize,
    /// The width of an expert's gate.
    pub width: usize,
    /// Whether the softmax is over the chosen experts alone, so that their weights add up to 1.
    pub is_normalised: bool,
    /// The width of one more expert, which every token goes to under a gate of its own.
    pub shared_width: Option<usize>,
    pub activation: Activation,
    /// Whether `config.json` says that they are saved in MXFP4.
    pub is_mxfp4: bool,
}

/// Whose names and layout the experts are saved in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ExpertFamily {
    Granite,
    Qwen,
    /// It has biases, its gates and ups alternate, and its matrices are transposed unless they are packed.
    GptOss,
}

/// How a model's attention differs from the plainest.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AttentionExtras {
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Whether each head of queries and of keys is normalised.
    pub head_norms: bool,
    /// Whether each head has one more score, whose value is 0.
    pub sinks: bool,
    /// Whether the output is multiplied by the sigmoid of a further projection.
    pub output_gate: bool,
}
