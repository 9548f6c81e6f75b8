//! `check`: is this worth training? The checks that need no run are in `rollbook-audit`.

mod baseline;
mod reward;
mod tools;

use anyhow::Result;
use rollbook_audit::{Finding, checks, store_findings};
use rollbook_core::{Episode, Split};
use rollbook_journal::{FindingSource, Journal, RolloutSet, Round};
use rollbook_store::EpisodeRows;
use rollbook_store::rows::{RolloutRow, Severity};

use self::baseline::EvaluateBase;
use crate::context::Context;

/// Gives and stores the result of every check, for a run whose starting policy has been evaluated.
pub(crate) fn check(
    context: &Context<'_>,
    journal: &mut Journal,
    evaluate_base: EvaluateBase<'_>,
) -> Result<Vec<Finding>> {
    let set = RolloutSet::Round(Round { policy: journal.starting_policy(), split: Split::Val });
    let baseline = EpisodeRows::read_all(journal.store(), &journal.set_files(set, |_| false))?;
    let mut findings = static_checks(context, journal)?;
    findings.extend(tools::replay(context, journal, &baseline)?);
    // All that rests on the evaluation would be misleading.
    if let Some(misfit) = evaluation_misfit(context, journal, &baseline)? {
        findings.push(misfit);
    } else {
        findings.extend(baseline::check(context, journal, set, &baseline, evaluate_base)?);
        findings.push(reward::probe(context, journal, &baseline)?);
    }
    store_findings(journal, FindingSource::Check, journal.trained_steps(), &findings, &[])?;
    Ok(findings)
}

/// Notes what is wrong, as far as that shows without sampling or asking a model.
pub(crate) fn warn_cheaply(context: &Context<'_>, journal: &Journal) -> Result<()> {
    let mut findings = static_checks(context, journal)?;
    // An agent has prompts of its own, and a warm-up can teach the tag.
    let sees_every_prompt = !context.pipeline.has_agent() && !journal.awaits_warm_up() && journal.origin().is_none();
    if let Some(misfit) = evaluation_misfit(context, journal, &[])?.filter(|_| sees_every_prompt) {
        findings.push(misfit);
    } else if context.scripts().reward.is_cheap() && context.scripts().evaluation.is_cheap() {
        findings.push(reward::probe(context, journal, &[])?);
    }
    for finding in findings.iter().filter(|finding| finding.severity >= Severity::Warning) {
        context.progress.note(&finding.to_string());
    }
    Ok(())
}

fn static_checks(context: &Context<'_>, journal: &Journal) -> Result<Vec<Finding>> {
    let tasks = context.tasks(journal)?;
    let mut findings = vec![
        checks::splits(&tasks),
        checks::prompt_example(&tasks, &context.scripts().evaluation),
        tools::simulated(&context.pipeline),
    ];
    findings.extend(tools::as_in_production(context, journal)?);
    Ok(findings)
}

fn evaluation_misfit(
    context: &Context<'_>,
    journal: &Journal,
    baseline: &[(RolloutRow, Episode)],
) -> Result<Option<Finding>> {
    let scripts = context.scripts();
    Ok(checks::evaluation_misfit(&context.tasks(journal)?, baseline, &scripts.reward, &scripts.evaluation))
}
