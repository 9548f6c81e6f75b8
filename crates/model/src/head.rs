//! Log-probabilities and their gradient at the output head, with the logits of one chunk of rows at a time.
//!
//! With `h` a hidden state, `W` the head and `T` the temperature, the gradient of `log p(y)` by `h` is
//! `(W[y] − p·W) / T`. The part `p·W` does not depend on the loss, so it is computed while the logits exist. What is
//! kept is the slope `(p − first)·W`, where `first` marks a token that was drawn: a probability close to 1 would
//! round to 1 in bf16, and its distance from 1 does not.
//!
//! The gradient of the entropy `H` is `−(p (log p + H))·W / T`, which is kept in the same way where a loss needs it.

use anyhow::Result;
use burn::tensor::DType;

use crate::base::Model;
use crate::distribution::{Distribution, RequiresGrad};
use crate::kernels::{Kernels, Matrix, padded};
use crate::tensors::zeros;

/// The head's results for some distributions.
pub(crate) struct Head<'a, K: Kernels> {
    distributions: Vec<Distribution<'a>>,
    /// For each distribution, one for each of its tokens.
    pub logprobs: Vec<Vec<f32>>,
    /// Each distribution has one.
    pub entropies: Vec<f32>,
    /// A matrix for each chunk.
    slopes: Vec<Matrix<K>>,
    entropy_slopes: Vec<Matrix<K>>,
    hidden_shape: [usize; 2],
}

fn nodes<K: Kernels>(chunk: &[Distribution<'_>]) -> Vec<usize> {
    padded::<K>(chunk.iter().map(|distribution| distribution.node))
}

impl<'a, K: Kernels> Head<'a, K> {
    pub(crate) fn new(
        model: &Model<K>,
        hidden: Matrix<K>,
        distributions: Vec<Distribution<'a>>,
        wanted: RequiresGrad,
    ) -> Result<Self> {
        let [mut logprobs, mut entropies, mut slopes, mut entropy_slopes] = [const { Vec::new() }; 4];
        let transposed = (wanted != RequiresGrad::None).then(|| K::transposed(model.weights.head()));
        for chunk in distributions.chunks(K::LOGIT_ROWS) {
            let logits = model.logits(&K::gather(&hidden, &nodes::<K>(chunk)));
            let scores = K::score_rows(logits, chunk, wanted, model.precision);
            let slope = |rows: Option<K::Operand>| Some(K::product(None, &[(&rows?, transposed.as_ref()?)]));
            logprobs.push(scores.logprobs);
            entropies.push(scores.entropies);
            slopes.extend(slope(scores.residuals));
            entropy_slopes.extend(slope(scores.d_entropies));
        }
        let columns = K::read([logprobs, entropies].concat())?;
        let (logprobs, entropies) = columns.split_at(columns.len() / 2);
        let mut all = logprobs.iter().flatten().copied();
        Ok(Self {
            logprobs: distributions
                .iter()
                .map(|distribution| all.by_ref().take(distribution.tokens.len()).collect())
                .collect(),
            entropies: entropies.concat(),
            hidden_shape: hidden.dims(),
            distributions,
            slopes,
            entropy_slopes,
        })
    }

    /// The gradient of the hidden states, from those of [`Self::logprobs`] and [`Self::entropies`].
    pub(crate) fn backward(self, model: &Model<K>, d_logprobs: &[Vec<f32>], d_entropies: &[f32]) -> Matrix<K> {
        let mut d_hidden = zeros(self.hidden_shape, DType::F32, &model.device);
        let add = |sums, places: Vec<usize>, rows, mut weights: Vec<f32>| {
            weights.resize(places.len(), 0.0);
            K::add_rows(sums, &places, rows, &weights)
        };
        let chunks = self.distributions.chunks(K::LOGIT_ROWS).zip(d_logprobs.chunks(K::LOGIT_ROWS));
        for ((chunk, d_logprobs), slopes) in chunks.zip(self.slopes) {
            let totals = chunk
                .iter()
                .zip(d_logprobs)
                .map(|(distribution, d_tokens)| -d_tokens.iter().sum::<f32>() / distribution.temperature);
            d_hidden = add(d_hidden, nodes::<K>(chunk), slopes, totals.collect());
        }
        let chunks = self.distributions.chunks(K::LOGIT_ROWS).zip(d_entropies.chunks(K::LOGIT_ROWS));
        for ((chunk, d_entropies), slopes) in chunks.zip(self.entropy_slopes) {
            let weights =
                chunk.iter().zip(d_entropies).map(|(distribution, d_entropy)| d_entropy / distribution.temperature);
            d_hidden = add(d_hidden, nodes::<K>(chunk), slopes, weights.collect());
        }

        // Each further token of a distribution adds its own row of the head, less that of the first.
        let mut places = Vec::new();
        let mut tokens = Vec::new();
        let mut scales = Vec::new();
        for (distribution, d_tokens) in self.distributions.iter().zip(d_logprobs) {
            for (&token, d_logprob) in distribution.tokens.iter().zip(d_tokens).skip(1) {
                places.extend([distribution.node; 2]);
                tokens.extend([token, distribution.tokens[0]]);
                scales.extend([d_logprob, &-d_logprob].map(|scale| scale / distribution.temperature));
            }
        }
        if tokens.is_empty() {
            return d_hidden;
        }
        add(d_hidden, padded::<K>(places), K::select(model.weights.head(), &padded::<K>(tokens)), scales)
    }
}
