//! `check`: is this worth training? The checks that need no run are in `rollbook-audit`.

mod baseline;
mod lazy;
mod recital;
mod reward;
mod tools;

use anyhow::Result;
use rollbook_audit::{Diagnosis, Finding, checks, store_findings};
use rollbook_core::{Episode, Split};
use rollbook_journal::{FindingSource, Journal, RolloutSet, Round};
use rollbook_reward::in_force::replaced_reward;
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
    let has_own_rewards = context.settings().has_own_rewards();
    if has_own_rewards {
        findings.push(recital::determinism(context, journal, &baseline)?);
    } else {
        findings.extend(tools::replay(context, journal, &baseline)?);
    }
    // All that rests on the evaluation would be misleading.
    if let Some(misfit) = evaluation_misfit(context, journal, &baseline)? {
        findings.push(misfit);
    } else {
        findings.extend(baseline::check(context, journal, set, &baseline, evaluate_base)?);
        findings.push(reward::probe(context, journal, &baseline)?);
        findings.push(if has_own_rewards { recital::lazy(context, journal) } else { lazy::check(context, journal) }?);
    }
    let found = Diagnosis { findings, ..Diagnosis::default() };
    let reward = &context.scripts().reward;
    if is_trial(context, journal) {
        context
            .progress
            .note(&format!("check: {} is not the run's reward, so these findings are not stored", reward.label()));
    } else {
        store_findings(journal, FindingSource::Check, Some(reward.label()), journal.trained_steps(), &found, &[])?;
    }
    Ok(found.findings)
}

/// Whether the reward is only being tried: the run has trained on another, or has not trained, and `--set` changes this one.
fn is_trial(context: &Context<'_>, journal: &Journal) -> bool {
    let pipeline = &context.pipeline;
    match journal.reward_in_force() {
        Some(_) => replaced_reward(&pipeline.scripts.reward, journal).is_some(),
        None => pipeline.overrides.iter().any(|assignment| assignment.trim_start().starts_with("score")),
    }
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
        finding.to_string().lines().for_each(|line| context.progress.note(line));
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
