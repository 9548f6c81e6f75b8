//! Guesses a sequence's next tokens, from what followed the same tokens in its context or in any other cached sequence.
//!
//! A draft is one more node in a pass. Tokens are still drawn one by one from their own logits, so a draft changes none: if
//! it was right, the logits after it are at hand without another pass.

use std::collections::HashSet;

use crate::tree::PrefixTree;

/// After fewer equal tokens than this, a guess is mostly wrong.
const MIN_MATCH: usize = 2;
const MAX_MATCH: usize = 8;
/// Only the latest nodes are searched, so that a large cache costs no more.
const MAX_SEARCHED: usize = 1 << 15;

#[derive(Clone, Copy)]
struct Guess {
    after: usize,
    token: u32,
    /// How many tokens before it are the same at its source.
    matched: usize,
}

#[derive(Default)]
pub(crate) struct Drafts {
    /// No sequence has gone through these nodes, so nothing is guessed from them.
    pub unconfirmed: HashSet<usize>,
}

impl Drafts {
    /// Adds up to `count` nodes after `tips`, the likeliest first, and gives them. None is deeper than `max_depth`.
    pub(crate) fn add(&mut self, tree: &mut PrefixTree, tips: &[usize], count: usize, max_depth: usize) -> Vec<usize> {
        let mut guesses = Vec::from_iter(tips.iter().filter_map(|&tip| self.guess(tree, tip)));
        let mut added = Vec::new();
        while added.len() < count {
            let Some(best) = (0..guesses.len()).max_by_key(|&index| guesses[index].matched) else { break };
            let guess = guesses.swap_remove(best);
            if tree.depth(guess.after) >= max_depth {
                continue;
            }
            let size = tree.size();
            let node = tree.child(Some(guess.after), guess.token);
            self.unconfirmed.extend((node == size).then_some(node));
            added.push(node);
            // It counts only if the one before it was right.
            guesses
                .extend(self.guess(tree, node).map(|next| Guess { matched: guess.matched.saturating_sub(1), ..next }));
        }
        added
    }

    /// Of the longest matches, the latest wins.
    fn guess(&self, tree: &PrefixTree, tip: usize) -> Option<Guess> {
        let tokens = |last| tree.lineage(last).take(MAX_MATCH).map(|node| tree.token(node));
        let guesses = (tree.size().saturating_sub(MAX_SEARCHED)..tree.size()).filter_map(|source| {
            let matched =
                tokens(tree.parent(source)?).zip(tokens(tip)).take_while(|(there, here)| there == here).count();
            let is_likely = matched >= MIN_MATCH && !self.unconfirmed.contains(&source);
            is_likely.then(|| Guess { after: tip, token: tree.token(source), matched })
        });
        guesses.max_by_key(|guess| guess.matched)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_is_copied_from_any_branch_and_never_from_a_draft() {
        let mut tree = PrefixTree::default();
        tree.insert(&[1, 2, 3, 4, 5, 6]);
        tree.insert(&[9, 2, 3, 7]);
        let tips = [tree.insert(&[8, 1, 2, 3])[3], tree.insert(&[8, 8, 3])[2]];
        let mut drafts = Drafts::default();
        let added = drafts.add(&mut tree, &tips, 5, usize::MAX);
        assert_eq!(Vec::from_iter(added.iter().map(|&node| tree.token(node))), [4, 5, 6]);
        assert_eq!(drafts.unconfirmed, HashSet::from_iter(added));
        assert_eq!(drafts.add(&mut tree, &tips, 5, 4).len(), 1);
    }
}
