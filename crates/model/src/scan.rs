//! Plans how recurrent layers go through some nodes of a tree, so that each node starts from what its own parent left.
//!
//! What a node leaves is a *snapshot*: the rule's state, and the last inputs of the convolution, which are its *tail*.
//! A snapshot is as large as hundreds of tokens' keys and values, so one is saved only where it is needed.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use rollbook_kernels::internal::Stretch;

use crate::kernels::Kernels;
use crate::tree::PrefixTree;

/// The nodes whose snapshots are saved, and the slot of each. All recurrent layers use the same slots.
#[derive(Default)]
pub(crate) struct Snapshots {
    slots: HashMap<usize, usize>,
    free_slots: Vec<usize>,
    /// These stay after a child has been computed.
    pub pinned: HashSet<usize>,
}

impl Snapshots {
    pub(crate) fn count(&self) -> usize {
        self.slots.len()
    }

    /// Counts the free ones too.
    fn slot_count(&self) -> usize {
        self.slots.len() + self.free_slots.len()
    }

    pub(crate) fn has(&self, node: usize) -> bool {
        self.slots.contains_key(&node)
    }

    fn save(&mut self, node: usize) -> usize {
        let slot = self.free_slots.pop().unwrap_or(self.slot_count());
        self.slots.insert(node, slot);
        slot
    }

    /// Follows [`PrefixTree::keep`].
    pub(crate) fn keep(&mut self, kept: &[usize]) {
        for (node, slot) in std::mem::take(&mut self.slots) {
            match kept.binary_search(&node) {
                Ok(node) => _ = self.slots.insert(node, slot),
                Err(_) => self.free_slots.push(slot),
            }
        }
        self.free_slots.sort_unstable();
        self.pinned = renumbered(&self.pinned, kept);
    }

    pub(crate) fn drop_unless_pinned(&mut self, node: usize) {
        if !self.pinned.contains(&node) {
            self.free_slots.extend(self.slots.remove(&node));
        }
    }
}

/// Gives the places of those `nodes` that are among `kept`.
pub(crate) fn renumbered(nodes: &HashSet<usize>, kept: &[usize]) -> HashSet<usize> {
    nodes.iter().filter_map(|node| kept.binary_search(node).ok()).collect()
}

/// The plan of one pass.
///
/// A convolution reads from a row of zeros, then the tail of each slot, and then the pass's own rows.
pub(crate) struct Scan {
    pub stretches: Vec<Stretch>,
    /// For each lag from 1, and each row: where the input of that ancestor is.
    pub taps: Vec<Vec<usize>>,
    /// Where the row of zeros and the tails are after the pass.
    pub tails: Vec<usize>,
}

impl Scan {
    /// Saves and pins a snapshot wherever `nodes` fork, and saves one at each of `wanted`. Their parents must be among
    /// them or have snapshots, and they must have none. The convolution reads `lags` ancestors.
    pub(crate) fn new<K: Kernels>(
        tree: &PrefixTree,
        nodes: Range<usize>,
        lags: usize,
        snapshots: &mut Snapshots,
        wanted: &HashSet<usize>,
    ) -> Self {
        let is_own = |node: &usize| nodes.contains(node);
        let forks =
            nodes.clone().filter_map(|node| tree.parent(node).filter(|parent| parent + 1 != node)).filter(is_own);
        let forks = HashSet::<usize>::from_iter(forks);
        let first_own_row = 1 + lags * snapshots.slot_count();

        let mut stretches: Vec<Stretch> = Vec::new();
        for (row, node) in nodes.clone().enumerate() {
            let parent = tree.parent(node);
            let to = (forks.contains(&node) || wanted.contains(&node)).then(|| snapshots.save(node));
            match stretches.last_mut() {
                Some(last) if last.to.is_none() && parent == Some(node - 1) => {
                    last.rows.end += 1;
                    last.to = to;
                }
                _ => stretches.push(Stretch {
                    rows: row..row + 1,
                    from: parent.map(|parent| snapshots.slots[&parent]),
                    to,
                }),
            }
        }
        snapshots.pinned.extend(forks);

        let source = |mut node: usize, mut lag: usize| loop {
            if !is_own(&node) {
                return 1 + lags * snapshots.slots[&node] + lag;
            } else if lag == 0 {
                return first_own_row + node - nodes.start;
            }
            let Some(parent) = tree.parent(node) else { return 0 };
            node = parent;
            lag -= 1;
        };
        let taps = (1..=lags).map(|lag| {
            nodes
                .clone()
                .map(|node| source(node, lag))
                .chain(std::iter::repeat(0))
                .take(K::bucket(nodes.len()))
                .collect()
        });
        let mut tails = Vec::from_iter(0..first_own_row);
        tails.resize(1 + lags * snapshots.slot_count(), 0);
        for stretch in &stretches {
            let Some(slot) = stretch.to else { continue };
            (0..lags).for_each(|lag| tails[1 + lags * slot + lag] = source(nodes.start + stretch.rows.end - 1, lag));
        }
        Self { taps: taps.collect(), tails, stretches }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_branch_starts_from_its_fork_and_reads_its_own_ancestors() {
        let mut tree = PrefixTree::default();
        for tokens in [&[1, 2, 3][..], &[1, 2, 4, 5], &[6]] {
            tree.insert(tokens);
        }
        let scan = Scan::new::<crate::Native>(&tree, 0..6, 2, &mut Snapshots::default(), &HashSet::new());
        let stretches = scan.stretches.iter().map(|stretch| (stretch.rows.clone(), stretch.from, stretch.to));
        let expected = [(0..2, None, Some(0)), (2..3, Some(0), None), (3..5, Some(0), None), (5..6, None, None)];
        assert_eq!(Vec::from_iter(stretches), expected);
        // Node n is at n + 1, after the zeros.
        assert_eq!(scan.taps, [[0, 1, 2, 2, 4, 0], [0, 0, 1, 1, 2, 0]]);
        assert_eq!(scan.tails, [0, 2, 1]);
    }
}
