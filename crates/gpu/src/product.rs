//! Products of bf16 on the tensor cores, with sums in f32. One launch takes a frozen weight, its LoRA term and a residual.

use burn::tensor::DType;
use cubecl::cuda::CudaRuntime;
use cubecl::prelude::*;
use half::bf16;

use crate::buffer::{Buffer, VECTOR, grid, threads};
use crate::reduce::{thread, warp};
use crate::tiles::{
    ENOUGH_BLOCKS, Eight, Fragment, Role, Sums, THREADS, Tile, Words, carried, fragment, multiply, origin, own_column,
    own_row, stash, zeros,
};

/// Long sums are split among blocks, into parts of at least this many terms.
const MIN_SPLIT: usize = 2048;
/// Blocks that run together take this many tiles of rows, so that they share both sides in the cache.
const BAND: usize = 8;

/// One side of a product. Its terms run along its rows, or if it is transposed, down its columns.
#[derive(Clone, Copy)]
pub(crate) struct Side<'a> {
    pub values: &'a Buffer,
    pub is_transposed: bool,
}

impl Side<'_> {
    fn terms(self) -> usize {
        if self.is_transposed { self.values.rows() } else { self.values.width() }
    }

    fn argument(self) -> SourceLaunch<CudaRuntime> {
        SourceLaunch::new(self.values.array(), self.values.rows(), self.values.width() / VECTOR)
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct Source {
    values: Array<Words>,
    rows: usize,
    vectors: usize,
}

/// A block makes a square of the result, and each warp a quarter of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    side: usize,
    /// The terms in each step.
    depth: usize,
    is_left_transposed: bool,
    is_right_transposed: bool,
}

