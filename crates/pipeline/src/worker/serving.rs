//! Getting a policy onto an inference server, and old ones off it.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context as _, Result};
use rollbook_core::{Split, fingerprint, refuse, sha256};
use rollbook_journal::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Journal, PolicyId};
use rollbook_model::AdapterFiles;
use rollbook_rollout::{SamplerKind, Served, Server, ServerProbe};
use rollbook_settings::Settings;
use serde_json::json;

use super::Plan;
use crate::context::Context;
use crate::learner::LazyLearner;
use crate::server_probe;

pub(super) struct Serving {
    server: Server,
    /// These policies have passed their probe, each as loaded for training or for evaluation.
    probed: HashSet<(PolicyId, bool)>,
}

impl Serving {
    pub(super) fn new(settings: &Settings) -> Result<Option<Self>> {
        let server = Server::new(&settings.sampler, &settings.model.name)?;
        Ok(server.map(|server| Self { server, probed: HashSet::new() }))
    }

    /// Does `work` while the server is awake, and has been seen to run the plan's policy.
    pub(super) fn with_policy<T>(
        &mut self,
        context: &Context<'_>,
        journal: &mut Journal,
        learner: &mut LazyLearner,
        plan: &Plan,
        work: impl FnOnce(Served<'_>, &mut Journal) -> T,
    ) -> Result<T> {
        let sleeps = context.settings().sampler.sleep;
        let context_length = context.model_files(journal)?.config.context_length;
        // This may load the trainer, which must not happen while a server on the same GPU is awake.
        let is_probed = self.probed.contains(&(plan.policy, plan.round.split == Split::Train));
        let probe = if is_probed { None } else { probe_of(context, journal, learner, plan.policy)? };
        if sleeps {
            self.server.set_awake(true)?;
        }
        let loaded = self.load(context, journal, plan, probe);
        let done =
            loaded.map(|name| work(Served { server: &self.server, adapter: name.as_deref(), context_length }, journal));
        let asleep = if sleeps { self.server.set_awake(false) } else { Ok(()) };
        let done = done?;
        asleep.map(|()| done)
    }

    /// Gives the name that the policy has on the server. It is sent every time, since the server may have been restarted.
    fn load(
        &mut self,
        context: &Context<'_>,
        journal: &Journal,
        plan: &Plan,
        probe: Option<ServerProbe>,
    ) -> Result<Option<String>> {
        let policy = plan.policy;
        let settings = &context.settings().sampler;
        let folder = &settings.adapter_folder;
        // Evaluation has its own copies, since it may be at a policy that sampling has long left behind.
        let is_training = plan.round.split == Split::Train;
        let prefix = format!(
            "{}-{}-",
            journal.run(),
            fingerprint(json!([journal.store().describe(""), journal.run(), is_training]))
        );
        let ordinal = journal.policies().iter().position(|&other| other == policy).unwrap_or(0);
        let mut name = None;
        if let Some(adapter) = journal.adapter(policy)? {
            // A server's cache can outlive an adapter, so no name is ever used for other weights.
            let name = name.insert(format!("{prefix}{ordinal}-{}", &sha256(&adapter.weights)[..8]));
            let adapter = AdapterFiles { config: adapter.config, weights: adapter.weights };
            let adapter = adapter.for_server(&context.model_files(journal)?.config)?.unwrap_or(adapter);
            let covers_experts = adapter.covers_experts();
            write_adapter(folder, name, adapter).with_context(|| format!("cannot write to {}", folder.display()))?;
            let seen = settings.server_adapter_folder.clone().map_or_else(|| std::path::absolute(folder), Ok)?;
            self.server.load_adapter(name, &seen.join(&name).display().to_string(), covers_experts)?;
        }
        if !self.probed.contains(&(policy, is_training)) {
            self.check(context, journal, policy, name.as_deref(), probe)?;
            self.probed.insert((policy, is_training));
        }
        // Another worker may still be sampling from any policy within the bound.
        let kept = if is_training { context.settings().train.max_steps_off_policy + 1 } else { 1 };
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            let old = entry.file_name().to_string_lossy().into_owned();
            let old_ordinal = old.strip_prefix(&prefix).and_then(|rest| rest.split('-').next()?.parse::<usize>().ok());
            if old_ordinal.is_some_and(|old_ordinal| old_ordinal + kept <= ordinal) {
                // Another worker, or a restart, may have seen to either.
                self.server.unload(&old).ok();
                std::fs::remove_dir_all(entry.path()).ok();
            }
        }
        Ok(name)
    }

    fn check(
        &self,
        context: &Context<'_>,
        journal: &Journal,
        policy: PolicyId,
        name: Option<&str>,
        probe: Option<ServerProbe>,
    ) -> Result<()> {
        let Settings { sampler, rollout, .. } = context.settings();
        if sampler.kind == SamplerKind::LlamaCpp {
            let ids = server_probe::ids(context, journal)?;
            self.server.check_vocabulary(&ids, &context.chat(journal)?.decode(&ids)?)?;
        }
        let Some(probe) = probe else { return Ok(()) };
        if let Some(objection) = probe.run(&self.server, name, sampler.max_probe_gap).context("probing the sampler")? {
            refuse!("the server does not run {}: {objection}", journal.version(policy));
        }
        if self.probed.is_empty() {
            let tokens = rollout.max_tokens_per_episode.min(context.model_files(journal)?.config.context_length);
            self.server.check_setup(&probe.ids, rollout.sampling(), tokens).context("probing the sampler")?;
        }
        Ok(())
    }
}

/// The adapter appears whole or not at all, since the server or another worker may look at any moment.
fn write_adapter(folder: &Path, name: &str, adapter: AdapterFiles) -> Result<()> {
    let path = folder.join(name);
    if path.exists() {
        return Ok(());
    }
    std::fs::create_dir_all(folder)?;
    let scratch = tempfile::tempdir_in(folder)?;
    let staged = scratch.path().join(name);
    std::fs::create_dir(&staged)?;
    std::fs::write(staged.join(ADAPTER_CONFIG), adapter.config)?;
    std::fs::write(staged.join(ADAPTER_WEIGHTS), adapter.weights)?;
    match std::fs::rename(staged, &path) {
        Err(error) if !path.exists() => Err(error.into()),
        _ => Ok(()),
    }
}

/// Gives the trainer's side of the probe, if the server takes one.
fn probe_of(
    context: &Context<'_>,
    journal: &Journal,
    learner: &mut LazyLearner,
    policy: PolicyId,
) -> Result<Option<ServerProbe>> {
    if !context.settings().sampler.kind.loads_adapters() {
        return Ok(None);
    }
    // The base model has no stored probe, and nor has a policy that was made for another sampler.
    Ok(Some(match journal.policy_file(policy, server_probe::FILE)? {
        Some(json) => serde_json::from_slice(&json)?,
        None => server_probe::of(context, journal, learner.for_sampling(context, journal, policy)?)?,
    }))
}
