//! The kernels that treat each value alone. A block takes a row.

use burn::tensor::DType;
use cubecl::prelude::*;
use half::bf16;

use crate::buffer::{Buffer, VECTOR, grid, threads};
use crate::reduce::{quick_exp, thread};

pub(crate) const THREADS: usize = 256;

#[cube]
pub fn row() -> usize {
    CUBE_POS_X as usize
}

#[cube(launch_unchecked)]
fn clear_row_ends(matrix: &mut Array<bf16>, width: usize, pitch: usize) {
    if width + thread() < pitch {
        matrix[row() * pitch + width + thread()] = bf16::cast_from(0.0f32);
    }
}

pub(crate) fn clear_padding(matrix: &Buffer, width: usize) {
    let blocks = grid([matrix.rows()]);
    unsafe {
        clear_row_ends::launch_unchecked(
            matrix.client(),
            blocks,
            threads(VECTOR),
            matrix.array(),
            width,
            matrix.width(),
        );
    }
}

#[cube(launch_unchecked)]
fn copy_rows<I: Float, O: Float>(
    input: &Array<I>,
    output: &mut Array<O>,
    width: usize,
    pitch: usize,
    first_row: usize,
) {
    for column in range_stepped(thread(), width, THREADS) {
        output[(first_row + row()) * pitch + column] = O::cast_from(input[row() * width + column]);
    }
}

/// Writes `input` over the rows of `table` from `start` on. It rounds if only the table is in bf16.
pub(crate) fn write(table: &Buffer, start: usize, input: &Buffer) {
    assert!(start + input.rows() <= table.rows() && input.width() <= table.width(), "the rows do not fit their table");
    let launch = match [input.format(), table.format()] {
        [DType::F32, DType::F32] => copy_rows::launch_unchecked::<f32, f32, _>,
        [DType::F32, _] => copy_rows::launch_unchecked::<f32, bf16, _>,
        _ => copy_rows::launch_unchecked::<bf16, bf16, _>,
    };
    let blocks = grid([input.rows()]);
    unsafe {
        launch(
            table.client(),
            blocks,
            threads(THREADS),
            input.array(),
            table.array(),
            input.width(),
            table.width(),
            start,
        );
    }
}

#[cube(launch_unchecked)]
fn gather_rows<I: Float>(table: &Array<I>, places: &Array<u32>, output: &mut Array<f32>, width: usize, pitch: usize) {
    let start = places[row()] as usize * pitch;
    for column in range_stepped(thread(), width, THREADS) {
        output[row() * width + column] = f32::cast_from(table[start + column]);
    }
}

pub(crate) fn gather(table: &Buffer, width: usize, rows: &[usize]) -> Buffer {
    let places = Buffer::table(rows.iter().copied(), table.device());
    let output = table.blank([rows.len(), width], DType::F32);
    let launch = match table.format() {
        DType::F32 => gather_rows::launch_unchecked::<f32, _>,
        _ => gather_rows::launch_unchecked::<bf16, _>,
    };
    let blocks = grid([rows.len()]);
    unsafe {
        launch(
            table.client(),
            blocks,
            threads(THREADS),
            table.array(),
            places.array(),
            output.array(),
            width,
            table.width(),
        );
    }
    output
}

/// `additions` has a place and a row for each, sorted by place. The first block of each place does them all, in order.
#[cube(launch_unchecked)]
fn add_weighted_rows(
    additions: &Array<u32>,
    rows: &Array<f32>,
    weights: &Array<f32>,
    table: &mut Array<f32>,
    width: usize,
) {
    let count = CUBE_COUNT_X as usize;
    let place = additions[2 * row()];
    if row() == 0 || additions[2 * (max(row(), 1) - 1)] != place {
        let mut next = row();
        while next < count && additions[2 * next] == place {
            let source = additions[2 * next + 1] as usize;
            for column in range_stepped(thread(), width, THREADS) {
                table[place as usize * width + column] += weights[source] * rows[source * width + column];
            }
            next += 1;
        }
    }
}

pub(crate) fn add_weighted(table: &Buffer, places: &[usize], rows: &Buffer, weights: &[f32]) {
    let mut additions = Vec::from_iter(places.iter().zip(0..).map(|(&place, row)| [place, row]));
    additions.sort_unstable();
    let additions = Buffer::table(additions.into_flattened(), table.device());
    let weights = Buffer::floats(weights.iter().copied(), table.device());
    unsafe {
        add_weighted_rows::launch_unchecked(
            table.client(),
            grid([places.len()]),
            threads(THREADS),
            additions.array(),
            rows.array(),
            weights.array(),
            table.array(),
            table.width(),
        );
    }
}

#[cube]
pub fn sigmoid(value: f32) -> f32 {
    1.0 / (1.0 + quick_exp(-value))
}

#[cube(launch_unchecked)]
fn swiglu_forward(gate_and_up: &Array<f32>, output: &mut Array<bf16>, width: usize, pitch: usize) {
    for column in range_stepped(thread(), width, THREADS) {
        let gate = gate_and_up[2 * row() * width + column];
        let up = gate_and_up[(2 * row() + 1) * width + column];
        output[row() * pitch + column] = bf16::cast_from(gate * sigmoid(gate) * up);
    }
}

pub(crate) fn swiglu(gate_and_up: &Buffer) -> Buffer {
    let [rows, width] = [gate_and_up.rows(), gate_and_up.width() / 2];
    let output = gate_and_up.blank([rows, width], DType::BF16);
    unsafe {
        swiglu_forward::launch_unchecked(
            output.client(),
            grid([rows]),
            threads(THREADS),
            gate_and_up.array(),
            output.array(),
            width,
            output.width(),
        );
    }
    output
}

#[cube(launch_unchecked)]
fn swiglu_gradients(
    gradient: &Array<f32>,
    gate_and_up: &Array<f32>,
    output: &mut Array<bf16>,
    width: usize,
    pitch: usize,
) {
    for column in range_stepped(thread(), width, THREADS) {
        let gate = gate_and_up[2 * row() * width + column];
        let up = gate_and_up[(2 * row() + 1) * width + column];
        let open = sigmoid(gate);
        let passed = gradient[row() * width + column] * open;
        output[row() * pitch + column] = bf16::cast_from(passed * up * (gate * (1.0 - open) + 1.0));
        output[row() * pitch + width + column] = bf16::cast_from(passed * gate);
    }
}

pub(crate) fn swiglu_backward(gradient: &Buffer, gate_and_up: &Buffer) -> Buffer {
    let output = gradient.blank(gate_and_up.shape(), DType::BF16);
    unsafe {
        swiglu_gradients::launch_unchecked(
            output.client(),
            grid([output.rows()]),
            threads(THREADS),
            gradient.array(),
            gate_and_up.array(),
            output.array(),
            gradient.width(),
            output.width(),
        );
    }
    output
}
