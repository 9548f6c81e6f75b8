//! A tree of tokens in which sequences share the nodes of their common prefix.

use std::collections::HashMap;
use std::ops::Range;

use rollbook_kernels::Block;

/// Very small blocks cost more in overhead than they save, so this many query-key pairs are never waste.
const FREE_PAIRS: f64 = 512.0;

/// How to cut a tree into the runs of nodes that attend together.
#[derive(Clone, Copy)]
pub struct Blocking {
    pub max_queries: usize,
    /// A block may score this many times the query-key pairs that its queries can see.
    pub max_waste: f64,
    /// It takes in no further branch if it would then score more pairs than this.
    pub max_pairs: usize,
}

/// Nodes are numbered in the order of insertion, so a parent always precedes its children.
#[derive(Debug, Default)]
pub struct PrefixTree {
    nodes: Vec<Node>,
    /// By parent, token and variant.
    children: HashMap<(Option<usize>, u32, u32), usize>,
}

#[derive(Debug)]
struct Node {
    token: u32,
    parent: Option<usize>,
    depth: usize,
    child_count: usize,
}

impl PrefixTree {
    /// The number of nodes, which is the number of tokens to compute.
    pub fn size(&self) -> usize {
        self.nodes.len()
    }

    /// Adds a sequence, and returns the node of each of its tokens.
    pub fn insert(&mut self, tokens: &[u32]) -> Vec<usize> {
        let mut parent = None;
        tokens.iter().map(|&token| *parent.insert(self.child(parent, token))).collect()
    }

    /// How many nodes [`Self::insert`] would add.
    #[doc(hidden)]
    pub fn missing(&self, tokens: &[u32]) -> usize {
        tokens.len() - self.matching(tokens).count()
    }

    /// The nodes of the longest start of `tokens` that it has.
    pub(crate) fn matching(&self, tokens: &[u32]) -> impl Iterator<Item = usize> {
        let mut parent = None;
        tokens.iter().map_while(move |&token| Some(*parent.insert(*self.children.get(&(parent, token, 0))?)))
    }

    /// Keeps sequences that are inserted later from finding `node`, and so its descendants.
    pub(crate) fn retire(&mut self, node: usize) {
        let Node { token, parent, .. } = self.nodes[node];
        self.children.remove(&(parent, token, 0));
    }

    /// Gives `tips` and their ancestors, in rising order.
    pub(crate) fn lineages(&self, tips: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut is_found = vec![false; self.size()];
        for tip in tips {
            self.lineage(tip).find(|&node| std::mem::replace(&mut is_found[node], true));
        }
        (0..self.size()).filter(|&node| is_found[node]).collect()
    }

    /// Keeps only some [`Self::lineages`], each node of which is then numbered by its place among them.
    pub(crate) fn keep(&mut self, kept: &[usize]) {
        let renumbered = |node: usize| kept.binary_search(&node).ok();
        let children = std::mem::take(&mut self.children).into_iter().filter_map(|((parent, token, variant), node)| {
            Some(((parent.and_then(renumbered), token, variant), renumbered(node)?))
        });
        self.children = children.collect();
        let old = std::mem::take(&mut self.nodes);
        for &node in kept {
            let parent = old[node].parent.and_then(renumbered);
            parent.inspect(|&parent| self.nodes[parent].child_count += 1);
            self.nodes.push(Node { parent, child_count: 0, ..old[node] });
        }
    }

    pub(crate) fn token(&self, node: usize) -> u32 {
        self.nodes[node].token
    }

    pub(crate) fn is_fork(&self, node: usize) -> bool {
        self.nodes[node].child_count > 1
    }

    /// The node for `token` after `parent`, which is added if it is new.
    pub(crate) fn child(&mut self, parent: Option<usize>, token: u32) -> usize {
        self.variant_of_child(parent, token, 0)
    }

    /// The same, where one token can have several nodes, since it is not computed alike in all sequences.
    pub(crate) fn variant_of_child(&mut self, parent: Option<usize>, token: u32, variant: u32) -> usize {
        *self.children.entry((parent, token, variant)).or_insert_with(|| {
            let depth = parent.map_or(0, |parent| self.nodes[parent].depth + 1);
            parent.inspect(|&parent| self.nodes[parent].child_count += 1);
            self.nodes.push(Node { token, parent, depth, child_count: 0 });
            self.nodes.len() - 1
        })
    }

    pub(crate) fn tokens(&self, nodes: Range<usize>) -> impl Iterator<Item = usize> {
        self.nodes[nodes].iter().map(|node| node.token as usize)
    }

    pub(crate) fn parent(&self, node: usize) -> Option<usize> {
        self.nodes[node].parent
    }

    pub(crate) fn depth(&self, node: usize) -> usize {
        self.nodes[node].depth
    }

    /// A node's position is its depth.
    pub(crate) fn positions(&self, nodes: Range<usize>) -> Vec<usize> {
        self.nodes[nodes].iter().map(|node| node.depth).collect()
    }

