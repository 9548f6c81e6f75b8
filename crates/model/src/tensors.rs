//! Moves tensors between the device, plain vectors and the safetensors format.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use burn::prelude::*;
use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

pub(crate) fn indices<B: Backend>(values: impl IntoIterator<Item = usize>, device: &B::Device) -> Tensor<B, 1, Int> {
    let values: Vec<i32> = values.into_iter().map(|value| value as i32).collect();
    Tensor::from_data(values.as_slice(), device)
}

/// A tensor's elements on the host, in row-major order.
pub fn to_floats<B: Backend, const D: usize>(tensor: Tensor<B, D>) -> Result<Vec<f32>> {
    let data = tensor.try_into_data().map_err(|error| anyhow!("the device failed: {error}"))?;
    data.convert::<f32>().into_vec().map_err(|error| anyhow!("cannot read a tensor: {error}"))
}

/// Reads the tensor `name`, which must have `shape`, widening it to f32.
pub(crate) fn read<B: Backend, const D: usize>(
    file: &SafeTensors<'_>,
    name: &str,
    shape: [usize; D],
    device: &B::Device,
) -> Result<Tensor<B, D>> {
    let view = file.tensor(name).ok().with_context(|| format!("the tensor `{name}` is missing"))?;
    ensure!(view.shape() == shape, "the tensor `{name}` has shape {:?}, where {shape:?} is expected", view.shape());
    Ok(Tensor::from_data(TensorData::new(widen(name, &view)?, shape), device))
}

pub(crate) fn widen(name: &str, view: &TensorView<'_>) -> Result<Vec<f32>> {
    let pairs = view.data().as_chunks().0.iter().copied();
    Ok(match view.dtype() {
        Dtype::F32 => view.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
        Dtype::BF16 => pairs.map(|bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
        Dtype::F16 => pairs.map(|bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
        other => bail!("the tensor `{name}` holds {other:?}; only F32, BF16 and F16 are supported"),
    })
}

/// Reads a safetensors file that must hold exactly the matrices in `shapes`, in that order.
pub fn from_safetensors<B: Backend>(
    bytes: &[u8],
    shapes: &[(String, [usize; 2])],
    device: &B::Device,
) -> Result<Vec<Tensor<B, 2>>> {
    let file = SafeTensors::deserialize(bytes)?;
    let tensors = shapes.iter().map(|(name, shape)| read(&file, name, *shape, device)).collect::<Result<_>>()?;
    ensure!(file.len() == shapes.len(), "there are {} tensors, where {} are expected", file.len(), shapes.len());
    Ok(tensors)
}

/// Writes named matrices as an f32 safetensors file.
pub fn to_safetensors<B: Backend>(tensors: impl IntoIterator<Item = (String, Tensor<B, 2>)>) -> Result<Vec<u8>> {
    serialize(tensors.into_iter().map(|(name, tensor)| Ok((name, tensor.dims().to_vec(), to_floats(tensor)?))))
}

/// Each tensor is a name, a shape and its elements.
pub(crate) fn serialize(tensors: impl Iterator<Item = Result<(String, Vec<usize>, Vec<f32>)>>) -> Result<Vec<u8>> {
    let mut raw = Vec::new();
    for tensor in tensors {
        let (name, shape, values) = tensor?;
        raw.push((name, shape, values.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<u8>>()));
    }
    let views = raw.iter().map(|(name, shape, bytes)| Ok((name, TensorView::new(Dtype::F32, shape.clone(), bytes)?)));
    let metadata = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    Ok(safetensors::serialize(views.collect::<Result<Vec<_>>>()?, Some(metadata))?)
}
