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
/// The same bits. Carried as bf16, each value would be unpacked as it arrives, and so waited for.
pub(crate) type Words = Vector<u32, Const<4>>;
pub(crate) type Two = Vector<bf16, Const<2>>;
pub(crate) type Pair = Vector<f32, Const<2>>;
/// One side of a product of 16 × 16 values, spread over a warp.
pub(crate) type Fragment = Array<Two>;
pub(crate) type Sums = Sequence<Array<Pair>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub rows: usize,
    /// Each row has this many vectors.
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

    fn threads_in_row(self) -> usize {
        self.vectors.next_power_of_two()
    }

    /// The rows that a block carries in one turn.
    pub(crate) fn turn_rows(self) -> usize {
        (THREADS / self.threads_in_row()).min(self.rows)
    }

    pub(crate) fn turns(self) -> usize {
        self.rows / self.turn_rows()
    }
}

/// The row and the vector that a thread carries in its first turn. Where threads outnumber vectors, some repeat others.
#[cube]
pub fn carried(#[comptime] tile: Tile) -> (usize, usize) {
    let in_row = comptime![tile.threads_in_row()];
    (thread() / in_row % comptime![tile.turn_rows()], min(thread() % in_row, tile.vectors - 1))
}

#[cube]
pub fn stash(held: &Array<Words>, shared: &mut SharedMemory<Eight>, start: usize, #[comptime] tile: Tile) {
    let (row, vector) = carried(tile);
    let first = start + row * comptime![tile.pitch()] + vector;
    #[unroll]
    for turn in 0..comptime![tile.turns()] {
        shared[first + comptime![turn * tile.turn_rows() * tile.pitch()]] = Eight::reinterpret(held[turn]);
    }
}

/// The side of a product that a fragment is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Left,
    Right,
}

/// Where a lane reads the fragment that starts at the product's row or column `outer`. The terms of the product's sums run
/// along the tile's rows, or if it is transposed, down its columns.
#[cube]
pub fn origin(
    start: usize,
    outer: usize,
    #[comptime] role: Role,
    #[comptime] tile: Tile,
    #[comptime] is_transposed: bool,
) -> usize {
    let pitch = comptime![tile.pitch()];
    // Each eight lanes name a quarter of the fragment, in the order in which the tensor cores take that side's registers.
    let outer_half = lane() / comptime![if role == Role::Left { 8usize } else { 16usize }] % 2;
    let inner_half = lane() / comptime![if role == Role::Left { 16usize } else { 8usize }] % 2;
    if is_transposed {
        start + (inner_half * 8 + lane() % 8) * pitch + outer / VECTOR + outer_half
    } else {
        start + (outer + outer_half * 8 + lane() % 8) * pitch + inner_half
    }
}

/// The fragment that is `outer` fragments of rows or columns, and `inner` of terms, past an [`origin`]. As those are
/// constants, they cost no instruction.
#[cube]
pub fn fragment(
    shared: &SharedMemory<Eight>,
    origin: usize,
    #[comptime] outer: usize,
    #[comptime] inner: usize,
    #[comptime] tile: Tile,
    #[comptime] is_transposed: bool,
) -> Fragment {
    let place = origin
        + comptime![if is_transposed {
            16 * inner * tile.pitch() + 2 * outer
        } else {
            16 * outer * tile.pitch() + 2 * inner
        }];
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
        columns[0] = right[2 * half];
        columns[1] = right[2 * half + 1];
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
