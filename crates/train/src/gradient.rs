//! The gradient of a batch, accumulated over micro-batches that each fit a token budget.

use std::ops::Range;

use anyhow::Result;
use burn::prelude::*;
use rollbook_model::internal::{Policy, RouteCounts};
use rollbook_model::{Adapter, Cpu, Kernels, Model, Native, RequiresGrad, Scored};

use crate::example::{Example, Measured};
use crate::objective::{BatchLoss, Objective};
use crate::replica::{Replica, in_parallel};
use crate::routes::SampledRoutes;

/// The gradient of a batch's loss.
pub struct Gradient<B: Backend> {
    /// One tensor for each of the adapter's parameters.
    pub tensors: Vec<Tensor<B, 2>>,
    /// One for each example, in their order.
    pub measured: Vec<Measured>,
    /// The tokens that went through the model.
    pub computed_tokens: usize,
    /// The forward and backward passes that it took.
    pub micro_batches: usize,
}

/// Differentiates `objective` over `examples`. Every micro-batch is weighted as a part of the whole
/// batch, so `token_budget` changes memory and time but not the result.
pub fn gradient<K: Kernels>(
    model: &Model<K>,
    adapter: &Adapter<K::Backend>,
    examples: &[Example],
    objective: Objective,
    token_budget: usize,
) -> Result<Gradient<K::Backend>> {
    let replicas = [Replica::on_cpu(model.clone())];
    let (Gradient { tensors, measured, computed_tokens, micro_batches }, _) =
        gradient_on(&replicas, adapter, examples, &SampledRoutes::default(), objective, token_budget)?;
    let tensors = tensors.into_iter().map(|tensor| Tensor::from_data(tensor.into_data(), &model.device)).collect();
    Ok(Gradient { tensors, measured, computed_tokens, micro_batches })
}

/// One replica's part of a gradient.
struct Share {
    tensors: Vec<Tensor<Cpu, 2>>,
    /// Each comes with its example's index.
    measured: Vec<(usize, Measured)>,
    computed_tokens: usize,
    route_counts: RouteCounts,
}

/// Each replica sums its own micro-batches in order, and the host sums the replicas in order, so timing changes no result.
pub(crate) fn gradient_on<K: Kernels>(
    replicas: &[Replica<K>],
    adapter: &Adapter<impl Backend>,
    examples: &[Example],
    routes: &SampledRoutes,
    objective: Objective,
    token_budget: usize,
) -> Result<(Gradient<Cpu>, RouteCounts)> {
    let mut batch_loss = BatchLoss::new(objective, examples);
    let branches = Vec::from_iter(examples.iter().filter(|example| batch_loss.needs_other_sequences(example)));
    for (example, logprobs) in branches.iter().zip(logprobs(replicas, adapter, &branches, routes, token_budget)?) {
        *batch_loss.sequence_log_ratios.entry(example.rollout).or_default() +=
            batch_loss.log_ratio_share(example, &logprobs)?;
    }
    let requires_grad = match objective {
        Objective::Rl(loss) if loss.entropy_bonus != 0.0 => RequiresGrad::LogprobsAndEntropies,
        _ => RequiresGrad::Logprobs,
    };

    let passes = passes(&Vec::from_iter(examples), routes, token_budget, replicas.len());
    let shares = deal(replicas, adapter, &passes, |policy, passes| {
        let mut sums = policy.sums();
        let mut measured = Vec::new();
        let mut computed_tokens = 0;
        let mut route_counts = RouteCounts::default();
        for &indices in passes {
            let members = Vec::from_iter(indices.iter().map(|&index| &examples[index]));
            let scored = score(policy, &members, routes, requires_grad)?;
            let loss = batch_loss.of(&members, &scored.logprobs, &scored.entropies)?;
            measured.extend(indices.iter().copied().zip(loss.measured));
            computed_tokens += scored.computed_tokens;
            route_counts += scored.route_counts;
            scored.add_gradient(&loss.d_logprobs, &loss.d_entropies, &mut sums)?;
        }
        Ok(Share { tensors: policy.gradient(sums)?, measured, computed_tokens, route_counts })
    })?;

    let mut total = Gradient {
        tensors: adapter
            .parameters
            .iter()
            .map(|parameter| Tensor::zeros(parameter.dims(), &Default::default()))
            .collect(),
        measured: vec![Measured::default(); examples.len()],
        computed_tokens: 0,
        micro_batches: passes.len(),
    };
    let mut route_counts = RouteCounts::default();
    for share in shares {
        route_counts += share.route_counts;
        share.measured.into_iter().for_each(|(index, measured)| total.measured[index] = measured);
        total.computed_tokens += share.computed_tokens;
        let sums = std::mem::take(&mut total.tensors).into_iter().zip(share.tensors);
        total.tensors = Native::map(sums.collect(), |(sum, part)| sum + part);
    }
    Ok((total, route_counts))
}

