//! From the turns of an episode to the token sequences that are trained on.

use anyhow::{Result, ensure};

use crate::Turn;

/// Tokens that the trainer reads from the start, and the ones among them that carry loss.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sequence {
    /// Context and sampled tokens, in order.
    pub ids: Vec<u32>,
    /// The sampled tokens, in order.
    pub targets: Vec<Target>,
}

/// A token that carries loss.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Target {
    /// Its index in [`Sequence::ids`]; never 0, since it is predicted from the token before it.
    pub position: usize,
    /// The turn that sampled it.
    pub turn: usize,
    /// The sampler's log-probability. A demonstration has none.
    pub sampler_logprob: Option<f32>,
    /// The set that the sampler drew it from, if that was not the whole vocabulary.
    pub kept_ids: Option<Vec<u32>>,
}

impl Sequence {
    /// Joins each turn to its parent, so that every sampled token is a target exactly once, after
    /// exactly the tokens that preceded it when it was sampled.
    ///
    /// Turns with parents `[None, 0, None]` give two sequences: turns 0 and 1, and turn 2. With
    /// `[None, 0, 0]`, the second sequence repeats turn 0 as context only.
    pub fn from_turns(turns: &[Turn]) -> Result<Vec<Self>> {
        let mut sequences: Vec<Self> = Vec::new();
        // For each turn: the sequence that holds it, and where in that sequence it ends.
        let mut ends: Vec<(usize, usize)> = Vec::new();
        for (number, turn) in turns.iter().enumerate() {
            let count = turn.sampled_ids.len();
            ensure!(
                (turn.logprobs.is_empty() || turn.logprobs.len() == count)
                    && turn.kept_ids.as_ref().is_none_or(|kept| kept.len() == count),
                "turn {number} has token lists of different lengths"
            );
            ensure!(turn.parent_turn.is_none_or(|parent| parent < number), "turn {number} precedes its parent");
            let index = match turn.parent_turn.map(|parent| ends[parent]) {
                Some((index, end)) if sequences[index].ids.len() == end => index,
                parent => {
                    let ids = parent.map(|(index, end)| sequences[index].ids[..end].to_vec());
                    sequences.push(Self { ids: ids.unwrap_or_default(), targets: Vec::new() });
                    sequences.len() - 1
                }
            };
            let sequence = &mut sequences[index];
            sequence.ids.extend(&turn.context_ids);
            let start = sequence.ids.len();
            // An assistant's message within the prompt is a turn with no tokens of its own.
            ensure!(start > 0 || count == 0, "turn {number} has no context");
            sequence.targets.extend((0..count).map(|offset| Target {
                position: start + offset,
                turn: number,
                sampler_logprob: turn.logprobs.get(offset).copied(),
                kept_ids: turn.kept_ids.as_ref().map(|kept| kept[offset].clone()),
            }));
            sequence.ids.extend(&turn.sampled_ids);
            ends.push((index, sequence.ids.len()));
        }
        sequences.retain(|sequence| !sequence.targets.is_empty());
        Ok(sequences)
    }

    /// The tokens that the model must read: all before the last target.
    pub fn inputs(&self) -> &[u32] {
        &self.ids[..self.targets.last().map_or(0, |target| target.position)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn turn(parent_turn: Option<usize>, context: &[u32], sampled: &[u32]) -> Turn {
        Turn {
            parent_turn,
            context_ids: context.to_vec(),
            sampled_ids: sampled.to_vec(),
            logprobs: sampled.iter().map(|&id| -(id as f32)).collect(),
            kept_ids: None,
        }
    }

    fn layout(turns: &[Turn]) -> Vec<(Vec<u32>, Vec<usize>)> {
        let sequences = Sequence::from_turns(turns).unwrap();
        sequences.into_iter().map(|s| (s.ids, s.targets.iter().map(|t| t.position).collect())).collect()
    }

    #[test]
    fn targets_are_the_sampled_positions_from_first_token_to_stop_token() {
        let turns = [turn(None, &[1, 2], &[3, 9]), turn(Some(0), &[9, 4, 9], &[5, 9])];
        assert_eq!(layout(&turns), [(vec![1, 2, 3, 9, 9, 4, 9, 5, 9], vec![2, 3, 7, 8])]);
        let sequence = &Sequence::from_turns(&turns).unwrap()[0];
        assert_eq!(sequence.targets[3].sampler_logprob, Some(-9.0));
    }

    #[test]
    fn branches_train_each_token_once_under_its_own_context() {
        let turns =
            [turn(None, &[1], &[2]), turn(Some(0), &[3], &[4]), turn(Some(0), &[5], &[6]), turn(None, &[1, 7], &[8])];
        let expected = [(vec![1, 2, 3, 4], vec![1, 3]), (vec![1, 2, 5, 6], vec![3]), (vec![1, 7, 8], vec![2])];
        assert_eq!(layout(&turns), expected);
    }

    #[test]
    fn damaged_turns_are_errors() {
        let short = Turn { logprobs: vec![-1.0], ..turn(None, &[1], &[2, 3]) };
        for damaged in [short, turn(Some(0), &[1], &[2]), turn(None, &[], &[2])] {
            assert!(Sequence::from_turns(&[damaged]).is_err());
        }
    }
}
