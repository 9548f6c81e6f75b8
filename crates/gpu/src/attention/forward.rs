//! The forward pass, with a running softmax. Where queries are few, as in decoding, the keys are split among blocks.

use burn::tensor::DType;
use cubecl::prelude::*;
use half::bf16;

use super::steps::{
    Layout, Listing, Rows, add_weighted, bring, carrier, fetch, first_kept_query, is_all_seen, mask, next_tile,
    overlaps, own_fragments, query_place, slot, store,
};
use super::{KEPT, Plan, STEP};
use crate::buffer::{Buffer, grid, threads};
use crate::reduce::{LOWEST, Reduction, across_lanes, quick_exp, thread, warp};
use crate::tiles::{ENOUGH_BLOCKS, Eight, Pair, Sums, THREADS, Words, own_column, own_row, stash, zeros};

/// A part of the keys has at least this many.
const MIN_SPLIT: usize = 256;
/// Above a masked score, so that a query which has seen nothing yet gives those no weight.
const NOTHING_SEEN: f32 = LOWEST / 1e6;

/// Turns scores into weights under each row's largest so far, and brings what was summed before under that too.
#[cube]
fn weigh(
    scores: &mut Sums,
    scale: f32,
    largest: &mut Array<f32>,
    totals: &mut Array<f32>,
    sums: &mut Sums,
    #[comptime] layout: Layout,
) {
    #[unroll]
    for half in 0..2usize {
        let mut own = largest[half];
        #[unroll]
        for piece in 0..STEP / 8 {
            let pair = scores.index(piece)[half];
            own = max(own, max(pair[0], pair[1]) * scale);
        }
        let top = across_lanes(own, 4usize, Reduction::Max);
        if top > largest[half] {
            let decay = quick_exp(largest[half] - top);
            largest[half] = top;
            totals[half] *= decay;
            #[unroll]
            for piece in 0..comptime![2 * layout.fragments()] {
                let pairs = sums.index_mut(piece);
                pairs[half] *= Pair::new(decay);
            }
        }
        #[unroll]
        for piece in 0..STEP / 8 {
            let pairs = scores.index_mut(piece);
            let mut pair = pairs[half];
            pair[0] = quick_exp(pair[0] * scale - top);
            pair[1] = quick_exp(pair[1] * scale - top);
            totals[half] += pair[0] + pair[1];
            pairs[half] = pair;
        }
    }
}

/// Each part of the keys writes matrices of its own.
#[cube(launch_unchecked)]
fn attention_forward<O: Float>(
    listing: &Listing,
    queries: &Array<Words>,
    keys: &Array<Words>,
    values: &Array<Words>,
    output: &mut Array<Vector<O, Const<2>>>,
    log_totals: &mut Array<f32>,
    pitch: usize,
    #[comptime] layout: Layout,
) {
    let shape = comptime![layout.tile()];
    let size = comptime![shape.size()];
    let first = first_kept_query(listing);
    let own = first + warp() * 16 + own_row();
    let first_place = query_place(listing, first, layout);
    let last_place = query_place(listing, first + KEPT - 1, layout);
    let mut shared = SharedMemory::<Eight>::new(4 * size);
    bring(queries, listing, first, &mut shared, 2 * size, Rows::Queries, layout);
    sync_cube();
    let own_queries = own_fragments(&shared, 2 * size, layout);

    let mut places = Array::<usize>::new(2usize);
    let mut largest = Array::<f32>::new(2usize);
    let mut totals = Array::<f32>::new(2usize);
    #[unroll]
    for half in 0..2usize {
        places[half] = query_place(listing, own + half * 8, layout);
        largest[half] = NOTHING_SEEN;
        totals[half] = 0.0;
    }
    let mut sums = zeros(comptime![2 * layout.fragments()]);
    let mut held_keys = carrier(layout);
    let mut held_values = carrier(layout);
    let part = CUBE_POS_Z as usize;
    let parts = CUBE_COUNT_Z as usize;
    let end = last_place / STEP + 1;
    let mut tile = next_tile(listing, part, parts, end, first_place);
    let mut step = 0usize;
    fetch(keys, listing, min(tile, end - 1) * STEP, &mut held_keys, Rows::Keys, layout);
    fetch(values, listing, min(tile, end - 1) * STEP, &mut held_values, Rows::Keys, layout);
    while tile < end {
        let start = step % 2 * 2 * size;
        stash(&held_keys, &mut shared, start, shape);
        stash(&held_values, &mut shared, start + size, shape);
        sync_cube();
        let following = next_tile(listing, tile + parts, parts, end, first_place);
        if following < end {
            fetch(keys, listing, following * STEP, &mut held_keys, Rows::Keys, layout);
            fetch(values, listing, following * STEP, &mut held_values, Rows::Keys, layout);
        }
        let mut scores = overlaps(&own_queries, &shared, start, layout);
        if !is_all_seen(listing, tile, first_place, last_place, layout) {
            mask(listing, tile, &places, &mut scores, LOWEST, layout);
        }
        weigh(&mut scores, listing.scale, &mut largest, &mut totals, &mut sums, layout);
        add_weighted(&scores, &shared, start + size, &mut sums, layout);
        step += 1;
        tile = following;
    }

    let heads = CUBE_COUNT_Y as usize * layout.group;
    #[unroll]
    for half in 0..2usize {
        // A part may hold none of a query's keys.
        let total = max(across_lanes(totals[half], 4usize, Reduction::Sum), 1e-30);
        if own + half * 8 < listing.query_count {
            let earlier_parts = part * listing.query_count * CUBE_COUNT_Y as usize;
            let slot = earlier_parts + slot(listing, own + half * 8, Rows::Queries, layout);
            store::<O>(&sums, half, 1.0 / total, output, slot / heads * pitch + slot % heads * layout.size, layout);
            if own_column() == 0 {
                log_totals[slot] = largest[half] + f32::ln(total);
            }
        }
    }
}

