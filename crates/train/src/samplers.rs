//! One sampler on each replica, which together answer as one.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use rollbook_core::{Answer, Completion, DeviceFailed, News, Request, RoutedCompletion, Sampler, SeatedRequest};
use rollbook_model::{Adapter, Cpu, Kernels, PrefixTree, TreeSampler};

use crate::replica::{Replica, in_parallel};

pub(crate) struct Samplers<K: Kernels>(Vec<OnReplica<K>>);

struct OnReplica<K: Kernels> {
    replica: Replica<K>,
    sampler: TreeSampler<K>,
    /// The seats that wait for its answer.
    owed: BTreeSet<usize>,
}

impl<K: Kernels> Samplers<K> {
    pub(crate) fn new(replicas: &[Replica<K>], adapter: &Adapter<Cpu>) -> Result<Self> {
        let samplers = in_parallel(replicas.to_vec(), |replica| {
            replica.release_memory()?;
            let sampler = replica.run(|| Ok(TreeSampler::of(replica.model.under(adapter))))?;
            Ok(OnReplica { replica, sampler, owed: BTreeSet::new() })
        });
        samplers.into_iter().collect::<Result<_>>().map(Self)
    }

    fn homes(&self, requests: &[Request<'_>]) -> Vec<usize> {
        let caches = Vec::from_iter(self.0.iter().map(|own| own.sampler.cached()));
        match caches.len() {
            1 => vec![0; requests.len()],
            _ => homes(&caches, self.0.iter().map(|own| own.owed.len()).collect(), requests),
        }
    }
}

/// The cache for each request: one that holds the most of its context or is empty, and of those, the one with the least to do.
/// So an episode stays where it began, and a group shares its prompt.
fn homes(caches: &[&PrefixTree], mut loads: Vec<usize>, requests: &[Request<'_>]) -> Vec<usize> {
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
        self.0[0].sampler.context_length()
    }

    fn computed_tokens(&self) -> usize {
        self.0.iter().map(|own| own.sampler.computed_tokens()).sum()
    }

    fn sample(&mut self, requests: &[Request<'_>]) -> Vec<Result<Completion>> {
        let answers = self.sample_routed(requests, &vec![usize::MAX; requests.len()]);
        answers.into_iter().map(|answer| Ok(answer?.completion)).collect()
    }

    fn sample_routed(&mut self, requests: &[Request<'_>], known: &[usize]) -> Vec<Result<RoutedCompletion>> {
        let homes = self.homes(requests);
        let mut answers = in_parallel(self.0.iter_mut().zip(0..).collect(), |(own, index)| {
            let seats = (0..requests.len()).filter(|&seat| homes[seat] == index);
            let seated = Vec::from_iter(seats.map(|seat| SeatedRequest::new(seat, &requests[seat], known[seat])));
            own.owed.extend(seated.iter().map(|request| request.seat));
            own.unless_failed(|sampler| sampler.answer_all(&seated)).into_iter()
        });
        homes.into_iter().filter_map(|home| Some(answers[home].next()?.1)).collect()
    }

    fn is_batch_invariant(&self) -> bool {
        K::IS_BATCH_INVARIANT
    }

    /// When one replica has an answer, the others pause at the end of their round.
    fn work(&mut self, News { requests, vacated }: News, is_wanted: &(dyn Fn() -> bool + Sync)) -> Vec<Answer> {
        let homes = self.homes(&Vec::from_iter(requests.iter().map(SeatedRequest::request)));
        let mut shares = Vec::from_iter(self.0.iter().map(|_| News { requests: Vec::new(), vacated: vacated.clone() }));
        for (request, home) in requests.into_iter().zip(homes) {
            self.0[home].owed.insert(request.seat);
            shares[home].requests.push(request);
        }
        let has_answers = AtomicBool::new(false);
        let answers = in_parallel(self.0.iter_mut().zip(shares).collect(), |(own, news)| {
            let is_wanted = || is_wanted() || has_answers.load(Ordering::Relaxed);
            let answers = own.unless_failed(|sampler| sampler.work(news, &is_wanted));
            has_answers.fetch_or(!answers.is_empty(), Ordering::Relaxed);
            answers
        });
        answers.into_iter().flatten().collect()
    }
}

impl<K: Kernels> OnReplica<K> {
    /// If the GPU fails, so does every request that it owes, since any of them may have drawn from garbage.
    fn unless_failed(&mut self, sample: impl FnOnce(&mut TreeSampler<K>) -> Vec<Answer>) -> Vec<Answer> {
        let answers = self.replica.run(|| {
            let answers = sample(&mut self.sampler);
            match answers.iter().find_map(|(_, answer)| answer.as_ref().err()?.downcast_ref::<DeviceFailed>()) {
                Some(failed) => Err(failed.clone().into()),
                None => Ok(answers),
            }
        });
        let mut answers = answers
            .unwrap_or_else(|error| self.owed.iter().map(|&seat| (seat, Err(anyhow::anyhow!("{error:#}")))).collect());
        answers.retain(|(seat, _)| self.owed.remove(seat));
        answers
    }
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
        homes(&caches.each_ref(), vec![0; 2], &Vec::from_iter(contexts.iter().copied().map(request)))
    }

    #[test]
    fn groups_are_spread_whole_and_episodes_return_to_their_cache() {
        assert_eq!(homes_of([&[], &[]], &[&[1, 2], &[1, 2], &[1, 3], &[1, 3], &[1, 4]]), [0, 0, 1, 1, 0]);
        assert_eq!(homes_of([&[1, 2, 5], &[1, 3, 5]], &[&[1, 3, 5, 6], &[1, 3, 7], &[1, 2, 5, 6]]), [1, 1, 0]);
        // A shared system prompt must not draw every new episode to the first cache that held it.
        assert_eq!(homes_of([&[1, 2], &[]], &[&[1, 3]]), [1]);
    }
}
