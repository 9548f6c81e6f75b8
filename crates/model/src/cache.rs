//! Per-node tables that grow with the sampler's tree.

use burn::prelude::*;

use crate::backend::Kernels;

/// One row per computed node, followed by spare rows.
pub(crate) struct NodeTable<B: Backend> {
    rows: Option<Tensor<B, 2>>,
    used: usize,
}

impl<B: Kernels> NodeTable<B> {
    pub(crate) fn new() -> Self {
        Self { rows: None, used: 0 }
    }

    /// Appends `new`, and returns the whole table. Drop that before the next call, or it is copied.
    pub(crate) fn append(&mut self, new: Tensor<B, 2>) -> Tensor<B, 2> {
        let [count, width] = new.dims();
        let table = match self.rows.take() {
            None => new,
            Some(mut table) => {
                if table.dims()[0] < self.used + count {
                    // Growing by half keeps the copying linear in the number of nodes.
                    let spare = Tensor::zeros([count + self.used / 2, width], &table.device());
                    table = Tensor::cat(vec![table, spare], 0);
                }
                B::write_rows(table, self.used, new)
            }
        };
        self.used += count;
        self.rows.insert(table).clone()
    }

    pub(crate) fn rows(&self) -> Option<Tensor<B, 2>> {
        self.rows.clone()
    }
}
