//! The experts that the sampler chose for the tokens of a batch.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use rollbook_core::{Route, Sequence, Turn};

use crate::example::Example;

/// For each sequence, the route of each token that the model reads. One that is empty, or missing, is not known.
#[derive(Default)]
pub struct SampledRoutes(HashMap<Key, Vec<Route>>);

/// Each turn is trained in one sequence, so the last one names that.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    rollout: usize,
    last_turn: Option<usize>,
}

impl Key {
    fn of(rollout: usize, sequence: &Sequence) -> Self {
        Self { rollout, last_turn: sequence.targets.last().map(|target| target.turn) }
    }
}

impl SampledRoutes {
    /// Adds one of the sequences that were made of a rollout's `turns`. `of_turns` is as in [`rollbook_core::RoutedEpisode`].
    pub fn add(
        &mut self,
        rollout: usize,
        sequence: &Sequence,
        turns: &[Turn],
        of_turns: &[(usize, Vec<Route>)],
    ) -> Result<()> {
        if of_turns.is_empty() {
            return Ok(());
        }
        let key = Key::of(rollout, sequence);
        let mut routes = vec![Route::new(); sequence.inputs().len()];
        // A turn's last token is read only by the turn that continues it.
        let mut end = routes.len();
        for number in std::iter::successors(key.last_turn, |&number| turns[number].parent_turn) {
            let own = of_turns.iter().find(|(turn, _)| *turn == number).map_or(&[][..], |(_, own)| own);
            let tokens = end.min(turns[number].context_ids.len() + turns[number].sampled_ids.len());
            ensure!(own.len() <= tokens, "turn {number} has routes for {} tokens, and read only {tokens}", own.len());
            routes[end - own.len()..end].clone_from_slice(own);
            end -= tokens;
        }
        self.0.insert(key, routes);
        Ok(())
    }

    pub(crate) fn of(&self, example: &Example) -> &[Route] {
        self.0.get(&Key::of(example.rollout, &example.sequence)).map_or(&[], Vec::as_slice)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_token_gets_the_route_of_the_turn_that_read_it_on_every_branch() {
        let turn = |parent_turn, context: &[u32], sampled: &[u32]| Turn {
            parent_turn,
            context_ids: context.to_vec(),
            sampled_ids: sampled.to_vec(),
            ..Turn::default()
        };
        let turns = [turn(None, &[1, 2], &[3, 4]), turn(Some(0), &[5], &[6, 7]), turn(Some(0), &[8], &[9])];
        // Each route is its token, and the last turn's server has recorded only one.
        let routes = |tokens: &[u16]| Vec::from_iter(tokens.iter().map(|&token| vec![token]));
        let of_turns = [(0, routes(&[1, 2, 3])), (1, routes(&[4, 5, 6])), (2, routes(&[8]))];
        let mut sampled = SampledRoutes::default();
        let sequences = Sequence::from_turns(&turns).unwrap();
        sequences.iter().for_each(|sequence| sampled.add(0, sequence, &turns, &of_turns).unwrap());
        let of =
            |index: usize, rollout| sampled.of(&Example::new(sequences[index].clone(), 1.0, rollout, 0.0)).to_vec();
        assert_eq!(of(0, 0), routes(&[1, 2, 3, 4, 5, 6]));
        assert_eq!(of(1, 0), [vec![1], vec![2], vec![3], vec![], vec![8]]);
        assert!(of(0, 1).is_empty());
        assert!(sampled.add(0, &sequences[1], &turns, &[(2, routes(&[3, 4, 8]))]).is_err());
    }
}
