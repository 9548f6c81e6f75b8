//! The report of a rescoring, for a person.

use std::fmt::{self, Write};

use rollbook_core::{Missing, one_line};
use rollbook_pipeline::{Agreement, Comparison, Fork, HeldOut, Move, Report, Summary};

pub(crate) fn text(report: &Report) -> Result<String, fmt::Error> {
    let mut text = String::new();
    let against = report.comparison.as_ref().map(|comparison| &comparison.against);
    [&report.scores]
        .into_iter()
        .chain(against)
        .chain(&report.evaluation)
        .try_for_each(|scores| summary(&mut text, scores))?;
    if !report.held_out.is_empty() {
        writeln!(text, "\nHeld-out success under this evaluation:")?;
    }
    for HeldOut { policy_version, split, successes, rollouts } in &report.held_out {
        let share = 100.0 * *successes as f64 / *rollouts as f64;
        writeln!(text, "  {share:5.1}% of {rollouts} {split} rollouts  {policy_version}")?;
    }
    if let Some(comparison) = &report.comparison {
        changes(&mut text, comparison, &report.method)?;
        agreement(&mut text, comparison)?;
        moves(&mut text, &comparison.moved_most)?;
        for Fork { run, step, changed_steps } in &comparison.forks {
            writeln!(
                text,
                "\nThe run `{run}` would have learned differently in {changed_steps} of these steps, first in step {}.",
                step + 1
            )?;
            writeln!(
                text,
                "To train on from before that, set the new reward in its pipeline and pass: run --from {run}@{step}"
            )?;
        }
    }
    match (report.is_stored, report.scores.new) {
        (false, _) => writeln!(text, "\nThis was a dry run: nothing was stored."),
        (true, 0) => writeln!(text, "\nThe store already had these scores."),
        (true, new) => writeln!(text, "\nStored {new} scores."),
    }?;
    Ok(text)
}

fn number(value: Option<f64>) -> String {
    value.map_or("none".to_owned(), |value| format!("{:.3}", value + 0.0))
}

fn summary(
    text: &mut String,
    Summary { reward, rollouts, mean, missing, groups, dead_groups, .. }: &Summary,
) -> fmt::Result {
    write!(
        text,
        "{}: mean {} over {} rollouts",
        one_line(reward),
        number(*mean),
        rollouts - missing.values().sum::<usize>()
    )?;
    if *groups > 0 {
        write!(text, "; {dead_groups} of {groups} groups are dead")?;
    }
    if !missing.is_empty() {
        let reasons: Vec<_> = missing.iter().map(|(reason, count)| format!("{count} {reason}")).collect();
        write!(text, "; no score for {}", reasons.join(", "))?;
        if missing.contains_key(&Missing::Unreadable) {
            write!(text, " (`verdicts.reason` has the model's answers)")?;
        }
    }
    writeln!(text)
}

fn changes(text: &mut String, comparison: &Comparison, method: &str) -> fmt::Result {
    let Comparison {
        rollouts, raised, lowered, groups, single_groups, sign_flips, best_changed, revived, killed, ..
    } = comparison;
    writeln!(text, "\nOf {rollouts} rollouts, {raised} score higher and {lowered} lower.")?;
    if *groups > 0 {
        writeln!(text, "In {groups} groups, under {}:", one_line(method))?;
        for (count, what) in [
            (sign_flips, "advantages flip sign"),
            (best_changed, "groups change their best rollout"),
            (revived, "dead groups are revived"),
            (killed, "live groups are killed"),
        ] {
            writeln!(text, "  {count:5} {what}")?;
        }
    }
    if *single_groups > 0 {
        writeln!(
            text,
            "{single_groups} groups have one rollout, so only their scores are compared: an advantage needs several tries at one task."
        )?;
    } else if *groups == 0 {
        writeln!(
            text,
            "Only scores are compared: evaluations, held-out rollouts and demonstrations have no advantages."
        )?;
    }
    Ok(())
}

fn agreement(text: &mut String, comparison: &Comparison) -> fmt::Result {
    let Some(evaluation) = &comparison.evaluation else { return Ok(()) };
    let evaluation = one_line(evaluation);
    let scope = if comparison.is_across_groups { "across tasks" } else { "within groups" };
    writeln!(text, "\nAgreement with `{evaluation}`, on the pairs of rollouts that it ranks {scope}:")?;
    writeln!(text, "       {:>9} {:>9} {:>9}   failures paid in full", "same", "tied", "opposite")?;
    for (name, Agreement { same, tied, opposite, paid_failures }) in
        [("old", comparison.old_agreement), ("new", comparison.new_agreement)]
    {
        writeln!(text, "  {name}  {same:9} {tied:9} {opposite:9}   {paid_failures}")?;
    }
    Ok(())
}

fn moves(text: &mut String, moves: &[Move]) -> fmt::Result {
    if !moves.is_empty() {
        writeln!(text, "\nMoved most (`rollbook show ID` prints one):\n  {:18}{:19}rollout", "reward", "advantage")?;
    }
    for Move { rollout_id, rewards, advantages, .. } in moves {
        let [rewards, advantages] = [rewards, advantages].map(|values| values.map(number).join(" to "));
        writeln!(text, "  {rewards:17} {advantages:18} {rollout_id}")?;
    }
    Ok(())
}
