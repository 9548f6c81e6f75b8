//! Moves tensors between the device, plain vectors and the safetensors format.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;
use rollbook_core::DeviceFailed;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::precision::Precision;

/// Fills one row of a matrix, given its index.
pub type ReadRow<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

pub(crate) fn indices<B: Backend>(values: &[usize], device: &B::Device) -> Tensor<B, 1, Int> {
    let values: Vec<i32> = values.iter().map(|&value| value as i32).collect();
    Tensor::from_data(values.as_slice(), device)
}

pub(crate) fn column<B: Backend>(values: impl Iterator<Item = f32>, device: &B::Device) -> Tensor<B, 2> {
    Tensor::<B, 1>::from_data(Vec::from_iter(values).as_slice(), device).unsqueeze_dim(1)
}

pub(crate) fn rounded<B: Backend>(rows: Tensor<B, 2>, precision: Precision) -> Tensor<B, 2> {
    rows.cast(if precision == Precision::Bf16 { DType::BF16 } else { DType::F32 })
}

/// The values of a matrix that a kernel may have rounded, and made wider than `width`.
pub(crate) fn widened<B: Backend>(rows: &Tensor<B, 2>, width: usize) -> Tensor<B, 2> {
    rows.clone().cast(DType::F32).narrow(1, 0, width)
}

/// burn would pad the rows on a GPU, if it knew of them when it allocates.
pub(crate) fn matrix<B: Backend>(values: Vec<f32>, shape: [usize; 2], device: &B::Device) -> Tensor<B, 2> {
    Tensor::<B, 1>::from_data(TensorData::new(values, [shape[0] * shape[1]]), device).reshape(shape)
}

/// Unpadded, as [`matrix`] is.
pub(crate) fn zeros<B: Backend>(shape: [usize; 2], format: DType, device: &B::Device) -> Tensor<B, 2> {
    Tensor::<B, 1>::zeros([shape[0] * shape[1]], (device, format)).reshape(shape)
}

/// Most models' multipliers are 1, which needs no pass over the rows.
pub(crate) fn scaled<B: Backend>(rows: Tensor<B, 2>, scale: f32) -> Tensor<B, 2> {
    if scale == 1.0 { rows } else { rows * scale }
}

/// A matrix on the host, with zeros after each row up to `pitch`.
pub fn read_rows([rows, width]: [usize; 2], pitch: usize, read: ReadRow<'_>, precision: Precision) -> TensorData {
    if precision == Precision::F32 {
        let mut values = vec![0.0; rows * pitch];
        values.par_chunks_mut(pitch).enumerate().for_each(|(row, into)| read(row, &mut into[..width]));
        return TensorData::new(values, [rows, pitch]);
    }
    let mut values = vec![bf16::ZERO; rows * pitch];
    values.par_chunks_mut(pitch).enumerate().for_each_init(
        || vec![0.0; width],
        |exact, (row, into)| {
            read(row, exact);
            into[..width].convert_from_f32_slice(exact);
        },
    );
    TensorData::new(values, [rows, pitch])
}

/// A tensor's elements on the host, in row-major order.
pub fn to_floats<B: Backend, const D: usize>(tensor: Tensor<B, D>) -> Result<Vec<f32>> {
    let data = tensor.try_into_data().map_err(|error| DeviceFailed(error.to_string()))?;
    data.convert::<f32>().into_vec().map_err(|error| anyhow!("cannot read a tensor: {error}"))
}

/// Reads the tensor `name`, which must have `shape`, widening it to f32.
pub(crate) fn read<B: Backend, const D: usize>(
    file: &SafeTensors<'_>,
    name: &str,
    shape: [usize; D],
    device: &B::Device,
) -> Result<Tensor<B, D>> {
    Ok(Tensor::from_data(TensorData::new(Saved::find(file, name, &shape)?.values(), shape), device))
}

/// The bytes of a tensor in a file, in a format that can be widened to f32.
pub(crate) struct Saved<Bytes> {
    bytes: Bytes,
    format: Dtype,
}

pub(crate) fn check_shape(name: &str, found: &[usize], shape: &[usize]) -> Result<()> {
    ensure!(found == shape, "the tensor `{name}` has shape {found:?}, where {shape:?} is expected");
    Ok(())
}

pub(crate) fn is_float(format: Dtype) -> bool {
    matches!(format, Dtype::F32 | Dtype::BF16 | Dtype::F16)
}

impl<'a> Saved<&'a [u8]> {
    fn find(file: &SafeTensors<'a>, name: &str, shape: &[usize]) -> Result<Self> {
        let view = file.tensor(name).ok().with_context(|| format!("the tensor `{name}` is missing"))?;
        check_shape(name, view.shape(), shape)?;
        Self::new(name, view.data(), view.dtype())
    }
}

impl<Bytes: AsRef<[u8]>> Saved<Bytes> {
    pub(crate) fn new(name: &str, bytes: Bytes, format: Dtype) -> Result<Self> {
        ensure!(is_float(format), "the tensor `{name}` holds {format:?}; only F32, BF16 and F16 are supported");
        Ok(Self { bytes, format })
    }

    /// Fills `values` with its elements from `start` on.
    pub(crate) fn widen(&self, start: usize, values: &mut [f32]) {
        fn fill<const N: usize>(values: &mut [f32], saved: &[[u8; N]], widen: impl Fn([u8; N]) -> f32) {
            values.iter_mut().zip(saved).for_each(|(value, &bytes)| *value = widen(bytes));
        }
        let data = self.bytes.as_ref();
        match self.format {
            Dtype::BF16 => fill(values, &data.as_chunks().0[start..], |bytes| bf16::from_le_bytes(bytes).to_f32()),
            Dtype::F16 => fill(values, &data.as_chunks().0[start..], |bytes| f16::from_le_bytes(bytes).to_f32()),
            _ => fill(values, &data.as_chunks().0[start..], f32::from_le_bytes),
        }
    }

    pub(crate) fn values(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.bytes.as_ref().len() * 8 / self.format.bitsize()];
        self.widen(0, &mut values);
        values
    }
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
    let mut raw = Vec::new();
    for (name, tensor) in tensors {
        raw.push((name, tensor.dims(), to_bytes(to_floats(tensor)?)));
    }
    let views = raw.iter().map(|(name, shape, bytes)| Ok((name, TensorView::new(Dtype::F32, shape.to_vec(), bytes)?)));
    Ok(safetensors::serialize(views.collect::<Result<Vec<_>>>()?, Some(pytorch_metadata()))?)
}

pub(crate) fn to_bytes(values: Vec<f32>) -> Vec<u8> {
    Vec::from_iter(values.into_iter().map(f32::to_le_bytes)).into_flattened()
}

/// transformers looks for this in a safetensors file.
pub(crate) fn pytorch_metadata() -> HashMap<String, String> {
    HashMap::from([("format".to_owned(), "pt".to_owned())])
}
