//! Each run's tokenizer, read when a query first asks for it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow};
use rollbook_chat::Vocabulary;
use rollbook_store::{Log, Store};

pub(crate) struct Vocabularies {
    store: Store,
    known: Mutex<HashMap<String, Arc<Vocabulary>>>,
}

impl Vocabularies {
    pub(crate) fn new(store: &Store) -> Self {
        Self { store: store.clone(), known: Mutex::default() }
    }

    pub(crate) fn of(&self, run: &str) -> Result<Arc<Vocabulary>> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(vocabulary) = known.get(run) {
            return Ok(vocabulary.clone());
        }
        let read = || {
            let log = Log::open(&self.store, run)?;
            let file = log.files().find(|file| file.tokenizer_of().is_some());
            let file = file
                .with_context(|| format!("the run `{run}` has no tokenizer; an import takes one with --tokenizer"))?;
            Vocabulary::from_json(&self.store.read(file)?)
        };
        // The store's methods block, which a query's own threads may not while they hold a worker.
        let found = tokio::task::block_in_place(|| std::thread::scope(|scope| scope.spawn(read).join()));
        let vocabulary = Arc::new(found.map_err(|_| anyhow!("reading the tokenizer of `{run}` failed"))??);
        known.insert(run.to_owned(), vocabulary.clone());
        Ok(vocabulary)
    }
}
