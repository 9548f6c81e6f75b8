//! The backward pass, over a whole tree. Queries and keys each have a kernel that computes the scores again, so that no
//! two blocks add to one value, and the result is the same every time.

use burn::tensor::DType;
use cubecl::prelude::*;
use half::bf16;

use super::steps::{
    Layout, Listing, Rows, add_weighted, bring, carrier, fetch, first_kept_query, is_all_seen, is_in_window, key_end,
    mask, next_tile, overlaps, own_fragments, query_place, slot, store,
};
use super::{KEPT, Plan, STEP, padded_size};
use crate::buffer::{Buffer, grid, threads};
use crate::reduce::{LOWEST, Reduction, WARP, across_lanes, lane, quick_exp, warp};
use crate::tiles::{Eight, Pair, THREADS, Words, own_column, own_row, stash, zeros};

const WARPS: usize = THREADS / WARP;

#[derive(CubeLaunch, CubeType)]
pub struct Inputs {
    queries: Array<Words>,
    keys: Array<Words>,
    values: Array<Words>,
    /// Laid out as the queries are.
    d_output: Array<Words>,
    /// For each query: the log of its total, and the mean under its weights of their gradients.
    summaries: Array<Pair>,
}

#[cube]
fn summary_index(listing: &Listing, query: usize) -> usize {
    CUBE_POS_Y as usize * listing.query_count + min(query, listing.query_count - 1)
}

/// A warp takes a query.
#[cube(launch_unchecked)]
fn attention_summaries(
    listing: &Listing,
    gradient: &Array<f32>,
    output: &Array<bf16>,
    log_totals: &Array<f32>,
    d_output: &mut Array<bf16>,
    summaries: &mut Array<f32>,
    pitch: usize,
    #[comptime] layout: Layout,
) {
    let padded = comptime![padded_size(layout.size)];
    let query = CUBE_POS_X as usize * WARPS + warp();
    if query < listing.query_count {
        let heads = CUBE_COUNT_Y as usize * layout.group;
        let slot = slot(listing, query, Rows::Queries, layout);
        let start = slot / heads * pitch + slot % heads * layout.size;
        let mut overlap = 0.0f32;
        for column in range_stepped(lane(), padded, WARP) {
            let mut rounded = bf16::cast_from(0.0f32);
            if column < layout.size {
                rounded = bf16::cast_from(gradient[slot * layout.size + column]);
                overlap += f32::cast_from(rounded) * f32::cast_from(output[start + column]);
            }
            d_output[slot * padded + column] = rounded;
        }
        let mean = across_lanes(overlap, WARP, Reduction::Sum);
        if lane() == 0 {
            summaries[2 * summary_index(listing, query)] = log_totals[slot];
            summaries[2 * summary_index(listing, query) + 1] = mean;
        }
    }
}

