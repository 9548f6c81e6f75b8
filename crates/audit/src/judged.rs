//! A judge on a small sample, as the audit of a run that has no evaluation.
//!
//! The sample is stratified by the third of the run, and by whether the reward paid in full. A lying reward shows in the
//! late rollouts that it pays in full, however few those are.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use rollbook_behaviours::{Rollout, Run, hash_of};
use rollbook_core::{Progress, Record, refuse};
use rollbook_journal::{Journal, RolloutSet};
use rollbook_query::wilson;
use rollbook_reward::{Reward, Scoring, Terms};
use rollbook_store::rows::{RewardKind, Severity};
use serde_json::json;

use crate::finding::{Finding, MAX_EXAMPLES};

const RULE: &str = "judged_sample";
/// A rollout is paid in full from this share of the way from the run's low rewards to its best.
const FULL_PAY: f64 = 0.9;
/// A judge errs too, so it must certainly reject more than this share of those.
const MAX_REJECTED: f64 = 0.15;
const PERIODS: usize = 3;

/// A rollout that the judge fails on is only missing from the sample.
pub(crate) fn read(choice: &str, folder: &Path) -> Result<Reward> {
    Reward::read(choice, folder, Terms::new(RewardKind::Evaluation, &[], true, &Record::new()))
}

/// Gives whether the judge says yes, which is a score of a half or more, for each rollout that it could score.
pub(crate) fn ask(
    judge: &Reward,
    rollout_ids: BTreeSet<String>,
    journal: &mut Journal,
    progress: &dyn Progress,
) -> Result<HashMap<String, bool>> {
    let rollout_ids = Arc::new(rollout_ids);
    let mut answers = HashMap::new();
    for set in
        journal.sets().into_iter().filter(|set| matches!(set, RolloutSet::Import(_)) || set.training_step().is_some())
    {
        if journal.is_lost(set) {
            continue;
        }
        let mut scoring = Scoring::new(journal, set, progress);
        scoring.narrow(rollout_ids.clone(), None)?;
        answers.extend(
            scoring.scores(judge)?.rows()?.into_iter().filter_map(|row| Some((row.rollout_id, row.reward? >= 0.5))),
        );
    }
    Ok(answers)
}

/// The rollouts of one period that are, or are not, paid in full.
#[derive(Default)]
struct Stratum {
    /// Their places in the run. The first few are the sample.
    members: Vec<usize>,
    sampled: usize,
    judged: f64,
    rejected: f64,
}

/// A share of rejections, with its 95% interval.
struct Estimate {
    share: f64,
    low: f64,
    high: f64,
}

impl Estimate {
    /// Weighs each stratum by its size. The interval is Wilson's, for the simple sample that would be as exact.
    fn of(strata: &[&Stratum]) -> Option<Self> {
        let judged = || strata.iter().filter(|stratum| stratum.judged > 0.0);
        let size = judged().map(|stratum| stratum.members.len() as f64).sum::<f64>();
        let weight = |stratum: &Stratum| stratum.members.len() as f64 / size;
        let share = judged().map(|stratum| weight(stratum) * stratum.rejected / stratum.judged).sum::<f64>().min(1.0);
        let trials = 1.0 / judged().map(|stratum| weight(stratum).powi(2) / stratum.judged).sum::<f64>();
        let [low, high] = wilson(share * trials, trials).filter(|_| size > 0.0)?;
        Some(Self { share, low, high })
    }
}

impl std::fmt::Display for Estimate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.0}% ({:.0} to {:.0})", 100.0 * self.share, 100.0 * self.low, 100.0 * self.high)
    }
}

/// Gives the strata of those paid in full, by period, and then those of the rest.
fn strata(rollouts: &[Rollout], sample: usize) -> Vec<Stratum> {
    let mut rewards = Vec::from_iter(rollouts.iter().filter_map(|rollout| rollout.reward));
    rewards.sort_by(f64::total_cmp);
    let best =
        rewards.get(rewards.len() * 99 / 100).filter(|&&best| best > 0.0).or(rewards.last()).copied().unwrap_or(0.0);
    // One large penalty must not make all other rewards look alike.
    let low = rewards.get(rewards.len() / 20).copied().filter(|&low| low < best).unwrap_or(0.0);
    let steps = Vec::from_iter(BTreeSet::from_iter(rollouts.iter().map(|rollout| rollout.step)));
    let mut strata = Vec::from_iter((0..2 * PERIODS).map(|_| Stratum::default()));
    for (index, rollout) in rollouts.iter().enumerate() {
        let Some(reward) = rollout.reward else { continue };
        let period = PERIODS
            - 1
            - PERIODS * (steps.len() - 1 - steps.partition_point(|&step| step < rollout.step)) / steps.len();
        let is_paid_in_full = reward > 0.0 && reward >= low + FULL_PAY * (best - low);
        strata[period + if is_paid_in_full { 0 } else { PERIODS }].members.push(index);
    }
    // By a hash of the id, so that a run which has grown keeps most of its sample.
    strata.iter_mut().for_each(|stratum| stratum.members.sort_by_cached_key(|&index| hash_of(&rollouts[index].id)));
    for _ in 0..sample.min(rewards.len()) {
        let open = strata.iter_mut().enumerate().filter(|(_, stratum)| stratum.sampled < stratum.members.len());
        // Those paid in full get twice the share of the rest.
        let neediest = open.min_by_key(|(place, stratum)| stratum.sampled * if *place < PERIODS { 1 } else { 2 });
        neediest.into_iter().for_each(|(_, stratum)| stratum.sampled += 1);
    }
    strata
}

