//! The sampler's tree, and what has been computed of it.
//!
//! Attention can go on from any computed node. A recurrent layer can go on only from a [snapshot](crate::scan). Those are
//! kept at the tips, at forks and where a turn began or ended. A branch that starts anywhere else has the nodes since the
//! last snapshot computed again, so which ones are kept changes only the work.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::Result;
use rollbook_core::Route;

use crate::cache::{LayerCache, NodeTable};
use crate::kernels::{Kernels, Matrix};
use crate::nodes::Nodes;
use crate::policy::Policy;
use crate::scan::{Scan, Snapshots, renumbered};
use crate::transformer::Pass;
use crate::tree::PrefixTree;

pub(crate) struct Computed<K: Kernels> {
    pub tree: PrefixTree,
    layers: Vec<LayerCache<K>>,
    hidden: NodeTable<K>,
    /// Each computed node has one, and they precede the others.
    routes: Vec<Route>,
    snapshots: Snapshots,
    /// The nodes where a turn ended that has not yet been continued.
    endings: HashSet<usize>,
}

impl<K: Kernels> Computed<K> {
    pub(crate) fn new(layers: usize) -> Self {
        Self {
            tree: PrefixTree::default(),
            layers: (0..layers).map(|_| LayerCache::default()).collect(),
            hidden: NodeTable::new(),
            routes: Vec::new(),
            snapshots: Snapshots::default(),
            endings: HashSet::new(),
        }
    }

    pub(crate) fn snapshot_count(&self) -> usize {
        self.snapshots.count()
    }

    /// Forgets all but some [`PrefixTree::lineages`], whose nodes are then numbered by their places.
    pub(crate) fn keep(&mut self, kept: &[usize]) {
        let computed = &kept[..kept.partition_point(|&node| node < self.routes.len())];
        for layer in &mut self.layers {
            layer.keys.keep(computed);
            layer.values.keep(computed);
        }
        self.hidden.keep(computed);
        self.routes = computed.iter().map(|&node| std::mem::take(&mut self.routes[node])).collect();
        self.snapshots.keep(kept);
        self.endings = renumbered(&self.endings, kept);
        self.tree.keep(kept);
    }

    /// Counts the nodes that wait to be computed.
    pub(crate) fn pending(&self) -> usize {
        self.tree.size() - self.routes.len()
    }

    /// The final hidden state of each computed node.
    pub(crate) fn hidden(&self) -> Option<Matrix<K>> {
        self.hidden.rows()
    }

    /// Adds the context of a turn, and gives its last node.
    pub(crate) fn begin_turn(&mut self, context: &[u32]) -> Option<usize> {
        if self.snapshots.count() > 0 {
            self.retire_scattered_nodes(context);
        }
        let nodes = self.tree.insert(context);
        nodes.iter().for_each(|node| _ = self.endings.remove(node));
        self.snapshots.pinned.extend(nodes.last());
        nodes.last().copied()
    }

    /// Tokens that were sampled in a batch lie scattered, and each would take a pass of its own to compute again. So if
    /// `context` leaves a reply halfway, the part that no other sequence shares gets new nodes, which take one pass.
    fn retire_scattered_nodes(&mut self, context: &[u32]) {
        let matching = Vec::from_iter(self.tree.matching(context));
        let is_needed_again =
            |node: usize| node < self.routes.len() && !self.snapshots.has(node) && !self.tree.is_fork(node);
        let unshared =
            &matching[matching.iter().rposition(|&node| !is_needed_again(node)).map_or(0, |last| last + 1)..];
        if unshared.chunk_by(|a, b| a + 1 == *b).count() > 2 {
            self.tree.retire(unshared[0]);
        }
    }

    /// Gives the node for a token that was drawn at `node`. Following an earlier stream past its snapshots would take a
    /// pass for each of its tokens once the two part, so that node is made anew, unless it `is_current`.
    pub(crate) fn step(&mut self, node: usize, token: u32, is_current: impl Fn(usize) -> bool) -> usize {
        let child = self.tree.child(Some(node), token);
        if self.snapshots.count() == 0 || child >= self.routes.len() || is_current(child) {
            return child;
        }
        self.tree.retire(child);
        self.tree.child(Some(node), token)
    }

