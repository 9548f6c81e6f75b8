//! A quantised matrix stays in its few bits, and is widened to bf16 for each product. A block takes a row.

use burn::tensor::{DType, TensorData};
use burn_cuda::CudaDevice;
use cubecl::prelude::*;
use half::bf16;
use rollbook_kernels::internal::{BLOCK, Code, Quantised};

use crate::buffer::{Buffer, grid, threads};
use crate::reduce::thread;
use crate::rows::{THREADS, row};

/// A [`Quantised`] on a GPU, with its codes and its scales in words of 32 bits.
#[derive(Clone)]
pub(crate) struct Coded {
    code: Code,
    shape: [usize; 2],
    codes: Buffer,
    scales: Buffer,
}

/// `words` holds fields of `bits` bits, the lowest first.
#[cube]
fn field(words: &Array<u32>, index: usize, #[comptime] bits: usize) -> u32 {
    let in_word = comptime![32 / bits];
    (words[index / in_word] >> (index % in_word * bits) as u32) & comptime![(1u32 << bits) - 1]
}

/// As on the CPU.
#[cube]
fn level(codes: &Array<u32>, index: usize, #[comptime] code: Code) -> f32 {
    if comptime![code == Code::Int8] {
        (field(codes, index, 8usize) ^ 128) as f32 - 128.0
    } else if comptime![code == Code::Curved4] {
        let step = field(codes, index, 4usize) as f32 - 8.0;
        step * (1.0 + step * step / 128.0)
    } else {
        let bits = field(codes, index, 4usize);
        let place = (bits & 7) as f32;
        max(place, max(2.0 * place - 4.0, 4.0 * place - 16.0)) * select(bits >= 8, -0.5, 0.5)
    }
}

#[cube(launch_unchecked)]
fn widen_codes(
    codes: &Array<u32>,
    scales: &Array<u32>,
    output: &mut Array<bf16>,
    width: usize,
    pitch: usize,
    #[comptime] code: Code,
) {
    let start = row() * width.div_ceil(BLOCK) * BLOCK;
    for column in range_stepped(thread(), width, THREADS) {
        let scale = f32::reinterpret(field(scales, (start + column) / BLOCK, 16usize) << 16);
        output[row() * pitch + column] = bf16::cast_from(level(codes, start + column, code) * scale);
    }
}

impl Coded {
    pub(crate) fn upload(matrix: &Quantised, device: &CudaDevice) -> Self {
        let upload = |words: Vec<u32>| {
            let shape = [1, words.len()];
            Buffer::upload(TensorData::new(words, shape), device)
        };
        let both = |two: &[u16]| two.iter().rfold(0, |word, &scale| word << 16 | u32::from(scale));
        let codes = upload(matrix.codes.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes)).collect());
        let scales = upload(matrix.scales.chunks(2).map(both).collect());
        codes.client().flush().expect("an upload failed");
        Self { code: matrix.code, shape: matrix.shape, codes, scales }
    }

    pub(crate) fn widened(&self) -> Buffer {
        let output = self.codes.blank(self.shape, DType::BF16);
        unsafe {
            widen_codes::launch_unchecked(
                output.client(),
                grid([output.rows()]),
                threads(THREADS),
                self.codes.array(),
                self.scales.array(),
                output.array(),
                self.shape[1],
                output.width(),
                self.code,
            );
        }
        output
    }
}
