//! What rollbook needs of a burn backend beyond burn's own operations.

use std::sync::Arc;

use burn::backend::Autodiff;
use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::prelude::*;
use burn::tensor::TensorPrimitive;

use crate::attention::Plan;

/// A backend that the model runs on. Each method has a portable default that a backend may better.
pub trait Kernels: Backend {
    /// Computes independent pieces of work, and returns the results in order.
    fn map<T: Sync, U: Send>(items: &[T], compute: impl Fn(&T) -> U + Sync + Send) -> Vec<U> {
        items.iter().map(compute).collect()
    }

    /// Overwrites the rows of `table` from `start` on.
    fn write_rows(table: Tensor<Self, 2>, start: usize, rows: Tensor<Self, 2>) -> Tensor<Self, 2> {
        portable::write_rows(table, start, rows)
    }

    /// The softmax of each row, and the log of the sum of its exponentials as `[rows, 1]`. First, `mask`
    /// is added to the last columns, repeating down the rows.
    fn row_softmax(scores: Tensor<Self, 2>, mask: Option<Tensor<Self, 2>>) -> [Tensor<Self, 2>; 2] {
        portable::row_softmax(scores, mask)
    }

    /// The gradient of the scores, given their softmax and its gradient.
    fn row_softmax_backward(weights: Tensor<Self, 2>, d_weights: Tensor<Self, 2>) -> Tensor<Self, 2> {
        portable::row_softmax_backward(weights, d_weights)
    }
}

/// The kernels in burn's own operations.
pub(crate) mod portable {
    use super::*;

    pub(crate) fn write_rows<B: Backend>(table: Tensor<B, 2>, start: usize, rows: Tensor<B, 2>) -> Tensor<B, 2> {
        let [count, width] = rows.dims();
        table.slice_assign([start..start + count, 0..width], rows)
    }

    pub(crate) fn row_softmax<B: Backend>(mut scores: Tensor<B, 2>, mask: Option<Tensor<B, 2>>) -> [Tensor<B, 2>; 2] {
        if let Some(mask) = mask {
            let ([rows, width], [period, masked]) = (scores.dims(), mask.dims());
            let mask =
                Tensor::zeros([period, width], &mask.device()).slice_assign([0..period, width - masked..width], mask);
            scores = (scores.reshape([rows / period, period, width]) + mask.unsqueeze()).reshape([rows, width]);
        }
        let largest = scores.clone().max_dim(1);
        let odds = (scores - largest.clone()).exp();
        let total = odds.clone().sum_dim(1);
        [odds / total.clone(), total.log() + largest]
    }

    pub(crate) fn row_softmax_backward<B: Backend>(weights: Tensor<B, 2>, d_weights: Tensor<B, 2>) -> Tensor<B, 2> {
        let mean = (d_weights.clone() * weights.clone()).sum_dim(1);
        (d_weights - mean) * weights
    }
}

#[cfg(feature = "cuda")]
impl Kernels for burn::backend::Cuda {}

/// Attention as one differentiable operation. Left to autodiff, every block would keep its scores,
/// and hand back a gradient as large as the whole tree.
pub(crate) fn differentiable_attention<B: Kernels>(
    plan: &Arc<Plan<B>>,
    inputs: [Tensor<Autodiff<B>, 2>; 3],
) -> Tensor<Autodiff<B>, 2> {
    let nodes = inputs.clone().map(|input| input.into_primitive().tensor().node);
    let inputs = inputs.map(Tensor::inner);
    let output = plan.forward(&inputs[0], &inputs[1], &inputs[2]).into_primitive().tensor();
    let operation = <Attention as Backward<B, 3>>::prepare::<NoCheckpointing>(Attention, nodes);
    Tensor::from_primitive(TensorPrimitive::Float(match operation.compute_bound().stateful() {
        OpsKind::Tracked(operation) => operation.finish((plan.clone(), inputs), output),
        OpsKind::UnTracked(operation) => operation.finish(output),
    }))
}

#[derive(Debug)]
struct Attention;

impl<B: Kernels> Backward<B, 3> for Attention {
    type State = (Arc<Plan<B>>, [Tensor<B, 2>; 3]);

    fn backward(self, ops: Ops<Self::State, 3>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let (plan, inputs) = ops.state;
        let d_output = Tensor::from_primitive(TensorPrimitive::Float(gradients.consume::<B>(&ops.node)));
        for (parent, gradient) in ops.parents.into_iter().zip(plan.backward(&inputs, &d_output)) {
            if let Some(parent) = parent {
                gradients.register::<B>(parent.id, gradient.into_primitive().tensor());
            }
        }
    }
}
