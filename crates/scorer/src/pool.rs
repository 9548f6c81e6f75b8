//! Sessions of one scorer, which outlive each batch of inputs.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use crate::{Scorer, Session, Verdict};

const LONGEST_SILENCE: Duration = Duration::from_secs(1);

/// Runs a scorer within its limit on concurrency.
pub struct Pool {
    sessions: Vec<Box<dyn Session>>,
}

impl Pool {
    /// Starts no process and sends no request until there is an input.
    pub fn new(scorer: &dyn Scorer) -> Result<Self> {
        Ok(Self { sessions: (0..scorer.max_concurrency()).map(|_| scorer.session()).collect::<Result<_>>()? })
    }

    /// Scores `inputs`, and tells `receive` of each outcome as it comes, with the input's index. While none
    /// comes, it is called with `None`, so that it can save its work during a hang. Once it returns false,
    /// no further input is begun, but it is still told of those under way.
    pub fn score(&mut self, inputs: &[&Value], receive: impl FnMut(Option<(usize, Result<Verdict>)>) -> bool) {
        self.run(inputs, |session, input| session.score(input), receive);
    }

    /// The same, for inputs that may be groups.
    pub fn score_each(
        &mut self,
        inputs: &[&Value],
        receive: impl FnMut(Option<(usize, Result<Vec<Verdict>>)>) -> bool,
    ) {
        self.run(inputs, |session, input| session.score_each(input), receive);
    }

    fn run<T: Send>(
        &mut self,
        inputs: &[&Value],
        score: fn(&mut dyn Session, &Value) -> T,
        mut receive: impl FnMut(Option<(usize, T)>) -> bool,
    ) {
        let next = &AtomicUsize::new(0);
        let (sender, outcomes) = mpsc::channel();
        std::thread::scope(|scope| {
            for session in self.sessions.iter_mut().take(inputs.len()) {
                let sender = sender.clone();
                scope.spawn(move || {
                    // It waits to be heard, so that it begins nothing after a failure that ends the work.
                    loop {
                        let index = next.fetch_add(1, Ordering::SeqCst);
                        let Some(input) = inputs.get(index) else { break };
                        let (heard, wait) = mpsc::channel::<()>();
                        sender.send(((index, score(session.as_mut(), input)), heard)).ok();
                        wait.recv().ok();
                    }
                });
            }
            drop(sender);
            loop {
                let (outcome, _heard) = match outcomes.recv_timeout(LONGEST_SILENCE) {
                    Err(RecvTimeoutError::Disconnected) => break,
                    received => received.ok().unzip(),
                };
                if !receive(outcome) {
                    next.store(inputs.len(), Ordering::SeqCst);
                }
            }
        });
    }
}
