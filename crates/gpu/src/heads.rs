//! Between the joined projection and attention: each head's norm, rotation and rounding, in one launch. A warp takes a head.

use burn::tensor::DType;
use cubecl::cuda::CudaRuntime;
use cubecl::prelude::*;
use half::bf16;
use rollbook_model::internal::Shaping;

use crate::Tuned;
use crate::attention::padded_size;
use crate::buffer::{Buffer, grid, threads};
use crate::norms::inverse_rms;
use crate::reduce::{Reduction, WARP, across_lanes, lane, warp};
use crate::rows::row;

const WARPS: usize = 4;

/// A row of `projected` has the queries' heads, then the keys', then the values'.
#[derive(CubeLaunch, CubeType)]
pub struct Inputs {
    projected: Array<f32>,
    angles: Array<f32>,
    query_norm: Array<f32>,
    key_norm: Array<f32>,
    query_heads: usize,
    kv_heads: usize,
    epsilon: f32,
}

fn inputs(projected: &Buffer, shaping: &Shaping<'_, Tuned>) -> InputsLaunch<CudaRuntime> {
    let Shaping { heads, angles, epsilon, .. } = *shaping;
    let norm = |index: usize| Buffer::from(shaping.norms.map_or(angles, |norms| &norms[index])).array();
    let angles = Buffer::from(angles).array();
    InputsLaunch::new(projected.array(), angles, norm(0), norm(1), heads.kv * heads.group, heads.kv, epsilon)
}

fn blocks(matrix: &Buffer, size: usize) -> CubeCount {
    grid([matrix.rows(), (matrix.width() / size).div_ceil(WARPS)])
}

#[cube]
fn head() -> usize {
    CUBE_POS_Y as usize * WARPS + warp()
}

#[cube]
fn weight(inputs: &Inputs, column: usize, #[comptime] has_norms: bool) -> f32 {
    let mut weight = 1.0f32;
    if has_norms {
        weight = select(head() < inputs.query_heads, inputs.query_norm[column], inputs.key_norm[column]);
    }
    weight
}

#[cube]
fn scale(inputs: &Inputs, start: usize, #[comptime] size: usize, #[comptime] has_norms: bool) -> f32 {
    let mut scale = 1.0f32;
    if has_norms {
        let mut squares = 0.0f32;
        for column in range_stepped(lane(), size, WARP) {
            squares += inputs.projected[start + column] * inputs.projected[start + column];
        }
        scale = inverse_rms(across_lanes(squares, WARP, Reduction::Sum), size, inputs.epsilon);
    }
    scale
}

/// The column that `column` rotates with.
#[cube]
fn partner(column: usize, #[comptime] size: usize) -> usize {
    (column + size / 2) % size
}

#[cube]
fn rotated(inputs: &Inputs, column: usize, own: f32, partner: f32, #[comptime] size: usize) -> f32 {
    let cosine = row() * size + column % (size / 2);
    own * inputs.angles[cosine] + select(column < size / 2, -partner, partner) * inputs.angles[cosine + size / 2]
}

#[cube(launch_unchecked)]
fn heads_forward(
    inputs: &Inputs,
    queries: &mut Array<bf16>,
    keys: &mut Array<bf16>,
    values: &mut Array<bf16>,
    #[comptime] size: usize,
    #[comptime] has_norms: bool,
) {
    let padded = comptime![padded_size(size)];
    let first_value = inputs.query_heads + inputs.kv_heads;
    let all = first_value + inputs.kv_heads;
    let start = (row() * all + head()) * size;
    if head() < first_value {
        let scale = scale(inputs, start, size, has_norms);
        for column in range_stepped(lane(), padded, WARP) {
            let mut result = 0.0f32;
            if column < size {
                let other = partner(column, size);
                let own = inputs.projected[start + column] * weight(inputs, column, has_norms);
                let partner = inputs.projected[start + other] * weight(inputs, other, has_norms);
                result = rotated(inputs, column, own, partner, size) * scale;
            }
            if head() < inputs.query_heads {
                queries[(row() * inputs.query_heads + head()) * padded + column] = bf16::cast_from(result);
            } else {
                keys[(row() * inputs.kv_heads + head() - inputs.query_heads) * padded + column] =
                    bf16::cast_from(result);
            }
        }
    } else if head() < all {
        for column in range_stepped(lane(), padded, WARP) {
            let mut result = 0.0f32;
            if column < size {
                result = inputs.projected[start + column];
            }
            values[(row() * inputs.kv_heads + head() - first_value) * padded + column] = bf16::cast_from(result);
        }
    }
}

