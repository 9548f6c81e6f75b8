//! Log-probabilities and their gradient at the output head, with the logits of one chunk of rows at a time.
//!
//! With `h` a hidden state, `W` the head and `T` the temperature, the gradient of `log p(y)` by `h` is
//! `(W[y] − p·W) / T`. The part `p·W` does not depend on the loss, so it is computed while the logits exist. What is
//! kept is the slope `(p − first)·W`, where `first` marks a token that was drawn: a probability close to 1 would
//! round to 1 in bf16, and its distance from 1 does not.
//!
//! The gradient of the entropy `H` is `−(p (log p + H))·W / T`, which is kept in the same way where a loss needs it.

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::IndexingUpdateOp;

use crate::kernels::{Kernels, Matrix, padded};
use crate::tensors::{column, indices, to_floats};
use crate::transformer::Model;

/// The most rows whose logits exist at once.
pub(crate) const CHUNK: usize = 128;

/// What a backward pass can start from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slopes {
    /// There will be no backward pass.
    None,
    /// The log-probabilities.
    Logprobs,
    /// Those and the entropies, which takes one more product with the head.
    LogprobsAndEntropies,
}

/// The next-token distribution at a node, and the distinct tokens that were drawn from it.
pub(crate) struct Distribution<'a> {
    pub node: usize,
    pub temperature: f32,
    pub kept_ids: Option<&'a [u32]>,
    pub tokens: Vec<usize>,
}

/// The head's results for some distributions.
pub(crate) struct Head<'a, K: Kernels> {
    distributions: Vec<Distribution<'a>>,
    /// For each distribution, one for each of its tokens.
    pub logprobs: Vec<Vec<f32>>,
    /// One for each distribution.
    pub entropies: Vec<f32>,
    /// A matrix for each chunk.
    slopes: Vec<Matrix<K>>,
    entropy_slopes: Vec<Matrix<K>>,
    hidden_shape: [usize; 2],
}

fn nodes<K: Kernels>(chunk: &[Distribution<'_>], device: &Device<K::Backend>) -> Tensor<K::Backend, 1, Int> {
    indices(&padded::<K>(chunk.iter().map(|own| own.node)), device)
}

/// The gradient of each row's entropy by its tempered logits.
fn d_entropy<K: Kernels>(residuals: Matrix<K>, chunk: &[Distribution<'_>]) -> Matrix<K> {
    let ([rows, _], device) = (residuals.dims(), residuals.device());
    let firsts = indices(&padded::<K>(chunk.iter().map(|own| own.tokens[0])), &device).unsqueeze_dim(1);
    let probabilities = residuals.scatter(1, firsts, Tensor::ones([rows, 1], &device), IndexingUpdateOp::Add);
    let terms = probabilities.clone() * probabilities.clone().clamp_min(1e-30).log();
    probabilities * terms.clone().sum_dim(1) - terms
}

impl<'a, K: Kernels> Head<'a, K> {
    pub(crate) fn new(
        model: &Model<K>,
        hidden: Matrix<K>,
        distributions: Vec<Distribution<'a>>,
        wanted: Slopes,
    ) -> Result<Self> {
        let [mut logprobs, mut entropies, mut slopes, mut entropy_slopes] = [const { Vec::new() }; 4];
        let transposed = (wanted != Slopes::None).then(|| K::transposed(model.weights.head()));
        for chunk in distributions.chunks(CHUNK) {
            let logits = model.logits(&hidden.clone().select(0, nodes::<K>(chunk, &model.device)));
            let [own_logprobs, own_entropies, residuals] = K::score(logits, chunk);
            logprobs.push(own_logprobs);
            entropies.push(own_entropies);
            let Some(transposed) = &transposed else { continue };
            let slope = |rows: &Matrix<K>| K::product(None, &[(&K::operand(rows, model.precision), transposed)]);
            slopes.push(slope(&residuals));
            if wanted == Slopes::LogprobsAndEntropies {
                entropy_slopes.push(slope(&d_entropy::<K>(residuals, chunk)));
            }
        }
        let mut all = to_floats(Tensor::cat(logprobs, 0))?.into_iter();
        Ok(Self {
            logprobs: distributions.iter().map(|own| all.by_ref().take(own.tokens.len()).collect()).collect(),
            entropies: to_floats(Tensor::cat(entropies, 0))?,
            hidden_shape: hidden.dims(),
            distributions,
            slopes,
            entropy_slopes,
        })
    }

    /// The gradient of the hidden states, from those of [`Self::logprobs`] and [`Self::entropies`].
    pub(crate) fn backward(self, model: &Model<K>, d_logprobs: &[Vec<f32>], d_entropies: &[f32]) -> Matrix<K> {
        let (device, mut d_hidden) = (&model.device, Tensor::zeros(self.hidden_shape, &model.device));
        let weights = |values: Vec<f32>| {
            column::<K::Backend>(
                (0..K::bucket(values.len())).map(|row| values.get(row).map_or(0.0, |&value| value)),
                device,
            )
        };
        let chunks = self.distributions.chunks(CHUNK).zip(d_logprobs.chunks(CHUNK));
        for ((chunk, d_logprobs), slopes) in chunks.zip(self.slopes) {
            let totals = chunk.iter().zip(d_logprobs).map(|(own, d_own)| -d_own.iter().sum::<f32>() / own.temperature);
            let rows = slopes * weights(totals.collect());
            d_hidden = d_hidden.select_assign(0, nodes::<K>(chunk, device), rows, IndexingUpdateOp::Add);
        }
        let chunks = self.distributions.chunks(CHUNK).zip(d_entropies.chunks(CHUNK));
        for ((chunk, d_entropies), slopes) in chunks.zip(self.entropy_slopes) {
            let rows = slopes * weights(chunk.iter().zip(d_entropies).map(|(own, d)| d / own.temperature).collect());
            d_hidden = d_hidden.select_assign(0, nodes::<K>(chunk, device), rows, IndexingUpdateOp::Add);
        }

        // Each further token of a distribution adds its own row of the head, less that of the first.
        let (mut places, mut tokens, mut scales) = (Vec::new(), Vec::new(), Vec::new());
        for (own, d_own) in self.distributions.iter().zip(d_logprobs) {
            for (&token, d_logprob) in own.tokens.iter().zip(d_own).skip(1) {
                places.extend([own.node; 2]);
                tokens.extend([token, own.tokens[0]]);
                scales.extend([d_logprob, &-d_logprob].map(|scale| scale / own.temperature));
            }
        }
        if tokens.is_empty() {
            return d_hidden;
        }
        let rows = K::select(model.weights.head(), &padded::<K>(tokens)) * weights(scales);
        d_hidden.select_assign(0, indices(&padded::<K>(places), device), rows, IndexingUpdateOp::Add)
    }
}