    /// `node` and its ancestors, nearest first, and so in falling order.
    pub(crate) fn lineage(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(node), |&node| self.nodes[node].parent)
    }

    /// Cuts `nodes` into blocks whose queries have most of their ancestors in common. Attention then
    /// costs about what the visible pairs cost, where one mask over the tree would be quadratic in it.
    /// With a `window`, a query sees only that many of its lineage.
    pub(crate) fn blocks(
        &self,
        nodes: Range<usize>,
        window: Option<usize>,
        Blocking { max_queries, max_waste, max_pairs }: Blocking,
    ) -> Vec<Block> {
        let mut blocks = Vec::new();
        let mut is_key = vec![false; nodes.end];
        let mut start = nodes.start;
        while start < nodes.end {
            let mut keys = Vec::new();
            let mut end = start;
            let mut visible_pairs = 0;
            while end < nodes.end.min(start + max_queries) {
                let new: Vec<_> = match window {
                    Some(window) => self.lineage(end).take(window).filter(|&node| !is_key[node]).collect(),
                    None => self.lineage(end).take_while(|&node| !is_key[node]).collect(),
                };
                visible_pairs += window.unwrap_or(usize::MAX).min(self.nodes[end].depth + 1);
                let scored_pairs = (keys.len() + new.len()) * (end + 1 - start);
                let is_too_large = end > start && new.len() > 1 && scored_pairs > max_pairs;
                if is_too_large || scored_pairs as f64 > max_waste * visible_pairs as f64 + FREE_PAIRS {
                    break;
                }
                new.iter().for_each(|&node| is_key[node] = true);
                keys.extend(new.into_iter().rev());
                end += 1;
            }
            keys.iter().for_each(|&node| is_key[node] = false);
            blocks.push(self.block(start..end, nodes.start, window, keys));
            start = end;
        }
        blocks
    }

    /// Its queries are counted from `first_planned`.
    fn block(&self, queries: Range<usize>, first_planned: usize, window: Option<usize>, mut keys: Vec<usize>) -> Block {
        keys.sort_unstable();
        // The queries' common ancestors precede every other key, since those descend from them.
        let common = queries.clone().map(Some).reduce(|a, b| self.common_ancestor(a, b)).flatten();
        let shared = common.filter(|_| window.is_none()).map_or(0, |node| self.nodes[node].depth + 1);
        let rest = &keys[shared..];
        let visible = queries
            .clone()
            .map(|query| {
                let mut row = vec![false; rest.len()];
                let seen = self.lineage(query).take(window.unwrap_or(usize::MAX));
                seen.map_while(|node| rest.binary_search(&node).ok()).for_each(|key| row[key] = true);
                row
            })
            .collect();
        let keys = keys.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len()).collect();
        Block { queries: queries.start - first_planned..queries.end - first_planned, keys, shared, visible }
    }

    fn common_ancestor(&self, a: Option<usize>, b: Option<usize>) -> Option<usize> {
        let mut a = a?;
        let mut b = b?;
        while a != b {
            (a, b) = (a.min(b), self.nodes[a.max(b)].parent?);
        }
        Some(a)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rollbook_core::Rng;

    const BLOCKING: Blocking = Blocking { max_queries: 128, max_waste: 1.3, max_pairs: usize::MAX };

    fn keys(block: &Block) -> Vec<usize> {
        block.keys.iter().cloned().flatten().collect()
    }

    #[test]
    fn equal_prefixes_share_nodes_and_equal_suffixes_do_not() {
        let mut tree = PrefixTree::default();
        assert_eq!(tree.insert(&[5, 6, 7]), [0, 1, 2]);
        assert_eq!(tree.insert(&[5, 8, 7]), [0, 3, 4]);
        assert_eq!(tree.insert(&[5, 6]), [0, 1]);
        assert_eq!(tree.missing(&[5, 8, 9, 7]), 2);
        assert_eq!(tree.positions(0..5), [0, 1, 2, 1, 2]);
    }

    #[test]
    fn every_query_sees_exactly_its_lineage_or_its_window_of_that() {
        for seed in 0..20 {
            let window = [None, Some(1), None, Some(17)][seed as usize % 4];
            let mut rng = Rng::new(seed, "tree");
            let mut tree = PrefixTree::default();
            for _ in 0..12 {
                let tokens: Vec<u32> = (0..1 + rng.below(150)).map(|_| u32::from(rng.below(12) == 0)).collect();
                tree.insert(&tokens);
            }
            let first = rng.below(tree.size());
            let mut query = first;
            for block in tree.blocks(first..tree.size(), window, BLOCKING) {
                assert_eq!(block.queries.start + first, query);
                for row in &block.visible {
                    let keys = keys(&block).into_iter().enumerate().rev();
                    let seen = keys.filter(|(index, _)| *index < block.shared || row[index - block.shared]);
                    assert!(seen.map(|(_, key)| key).eq(tree.lineage(query).take(window.unwrap_or(usize::MAX))));
                    query += 1;
                }
            }
            assert_eq!(query, tree.size());
        }
    }

    #[test]
    fn turns_added_to_many_long_episodes_do_not_make_one_huge_block() {
        let mut tree = PrefixTree::default();
        for length in [500, 510] {
            (0..8).for_each(|episode| drop(tree.insert(&vec![episode; length])));
        }
        let blocks =
            tree.blocks(4000..4080, None, Blocking { max_waste: f64::INFINITY, max_pairs: 25_000, ..BLOCKING });
        assert_eq!(
            Vec::from_iter(blocks.iter().map(|block| (block.queries.len(), keys(block).len()))),
            [(20, 1020); 4]
        );
    }

    #[test]
    fn attention_work_grows_with_the_branches_not_with_their_square() {
        let pairs = |branches: u32| {
            let mut tree = PrefixTree::default();
            for branch in 0..branches {
                tree.insert(&[vec![0; 50], vec![branch + 1; 30]].concat());
            }
            tree.blocks(0..tree.size(), None, BLOCKING)
                .iter()
                .map(|block| block.queries.len() * keys(block).len())
                .sum::<usize>()
        };
        assert!(pairs(200) < 11 * pairs(20));
    }
}
