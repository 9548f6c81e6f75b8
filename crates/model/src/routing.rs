//! Which experts each token goes to, under what weights, and the gradient of those weights. It runs on the host.

use crate::architecture::Experts;

/// Counts choices of experts, of which each token has one in each layer that has experts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RouteCounts {
    /// All of them.
    pub choices: usize,
    /// Those that were taken from the sampler.
    pub replayed: usize,
    /// Of those, the ones where the router would have chosen any other expert.
    pub overruled: usize,
}

impl std::ops::AddAssign for RouteCounts {
    fn add_assign(&mut self, more: Self) {
        self.choices += more.choices;
        self.replayed += more.replayed;
        self.overruled += more.overruled;
    }
}

/// One layer's choices for some rows.
pub(crate) struct Routing {
    experts: Experts,
    /// Each row's experts, in rising order.
    pub chosen: Vec<u16>,
    /// `[rows, experts]`: the softmax that the weights are taken from.
    probabilities: Vec<f32>,
    pub counts: RouteCounts,
}

/// The rows that go to one expert.
#[derive(Clone, Default)]
pub(crate) struct Assignment {
    pub rows: Vec<usize>,
    pub weights: Vec<f32>,
}

fn likeliest(logits: &[f32], count: usize) -> Vec<u16> {
    let mut experts = Vec::from_iter(0..logits.len() as u16);
    let of = |expert: &u16| logits[usize::from(*expert)];
    experts.select_nth_unstable_by(count - 1, |a, b| of(b).total_cmp(&of(a)).then(a.cmp(b)));
    experts.truncate(count);
    experts.sort_unstable();
    experts
}

/// A server writes zeros where it has recorded nothing, so a choice that names an expert twice stands for none.
fn recorded(replayed: &[u16]) -> Option<Vec<u16>> {
    let mut experts = replayed.to_vec();
    experts.sort_unstable();
    (!experts.is_empty() && experts.is_sorted_by(|a, b| a < b)).then_some(experts)
}

impl Routing {
    /// `replayed` gives the sampler's choice for a row, or nothing. The weights always come from `logits`.
    pub(crate) fn new<'a>(experts: Experts, logits: &[f32], replayed: impl Fn(usize) -> &'a [u16]) -> Self {
        let mut routing = Self {
            experts,
            chosen: Vec::new(),
            probabilities: vec![0.0; logits.len()],
            counts: RouteCounts::default(),
        };
        let rows = logits.chunks(experts.count).zip(routing.probabilities.chunks_mut(experts.count));
        for (row, (logits, probabilities)) in rows.enumerate() {
            let own = likeliest(logits, experts.active);
            let samplers = recorded(replayed(row));
            routing.counts += RouteCounts {
                choices: 1,
                replayed: samplers.is_some().into(),
                overruled: samplers.as_ref().is_some_and(|samplers| *samplers != own).into(),
            };
            let chosen = samplers.unwrap_or(own);
            let rivals = match experts.is_normalised {
                true => Vec::from_iter(chosen.iter().copied().map(usize::from)),
                false => Vec::from_iter(0..experts.count),
            };
            let largest = rivals.iter().map(|&expert| logits[expert]).fold(f32::NEG_INFINITY, f32::max);
            rivals.iter().for_each(|&expert| probabilities[expert] = (logits[expert] - largest).exp());
            let total: f32 = probabilities.iter().sum();
            probabilities.iter_mut().for_each(|odds| *odds /= total);
            routing.chosen.extend(chosen);
        }
        routing
    }

    /// Each row and expert that were paired.
    fn pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        self.chosen.iter().enumerate().map(|(index, &expert)| (index / self.experts.active, usize::from(expert)))
    }

    /// One for each expert.
    pub(crate) fn assignments(&self) -> Vec<Assignment> {
        let mut assignments = vec![Assignment::default(); self.experts.count];
        for (row, expert) in self.pairs() {
            assignments[expert].rows.push(row);
            assignments[expert].weights.push(self.probabilities[row * self.experts.count + expert]);
        }
        assignments
    }

    /// `all` is `[rows, experts]`. It gives the same, with 0 for an expert that was not chosen.
    fn of_chosen(&self, all: &[f32]) -> Vec<f32> {
        let mut kept = vec![0.0; self.probabilities.len()];
        self.pairs().map(|(row, expert)| row * self.experts.count + expert).for_each(|place| kept[place] = all[place]);
        kept
    }

    /// `[rows, experts]`.
    pub(crate) fn weights(&self) -> Vec<f32> {
        self.of_chosen(&self.probabilities)
    }

    /// From the gradient of [`Self::weights`], that of the logits.
    pub(crate) fn backward(&self, d_weights: &[f32]) -> Vec<f32> {
        let mut d_logits = self.of_chosen(d_weights);
        for (gradient, probabilities) in
            d_logits.chunks_mut(self.experts.count).zip(self.probabilities.chunks(self.experts.count))
        {
            let mean: f32 = gradient.iter().zip(probabilities).map(|(slope, probability)| slope * probability).sum();
            gradient
                .iter_mut()
                .zip(probabilities)
                .for_each(|(slope, probability)| *slope = probability * (*slope - mean));
        }
        d_logits
    }
}
