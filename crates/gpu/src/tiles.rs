//! What products and attention share: tiles of bf16 in shared memory, and the tensor cores' instructions on them.
//!
//! A tile travels through registers, so that the next one is on its way while this one is multiplied.
//!
//! Sums come in pieces of 16 rows by 8 columns. Of each piece a lane holds two pairs: those from [`own_column`]
//! on, in [`own_row`] and in the row 8 below.

use cubecl::cmma::MmaDefinition;
use cubecl::ir::MatrixIdent;
use cubecl::prelude::*;
use half::bf16;

use crate::buffer::VECTOR;
use crate::reduce::{lane, thread};

/// Four warps.
pub(crate) const THREADS: usize = 128;
/// How many blocks keep an H100 busy. It is the same for every GPU, since it decides the order of sums.
pub(crate) const ENOUGH_BLOCKS: usize = 264;

pub(crate) type Eight = Vector<bf16, Const<8>>;
pub(crate) type Two = Vector<bf16, Const<2>>;
pub(crate) type Pair = Vector<f32, Const<2>>;
/// One side of a product of 16 × 16 values, spread over a warp.
pub(crate) type Fragment = Array<Two>;
pub(crate) type Sums = Sequence<Array<Pair>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub rows: usize,
    /// In each row.
    pub vectors: usize,
}

impl Tile {
    pub(crate) fn new(rows: usize, columns: usize) -> Self {
        Self { rows, vectors: columns / VECTOR }
    }

    /// A spare vector puts successive rows in different banks.
    pub(crate) fn pitch(self) -> usize {
        self.vectors + 1
    }

    pub(crate) fn size(self) -> usize {
        self.rows * self.pitch()
    }

    /// The vectors that each thread carries.
    pub(crate) fn share(self) -> usize {
        (self.rows * self.vectors).div_ceil(THREADS)
    }
}

/// The row and the vector that a thread carries in its `turn`. If the threads outnumber what is left, some repeat others.
#[cube]
pub fn carried(turn: usize, #[comptime] tile: Tile) -> (usize, usize) {
    let index = (turn * THREADS + thread()) % comptime![tile.rows * tile.vectors];
    (index / tile.vectors, index % tile.vectors)
}

#[cube]
pub fn stash(held: &Array<Eight>, shared: &mut SharedMemory<Eight>, start: usize, #[comptime] tile: Tile) {
    #[unroll]
    for turn in 0..comptime![tile.share()] {
        let (row, vector) = carried(turn, tile);
        shared[start + row * comptime![tile.pitch()] + vector] = held[turn];
    }
}

/// 16 rows or columns of a product from `outer` on, and 16 terms of its sums from `inner` on. The terms run along
/// the tile's rows, or if it is transposed, down its columns.
#[cube]
pub fn fragment(
    shared: &SharedMemory<Eight>,
    start: usize,
    outer: usize,
    inner: usize,
    #[comptime] tile: Tile,
    #[comptime] is_transposed: bool,
) -> Fragment {
    let pitch = comptime![tile.pitch()];
    let place = if is_transposed {
        start + (inner + lane() % 8 + lane() / 16 * 8) * pitch + outer / VECTOR + lane() / 8 % 2
    } else {
        start + (outer + lane() % 16) * pitch + inner / VECTOR + lane() / 16
    };
    let instruction = MmaDefinition::<bf16, bf16, f32>::new(16usize, 8usize, 16usize);
    instruction.load_matrix::<Eight, Const<2>>(&shared.slice(place, place + 1), MatrixIdent::A, 4usize, is_transposed)
}

#[cube]
pub fn zeros(#[comptime] pieces: usize) -> Sums {
    let mut sums = Sequence::<Array<Pair>>::new();
    #[unroll]
    for _ in 0..pieces {
        let mut piece = Array::<Pair>::new(2usize);
        piece[0] = Pair::new(0.0);
        piece[1] = Pair::new(0.0);
        sums.push(piece);
    }
    sums
}

/// Adds 16 × 16 sums to the pieces `first` and `first + 1`.
#[cube]
pub fn multiply(left: &Fragment, right: &Fragment, sums: &mut Sums, #[comptime] first: usize) {
    let instruction = MmaDefinition::<bf16, bf16, f32>::new(16usize, 8usize, 16usize);
    #[unroll]
    for half in 0..2usize {
        let mut columns = Array::<Two>::new(2usize);
        columns[0] = right[half];
        columns[1] = right[half + 2];
        instruction.execute_inplace(left, &columns, sums.index_mut(first + half));
    }
}

#[cube]
pub fn own_row() -> usize {
    lane() / 4
}

#[cube]
pub fn own_column() -> usize {
    lane() % 4 * 2
}
