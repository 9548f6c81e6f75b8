//! `serve --policy`: a stored policy behind the gateway.

use std::net::SocketAddr;

use anyhow::Result;
use rollbook_chat::Chat;
use rollbook_core::Progress;
use rollbook_journal::{FoundPolicy, PolicyChoice};
use rollbook_model::ModelFiles;
use rollbook_rollout::PolicyServer;
use rollbook_settings::{ModelSettings, RolloutSettings};
use rollbook_store::Store;
use rollbook_train::{Checkpoint, Job, check_devices};

use crate::learner::stored_adapter;
use crate::stop::Stop;

/// Where a policy is served, and to whom.
pub struct Serve<'a> {
    /// `RUN@STEP`, or a run for its best policy.
    pub policy: &'a str,
    /// An address and a port.
    pub listen: &'a str,
    /// The bearer token that requests must have.
    pub token: &'a str,
}

/// The part of `policies.settings` that serving needs.
#[derive(serde::Deserialize)]
struct Trained {
    model: ModelSettings,
    rollout: RolloutSettings,
}

impl Serve<'_> {
    /// Tells `announce` the policy's version and the address, and then answers until it is time to stop.
    pub fn run(
        &self,
        store: &Store,
        stop: &Stop,
        progress: &dyn Progress,
        announce: impl FnOnce(&str, SocketAddr) -> Result<()>,
    ) -> Result<()> {
        let FoundPolicy { journal, policy, .. } = PolicyChoice::parse(self.policy).or_best().find(store)?;
        let row = journal.policy_row(policy)?;
        let Trained { model, rollout, .. } = serde_json::from_str(&row.settings)?;
        let files = ModelFiles::pinned(&row.base_model, &row.base_revision, &row.policy_version, progress)?;
        let files = model.applied_to(files)?;
        let server = PolicyServer::listen(self.listen, self.token)?;
        let chat = Chat::read(&files.folder, &[], &model.template_options)?;
        let tokens = rollout.max_tokens_per_episode.min(files.config.context_length);
        let mut learner = rollbook_train::Device::Auto
            .load(&files, Job { precision: model.precision, rank: model.lora_rank, tokens })?;
        match stored_adapter(&journal, policy)? {
            Some(adapter) => learner.restore(&Checkpoint { adapter, optimizer: None })?,
            None => learner.reset(model.lora(), 0),
        }
        announce(&row.policy_version, server.address())?;
        let is_over = || stop.is_due() || check_devices().is_err();
        server.serve(learner.sampler()?.as_mut(), &chat, rollout.sampling(), rollout.budgets(), &is_over);
        check_devices()
    }
}