#[cube(launch_unchecked)]
fn attention_query_gradient(
    listing: &Listing,
    inputs: &Inputs,
    d_queries: &mut Array<Pair>,
    #[comptime] layout: Layout,
) {
    let shape = comptime![layout.tile()];
    let size = comptime![shape.size()];
    let first = first_kept_query(listing);
    let own = first + warp() * 16 + own_row();
    let first_place = query_place(listing, first, layout);
    let last_place = query_place(listing, first + KEPT - 1, layout);
    let mut shared = SharedMemory::<Eight>::new(4 * size);
    bring(&inputs.queries, listing, first, &mut shared, 0, Rows::Queries, layout);
    bring(&inputs.d_output, listing, first, &mut shared, 2 * size, Rows::Queries, layout);
    sync_cube();
    let own_queries = own_fragments(&shared, 0, layout);
    let own_d_output = own_fragments(&shared, 2 * size, layout);
    sync_cube();

    let mut places = Array::<usize>::new(2usize);
    let mut summaries = Array::<Pair>::new(2usize);
    #[unroll]
    for half in 0..2usize {
        places[half] = query_place(listing, own + half * 8, layout);
        summaries[half] = inputs.summaries[summary_index(listing, own + half * 8)];
    }
    let mut sums = zeros(comptime![2 * layout.fragments()]);
    let mut held_keys = carrier(layout);
    let mut held_values = carrier(layout);
    let end = last_place / STEP + 1;
    let mut tile = next_tile(listing, 0, 1, end, first_place);
    let mut step = 0usize;
    fetch(&inputs.keys, listing, tile * STEP, &mut held_keys, Rows::Keys, layout);
    fetch(&inputs.values, listing, tile * STEP, &mut held_values, Rows::Keys, layout);
    while tile < end {
        let start = step % 2 * 2 * size;
        stash(&held_keys, &mut shared, start, shape);
        stash(&held_values, &mut shared, start + size, shape);
        sync_cube();
        let following = next_tile(listing, tile + 1, 1, end, first_place);
        if following < end {
            fetch(&inputs.keys, listing, following * STEP, &mut held_keys, Rows::Keys, layout);
            fetch(&inputs.values, listing, following * STEP, &mut held_values, Rows::Keys, layout);
        }
        let mut scores = overlaps(&own_queries, &shared, start, layout);
        if !is_all_seen(listing, tile, first_place, last_place, layout) {
            mask(listing, tile, &places, &mut scores, LOWEST, layout);
        }
        let mut d_scores = overlaps(&own_d_output, &shared, start + size, layout);
        #[unroll]
        for piece in 0..STEP / 8 {
            let pairs = d_scores.index_mut(piece);
            #[unroll]
            for half in 0..2usize {
                let summary = summaries[half];
                let own_scores = scores.index(piece)[half];
                let mut pair = pairs[half];
                #[unroll]
                for column in 0..2usize {
                    pair[column] =
                        quick_exp(own_scores[column] * listing.scale - summary[0]) * (pair[column] - summary[1]);
                }
                pairs[half] = pair;
            }
        }
        add_weighted(&d_scores, &shared, start, &mut sums, layout);
        step += 1;
        tile = following;
    }

    #[unroll]
    for half in 0..2usize {
        if own + half * 8 < listing.query_count {
            let slot = slot(listing, own + half * 8, Rows::Queries, layout);
            store::<f32>(&sums, half, listing.scale, d_queries, slot * layout.size, layout);
        }
    }
}