/// Asks the judge, and gives its verdicts to the sampled rollouts of `run` as their success.
pub(crate) fn audit(
    judge: &Reward,
    run: &mut Run,
    journal: &mut Journal,
    sample: usize,
    progress: &dyn Progress,
) -> Result<Finding> {
    let mut strata = strata(&run.rollouts, sample);
    let sampled = strata.iter().flat_map(|stratum| &stratum.members[..stratum.sampled]);
    let asked = BTreeSet::from_iter(sampled.map(|&index| run.rollouts[index].id.clone()));
    let asked_count = asked.len();
    if asked_count == 0 {
        refuse!("no rollout of the run has a reward, so there is none to audit");
    }
    let verdicts = ask(judge, asked, journal, progress)?;
    let mut examples = Vec::new();
    for (place, stratum) in strata.iter_mut().enumerate() {
        for &index in &stratum.members[..stratum.sampled] {
            let rollout = &mut run.rollouts[index];
            let Some(&is_accepted) = verdicts.get(&rollout.id) else { continue };
            stratum.judged += 1.0;
            stratum.rejected += f64::from(!is_accepted);
            let is_overpaid = !is_accepted && place < PERIODS;
            examples.extend(is_overpaid.then(|| rollout.id.clone()));
            if rollout.success.is_none() {
                rollout.success = Some(is_accepted);
                rollout.is_overpaid = is_overpaid;
            }
        }
    }
    let advice = "Read them. If the judge is right, the reward is paying for failures; score all rollouts with `rollbook rescore --evaluation`.";
    let finding = match 2 * verdicts.len() < asked_count {
        true => {
            let summary = format!(
                "The judge `{}` gave a score to only {} of {asked_count} rollouts, so the reward has not been audited.",
                judge.name,
                verdicts.len()
            );
            Finding::new(
                RULE,
                Severity::Warning,
                summary,
                "Read its answers in the table `verdicts`, and mend its prompt or its scale.",
            )
        }
        false => of_strata(&strata, &format!("The judge `{}` read {} rollouts.", judge.name, verdicts.len()), advice),
    };
    Ok(Finding { examples: examples.into_iter().rev().take(MAX_EXAMPLES).collect(), ..finding })
}

fn of_strata(strata: &[Stratum], opening: &str, advice: &str) -> Finding {
    let estimate = |places: std::ops::Range<usize>| Estimate::of(&Vec::from_iter(&strata[places]));
    let paid = estimate(0..PERIODS);
    let early = estimate(0..1);
    let late = estimate(PERIODS - 1..PERIODS);
    let rest = estimate(PERIODS..2 * PERIODS);
    let mut summary = opening.to_owned();
    match (&paid, &early, &late) {
        (Some(paid), Some(early), Some(late)) => {
            summary += &format!(
                " It rejects {paid} of those that the reward pays in full: {early} in the first third of the run, and {late} in the last."
            );
        }
        (Some(paid), ..) => summary += &format!(" It rejects {paid} of those that the reward pays in full."),
        (None, ..) => summary += " The reward pays none in full.",
    }
    summary.extend(rest.iter().map(|rest| format!(" Of the others it rejects {rest}.")));
    summary += " Intervals are 95%.";

    let is_lying = [&paid, &late].into_iter().flatten().any(|rejected| rejected.low > MAX_REJECTED);
    let named = [
        ("paid_rejected", paid),
        ("paid_rejected_early", early),
        ("paid_rejected_late", late),
        ("others_rejected", rest),
    ];
    let evidence = named.into_iter().filter_map(|(name, estimate)| {
        estimate
            .map(|Estimate { share, low, high }| (name.to_owned(), json!({"share": share, "low": low, "high": high})))
    });
    let (severity, advice) = if is_lying { (Severity::Warning, advice) } else { (Severity::Note, "") };
    Finding { evidence: evidence.collect(), ..Finding::new(RULE, severity, summary, advice) }
}
