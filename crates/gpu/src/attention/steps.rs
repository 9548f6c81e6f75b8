//! The steps that attention's kernels are made of. A block's second coordinate is its key-value head.

use cubecl::prelude::*;

use super::{KEPT, STEP, padded_size};
use crate::reduce::warp;
use crate::tiles::{
    Eight, Fragment, Pair, Role, Sums, Tile, Two, Words, carried, fragment, multiply, origin, own_column, stash, zeros,
};

#[derive(CubeLaunch, CubeType)]
pub struct Listing {
    /// For each place: the key's row, and the place after the last query that sees it.
    pub keys: Array<u32>,
    /// For each node that has queries: their row, and its place.
    pub queries: Array<u32>,
    /// For each tile of keys: the latest of those ends, and the earliest.
    pub tiles: Array<u32>,
    /// Only with a window: for each place, the depth of its node.
    pub depths: Array<u32>,
    pub window: usize,
    pub query_count: usize,
    /// Scores are multiplied by this.
    pub scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub size: usize,
    pub group: usize,
    pub has_window: bool,
}

impl Layout {
    pub(super) fn tile(self) -> Tile {
        Tile::new(STEP, padded_size(self.size))
    }

    /// The fragments across a head.
    pub(super) fn fragments(self) -> usize {
        padded_size(self.size) / 16
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    Queries,
    Keys,
}

/// The last queries see the most, so the first blocks take them.
#[cube]
pub fn first_kept_query(listing: &Listing) -> usize {
    ((listing.query_count - 1) / KEPT - CUBE_POS_X as usize) * KEPT
}

/// Queries past the last stand for the last.
#[cube]
pub fn query_place(listing: &Listing, query: usize, #[comptime] layout: Layout) -> usize {
    listing.queries[2 * (min(query, listing.query_count - 1) / layout.group) + 1] as usize
}

#[cube]
pub fn key_end(listing: &Listing, place: usize) -> usize {
    listing.keys[2 * place + 1] as usize
}

/// `index` is a query's number, or a key's place.
#[cube]
pub fn slot(listing: &Listing, index: usize, #[comptime] rows: Rows, #[comptime] layout: Layout) -> usize {
    let kv_heads = CUBE_COUNT_Y as usize;
    if comptime![rows == Rows::Keys] {
        listing.keys[2 * index] as usize * kv_heads + CUBE_POS_Y as usize
    } else {
        let query = min(index, listing.query_count - 1);
        let row = listing.queries[2 * (query / layout.group)] as usize;
        (row * kv_heads + CUBE_POS_Y as usize) * layout.group + query % layout.group
    }
}

/// The first tile of keys, from `first` on in steps of `stride`, that a query at or after `place` sees.
#[cube]
pub fn next_tile(listing: &Listing, first: usize, stride: usize, end: usize, place: usize) -> usize {
    let mut tile = first;
    while tile < end && listing.tiles[2 * min(tile, end - 1)] as usize <= place {
        tile += stride;
    }
    tile
}

/// Whether the queries from `first_place` to `last_place` are known to see all of a tile.
#[cube]
pub fn is_all_seen(
    listing: &Listing,
    tile: usize,
    first_place: usize,
    last_place: usize,
    #[comptime] layout: Layout,
) -> bool {
    if comptime![layout.has_window] {
        false.runtime()
    } else {
        (tile + 1) * STEP <= first_place + 1 && last_place < listing.tiles[2 * tile + 1] as usize
    }
}

/// Whether the node at `place` is near enough to the key at `key`, if it descends from that.
#[cube]
pub fn is_in_window(listing: &Listing, key: usize, place: usize, #[comptime] layout: Layout) -> bool {
    if comptime![layout.has_window] {
        (listing.depths[place] as usize) < listing.depths[key] as usize + listing.window
    } else {
        true.runtime()
    }
}

/// Puts `hidden` wherever the queries at `places` do not see the tile's key.
#[cube]
pub fn mask(
    listing: &Listing,
    tile: usize,
    places: &Array<usize>,
    scores: &mut Sums,
    hidden: f32,
    #[comptime] layout: Layout,
) {
    #[unroll]
    for piece in 0..STEP / 8 {
        let pairs = scores.index_mut(piece);
        #[unroll]
        for column in 0..2usize {
            let key = tile * STEP + piece * 8 + own_column() + column;
            let end = key_end(listing, key);
            #[unroll]
            for half in 0..2usize {
                let mut pair = pairs[half];
                let is_seen =
                    key <= places[half] && places[half] < end && is_in_window(listing, key, places[half], layout);
                pair[column] = select(is_seen, pair[column], hidden);
                pairs[half] = pair;
            }
        }
    }
}

#[cube]
pub fn carrier(#[comptime] layout: Layout) -> Array<Words> {
    Array::<Words>::new(comptime![layout.tile().turns()])
}

/// Starts the tile from `first` on towards shared memory.
#[cube]
pub fn fetch(
    source: &Array<Words>,
    listing: &Listing,
    first: usize,
    held: &mut Array<Words>,
    #[comptime] rows: Rows,
    #[comptime] layout: Layout,
) {
    let tile = comptime![layout.tile()];
    let (row, vector) = carried(tile);
    #[unroll]
    for turn in 0..comptime![tile.turns()] {
        let index = first + row + comptime![turn * tile.turn_rows()];
        held[turn] = source[slot(listing, index, rows, layout) * tile.vectors + vector];
    }
}

/// Brings the rows that a block keeps into shared memory, as two tiles.
#[cube]
pub fn bring(
    source: &Array<Words>,
    listing: &Listing,
    first: usize,
    shared: &mut SharedMemory<Eight>,
    start: usize,
    #[comptime] rows: Rows,
    #[comptime] layout: Layout,
) {
    let tile = comptime![layout.tile()];
    let mut held = carrier(layout);
    #[unroll]
    for part in 0..KEPT / STEP {
        fetch(source, listing, first + part * STEP, &mut held, rows, layout);
        stash(&held, shared, start + part * comptime![tile.size()], tile);
    }
}

/// A warp's own rows of what was brought.
#[cube]
pub fn own_fragments(shared: &SharedMemory<Eight>, start: usize, #[comptime] layout: Layout) -> Sequence<Fragment> {
    let tile = comptime![layout.tile()];
    let origin = origin(start, warp() * 16, Role::Left, tile, false);
    let mut fragments = Sequence::<Fragment>::new();
    #[unroll]
    for inner in 0..comptime![layout.fragments()] {
        fragments.push(fragment(shared, origin, 0usize, inner, tile, false));
    }
    fragments
}

/// The products of a warp's own rows with each row of a tile.
#[cube]
pub fn overlaps(
    own: &Sequence<Fragment>,
    shared: &SharedMemory<Eight>,
    start: usize,
    #[comptime] layout: Layout,
) -> Sums {
    let tile = comptime![layout.tile()];
    let origin = origin(start, 0, Role::Right, tile, false);
    let mut sums = zeros(STEP / 8);
    #[unroll]
    for inner in 0..comptime![layout.fragments()] {
        #[unroll]
        for across in 0..STEP / 16 {
            let other = fragment(shared, origin, across, inner, tile, false);
            multiply(own.index(inner), &other, &mut sums, across * 2);
        }
    }
    sums
}

/// Adds a tile's rows to `sums`, under `weights` as [`overlaps`] lays them out.
#[cube]
pub fn add_weighted(
    weights: &Sums,
    shared: &SharedMemory<Eight>,
    start: usize,
    sums: &mut Sums,
    #[comptime] layout: Layout,
) {
    let tile = comptime![layout.tile()];
    let origin = origin(start, 0, Role::Right, tile, true);
    #[unroll]
    for inner in 0..STEP / 16 {
        let mut rounded = Array::<Two>::new(4usize);
        #[unroll]
        for index in 0..4usize {
            rounded[index] = Two::cast_from(weights.index(inner * 2 + index / 2)[index % 2]);
        }
        #[unroll]
        for across in 0..comptime![layout.fragments()] {
            let rows = fragment(shared, origin, across, inner, tile, true);
            multiply(&rounded, &rows, sums, across * 2);
        }
    }
}

/// Writes a lane's share of one head, times `factor`, from the value `start` on.
#[cube]
pub fn store<O: Float>(
    sums: &Sums,
    half: usize,
    factor: f32,
    output: &mut Array<Vector<O, Const<2>>>,
    start: usize,
    #[comptime] layout: Layout,
) {
    #[unroll]
    for piece in 0..comptime![2 * layout.fragments()] {
        let column = piece * 8 + own_column();
        if column < layout.size {
            output[(start + column) / 2] =
                Vector::<O, Const<2>>::cast_from(sums.index(piece)[half] * Pair::new(factor));
        }
    }
}
