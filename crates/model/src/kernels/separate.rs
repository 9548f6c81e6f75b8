//! What the sets of kernels have in common that keep each projection separate, and take several steps over a row.

use burn::prelude::*;
use burn::tensor::IndexingUpdateOp;
use rollbook_kernels::Heads;

use super::{Kernels, Matrix, Scores, Separate, Shaping, padded};
use crate::distribution::{Distribution, RequiresGrad};
use crate::precision::Precision;
use crate::tensors::{indices, rounded};

/// One block's scores.
pub(super) fn attention_bytes<K: Separate>(heads: Heads, rows: usize) -> usize {
    size_of::<f32>() * rows * heads.kv * heads.group * K::blocking(heads).max_queries
}

/// It keeps the queries and the keys before their norms, if there are norms.
pub(super) fn shape_heads<K: Separate>(
    projected: Vec<Matrix<K>>,
    shaping: &Shaping<'_, K>,
) -> ([Matrix<K>; 3], Vec<Matrix<K>>) {
    let mut shaped = Vec::new();
    let mut kept = Vec::new();
    for (index, mut rows) in projected.into_iter().enumerate() {
        if let Some(norm) = shaping.norms.and_then(|norms| norms.get(index)) {
            kept.push(rows.clone());
            rows = K::normalise(&rows, norm, shaping.epsilon);
        }
        shaped.push(if index < 2 { K::rotate(rows, shaping.angles, false) } else { rows });
    }
    let cached = |index: usize| rounded(shaped[index].clone(), K::cache_precision(shaping.precision));
    ([shaped[0].clone(), cached(1), cached(2)], kept)
}

pub(super) fn shape_heads_backward<K: Separate>(
    [d_q, d_k, d_v]: [Matrix<K>; 3],
    kept: &[Matrix<K>],
    shaping: &Shaping<'_, K>,
) -> Vec<K::Operand> {
    let [d_q, d_k] = [(0, d_q), (1, d_k)].map(|(index, d_rotated)| {
        let d_heads = K::rotate(d_rotated, shaping.angles, true);
        match shaping.norms {
            Some(norms) => K::normalise_backward(d_heads, &kept[index], &norms[index], shaping.epsilon, None),
            None => d_heads,
        }
    });
    [d_q, d_k, d_v].map(|rows| K::operand(&rows, shaping.precision)).into()
}

pub(super) fn score<K: Separate>(
    logits: Matrix<K>,
    distributions: &[Distribution<'_>],
    requires_grad: RequiresGrad,
    precision: Precision,
) -> Scores<K> {
    let [logprobs, entropies, residuals] = K::softmax(logits, distributions);
    Scores {
        logprobs,
        entropies,
        residuals: (requires_grad != RequiresGrad::None).then(|| K::operand(&residuals, precision)),
        d_entropies: (requires_grad == RequiresGrad::LogprobsAndEntropies)
            .then(|| K::operand(&d_entropies::<K>(residuals, distributions), precision)),
    }
}

fn d_entropies<K: Kernels>(residuals: Matrix<K>, distributions: &[Distribution<'_>]) -> Matrix<K> {
    let [rows, _] = residuals.dims();
    let device = residuals.device();
    let firsts = indices(&padded::<K>(distributions.iter().map(|distribution| distribution.tokens[0])), &device)
        .unsqueeze_dim(1);
    let probabilities = residuals.scatter(1, firsts, Tensor::ones([rows, 1], &device), IndexingUpdateOp::Add);
    let terms = probabilities.clone() * probabilities.clone().clamp_min(1e-30).log();
    probabilities * terms.clone().sum_dim(1) - terms
}