/// A block takes a slot, and a thread one of its values.
#[cube(launch_unchecked)]
fn attention_merge(
    outputs_of_parts: &Array<f32>,
    totals_of_parts: &Array<f32>,
    output: &mut Array<bf16>,
    log_totals: &mut Array<f32>,
    parts: usize,
    heads: usize,
    pitch: usize,
) {
    let slot = CUBE_POS_X as usize;
    let slots = CUBE_COUNT_X as usize;
    let size = CUBE_DIM_X as usize;
    let mut largest = totals_of_parts[slot];
    for part in 1..parts {
        largest = max(largest, totals_of_parts[part * slots + slot]);
    }
    let mut total = 0.0f32;
    let mut sum = 0.0f32;
    for part in 0..parts {
        let weight = quick_exp(totals_of_parts[part * slots + slot] - largest);
        total += weight;
        sum += weight * outputs_of_parts[(part * slots + slot) * size + thread()];
    }
    output[slot / heads * pitch + slot % heads * size + thread()] = bf16::cast_from(sum / total);
    if thread() == 0 {
        log_totals[slot] = largest + f32::ln(total);
    }
}

impl Plan {
    /// The output in bf16, and the log of each query's sum of exponentials.
    pub(crate) fn forward(&self, [queries, keys, values]: &[Buffer; 3]) -> [Buffer; 2] {
        let heads = self.heads.kv * self.heads.group;
        let query_tiles = self.query_count().div_ceil(KEPT);
        let parts = (ENOUGH_BLOCKS / (query_tiles * self.heads.kv)).min(self.key_count / MIN_SPLIT).max(1);
        let results = |parts: usize| {
            let format = if parts == 1 { DType::BF16 } else { DType::F32 };
            let rows = parts * self.nodes;
            [queries.blank([rows, heads * self.heads.size], format), queries.blank([rows, heads], DType::F32)]
        };
        let written = results(parts);
        let launch = match parts {
            1 => attention_forward::launch_unchecked::<bf16, _>,
            _ => attention_forward::launch_unchecked::<f32, _>,
        };
        unsafe {
            launch(
                queries.client(),
                grid([query_tiles, self.heads.kv, parts]),
                threads(THREADS),
                self.listing(),
                queries.array(),
                keys.array(),
                values.array(),
                written[0].array(),
                written[1].array(),
                written[0].width(),
                self.layout(),
            );
        }
        if parts == 1 {
            return written;
        }
        let merged = results(1);
        unsafe {
            attention_merge::launch_unchecked(
                queries.client(),
                grid([self.nodes * heads]),
                threads(self.heads.size),
                written[0].array(),
                written[1].array(),
                merged[0].array(),
                merged[1].array(),
                parts,
                heads,
                merged[0].width(),
            );
        }
        merged
    }
}
