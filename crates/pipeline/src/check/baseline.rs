//! Checks of what the starting policy did on the validation tasks.

use anyhow::Result;
use rollbook_audit::Finding;
use rollbook_audit::checks::{self, Graded};
use rollbook_core::{Episode, Split};
use rollbook_journal::{Journal, RolloutSet, Success};
use rollbook_query::Snapshot;
use rollbook_reward::Scoring;
use rollbook_store::rows::{RolloutRow, Severity};
use serde_json::json;

use crate::context::Context;
use crate::file::Pipeline;

/// Evaluates the base policy of another pipeline on its validation tasks, in a run of its own.
pub(crate) type EvaluateBase<'a> = &'a dyn Fn(Pipeline) -> Result<Option<Success>>;

pub(super) fn check(
    context: &Context<'_>,
    journal: &mut Journal,
    set: RolloutSet,
    baseline: &[(RolloutRow, Episode)],
    evaluate_base: EvaluateBase<'_>,
) -> Result<Vec<Finding>> {
    let start = journal.starting_policy();
    let Some(success) = journal.success(start, Split::Val) else { return Ok(Vec::new()) };
    let graded = grade(context, journal, set)?;
    let settings = context.settings();
    let useful = settings.check.min_success..=settings.check.max_success;
    let mut findings = vec![checks::foothold(&journal.version(start), success, useful)];
    findings.extend(reference(&context.pipeline, evaluate_base)?);
    findings.push(checks::reward_on_baseline(&graded));
    findings.extend(checks::max_turns(baseline, &graded, settings.rollout.max_turns));
    Ok(findings)
}

/// The scores are not stored, or a reward that was only tried would become the run's newest.
fn grade(context: &Context<'_>, journal: &mut Journal, set: RolloutSet) -> Result<Vec<Graded>> {
    let snapshot = Snapshot::for_stage(journal.store(), journal.set_files(set, |_| false));
    let mut scoring = Scoring::new(journal, set, context.progress);
    let rewards = scoring.scores(&context.scripts().reward)?.rows()?;
    let evaluations = scoring.scores(&context.scripts().evaluation)?.rows()?;
    Graded::read(&snapshot.with_rows(&[rewards, evaluations].concat())?)
}

fn reference(pipeline: &Pipeline, evaluate_base: EvaluateBase<'_>) -> Result<Option<Finding>> {
    let check = &pipeline.settings.check;
    if check.reference_url.is_none() {
        return Ok(None);
    }
    let name = format!("{}-reference", pipeline.name);
    let mut overrides = ["sampler={}", "from={}", "sampler.kind=chat"].map(str::to_owned).to_vec();
    overrides.push(format!("name={}", json!(name)));
    for (key, value) in [
        ("url", &check.reference_url),
        ("model", &check.reference_model),
        ("api_key_env", &check.reference_api_key_env),
    ] {
        overrides.extend(value.as_ref().map(|value| format!("sampler.{key}={}", json!(value))));
    }
    let Some(success) = evaluate_base(pipeline.read_again(&overrides)?)? else { return Ok(None) };
    let severity = if success.rate < check.min_success { Severity::Warning } else { Severity::Ok };
    let summary = format!("The reference model, in the run `{name}`, succeeds on {success}.");
    let advice =
        "If a strong model fails too, the tasks, the tools or the evaluation may be broken. Read its rollouts.";
    Ok(Some(Finding::new("reference", severity, summary, advice)))
}
