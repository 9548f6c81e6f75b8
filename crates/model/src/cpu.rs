//! The CPU backend's own versions of the operations that burn's are slowest at.

use burn::prelude::*;
use burn::tensor::TensorPrimitive;
use burn_flex::FlexTensor;
use rayon::prelude::*;

use crate::backend::Kernels;

/// The default backend.
pub type Cpu = burn_flex::Flex;

impl Kernels for Cpu {
    /// burn runs nothing but matrix products on more than one core.
    fn map<T: Sync, U: Send>(items: &[T], compute: impl Fn(&T) -> U + Sync + Send) -> Vec<U> {
        items.par_iter().map(compute).collect()
    }

    /// In place: burn's `slice_assign` copies the whole table, which here is the KV cache.
    fn write_rows(table: Tensor<Self, 2>, start: usize, rows: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let ([_, width], rows) = (rows.dims(), dense(rows));
        in_place(table, |table| table[start * width..][..rows.storage::<f32>().len()].copy_from_slice(rows.storage()))
    }

    fn row_softmax(scores: Tensor<Self, 2>, mask: Option<Tensor<Self, 2>>) -> [Tensor<Self, 2>; 2] {
        let ([count, width], device) = (scores.dims(), scores.device());
        let mask = mask.map(|mask| (mask.dims()[1], dense(mask)));
        let mut mask_rows = mask.iter().flat_map(|(width, mask)| mask.storage::<f32>().chunks(*width).cycle());
        let mut lse = Vec::with_capacity(count);
        let weights = in_place(scores, |scores| {
            for row in scores.chunks_mut(width) {
                let mask = mask_rows.next().unwrap_or_default();
                row[width - mask.len()..].iter_mut().zip(mask).for_each(|(score, mask)| *score += mask);
                lse.push(normalise(row));
            }
        });
        [weights, Tensor::from_data(TensorData::new(lse, [count, 1]), &device)]
    }

    fn row_softmax_backward(weights: Tensor<Self, 2>, d_weights: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let ([_, width], weights) = (weights.dims(), dense(weights));
        in_place(d_weights, |gradients| {
            for (row, weights) in gradients.chunks_mut(width).zip(weights.storage::<f32>().chunks(width)) {
                row.iter_mut().zip(weights).for_each(|(gradient, weight)| *gradient *= weight);
                let mean = sum(row);
                row.iter_mut().zip(weights).for_each(|(gradient, weight)| *gradient -= mean * weight);
            }
        })
    }
}

fn dense(tensor: Tensor<Cpu, 2>) -> FlexTensor {
    tensor.into_primitive().tensor().to_contiguous()
}

/// The elements are copied only if another tensor shares them.
fn in_place(tensor: Tensor<Cpu, 2>, change: impl FnOnce(&mut [f32])) -> Tensor<Cpu, 2> {
    let mut tensor = dense(tensor);
    change(tensor.storage_mut());
    Tensor::from_primitive(TensorPrimitive::Float(tensor))
}

/// Returns the log of the sum of the exponentials.
fn normalise(row: &mut [f32]) -> f32 {
    let largest = largest(row);
    row.iter_mut().for_each(|score| *score = exp(*score - largest));
    let total = sum(row);
    let scale = total.recip();
    row.iter_mut().for_each(|odds| *odds *= scale);
    largest + total.ln()
}

pub(crate) fn largest(values: &[f32]) -> f32 {
    reduce(values, f32::NEG_INFINITY, |a, b| if b > a { b } else { a })
}

/// In parts, so that a vocabulary's many tiny odds are not rounded away beside a large one.
fn sum(values: &[f32]) -> f32 {
    values.chunks(1024).map(|part| f64::from(reduce(part, 0.0, |a, b| a + b))).sum::<f64>() as f32
}

/// Keeps independent lanes, which the compiler turns into vector instructions.
fn reduce(values: &[f32], start: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let ((chunks, rest), mut lanes) = (values.as_chunks::<16>(), [start; 16]);
    for chunk in chunks {
        lanes = std::array::from_fn(|lane| combine(lanes[lane], chunk[lane]));
    }
    lanes.iter().chain(rest).copied().fold(start, combine)
}

/// `e^x` for `x ≤ 0`, with no branch or call, so that it vectorises. Results too small to matter are 0,
/// which also keeps slow subnormal numbers out of the products that follow.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits of the sum.
    const ROUND: f32 = 12_582_912.0;
    // ln 2 in two parts, the first of which multiplies exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let shifted = x * std::f32::consts::LOG2_E + ROUND;
    let halvings = shifted - ROUND;
    let rest = x - halvings * LN_2[0] - halvings * LN_2[1];
    let taylor = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0].iter().fold(1.0 / 720.0, |sum, c| sum * rest + c);
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -60.0 { 0.0 } else { taylor * power }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::portable;
    use crate::tensors::to_floats;
    use rollbook_core::Rng;

    #[test]
    fn exp_is_as_exact_as_an_f32() {
        for x in (0..60_000).map(|step| step as f32 * -0.001) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 4e-7, "{x}");
        }
        assert!(exp(0.0) == 1.0 && exp(f32::NEG_INFINITY) == 0.0 && exp(f32::NAN).is_nan());
    }

    #[test]
    fn each_kernel_agrees_with_its_portable_version() {
        let mut rng = Rng::new(0, "kernels");
        let mut random = |shape: [usize; 2]| {
            let values: Vec<f32> = (0..shape[0] * shape[1]).map(|_| 10.0 * rng.uniform() as f32 - 5.0).collect();
            Tensor::<Cpu, 2>::from_data(TensorData::new(values, shape), &Default::default())
        };
        let same = |a: &Tensor<Cpu, 2>, b: &Tensor<Cpu, 2>| {
            assert_eq!(a.dims(), b.dims());
            assert!(to_floats(a.clone() - b.clone()).unwrap().iter().all(|gap| gap.abs() < 1e-5));
        };
        for masked in [0, 9, 37] {
            let (scores, d_weights, noise) = (random([6, 37]), random([37, 6]).transpose(), random([2, masked.max(1)]));
            let mask = (masked > 0).then(|| noise.zeros_like().mask_fill(noise.greater_elem(0), f32::NEG_INFINITY));
            let ([weights, lse], expected) =
                (Cpu::row_softmax(scores.clone(), mask.clone()), portable::row_softmax(scores, mask));
            same(&weights, &expected[0]);
            same(&lse, &expected[1]);
            same(
                &Cpu::row_softmax_backward(weights.clone(), d_weights.clone()),
                &portable::row_softmax_backward(weights, d_weights),
            );
        }
        let (table, rows) = (random([7, 3]), random([2, 3]));
        same(&Cpu::write_rows(table.clone(), 4, rows.clone()), &portable::write_rows(table, 4, rows));
    }
}