/// The log-probabilities of each example's targets, with no gradient.
pub(crate) fn logprobs<K: Kernels>(
    replicas: &[Replica<K>],
    adapter: &Adapter<impl Backend>,
    examples: &[&Example],
    routes: &SampledRoutes,
    token_budget: usize,
) -> Result<Vec<Vec<f32>>> {
    let shares = deal(replicas, adapter, &passes(examples, routes, token_budget, replicas.len()), |policy, passes| {
        let mut found = Vec::new();
        for &indices in passes {
            let members = Vec::from_iter(indices.iter().map(|&index| examples[index]));
            let mut all = score(policy, &members, routes, RequiresGrad::None)?.logprobs.into_iter();
            for &index in indices {
                found.push((index, all.by_ref().take(examples[index].sequence.targets.len()).collect()));
            }
        }
        Ok(found)
    })?;
    let mut found = vec![Vec::new(); examples.len()];
    shares.into_iter().flatten().for_each(|(index, logprobs)| found[index] = logprobs);
    Ok(found)
}

/// Deals the passes to the replicas in turn, and gives the result of each replica that got any.
fn deal<K: Kernels, T: Send>(
    replicas: &[Replica<K>],
    adapter: &Adapter<impl Backend>,
    passes: &[Vec<usize>],
    work: impl Fn(&Policy<K>, &[&Vec<usize>]) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let results = in_parallel(replicas.iter().take(passes.len()).zip(0..).collect(), |(replica, first)| {
        let dealt = Vec::from_iter(passes.iter().skip(first).step_by(replicas.len()));
        replica.run(|| work(&replica.model.under(adapter), &dealt))
    });
    results.into_iter().collect()
}

fn score<'a, K: Kernels>(
    policy: &Policy<K>,
    examples: &[&'a Example],
    routes: &SampledRoutes,
    requires_grad: RequiresGrad,
) -> Result<Scored<'a, K>> {
    policy.logprobs(
        &Vec::from_iter(examples.iter().map(|example| (&example.sequence, example.temperature))),
        &Vec::from_iter(examples.iter().map(|example| routes.of(example))),
        requires_grad,
    )
}

/// The indices of the examples in each pass through the model.
fn passes(examples: &[&Example], routes: &SampledRoutes, token_budget: usize, replicas: usize) -> Vec<Vec<usize>> {
    // Sequences share a node only if its token took the same route in each.
    let nodes = Vec::from_iter(examples.iter().map(|example| {
        let own_routes = routes.of(example).iter().map(Vec::as_slice).chain(std::iter::repeat(&[][..]));
        Vec::from_iter(example.sequence.inputs().iter().zip(own_routes))
    }));
    // Sorting puts sequences that share a prefix side by side, and so in the same tree.
    let mut order = Vec::from_iter((0..examples.len()).filter(|&index| !examples[index].sequence.targets.is_empty()));
    order.sort_by_key(|&index| &nodes[index]);
    let inputs = Vec::from_iter(order.iter().map(|&index| nodes[index].as_slice()));
    let ranges = micro_batches(&inputs, even_budget(&inputs, token_budget, replicas));
    ranges.into_iter().map(|range| order[range].to_vec()).collect()
}