/// In a whole tree every place has queries, so those that see a block's keys are one run. Here scores have a row for each key.
#[cube(launch_unchecked)]
fn attention_key_gradient(
    listing: &Listing,
    inputs: &Inputs,
    d_keys: &mut Array<Pair>,
    d_values: &mut Array<Pair>,
    #[comptime] layout: Layout,
) {
    let shape = comptime![layout.tile()];
    let size = comptime![shape.size()];
    let first = CUBE_POS_X as usize * KEPT;
    let own = first + warp() * 16 + own_row();
    // Four tiles for the steps, and then the block's keys and values, for which registers have no room.
    let mut shared = SharedMemory::<Eight>::new(8 * size);
    bring(&inputs.keys, listing, first, &mut shared, 4 * size, Rows::Keys, layout);
    bring(&inputs.values, listing, first, &mut shared, 6 * size, Rows::Keys, layout);

    let mut ends = Array::<usize>::new(2usize);
    ends[0] = key_end(listing, own) * layout.group;
    ends[1] = key_end(listing, own + 8) * layout.group;
    let mut key_sums = zeros(comptime![2 * layout.fragments()]);
    let mut value_sums = zeros(comptime![2 * layout.fragments()]);
    let mut held_queries = carrier(layout);
    let mut held_d_output = carrier(layout);
    let tile = first / STEP;
    let end = max(listing.tiles[2 * tile], listing.tiles[2 * tile + 2]) as usize * layout.group;
    let mut step = 0usize;
    fetch(&inputs.queries, listing, first * layout.group, &mut held_queries, Rows::Queries, layout);
    fetch(&inputs.d_output, listing, first * layout.group, &mut held_d_output, Rows::Queries, layout);
    for first_query in range_stepped(first * layout.group, end, STEP) {
        let start = step % 2 * 2 * size;
        stash(&held_queries, &mut shared, start, shape);
        stash(&held_d_output, &mut shared, start + size, shape);
        sync_cube();
        let mut weights = overlaps(&own_fragments(&shared, 4 * size, layout), &shared, start, layout);
        let mut d_scores = overlaps(&own_fragments(&shared, 6 * size, layout), &shared, start + size, layout);
        #[unroll]
        for piece in 0..STEP / 8 {
            let weight_pairs = weights.index_mut(piece);
            let d_pairs = d_scores.index_mut(piece);
            #[unroll]
            for column in 0..2usize {
                let query = first_query + piece * 8 + own_column() + column;
                let summary = inputs.summaries[summary_index(listing, query)];
                #[unroll]
                for half in 0..2usize {
                    let mut weight_pair = weight_pairs[half];
                    let mut d_pair = d_pairs[half];
                    let key = own + half * 8;
                    let is_near =
                        is_in_window(listing, key, min(query, listing.query_count - 1) / layout.group, layout);
                    let is_seen = key * layout.group <= query && query < ends[half] && is_near;
                    let weight = select(is_seen, quick_exp(weight_pair[column] * listing.scale - summary[0]), 0.0);
                    weight_pair[column] = weight;
                    d_pair[column] = weight * (d_pair[column] - summary[1]);
                    weight_pairs[half] = weight_pair;
                    d_pairs[half] = d_pair;
                }
            }
        }
        // Only now are there registers for the next tiles.
        if first_query + STEP < end {
            fetch(&inputs.queries, listing, first_query + STEP, &mut held_queries, Rows::Queries, layout);
            fetch(&inputs.d_output, listing, first_query + STEP, &mut held_d_output, Rows::Queries, layout);
        }
        add_weighted(&weights, &shared, start + size, &mut value_sums, layout);
        add_weighted(&d_scores, &shared, start, &mut key_sums, layout);
        step += 1;
    }

    #[unroll]
    for half in 0..2usize {
        // Only padding is seen by nothing.
        if ends[half] > 0 {
            let target = slot(listing, own + half * 8, Rows::Keys, layout) * layout.size;
            store::<f32>(&key_sums, half, listing.scale, d_keys, target, layout);
            store::<f32>(&value_sums, half, 1.0, d_values, target, layout);
        }
    }
}

impl Plan {
    /// The gradients of queries, keys and values, in f32 and with no padding.
    pub(crate) fn backward(
        &self,
        gradient: &Buffer,
        [queries, keys, values]: &[Buffer; 3],
        [output, log_totals]: &[Buffer; 2],
    ) -> [Buffer; 3] {
        assert_eq!(self.nodes, self.key_count, "only a whole tree has a backward pass");
        let client = gradient.client();
        let kv = self.heads.kv;
        let d_output = gradient.blank(queries.shape(), DType::BF16);
        let summaries = gradient.blank([kv * self.query_count(), 2], DType::F32);
        let gradients = [kv * self.heads.group, kv, kv]
            .map(|heads| gradient.blank([self.nodes, heads * self.heads.size], DType::F32));
        let inputs =
            || InputsLaunch::new(queries.array(), keys.array(), values.array(), d_output.array(), summaries.array());
        unsafe {
            attention_summaries::launch_unchecked(
                client,
                grid([self.query_count().div_ceil(WARPS), kv]),
                threads(THREADS),
                self.listing(),
                gradient.array(),
                output.array(),
                log_totals.array(),
                d_output.array(),
                summaries.array(),
                output.width(),
                self.layout(),
            );
            attention_query_gradient::launch_unchecked(
                client,
                grid([self.query_count().div_ceil(KEPT), kv]),
                threads(THREADS),
                self.listing(),
                inputs(),
                gradients[0].array(),
                self.layout(),
            );
            attention_key_gradient::launch_unchecked(
                client,
                grid([self.key_count.div_ceil(KEPT), kv]),
                threads(THREADS),
                self.listing(),
                inputs(),
                gradients[1].array(),
                gradients[2].array(),
                self.layout(),
            );
        }
        gradients
    }
}
