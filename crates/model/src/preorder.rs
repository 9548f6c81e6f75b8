//! Lists a tree so that one number for each key says which queries see it.

use std::ops::Range;

use crate::tree::PrefixTree;

/// Some nodes and their ancestors, each followed by its descendants.
///
/// A query sees a key exactly when its place is from the key's own up to the key's `end`, and if there is a window,
/// it is less than that much deeper.
pub struct Preorder {
    /// Indexed by place.
    pub keys: Vec<Key>,
    /// The places of the nodes that were asked for, in rising order.
    pub queries: Vec<usize>,
}

/// A node in a [`Preorder`].
#[derive(Clone, Copy, Default)]
pub struct Key {
    /// Its number in the tree.
    pub node: usize,
    /// The place after its last descendant, or with a window, after the last query that sees it.
    pub end: usize,
    /// Its position in its sequences.
    pub depth: usize,
}

impl Preorder {
    /// Its time grows with the tree, and not with the pairs that see each other.
    pub fn of(tree: &PrefixTree, queries: Range<usize>, window: Option<usize>) -> Self {
        // A parent's number is below its children's, so one sweep each way does.
        let mut sizes = vec![0; queries.end];
        for node in (0..queries.end).rev() {
            sizes[node] += usize::from(sizes[node] > 0 || queries.contains(&node));
            if let Some(parent) = tree.parent(node) {
                sizes[parent] += sizes[node];
            }
        }
        let mut keys = vec![Key::default(); sizes.iter().filter(|&&size| size > 0).count()];
        let mut next_root = 0;
        let mut next_child = vec![0; queries.end];
        for (node, &size) in sizes.iter().enumerate().filter(|(_, size)| **size > 0) {
            let next = tree.parent(node).map_or(&mut next_root, |parent| &mut next_child[parent]);
            let place = *next;
            *next += size;
            keys[place] = Key { node, end: place + size, depth: tree.depth(node) };
            next_child[node] = place + 1;
        }
        let queries = Vec::from_iter((0..keys.len()).filter(|&place| queries.contains(&keys[place].node)));
        if let Some(window) = window {
            end_with_windows(&mut keys, &queries, window);
        }
        Self { keys, queries }
    }
}

/// Lets the kernels skip the keys that have left every window.
fn end_with_windows(keys: &mut [Key], queries: &[usize], window: usize) {
    let mut lineage = Vec::new();
    for place in 0..keys.len() {
        keys[place].end = 0;
        lineage.truncate(keys[place].depth);
        lineage.push(place);
        if queries.binary_search(&place).is_ok() {
            lineage.iter().rev().take(window).for_each(|&seen| keys[seen].end = place + 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rollbook_core::Rng;

    #[test]
    fn every_query_sees_exactly_its_lineage_and_no_key_is_unseen() {
        for seed in 0..20 {
            let mut tree = PrefixTree::default();
            let mut rng = Rng::new(seed, "tree");
            for _ in 0..12 {
                tree.insert(&Vec::from_iter((0..1 + rng.below(40)).map(|_| u32::from(rng.below(6) == 0))));
            }
            let first = rng.below(tree.size());
            let last = first + rng.below(tree.size() - first);
            let Preorder { keys, queries } = Preorder::of(&tree, first..last + 1, None);
            assert_eq!(queries.len(), last + 1 - first);
            for &query in &queries {
                let seen = keys[..=query].iter().rev().filter(|key| query < key.end).map(|key| key.node);
                assert!(seen.eq(std::iter::successors(Some(keys[query].node), |&node| tree.parent(node))));
            }
            assert!((0..keys.len()).all(|place| queries.iter().any(|query| (place..keys[place].end).contains(query))));

            let Preorder { keys, queries } = Preorder::of(&tree, first..last + 1, Some(5));
            for &query in &queries {
                let seen =
                    keys[..=query].iter().rev().filter(|key| query < key.end && keys[query].depth < key.depth + 5);
                assert!(seen.map(|key| key.node).eq(tree.lineage(keys[query].node).take(5)));
            }
        }
    }
}
