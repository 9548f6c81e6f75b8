//! Carries the requests of many threads to one sampler, and its answers back.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Result, anyhow};
use rollbook_core::{News, Request, RoutedCompletion, Sampler, SeatedRequest};

/// A sampler with nothing to do waits this long for one more request. Siblings that start together share their logits.
const GATHERING: Duration = Duration::from_millis(5);

/// When requests join the batch.
#[derive(Clone, Copy)]
pub(crate) enum Batching {
    /// As they come.
    Continuous,
    /// A batch is answered whole, and begins once every seat has asked, or none has for `linger`. With no linger, what
    /// is batched together never depends on timing.
    TurnByTurn { linger: Option<Duration> },
}

enum Note {
    Request(SeatedRequest, Sender<Result<RoutedCompletion>>),
    Vacated(usize),
}

/// The way to a batcher.
#[derive(Clone)]
struct Post {
    notes: Sender<Note>,
    has_unread: Arc<AtomicBool>,
}

impl Post {
    fn send(&self, note: Note) {
        self.notes.send(note).ok();
        self.has_unread.store(true, Ordering::SeqCst);
    }
}

/// One thread's place, which it holds until this is dropped.
pub(crate) struct Place {
    pub number: usize,
    post: Post,
}

impl Place {
    pub(crate) fn sample(&self, request: Request<'_>, known_routes: Option<usize>) -> Result<RoutedCompletion> {
        let (answer, answered) = mpsc::channel();
        let request = SeatedRequest::new(self.number, &request, known_routes.unwrap_or(usize::MAX));
        self.post.send(Note::Request(request, answer));
        answered.recv().unwrap_or_else(|_| Err(anyhow!("the sampler gave no answer")))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.post.send(Note::Vacated(self.number));
    }
}

pub(crate) struct Batcher {
    batching: Batching,
    post: Post,
    notes: Receiver<Note>,
    /// How many places have been given out, and how many of those are still held.
    given: usize,
    held: usize,
    /// What the sampler has not been told yet.
    news: News,
    /// Where each unanswered request's answer goes.
    askers: HashMap<usize, Sender<Result<RoutedCompletion>>>,
    /// The places that the caller has not been told of yet.
    vacated: VecDeque<usize>,
}

impl Batcher {
    pub(crate) fn new(batching: Batching) -> Self {
        let (sender, notes) = mpsc::channel();
        Self {
            batching,
            post: Post { notes: sender, has_unread: Arc::default() },
            notes,
            given: 0,
            held: 0,
            news: News::default(),
            askers: HashMap::new(),
            vacated: VecDeque::new(),
        }
    }

    pub(crate) fn new_place(&mut self) -> Place {
        self.given += 1;
        self.held += 1;
        Place { number: self.given - 1, post: self.post.clone() }
    }

    /// Answers requests until a place is given up, and gives its number. It gives `None` once none is held.
    /// Episodes on a server ask for nothing here, and need no `sampler`.
    pub(crate) fn next_vacated(&mut self, mut sampler: Option<&mut (dyn Sampler + '_)>) -> Option<usize> {
        loop {
            self.post.has_unread.store(false, Ordering::SeqCst);
            while let Ok(note) = self.notes.try_recv() {
                self.read(note);
            }
            if !self.vacated.is_empty() || self.held == 0 {
                return self.vacated.pop_front();
            }
            match (self.notes.recv_timeout(self.patience()), &mut sampler) {
                (Ok(note), _) => self.read(note),
                (Err(_), Some(sampler)) => self.answer(*sampler),
                (Err(_), None) => {}
            }
        }
    }

    fn read(&mut self, note: Note) {
        match note {
            Note::Request(request, asker) => {
                self.askers.insert(request.seat, asker);
                self.news.requests.push(request);
            }
            Note::Vacated(number) => {
                self.held -= 1;
                self.news.vacated.push(number);
                self.vacated.push_back(number);
            }
        }
    }

    /// How long to wait for one more note before the sampler goes on.
    fn patience(&self) -> Duration {
        let is_sampling = self.askers.len() > self.news.requests.len();
        match self.batching {
            _ if self.askers.is_empty() => Duration::MAX,
            _ if is_sampling || self.askers.len() >= self.held => Duration::ZERO,
            Batching::Continuous => GATHERING,
            Batching::TurnByTurn { linger } => linger.unwrap_or(Duration::MAX),
        }
    }

    fn answer(&mut self, sampler: &mut dyn Sampler) {
        let mut news = std::mem::take(&mut self.news);
        news.requests.sort_by_key(|request| request.seat);
        let has_unread = &self.post.has_unread;
        let answers = match self.batching {
            Batching::Continuous => sampler.work(news, &|| has_unread.load(Ordering::SeqCst)),
            Batching::TurnByTurn { .. } => sampler.answer_all(&news.requests),
        };
        for (seat, answer) in answers {
            self.askers.remove(&seat).map(|asker| asker.send(answer));
        }
    }
}
