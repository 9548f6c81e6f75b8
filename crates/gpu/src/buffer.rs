//! Matrices on a GPU, as the kernels want them: row by row, with no gaps.
//!
//! A matrix in bf16 has zeros after each row up to a multiple of [`VECTOR`], and those count in its shape.

use burn::tensor::{DType, Shape, Tensor, TensorData, TensorPrimitive};
use burn_cubecl::tensor::CubeTensor;
use burn_cuda::{Cuda, CudaDevice};
use cubecl::cuda::CudaRuntime;
use cubecl::prelude::*;

/// The values of bf16 that one instruction loads.
pub(crate) const VECTOR: usize = 8;

pub(crate) type Matrix = Tensor<Cuda, 2>;
pub(crate) type Client = ComputeClient<CudaRuntime>;

pub(crate) fn client(device: &CudaDevice) -> Client {
    CudaRuntime::client(device)
}

/// A matrix that kernels can read.
#[derive(Clone)]
pub struct Buffer(CubeTensor<CudaRuntime>);

impl From<&Matrix> for Buffer {
    fn from(matrix: &Matrix) -> Self {
        Self(burn_cubecl::kernel::into_contiguous(matrix.clone().into_primitive().tensor()))
    }
}

impl From<Buffer> for Matrix {
    fn from(buffer: Buffer) -> Self {
        Self::from_primitive(TensorPrimitive::Float(buffer.0))
    }
}

impl Buffer {
    pub(crate) fn upload(data: TensorData, device: &CudaDevice) -> Self {
        let client = client(device);
        let handle = client.create(data.bytes);
        Self(CubeTensor::new_contiguous(client, device.clone(), data.shape, handle, data.dtype))
    }

    /// A list of whole numbers. It is never empty, since a kernel's argument needs memory.
    pub(crate) fn table(values: impl IntoIterator<Item = usize>, device: &CudaDevice) -> Self {
        let values = Vec::from_iter(values.into_iter().chain([0]).map(|value| value as u32));
        let shape = [1, values.len()];
        Self::upload(TensorData::new(values, shape), device)
    }

    pub(crate) fn floats(values: impl IntoIterator<Item = f32>, device: &CudaDevice) -> Self {
        let values = Vec::from_iter(values);
        let shape = [1, values.len()];
        Self::upload(TensorData::new(values, shape), device)
    }

    /// Another on the same GPU, whose values a kernel must write.
    pub(crate) fn blank(&self, [rows, width]: [usize; 2], format: DType) -> Self {
        let shape = [rows, if format == DType::BF16 { width.next_multiple_of(VECTOR) } else { width }];
        assert!(rows * shape[1] <= u32::MAX as usize, "a matrix of {shape:?} is too large for a kernel to index");
        let handle = self.client().empty(rows * shape[1] * format.size());
        let blank = Self(CubeTensor::new_contiguous(
            self.client().clone(),
            self.device().clone(),
            Shape::from(shape),
            handle,
            format,
        ));
        if shape[1] > width {
            crate::rows::clear_padding(&blank, width);
        }
        blank
    }

    pub(crate) fn client(&self) -> &Client {
        &self.0.client
    }

    pub(crate) fn device(&self) -> &CudaDevice {
        &self.0.device
    }

    pub(crate) fn format(&self) -> DType {
        self.0.dtype
    }

    pub(crate) fn rows(&self) -> usize {
        self.0.meta.shape()[0]
    }

    pub(crate) fn width(&self) -> usize {
        self.0.meta.shape()[1]
    }

    pub(crate) fn shape(&self) -> [usize; 2] {
        [self.rows(), self.width()]
    }

    /// Makes it a kernel's argument.
    pub(crate) fn array(&self) -> ArrayArg<CudaRuntime> {
        // SAFETY: its memory was allocated for this shape.
        unsafe { ArrayArg::from_raw_parts(self.0.handle.clone(), self.rows() * self.width()) }
    }
}

pub(crate) fn grid<const N: usize>(counts: [usize; N]) -> CubeCount {
    let count = |axis: usize| counts.get(axis).map_or(1, |&count| count as u32);
    CubeCount::Static(count(0), count(1), count(2))
}

pub(crate) fn threads(count: usize) -> CubeDim {
    CubeDim::new_1d(count as u32)
}
