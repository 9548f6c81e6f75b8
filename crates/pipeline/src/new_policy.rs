//! The row and the files that a new policy is stored as.

use anyhow::Result;
use rollbook_core::Phase;
use rollbook_journal::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Journal, OPTIMIZER, PolicyId};
use rollbook_store::Draft;
use rollbook_store::rows::PolicyRow;
use rollbook_train::{Checkpoint, Learner};
use serde_json::json;

use crate::context::Context;
use crate::{pins, server_probe};

/// Gives the commit of the base model on the hub. A folder has none.
pub(crate) fn hub_revision<'c>(context: &'c Context<'_>, journal: &Journal) -> Result<Option<&'c str>> {
    let revision = context.model_files(journal)?.revision.as_str();
    Ok(context.pipeline.model_folder.is_none().then_some(revision))
}

/// Makes the row of `policy`, whose parent is the latest one.
pub(crate) fn row(context: &Context<'_>, journal: &Journal, policy: PolicyId) -> Result<PolicyRow> {
    let settings = context.settings();
    let is_trained = policy != PolicyId::BASE;
    let version = format!("{}/{policy}", journal.run());
    let mut kept = json!({
        "seed": settings.seed,
        "model": settings.model,
        "optimizer": settings.optimizer,
        "rollout": settings.rollout,
        "system": settings.tasks.system,
        "tools": context.environment(journal)?.tools(),
    });
    match policy.phase {
        Phase::Base => {}
        Phase::Sft => kept["sft"] = pins::of_warm_up(&context.pipeline),
        Phase::Rl => kept["train"] = json!(settings.train),
    }
    Ok(PolicyRow {
        run_id: journal.run().to_owned(),
        parent_version: is_trained.then(|| journal.version(journal.latest_policy())),
        phase: policy.phase,
        step: policy.step,
        base_model: match settings.fixed_model() {
            Some(name) => name.to_owned(),
            None => context.pipeline.base_model()?,
        },
        base_revision: context.model_files(journal)?.revision.clone(),
        adapter_path: (is_trained || settings.from.adapter.is_some()).then(|| format!("policies/{version}")),
        policy_version: version,
        settings: kept.to_string(),
    })
}

/// Adds the learner's state to `draft`, as `policy`.
pub(crate) fn add(
    context: &Context<'_>,
    journal: &Journal,
    learner: &dyn Learner,
    policy: PolicyId,
    draft: &mut Draft,
) -> Result<()> {
    let row = row(context, journal, policy)?;
    let Checkpoint { adapter, optimizer } = learner.checkpoint(&row.base_model, hub_revision(context, journal)?)?;
    draft.add_policy_file(format!("{policy}/{ADAPTER_CONFIG}"), adapter.config);
    draft.add_policy_file(format!("{policy}/{ADAPTER_WEIGHTS}"), adapter.weights);
    // RL does not inherit the warm-up's optimizer, whose moments come from another loss.
    if let Some(state) = optimizer.filter(|_| policy.phase == Phase::Rl) {
        draft.add_policy_file(format!("{policy}/{OPTIMIZER}"), state);
    }
    if context.settings().sampler.kind.loads_adapters() {
        let probe = server_probe::of(context, journal, learner)?;
        draft.add_policy_file(format!("{policy}/{}", server_probe::FILE), serde_json::to_vec(&probe)?);
    }
    draft.add_rows(&[row])
}
