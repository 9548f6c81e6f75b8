//! What rollbook needs of a burn backend beyond burn's own operations.

use std::sync::Arc;

use burn::backend::Autodiff;
use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::prelude::*;
use burn::tensor::TensorPrimitive;

use crate::attention::Plan;

/// The default backend.
pub type Cpu = burn_flex::Flex;

/// A backend that the model runs on. Each method has a portable default that a backend may better.
pub trait Kernels: Backend {
    /// Overwrites the rows of `table` from `start` on.
    fn write_rows(table: Tensor<Self, 2>, start: usize, rows: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let [count, width] = rows.dims();
        table.slice_assign([start..start + count, 0..width], rows)
    }
}

impl Kernels for Cpu {
    /// In place: this backend's `slice_assign` copies the whole table, which here is the KV cache.
    fn write_rows(table: Tensor<Self, 2>, start: usize, rows: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let [_, width] = rows.dims();
        let rows = rows.into_primitive().tensor().to_contiguous();
        let rows: &[f32] = rows.storage();
        let mut table = { table.into_primitive().tensor() }.to_contiguous();
        table.storage_mut::<f32>()[start * width..][..rows.len()].copy_from_slice(rows);
        Tensor::from_primitive(TensorPrimitive::Float(table))
    }
}

#[cfg(feature = "cuda")]
impl Kernels for burn::backend::Cuda {}

/// Attention as one differentiable operation. Left to autodiff, every block would keep its scores,
/// and hand back a gradient as large as the whole tree.
pub(crate) fn differentiable_attention<B: Backend>(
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

impl<B: Backend> Backward<B, 3> for Attention {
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
