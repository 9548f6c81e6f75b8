//! Per-node tables that grow with the sampler's tree.

use crate::kernels::{Kernels, Matrix};
use crate::tensors::zeros;

/// One row per computed node, followed by spare rows.
pub(crate) struct NodeTable<K: Kernels>(Option<Matrix<K>>);

impl<K: Kernels> NodeTable<K> {
    pub(crate) fn new() -> Self {
        Self(None)
    }

    /// Writes the rows from `start` on, and returns the whole table. Drop that before the next call, or it is copied.
    pub(crate) fn write(&mut self, start: usize, rows: Matrix<K>) -> Matrix<K> {
        let [count, width] = rows.dims();
        let table = match self.0.take() {
            None => rows,
            Some(table) if start + count <= table.dims()[0] => K::write_rows(table, start, rows),
            Some(table) => {
                // Growing by half keeps the copying linear in the number of nodes.
                let larger = zeros([K::bucket(start + count + start / 2), width], rows.dtype(), &rows.device());
                K::write_rows(K::write_rows(larger, 0, table), start, rows)
            }
        };
        self.0.insert(table).clone()
    }

    pub(crate) fn rows(&self) -> Option<Matrix<K>> {
        self.0.clone()
    }
}