/// The least budget that needs no further round of passes, so that no replica waits long for another.
fn even_budget<T: PartialEq>(sorted: &[&[T]], budget: usize, replicas: usize) -> usize {
    if replicas == 1 {
        return budget;
    }
    let most_passes = micro_batches(sorted, budget).len().next_multiple_of(replicas);
    let mut too_small = 0;
    let mut enough = budget;
    while enough - too_small > 1 {
        let middle = too_small.midpoint(enough);
        *(if micro_batches(sorted, middle).len() <= most_passes { &mut enough } else { &mut too_small }) = middle;
    }
    enough
}

/// Cuts sorted sequences into runs whose prefix trees have at most `budget` nodes. A sequence that is
/// longer than the budget goes alone.
fn micro_batches<T: PartialEq>(sorted: &[&[T]], budget: usize) -> Vec<Range<usize>> {
    let mut ranges: Vec<Range<usize>> = Vec::new();
    let mut nodes = 0;
    for (index, tokens) in sorted.iter().enumerate() {
        let previous = index.checked_sub(1).map_or(&[][..], |previous| sorted[previous]);
        let added = tokens.len() - tokens.iter().zip(previous).take_while(|(a, b)| a == b).count();
        match ranges.last_mut() {
            Some(range) if nodes + added <= budget => (range.end, nodes) = (index + 1, nodes + added),
            _ => {
                ranges.push(index..index + 1);
                nodes = tokens.len();
            }
        }
    }
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;
    use rollbook_core::{Sequence, Target};
    use rollbook_model::{Lora, ModelFiles, Precision, Shape, to_floats};

    #[test]
    fn the_budget_counts_shared_tokens_once() {
        let sorted: [&[u32]; 4] = [&[1, 2, 3, 4], &[1, 2, 3, 5], &[1, 2, 6, 7], &[8; 9]];
        assert_eq!(micro_batches(&sorted, 7), [0..3, 3..4]);
        assert_eq!(micro_batches(&sorted, 6), [0..2, 2..3, 3..4]);
    }

    #[test]
    fn several_replicas_give_the_gradient_of_one_and_the_same_every_time() {
        let folder = tempfile::tempdir().unwrap();
        Shape::named("tiny").unwrap().write(folder.path()).unwrap();
        let model = Model::<Native>::read(&ModelFiles::in_folder(folder.path()).unwrap(), Precision::F32).unwrap();
        let adapter = Adapter::<Cpu>::new(&model.config, Lora { rank: 4, alpha: 8.0 }, 0, &model.device);
        let examples = Vec::from_iter((0..7).map(|rollout| {
            let ids = [vec![5; 10], vec![rollout as u32; 3 + rollout]].concat();
            let targets = (9..ids.len()).map(|position| Target { position, ..Target::default() }).collect();
            Example::new(Sequence { ids, targets }, 1.0, rollout, 1.0)
        }));
        let on = |replicas: usize| {
            let replicas = vec![Replica::on_cpu(model.clone()); replicas];
            let (found, _) =
                gradient_on(&replicas, &adapter, &examples, &SampledRoutes::default(), Objective::CrossEntropy, 1000)
                    .unwrap();
            let logprobs = found.measured.into_iter().flat_map(|measured| measured.logprobs);
            let values = found.tensors.into_iter().flat_map(|tensor| to_floats(tensor).unwrap());
            (found.micro_batches, [Vec::from_iter(logprobs), values.collect()])
        };
        let one = on(1);
        let three = on(3);
        assert_eq!([one.0, three.0], [1, 3]);
        for (one, three) in one.1.iter().zip(&three.1) {
            let largest = one.iter().fold(0.0f32, |largest, value| largest.max(value.abs()));
            assert!(largest > 0.0 && one.len() == three.len());
            assert!(one.iter().zip(three).all(|(one, three)| (one - three).abs() < 1e-5 * largest));
        }
        assert_eq!(on(3), three);
    }

    #[test]
    fn a_batch_that_fits_one_pass_is_still_shared_among_replicas() {
        let sorted: [&[u32]; 6] = [&[1; 9], &[2; 9], &[3; 9], &[4; 9], &[5; 9], &[6; 9]];
        let cut = |budget, replicas| micro_batches(&sorted, even_budget(&sorted, budget, replicas));
        assert_eq!(cut(usize::MAX, 2), [0..3, 3..6]);
        assert_eq!(cut(45, 3), [0..2, 2..4, 4..6]);
    }
}
