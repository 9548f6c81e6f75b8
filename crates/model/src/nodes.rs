//! What every layer must know of the nodes in one pass.

use std::ops::Range;

use rollbook_core::Route;

use crate::architecture::Mixer;
use crate::base::Model;
use crate::kernels::{Kernels, Matrix, padded};
use crate::scan::Scan;
use crate::tensors::matrix;
use crate::tree::PrefixTree;

/// Consecutive nodes of a tree. Each has a row, and padding follows.
pub(crate) struct Nodes<K: Kernels> {
    pub range: Range<usize>,
    pub tokens: Vec<usize>,
    pub angles: Matrix<K>,
    /// One for each window that some layer attends with.
    plans: Vec<(Option<usize>, K::Plan)>,
    /// A model with recurrent layers has one.
    pub scan: Option<Scan>,
    /// The route that each node is to take. With an empty one, or past the last, the routers choose.
    pub routes: Vec<Route>,
}

impl<K: Kernels> Nodes<K> {
    pub(crate) fn new(
        model: &Model<K>,
        tree: &PrefixTree,
        range: Range<usize>,
        scan: Option<Scan>,
        routes: Vec<Route>,
    ) -> Self {
        let Model { config, device, .. } = model;
        let positions = padded::<K>(tree.positions(range.clone()));
        let angles = config.rope.angles(&positions, config.scales.rotation);
        let mut plans = Vec::new();
        for layer in &config.layers {
            if let Mixer::Attention { window } = layer.mixer
                && plans.iter().all(|(planned, _)| *planned != window)
            {
                plans.push((window, K::plan_attention(tree, range.clone(), config.attention_heads(), window, device)));
            }
        }
        Self {
            tokens: padded::<K>(tree.tokens(range.clone())),
            angles: matrix(angles, [positions.len(), config.head_size], device),
            plans,
            scan,
            routes,
            range,
        }
    }

    pub(crate) fn plan(&self, window: Option<usize>) -> &K::Plan {
        &self.plans.iter().find(|(planned, _)| *planned == window).expect("each layer's window is planned").1
    }
}
