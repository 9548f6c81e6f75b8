//! Getting a policy onto an inference server, and old ones off it.

use std::path::Path;

use anyhow::{Context, Result};
use rollbook_core::{Split, fingerprint, refuse, sha256};
use rollbook_journal::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
use rollbook_model::AdapterFiles;
use rollbook_rollout::{SamplerKind, Served, Server};
use serde_json::json;

use super::rollout::Plan;
use crate::run::Run;

impl Run<'_> {
    /// Does `work` while the server is awake, and has been seen to run the plan's policy.
    pub(super) fn on_server<T>(&self, server: &Server, plan: &Plan, work: impl FnOnce(Served<'_>) -> T) -> Result<T> {
        let (sleeps, context_length) = (self.settings().sampler.sleep, self.model_files()?.config.context_length);
        let set_awake = |is_awake| if sleeps { server.set_awake(is_awake) } else { Ok(()) };
        set_awake(true)?;
        let done =
            self.load(server, plan).map(|name| work(Served { server, adapter: name.as_deref(), context_length }));
        let asleep = set_awake(false);
        done.and_then(|done| asleep.map(|()| done))
    }

    /// Gives the name that the policy has on the server. It is sent every time, since the server may have been restarted.
    fn load(&self, server: &Server, plan: &Plan) -> Result<Option<String>> {
        let (settings, policy) = (&self.settings().sampler, plan.policy);
        // Evaluation has its own copies, since it may be at a policy that sampling has long left behind.
        let is_training = plan.round.split == Split::Train;
        let family = format!(
            "{}-{}-",
            self.ledger.run(),
            fingerprint(json!([self.store.describe(""), self.ledger.run(), is_training]))
        );
        let place = self.ledger.policies().iter().position(|&own| own == policy).unwrap_or(0);
        let name = crate::resources::stored_adapter(&self.ledger, policy)?.map(|files| {
            // A server's cache can outlive an adapter, so no name is ever used for other weights.
            let name = format!("{family}{place}-{}", &sha256(&files.weights)[..8]);
            shelve(&settings.adapter_folder, &name, files)
                .with_context(|| format!("cannot write to {}", settings.adapter_folder.display()))?;
            let seen = settings
                .server_adapter_folder
                .clone()
                .map_or_else(|| std::path::absolute(&settings.adapter_folder), Ok)?;
            server.load(&name, &seen.join(&name).display().to_string()).map(|()| name)
        });
        let name = name.transpose()?;
        if !self.resources.probed.borrow().contains(&name) {
            self.check_server(server, plan, name.as_deref())?;
            self.resources.probed.borrow_mut().insert(name.clone());
        }
        // Another worker may still be sampling from any policy within the bound.
        let kept = if is_training { self.settings().train.max_steps_off_policy + 1 } else { 1 };
        for entry in std::fs::read_dir(&settings.adapter_folder).into_iter().flatten().flatten() {
            let old = entry.file_name().to_string_lossy().into_owned();
            let own = old.strip_prefix(&family).and_then(|rest| rest.split('-').next()?.parse::<usize>().ok());
            if own.is_some_and(|own| own + kept <= place) {
                // Another worker, or a restart, may have seen to either.
                server.unload(&old).ok();
                std::fs::remove_dir_all(entry.path()).ok();
            }
        }
        Ok(name)
    }

    fn check_server(&self, server: &Server, plan: &Plan, name: Option<&str>) -> Result<()> {
        let settings = &self.settings().sampler;
        if settings.kind == SamplerKind::LlamaCpp {
            let ids = self.probe_ids()?;
            server.check_vocabulary(&ids, &self.chat()?.decode(&ids)?)?;
        } else if settings.kind.loads_adapters() {
            let probe = self.probe(plan.policy)?;
            let [base, again, policy] =
                [None, None, name].map(|adapter| server.score(adapter, &probe.ids).context("probing the sampler"));
            if let Some(objection) = probe.objection([&base?, &again?, &policy?], settings.max_probe_gap) {
                refuse!("the server does not run {}: {objection}", self.ledger.version(plan.policy));
            }
        }
        Ok(())
    }
}

/// The adapter appears whole or not at all, since the server or another worker may look at any moment.
fn shelve(folder: &Path, name: &str, files: AdapterFiles) -> Result<()> {
    if !folder.join(name).exists() {
        std::fs::create_dir_all(folder)?;
        let scratch = tempfile::tempdir_in(folder)?;
        let staged = scratch.path().join(name);
        std::fs::create_dir(&staged)?;
        std::fs::write(staged.join(ADAPTER_CONFIG), files.config)?;
        std::fs::write(staged.join(ADAPTER_WEIGHTS), files.weights)?;
        std::fs::rename(staged, folder.join(name))
            .or_else(|error| if folder.join(name).exists() { Ok(()) } else { Err(error) })?;
    }
    Ok(())
}
