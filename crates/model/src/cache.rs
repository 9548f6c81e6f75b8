//! What each layer keeps of the nodes that the sampler has computed.

use std::ops::Range;

use crate::kernels::{Kernels, Matrix, padded};
use crate::tensors::{indices, zeros};

/// A layer that attends fills the first two, and a recurrent one the others.
pub(crate) struct LayerCache<K: Kernels> {
    pub keys: NodeTable<K>,
    pub values: NodeTable<K>,
    pub states: K::States,
    /// For queries, keys and values, as a [`crate::scan::Scan`] lays them out.
    pub tails: [Option<Matrix<K>>; 3],
}

impl<K: Kernels> Default for LayerCache<K> {
    fn default() -> Self {
        Self {
            keys: NodeTable::new(),
            values: NodeTable::new(),
            states: K::States::default(),
            tails: Default::default(),
        }
    }
}

/// One row per computed node, followed by spare rows.
pub(crate) struct NodeTable<K: Kernels> {
    rows: Option<Matrix<K>>,
    nodes: usize,
}

impl<K: Kernels> NodeTable<K> {
    pub(crate) fn new() -> Self {
        Self { rows: None, nodes: 0 }
    }

    /// Writes the rows of `nodes` unless it has them, and returns the whole table. Drop that before the next call, or it is copied.
    pub(crate) fn extend(&mut self, nodes: Range<usize>, rows: Matrix<K>) -> Matrix<K> {
        let [count, width] = rows.dims();
        let start = nodes.start;
        let table = match self.rows.take() {
            Some(table) if start < self.nodes => table,
            None => rows,
            Some(table) if start + count <= table.dims()[0] => K::write_rows(table, start, rows),
            Some(table) => {
                // Growing by half keeps the copying linear in the number of nodes.
                let larger = zeros([K::bucket(start + count + start / 2), width], rows.dtype(), &rows.device());
                K::write_rows(K::write_rows(larger, 0, table), start, rows)
            }
        };
        self.nodes = self.nodes.max(nodes.end);
        self.rows.insert(table).clone()
    }

    /// Keeps only these nodes, which it has, and numbers them anew.
    pub(crate) fn keep(&mut self, kept: &[usize]) {
        let table = self.rows.take().filter(|_| !kept.is_empty());
        self.rows = table.map(|table| {
            let places = indices(&padded::<K>(kept.iter().copied()), &table.device());
            table.select(0, places)
        });
        self.nodes = self.nodes.min(kept.len());
    }

    pub(crate) fn rows(&self) -> Option<Matrix<K>> {
        self.rows.clone()
    }
}
