//! Which rollout a request belongs to. Each rollout has a key, which opens no other.

use std::collections::{HashMap, VecDeque};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};

use rollbook_core::sha256;

use super::call::Letter;
use super::protocol::History;

/// How many ended rollouts are remembered, so that a repeated report is still answered.
const MAX_ENDED: usize = 65_536;
const KEY_SEPARATOR: &str = "--";

/// SageMaker's SDK sends a bearer token that only AWS can check, so the id that it is given carries the key.
pub(crate) fn trajectory_id(id: &str, key: &str) -> String {
    format!("{id}{KEY_SEPARATOR}{key}")
}

#[derive(Clone)]
pub(super) struct Rollout {
    id: String,
    pub mailbox: Sender<Letter>,
    /// It is `None` once the rollout has ended.
    pub history: Option<Arc<Mutex<History>>>,
}

#[derive(Default)]
pub(super) struct Keys {
    /// They are held by a hash of the key, so that the time of a look-up tells nothing of it.
    known: HashMap<String, Rollout>,
    ended: VecDeque<String>,
}

/// What a request says of whose it is.
#[derive(Default)]
pub(super) struct Claims<'a> {
    pub keys: Vec<&'a str>,
    /// Each is a rollout's id, perhaps with its key.
    pub ids: Vec<&'a str>,
}

impl Keys {
    pub(super) fn open(&mut self, id: &str, key: &str) -> Receiver<Letter> {
        let (mailbox, letters) = mpsc::channel();
        let rollout = Rollout { id: id.to_owned(), mailbox, history: Some(Arc::default()) };
        self.known.insert(sha256(key.as_bytes()), rollout);
        letters
    }

    pub(super) fn close(&mut self, key: &str) {
        let hash = sha256(key.as_bytes());
        self.known.entry(hash.clone()).and_modify(|rollout| rollout.history = None);
        self.ended.push_back(hash);
        if let Some(oldest) = (self.ended.len() > MAX_ENDED).then(|| self.ended.pop_front()).flatten() {
            self.known.remove(&oldest);
        }
    }

    /// Finds the rollout whose key the request has, unless the request names any other.
    pub(super) fn find(&self, claims: &Claims<'_>) -> Option<Rollout> {
        let in_ids = claims.ids.iter().filter_map(|id| Some(id.rsplit_once(KEY_SEPARATOR)?.1));
        let keys = claims.keys.iter().copied().chain(in_ids);
        let (key, rollout) = keys.into_iter().find_map(|key| Some((key, self.known.get(&sha256(key.as_bytes()))?)))?;
        let is_own = |id: &&str| *id == rollout.id || *id == trajectory_id(&rollout.id, key);
        claims.ids.iter().all(is_own).then(|| rollout.clone())
    }
}
