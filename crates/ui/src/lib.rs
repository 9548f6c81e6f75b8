//! `rollbook ui`: the viewer over a whole store, on loopback.
//!
//! `runs` follows the store and keeps a view of each run, `api` answers from those, and `http` lets in only the page that
//! has the token. A person's own SQL runs in a process of its own, which `bounded` ends at a limit of time or memory.
//!
//! A run that cannot be read is shown with the cause, and keeps no other from being shown. Only rollbook's binary uses this crate.

#![doc(hidden)]

mod api;
mod bounded;
mod http;
mod runs;

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use rollbook_core::BlameInput;
use rollbook_store::Store;

use crate::api::Api;
use crate::bounded::Bounded;
use crate::runs::Runs;

/// What to serve, and where.
pub struct Ui {
    /// The store's folder or URL.
    pub store: PathBuf,
    /// 0 is any that is free.
    pub port: u16,
    /// The time that a person's query or reward may take.
    pub max_query_time: std::time::Duration,
}

impl Ui {
    /// Reads the store, tells `announce` the address with its token, and then serves for good.
    pub fn serve(&self, announce: impl FnOnce(&str) -> Result<()>) -> Result<()> {
        let store = Store::open(&self.store)?;
        let runtime = tokio::runtime::Runtime::new()?;
        let listener = runtime.block_on(tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, self.port)));
        let listener = listener.blame(format!("cannot listen on port {}; choose another with --port", self.port))?;
        let runs = Arc::new(Runs::new(store));
        runs.refresh()?;
        let followed = runs.clone();
        std::thread::Builder::new().spawn(move || followed.follow())?;

        let token = uuid::Uuid::new_v4().simple().to_string();
        // Browsers send no fragment to any server, so the token reaches no log.
        announce(&format!("http://{}/#token={token}", listener.local_addr()?))?;
        let api = Api { runs, bounded: Bounded::new(self.store.clone(), self.max_query_time) };
        Ok(runtime.block_on(axum::serve(listener, http::router(api, &token)).into_future())?)
    }
}