/// Queries, keys and values in bf16, with each head padded for the tensor cores.
pub(crate) fn forward(projected: &Buffer, shaping: &Shaping<'_, Tuned>) -> [Buffer; 3] {
    let heads = shaping.heads;
    let outputs = [heads.kv * heads.group, heads.kv, heads.kv]
        .map(|count| projected.blank([projected.rows(), count * padded_size(heads.size)], DType::BF16));
    let [queries, keys, values] = outputs.each_ref().map(Buffer::array);
    unsafe {
        heads_forward::launch_unchecked(
            projected.client(),
            blocks(projected, heads.size),
            threads(WARPS * WARP),
            inputs(projected, shaping),
            queries,
            keys,
            values,
            heads.size,
            shaping.norms.is_some(),
        );
    }
    outputs
}

/// The gradient of a query's or key's value before its rotation and its norm's weight.
#[cube]
fn d_unit(
    inputs: &Inputs,
    d_queries: &Array<f32>,
    d_keys: &Array<f32>,
    column: usize,
    #[comptime] size: usize,
    #[comptime] has_norms: bool,
) -> f32 {
    let other = partner(column, size);
    let d_weighted = if head() < inputs.query_heads {
        let start = (row() * inputs.query_heads + head()) * size;
        rotated(inputs, column, d_queries[start + column], -d_queries[start + other], size)
    } else {
        let start = (row() * inputs.kv_heads + head() - inputs.query_heads) * size;
        rotated(inputs, column, d_keys[start + column], -d_keys[start + other], size)
    };
    d_weighted * weight(inputs, column, has_norms)
}

#[cube(launch_unchecked)]
fn heads_gradient(
    inputs: &Inputs,
    d_queries: &Array<f32>,
    d_keys: &Array<f32>,
    d_values: &Array<f32>,
    output: &mut Array<bf16>,
    pitch: usize,
    #[comptime] size: usize,
    #[comptime] has_norms: bool,
) {
    let first_value = inputs.query_heads + inputs.kv_heads;
    let all = first_value + inputs.kv_heads;
    let start = (row() * all + head()) * size;
    let target = row() * pitch + head() * size;
    if head() < first_value {
        let scale = scale(inputs, start, size, has_norms);
        let mut along = 0.0f32;
        if has_norms {
            for column in range_stepped(lane(), size, WARP) {
                along += inputs.projected[start + column] * d_unit(inputs, d_queries, d_keys, column, size, has_norms);
            }
            along = across_lanes(along, WARP, Reduction::Sum) * scale * scale / comptime![size as f32];
        }
        for column in range_stepped(lane(), size, WARP) {
            let mut result = d_unit(inputs, d_queries, d_keys, column, size, has_norms);
            if has_norms {
                result = (result - inputs.projected[start + column] * along) * scale;
            }
            output[target + column] = bf16::cast_from(result);
        }
    } else if head() < all {
        for column in range_stepped(lane(), size, WARP) {
            output[target + column] =
                bf16::cast_from(d_values[(row() * inputs.kv_heads + head() - first_value) * size + column]);
        }
    }
}

/// The gradient of the joined projection. `projected` is needed only with norms.
pub(crate) fn backward(gradients: &[Buffer; 3], projected: Option<&Buffer>, shaping: &Shaping<'_, Tuned>) -> Buffer {
    let width: usize = gradients.iter().map(Buffer::width).sum();
    let output = gradients[0].blank([gradients[0].rows(), width], DType::BF16);
    let [d_queries, d_keys, d_values] = gradients.each_ref().map(Buffer::array);
    unsafe {
        heads_gradient::launch_unchecked(
            output.client(),
            blocks(&output, shaping.heads.size),
            threads(WARPS * WARP),
            inputs(projected.unwrap_or(&gradients[0]), shaping),
            d_queries,
            d_keys,
            d_values,
            output.array(),
            output.width(),
            shaping.heads.size,
            shaping.norms.is_some(),
        );
    }
    output
}
