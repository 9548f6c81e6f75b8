//! Attention over a prefix tree on the tensor cores, with no scores in memory.
//!
//! Keys are taken in [preorder](Preorder), so one number says which queries see each, and whole tiles are skipped.
//! Rows are gathered through that list, so the sampler's cache is read where it lies, and a shared prompt is read once
//! for many sequences.
//!
//! With a window, a key's number ends where it leaves the last window, and each pair's depths are compared too.
//!
//! A *query* here is one query head of one node. Those of one key-value head are numbered by node in preorder, and then
//! by head. A *slot* is a head's index in a matrix that has several in each row.

mod backward;
mod forward;
mod steps;

use std::ops::Range;

use burn_cuda::CudaDevice;
use cubecl::cuda::CudaRuntime;
use rollbook_kernels::Heads;
use rollbook_model::PrefixTree;
use rollbook_model::internal::{Key, Preorder};

use crate::buffer::Buffer;
use steps::{Layout, ListingLaunch};

/// The queries or keys that a block keeps for its whole life: 16 for each warp.
const KEPT: usize = 64;
/// Those of the other side that pass by in each step.
const STEP: usize = 32;

/// A head's size in the rows of queries, keys and values.
pub(crate) fn padded_size(size: usize) -> usize {
    size.next_multiple_of(16)
}

/// Which keys each query attends to. Its size grows with the keys, and not with the pairs.
pub struct Plan {
    heads: Heads,
    nodes: usize,
    key_count: usize,
    window: Option<usize>,
    /// These are those of [`steps::Listing`].
    keys: Buffer,
    queries: Buffer,
    tiles: Buffer,
    depths: Option<Buffer>,
}

impl Plan {
    pub(crate) fn new(
        tree: &PrefixTree,
        nodes: Range<usize>,
        heads: Heads,
        window: Option<usize>,
        device: &CudaDevice,
    ) -> Self {
        let Preorder { mut keys, queries } = Preorder::of(tree, nodes.clone(), window);
        let key_count = keys.len();
        // Nothing sees a padding key. It names a real row, so that no garbage is multiplied by its weight of 0.
        keys.resize(key_count.next_multiple_of(KEPT), Key { end: 0, ..keys[0] });
        let tiles = keys.chunks(STEP).flat_map(|tile| {
            tile.iter().fold([0, usize::MAX], |[latest, earliest], key| [latest.max(key.end), earliest.min(key.end)])
        });
        Self {
            heads,
            nodes: nodes.len(),
            key_count,
            window,
            depths: window.map(|_| Buffer::table(keys.iter().map(|key| key.depth), device)),
            tiles: Buffer::table(tiles, device),
            queries: Buffer::table(queries.iter().flat_map(|&place| [keys[place].node - nodes.start, place]), device),
            keys: Buffer::table(keys.iter().flat_map(|key| [key.node, key.end]), device),
        }
    }

    /// Counts the queries of each key-value head.
    fn query_count(&self) -> usize {
        self.nodes * self.heads.group
    }

    fn listing(&self) -> ListingLaunch<CudaRuntime> {
        let scale = (self.heads.size as f32).sqrt().recip();
        let depths = self.depths.as_ref().unwrap_or(&self.keys).array();
        let window = self.window.unwrap_or(0);
        ListingLaunch::new(
            self.keys.array(),
            self.queries.array(),
            self.tiles.array(),
            depths,
            window,
            self.query_count(),
            scale,
        )
    }

    fn layout(&self) -> Layout {
        Layout { size: self.heads.size, group: self.heads.group, has_window: self.window.is_some() }
    }
}
