//! The model in memory, and which stored policy it holds.

use std::sync::PoisonError;

use anyhow::{Context as _, Result};
use rollbook_bench::Effort;
use rollbook_core::Sampler;
use rollbook_journal::{Journal, PolicyId};
use rollbook_model::AdapterFiles;
use rollbook_rollout::Server;
use rollbook_settings::Settings;
use rollbook_train::{Checkpoint, Learner, Placement};

use crate::context::Context;

/// A learner that is loaded when a stage first needs it.
///
/// Unless it is known to hold just what was committed, its state is read from the store, so that nothing builds on
/// an update that was lost.
#[derive(Default)]
pub(crate) struct LazyLearner {
    loaded: Option<Box<dyn Learner>>,
    held: Option<Held>,
    /// It is of the policy that is held, and has the prefixes that the stage at hand has computed.
    sampler: Option<Box<dyn Sampler>>,
    /// `bench` reads this.
    pub effort: Effort,
}

/// A committed policy that the learner holds unchanged.
#[derive(Clone, Copy)]
struct Held {
    policy: PolicyId,
    has_optimizer: bool,
}

impl LazyLearner {
    /// Gives the model under `policy`, to sample from or to ask for log-probabilities.
    pub(crate) fn for_sampling(
        &mut self,
        context: &Context<'_>,
        journal: &Journal,
        policy: PolicyId,
    ) -> Result<&dyn Learner> {
        let learner = load_once(&mut self.loaded, context, journal)?;
        if self.held.is_none_or(|held| held.policy != policy) {
            self.held = None;
            self.sampler = None;
            restore(learner, context.settings(), journal, policy, false)?;
            self.held = Some(Held { policy, has_optimizer: false });
        }
        Ok(learner)
    }

    /// Gives a sampler of `policy`, which is the one that was kept if there is one.
    pub(crate) fn take_sampler(
        &mut self,
        context: &Context<'_>,
        journal: &Journal,
        policy: PolicyId,
    ) -> Result<Box<dyn Sampler>> {
        match self.sampler.take().filter(|_| self.held.is_some_and(|held| held.policy == policy)) {
            Some(kept) => Ok(kept),
            None => self.for_sampling(context, journal, policy)?.sampler(),
        }
    }

    pub(crate) fn keep_sampler(&mut self, sampler: Box<dyn Sampler>) {
        self.sampler = Some(sampler);
    }

    /// Frees the sampler's cache.
    pub(crate) fn drop_sampler(&mut self) {
        self.sampler = None;
    }

    /// Gives the model under `policy` with its optimizer. Until [`Self::committed`], it counts as holding no policy.
    pub(crate) fn for_update(
        &mut self,
        context: &Context<'_>,
        journal: &Journal,
        policy: PolicyId,
    ) -> Result<&mut dyn Learner> {
        let learner = load_once(&mut self.loaded, context, journal)?;
        if !self.held.take().is_some_and(|held| held.policy == policy && held.has_optimizer) {
            restore(learner, context.settings(), journal, policy, true)?;
        }
        Ok(learner)
    }

    /// Notes that the learner's state is now in the store, as `policy`.
    pub(crate) fn committed(&mut self, policy: PolicyId) {
        self.held = Some(Held { policy, has_optimizer: true });
    }
}

fn load_once<'l>(
    slot: &'l mut Option<Box<dyn Learner>>,
    context: &Context<'_>,
    journal: &Journal,
) -> Result<&'l mut dyn Learner> {
    let learner = match slot.take() {
        Some(learner) => learner,
        None => load(context, journal)?,
    };
    Ok(slot.insert(learner).as_mut())
}

fn load(context: &Context<'_>, journal: &Journal) -> Result<Box<dyn Learner>> {
    let settings = context.settings();
    let files = context.model_files(journal)?;
    let mut weights = context.shared.weights.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(loaded) = &*weights {
        return Ok(loaded.sibling());
    }
    // A server on the same GPU is awake when it starts, and after a sampler was killed.
    if settings.sampler.sleep
        && let Some(server) = Server::new(&settings.sampler, &settings.model.name)?
    {
        server.set_awake(false)?;
    }
    let hardware = settings.hardware(context.shared.samplers);
    let learner = weights.insert(hardware.load(files, settings.job(files.config.context_length))?).sibling();
    let Placement { device, precision, bytes } = learner.placement();
    let gigabytes = *bytes as f64 / 1e9;
    let weights = settings.model.quantize.map_or(String::new(), |bits| format!(" with weights of {bits} bits"));
    context
        .progress
        .note(&format!("model: on {device}, in {precision}{weights}; training takes up to about {gigabytes:.1} GB"));
    Ok(learner)
}

fn restore(
    learner: &mut dyn Learner,
    settings: &Settings,
    journal: &Journal,
    policy: PolicyId,
    with_optimizer: bool,
) -> Result<()> {
    tracing::debug!(%policy, with_optimizer, "reading a policy from the store");
    let mut read = || {
        let Some(adapter) = stored_adapter(journal, policy)? else {
            learner.reset(settings.model.lora(), settings.seed);
            return Ok(());
        };
        let optimizer = if with_optimizer { journal.optimizer(policy)? } else { None };
        learner.restore(&Checkpoint { adapter, optimizer })
    };
    read().with_context(|| format!("the policy {policy}"))
}

/// Reads the adapter of `policy`. The base model has none.
pub(crate) fn stored_adapter(journal: &Journal, policy: PolicyId) -> Result<Option<AdapterFiles>> {
    Ok(journal.adapter(policy)?.map(|stored| AdapterFiles { config: stored.config, weights: stored.weights }))
}
