//! Gathers the requests of many threads into batches for one sampler.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use rollbook_core::{Request, RoutedCompletion, Sampler, Sampling};

/// A request that can be sent to another thread.
struct Job {
    seat: usize,
    context: Vec<u32>,
    max_tokens: usize,
    stop_ids: Vec<u32>,
    sampling: Sampling,
    seed: u64,
    deadline: Instant,
    known_routes: Option<usize>,
    answer: Sender<Result<RoutedCompletion>>,
}

/// One thread's place at the sampler. Batches wait for it until it is dropped.
pub(crate) struct LocalSeat {
    number: usize,
    pub context_length: usize,
    /// `None` says that a seat was given up.
    jobs: Sender<Option<Job>>,
}

pub(crate) struct Batcher {
    seats: usize,
    /// How long to wait for one more request. With `None`, every seat is waited for.
    linger: Option<Duration>,
    jobs: Receiver<Option<Job>>,
}

pub(crate) fn seats(count: usize, context_length: usize, linger: Option<Duration>) -> (Vec<LocalSeat>, Batcher) {
    let (sender, jobs) = mpsc::channel();
    let seats = (0..count).map(|number| LocalSeat { number, context_length, jobs: sender.clone() });
    (seats.collect(), Batcher { seats: count, linger, jobs })
}

impl LocalSeat {
    pub(crate) fn sample(&self, request: Request<'_>, known_routes: Option<usize>) -> Result<RoutedCompletion> {
        let Request { context, max_tokens, stop_ids, sampling, seed, deadline } = request;
        let (answer, answered) = mpsc::channel();
        let context = context.to_vec();
        let stop_ids = stop_ids.to_vec();
        self.jobs
            .send(Some(Job {
                seat: self.number,
                context,
                max_tokens,
                stop_ids,
                sampling,
                seed,
                deadline,
                known_routes,
                answer,
            }))
            .ok();
        answered.recv().unwrap_or_else(|_| Err(anyhow!("the sampler gave no answer")))
    }
}

impl Drop for LocalSeat {
    fn drop(&mut self) {
        self.jobs.send(None).ok();
    }
}

impl Batcher {
    /// Answers requests until every seat has been given up.
    pub(crate) fn drive(mut self, sampler: &mut dyn Sampler) {
        let mut waiting: Vec<Job> = Vec::new();
        loop {
            let patience = self.linger.filter(|_| !waiting.is_empty()).unwrap_or(Duration::MAX);
            match self.jobs.recv_timeout(patience) {
                Ok(Some(job)) => waiting.push(job),
                Ok(None) => self.seats -= 1,
                Err(RecvTimeoutError::Timeout) => answer(sampler, std::mem::take(&mut waiting)),
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if waiting.len() >= self.seats.max(1) {
                answer(sampler, std::mem::take(&mut waiting));
            }
        }
    }
}

fn answer(sampler: &mut dyn Sampler, mut jobs: Vec<Job>) {
    jobs.sort_by_key(|job| job.seat);
    let requests = jobs.iter().map(|job| {
        let Job { max_tokens, sampling, seed, deadline, .. } = *job;
        Request { context: &job.context, max_tokens, stop_ids: &job.stop_ids, sampling, seed, deadline }
    });
    let known = Vec::from_iter(jobs.iter().map(|job| job.known_routes.unwrap_or(usize::MAX)));
    for (job, completion) in jobs.iter().zip(sampler.sample_routed(&Vec::from_iter(requests), &known)) {
        job.answer.send(completion).ok();
    }
}