impl Tiling {
    /// A small or thin result waits on memory, so its blocks are many and take long steps.
    fn new([rows, width]: [usize; 2], [left, right]: [Side<'_>; 2]) -> Self {
        let is_large = rows.min(width) > 64 && rows.div_ceil(128) * width.div_ceil(128) >= 64;
        let (side, depth) = if is_large { (128, 32) } else { (64, 128) };
        Self { side, depth, is_left_transposed: left.is_transposed, is_right_transposed: right.is_transposed }
    }

    fn tile(self, is_transposed: bool) -> Tile {
        if is_transposed { Tile::new(self.depth, self.side) } else { Tile::new(self.side, self.depth) }
    }

    /// Both sides' tiles. Shared memory has room for two steps.
    fn stage_size(self) -> usize {
        self.tile(self.is_left_transposed).size() + self.tile(self.is_right_transposed).size()
    }
}

/// Outside the matrix, a tile is zero. Most tiles are inside, and skip the tests for that.
#[cube]
fn fetch(
    source: &Source,
    outer: usize,
    step: usize,
    held: &mut Array<Words>,
    #[comptime] tiling: Tiling,
    #[comptime] is_transposed: bool,
) {
    let tile = comptime![tiling.tile(is_transposed)];
    let inner = step * tiling.depth;
    let first_row = if is_transposed { inner } else { outer };
    let first_column = if is_transposed { outer } else { inner };
    let (row_in_tile, vector_in_tile) = carried(tile);
    let vector = first_column / VECTOR + vector_in_tile;
    let first = (first_row + row_in_tile) * source.vectors + vector;
    if first_row + tile.rows <= source.rows && first_column / VECTOR + tile.vectors <= source.vectors {
        #[unroll]
        for turn in 0..comptime![tile.turns()] {
            held[turn] = source.values[first + comptime![turn * tile.turn_rows()] * source.vectors];
        }
    } else {
        #[unroll]
        for turn in 0..comptime![tile.turns()] {
            let down = comptime![turn * tile.turn_rows()];
            held[turn] = Words::new(0);
            if first_row + row_in_tile + down < source.rows && vector < source.vectors {
                held[turn] = source.values[first + down * source.vectors];
            }
        }
    }
}

#[cube]
fn accumulate(
    left: &Source,
    right: &Source,
    first_row: usize,
    first_column: usize,
    first_step: usize,
    end_step: usize,
    shared: &mut SharedMemory<Eight>,
    sums: &mut Sums,
    #[comptime] tiling: Tiling,
) {
    let left_tile = comptime![tiling.tile(tiling.is_left_transposed)];
    let right_tile = comptime![tiling.tile(tiling.is_right_transposed)];
    let fragments = comptime![tiling.side / 32];
    let mut held_left = Array::<Words>::new(comptime![left_tile.turns()]);
    let mut held_right = Array::<Words>::new(comptime![right_tile.turns()]);
    fetch(left, first_row, first_step, &mut held_left, tiling, tiling.is_left_transposed);
    fetch(right, first_column, first_step, &mut held_right, tiling, tiling.is_right_transposed);
    for step in first_step..end_step {
        let left_start = step % 2 * comptime![tiling.stage_size()];
        let right_start = left_start + comptime![left_tile.size()];
        stash(&held_left, shared, left_start, left_tile);
        stash(&held_right, shared, right_start, right_tile);
        sync_cube();
        if step + 1 < end_step {
            fetch(left, first_row, step + 1, &mut held_left, tiling, tiling.is_left_transposed);
            fetch(right, first_column, step + 1, &mut held_right, tiling, tiling.is_right_transposed);
        }
        let left_origin =
            origin(left_start, warp() / 2 * fragments * 16, Role::Left, left_tile, tiling.is_left_transposed);
        let right_origin =
            origin(right_start, warp() % 2 * fragments * 16, Role::Right, right_tile, tiling.is_right_transposed);
        #[unroll]
        for inner in 0..comptime![tiling.depth / 16] {
            let mut lefts = Sequence::<Fragment>::new();
            #[unroll]
            for down in 0..fragments {
                lefts.push(fragment(shared, left_origin, down, inner, left_tile, tiling.is_left_transposed));
            }
            #[unroll]
            for across in 0..fragments {
                let right = fragment(shared, right_origin, across, inner, right_tile, tiling.is_right_transposed);
                #[unroll]
                for down in 0..fragments {
                    multiply(lefts.index(down), &right, sums, (down * fragments + across) * 2);
                }
            }
        }
    }
    sync_cube();
}

/// Each part of a split sum writes a matrix of its own, and the first takes the second term and `onto`.
#[cube(launch_unchecked)]
fn product<O: Float, N: Size>(
    left: &Source,
    right: &Source,
    second_left: &Source,
    second_right: &Source,
    onto: &Array<Vector<f32, N>>,
    output: &mut Array<Vector<O, N>>,
    rows: usize,
    width: usize,
    steps: usize,
    second_steps: usize,
    has_onto: u32,
    #[comptime] tiling: Tiling,
) {
    let band_blocks = BAND * width.div_ceil(tiling.side);
    let band_start = CUBE_POS_X as usize / band_blocks * BAND;
    let band_height = min(rows.div_ceil(tiling.side) - band_start, BAND);
    let in_band = CUBE_POS_X as usize % band_blocks;
    let first_row = (band_start + in_band % band_height) * tiling.side;
    let first_column = in_band / band_height * tiling.side;

    let fragments = comptime![tiling.side / 32];
    let mut shared = SharedMemory::<Eight>::new(comptime![2 * tiling.stage_size()]);
    let mut sums = zeros(comptime![2 * fragments * fragments]);
    let part = CUBE_POS_Y as usize;
    let first_step = steps * part / CUBE_COUNT_Y as usize;
    let end_step = steps * (part + 1) / CUBE_COUNT_Y as usize;
    accumulate(left, right, first_row, first_column, first_step, end_step, &mut shared, &mut sums, tiling);
    if part == 0 && second_steps > 0 {
        accumulate(second_left, second_right, first_row, first_column, 0, second_steps, &mut shared, &mut sums, tiling);
    }

    let together = N::value();
    #[unroll]
    for piece in 0..comptime![2 * fragments * fragments] {
        #[unroll]
        for half in 0..2usize {
            let row = first_row + (warp() / 2 * fragments + piece / (2 * fragments)) * 16 + half * 8 + own_row();
            let column = first_column + warp() % 2 * fragments * 16 + piece % (2 * fragments) * 8 + own_column();
            let pair = sums.index(piece)[half];
            #[unroll]
            for store in 0..comptime![2 / together] {
                if row < rows && column + store < width {
                    let mut values = Vector::<f32, N>::new(pair[store]);
                    if comptime![together == 2] {
                        values[1] = pair[1];
                    }
                    let place = ((part * rows + row) * width + column + store) / together;
                    if has_onto != 0 && part == 0 {
                        values += onto[place];
                    }
                    output[place] = Vector::<O, N>::cast_from(values);
                }
            }
        }
    }
}

#[cube(launch_unchecked)]
fn add_parts<O: Float>(parts: &Array<f32>, output: &mut Array<O>, size: usize, count: usize) {
    let place = CUBE_POS_X as usize * THREADS + thread();
    if place < size {
        let mut sum = 0.0f32;
        for part in 0..count {
            sum += parts[part * size + place];
        }
        output[place] = O::cast_from(sum);
    }
}

/// `onto + Σ left · rightᵀ` over one or two terms, whose sides are transposed alike. `onto` needs `format` to be f32.
pub(crate) fn compute(terms: &[[Side<'_>; 2]], onto: Option<&Buffer>, shape: [usize; 2], format: DType) -> Buffer {
    let [left, right] = terms[0];
    let [second_left, second_right] = terms[terms.len() - 1];
    // Padding is computed too, and comes out as zero.
    let shape @ [rows, width] = [shape[0], shape[1].next_multiple_of(if format == DType::BF16 { VECTOR } else { 1 })];
    let tiling = Tiling::new(shape, terms[0]);
    let blocks = rows.div_ceil(tiling.side) * width.div_ceil(tiling.side);
    let parts = (ENOUGH_BLOCKS / blocks).min(left.terms() / MIN_SPLIT).max(1);
    let written = left.values.blank([parts * rows, width], if parts == 1 { format } else { DType::F32 });
    let launch = match written.format() {
        DType::F32 => product::launch_unchecked::<f32, _>,
        _ => product::launch_unchecked::<bf16, _>,
    };
    unsafe {
        launch(
            written.client(),
            grid([blocks, parts]),
            threads(THREADS),
            if width % 2 == 0 { 2 } else { 1 },
            left.argument(),
            right.argument(),
            second_left.argument(),
            second_right.argument(),
            onto.unwrap_or(left.values).array(),
            written.array(),
            rows,
            width,
            left.terms().div_ceil(tiling.depth),
            if terms.len() == 2 { second_left.terms().div_ceil(tiling.depth) } else { 0 },
            onto.is_some().into(),
            tiling,
        );
    }
    if parts == 1 {
        return written;
    }
    let output = written.blank(shape, format);
    let launch = match format {
        DType::F32 => add_parts::launch_unchecked::<f32, _>,
        _ => add_parts::launch_unchecked::<bf16, _>,
    };
    let blocks = grid([(rows * width).div_ceil(THREADS)]);
    unsafe { launch(output.client(), blocks, threads(THREADS), written.array(), output.array(), rows * width, parts) };
    output
}