    /// Notes the last node of a turn, and gives the routes of its last `count` nodes.
    pub(crate) fn end_turn(&mut self, last: usize, count: usize) -> Vec<Route> {
        self.endings.insert(last);
        let known = self
            .tree
            .lineage(last)
            .take(count)
            .map_while(|node| self.routes.get(node).filter(|route| !route.is_empty()));
        let mut routes = Vec::from_iter(known.cloned());
        routes.reverse();
        routes
    }

    /// Computes some of the nodes that are not yet, and gives the number of tokens that went through the model.
    pub(crate) fn advance(&mut self, policy: &Policy<K>) -> Result<usize> {
        let start = self.routes.len();
        let nodes = start..self.tree.size().min(start + K::SAMPLER_ROWS);
        if policy.model.config.recurrence().is_none() {
            return self.compute(policy, nodes, &HashSet::new());
        }
        let mut tokens = 0;
        let parents = self.parents(nodes.clone());
        for &parent in parents.iter().filter(|&&parent| parent < start) {
            tokens += self.restore_snapshot(policy, parent)?;
        }
        let awaited = HashSet::<usize>::from_iter(self.parents(nodes.end..self.tree.size()));
        let is_tip = |node: &usize| parents.binary_search(node).is_err();
        let wanted =
            nodes.clone().filter(|node| is_tip(node) || awaited.contains(node) || self.snapshots.pinned.contains(node));
        tokens += self.compute(policy, nodes.clone(), &wanted.collect())?;
        for parent in parents.into_iter().filter(|parent| !awaited.contains(parent) && !self.endings.contains(parent)) {
            self.snapshots.drop_unless_pinned(parent);
        }
        Ok(tokens)
    }

    /// They are distinct, and in rising order.
    fn parents(&self, nodes: Range<usize>) -> Vec<usize> {
        let mut parents = Vec::from_iter(nodes.filter_map(|node| self.tree.parent(node)));
        parents.sort_unstable();
        parents.dedup();
        parents
    }

    /// Gives `node` a snapshot, if it has none, by computing its lineage again from the nearest one.
    fn restore_snapshot(&mut self, policy: &Policy<K>, node: usize) -> Result<usize> {
        let mut lineage = Vec::from_iter(self.tree.lineage(node).take_while(|&node| !self.snapshots.has(node)));
        lineage.reverse();
        let mut previous = None;
        for run in lineage.chunk_by(|a, b| a + 1 == *b).flat_map(|run| run.chunks(K::SAMPLER_ROWS)) {
            let last = run[run.len() - 1];
            self.compute(policy, run[0]..last + 1, &HashSet::from([last]))?;
            if let Some(previous) = previous.replace(last) {
                self.snapshots.drop_unless_pinned(previous);
            }
        }
        self.snapshots.pinned.extend(previous);
        Ok(lineage.len())
    }

    /// Nodes that are computed again keep their routes.
    fn compute(&mut self, policy: &Policy<K>, range: Range<usize>, wanted: &HashSet<usize>) -> Result<usize> {
        let scan =
            policy.model.config.recurrence().map(|recurrence| {
                Scan::new::<K>(&self.tree, range.clone(), recurrence.lags, &mut self.snapshots, wanted)
            });
        let routes = self.routes.get(range.clone()).unwrap_or_default().to_vec();
        let nodes = Nodes::new(&policy.model, &self.tree, range.clone(), scan, routes);
        let passed = Pass { policy: policy.clone(), nodes }.forward(&mut self.layers)?;
        if range.start == self.routes.len() {
            self.hidden.extend(range.clone(), passed.hidden);
            self.routes.extend(passed.routes);
        }
        Ok(range.len())
    }
}
