//! One sampler on each replica, which together answer as one.

use anyhow::Result;
use rollbook_core::{Completion, DeviceFailed, Request, RoutedCompletion, Sampler};
use rollbook_model::{Adapter, Cpu, Kernels, PrefixTree, TreeSampler};

use crate::replica::{Replica, in_parallel};

pub(crate) struct Samplers<K: Kernels>(Vec<(Replica<K>, TreeSampler<K>)>);

impl<K: Kernels> Samplers<K> {
    pub(crate) fn new(replicas: &[Replica<K>], adapter: &Adapter<Cpu>) -> Result<Self> {
        let samplers = in_parallel(replicas.to_vec(), |replica| {
            replica.release_memory()?;
            let sampler = replica.run(|| Ok(TreeSampler::of(replica.model.under(adapter))))?;
            Ok((replica, sampler))
        });
        samplers.into_iter().collect::<Result<_>>().map(Self)
    }
}

/// The cache for each request: one that holds the most of its context or is empty, and of those, the one with the least to do.
/// So an episode stays where it began, and a group shares its prompt.
fn homes(caches: &[&PrefixTree], requests: &[Request<'_>]) -> Vec<usize> {
    let mut loads = vec![0; caches.len()];
    let mut homes = Vec::new();
    for alike in requests.chunk_by(|one, other| one.context == other.context) {
        let missing = Vec::from_iter(caches.iter().map(|cache| cache.missing(alike[0].context)));
        let least = missing.iter().copied().min();
        let candidates = (0..caches.len()).filter(|&index| Some(missing[index]) == least || caches[index].size() == 0);
        let chosen = candidates.min_by_key(|&index| (loads[index], caches[index].size())).unwrap_or(0);
        loads[chosen] += alike.len();
        homes.resize(homes.len() + alike.len(), chosen);
    }
    homes
}

impl<K: Kernels> Sampler for Samplers<K> {
    fn context_length(&self) -> usize {
        self.0[0].1.context_length()
    }

    fn computed_tokens(&self) -> usize {
        self.0.iter().map(|(_, sampler)| sampler.computed_tokens()).sum()
    }

    fn sample(&mut self, requests: &[Request<'_>]) -> Vec<Result<Completion>> {
        let answers = self.sample_routed(requests, &vec![usize::MAX; requests.len()]);
        answers.into_iter().map(|answer| Ok(answer?.completion)).collect()
    }

    fn sample_routed(&mut self, requests: &[Request<'_>], known: &[usize]) -> Vec<Result<RoutedCompletion>> {
        let homes = match self.0.len() {
            1 => vec![0; requests.len()],
            _ => homes(&Vec::from_iter(self.0.iter().map(|(_, sampler)| sampler.cached())), requests),
        };
        let mut answers = in_parallel(self.0.iter_mut().zip(0..).collect(), |((replica, sampler), index)| {
            let own = (0..requests.len()).filter(|&request| homes[request] == index);
            let (requests, known): (Vec<_>, Vec<_>) = own.map(|request| (requests[request], known[request])).unzip();
            answer(replica, sampler, &requests, &known).into_iter()
        });
        homes.into_iter().filter_map(|home| answers[home].next()).collect()
    }
}

/// If the GPU fails, so does every request, since any of them may have drawn from garbage.
fn answer<K: Kernels>(
    replica: &Replica<K>,
    sampler: &mut TreeSampler<K>,
    requests: &[Request<'_>],
    known: &[usize],
) -> Vec<Result<RoutedCompletion>> {
    let answers = replica.run(|| {
        let answers = sampler.sample_routed(requests, known);
        match answers.iter().find_map(|answer| answer.as_ref().err()?.downcast_ref::<DeviceFailed>()) {
            Some(failed) => Err(failed.clone().into()),
            None => Ok(answers),
        }
    });
    answers.unwrap_or_else(|error| requests.iter().map(|_| Err(anyhow::anyhow!("{error:#}"))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use rollbook_core::Sampling;

    fn homes_of(caches: [&[u32]; 2], contexts: &[&[u32]]) -> Vec<usize> {
        let caches = caches.map(|tokens| {
            let mut tree = PrefixTree::default();
            tree.insert(tokens);
            tree
        });
        let sampling = Sampling { temperature: 1.0, top_p: 1.0, top_k: 0 };
        let deadline = std::time::Instant::now();
        let request = |context| Request { context, max_tokens: 1, stop_ids: &[], sampling, seed: 0, deadline };
        homes(&caches.each_ref(), &Vec::from_iter(contexts.iter().copied().map(request)))
    }

    #[test]
    fn groups_are_spread_whole_and_episodes_return_to_their_cache() {
        assert_eq!(homes_of([&[], &[]], &[&[1, 2], &[1, 2], &[1, 3], &[1, 3], &[1, 4]]), [0, 0, 1, 1, 0]);
        assert_eq!(homes_of([&[1, 2, 5], &[1, 3, 5]], &[&[1, 3, 5, 6], &[1, 3, 7], &[1, 2, 5, 6]]), [1, 1, 0]);
        // A shared system prompt must not draw every new episode to the first cache that held it.
        assert_eq!(homes_of([&[1, 2], &[]], &[&[1, 3]]), [1]);
    }
}
