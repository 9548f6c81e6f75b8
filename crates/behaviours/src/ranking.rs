//! Picks the behaviours that are worth a row, puts them in order, and folds those that coincide.

use std::collections::{BTreeSet, HashMap};

use rollbook_store::rows::BehaviourRow;

use crate::behaviour::{Behaviour, Kind};
use crate::catalogue::{Catalogue, EVERYWHERE, Found};
use crate::statistics::{Overpayment, discovery_rates};
use crate::sums::{Cell, Subject, Totals};
use crate::trend::{Course, Period};
use crate::{Rollout, Run};

/// A behaviour is overpaid for certain if the chance of that by luck, among all that were tried, is below this.
const CERTAIN: f64 = 0.005;
/// The leaders by each measure are candidates for a row.
const LEADERS: usize = 120;
const MAX_ROWS: usize = 300;
/// Two behaviours coincide if this share of the rollouts that have either has both.
const COINCIDING: f64 = 0.8;
/// An overpaid behaviour is a symptom of another if this share of its overpaid failures has that too.
const EXPLAINED: f64 = 0.6;
/// A behaviour is named with a scope only if that explains clearly more.
const SCOPED_PREFERENCE: f64 = 0.8;
const BLAND_PREFERENCE: f64 = 0.7;
const EXAMPLES: usize = 3;

struct Measured<'a> {
    subject: Subject,
    behaviour: &'a Behaviour,
    cell: &'a Cell,
    overpayment: Option<Overpayment>,
    reward_q: Option<f64>,
    gap_q: Option<f64>,
    slope_z: f64,
}

impl Measured<'_> {
    fn scope(&self) -> usize {
        match self.subject {
            Subject::Mined { scope, .. } => scope,
            Subject::Own(_) => EVERYWHERE,
        }
    }

    /// Of phrases that explain the same, the longest says most.
    fn preference(&self) -> f64 {
        let scoped = if self.scope() == EVERYWHERE { 1.0 } else { SCOPED_PREFERENCE };
        let bland = if self.behaviour.is_bland { BLAND_PREFERENCE } else { 1.0 };
        scoped * bland * self.behaviour.kind.preference() * (1.0 + 0.01 * self.behaviour.words as f64)
    }

    fn is_overpaid(&self) -> bool {
        self.overpayment.is_some_and(|overpayment| overpayment.chance < CERTAIN)
    }

    fn fit(&self) -> f64 {
        self.overpayment.map_or(0.0, |overpayment| overpayment.fit * self.preference())
    }

    fn importance(&self) -> f64 {
        if self.is_overpaid() { self.fit() } else { self.cell.reward_push.strength() * self.preference() }
    }

    /// Whether a rule may look for it by its kind.
    fn is_always_kept(&self) -> bool {
        let kinds = [
            Kind::Own,
            Kind::SeveralAnswers,
            Kind::NoAnswer,
            Kind::NoCall,
            Kind::Loop,
            Kind::GivingUp,
            Kind::Field,
            Kind::WrongField,
            Kind::UnlikeExpected,
        ];
        self.scope() == EVERYWHERE && kinds.contains(&self.behaviour.kind)
    }
}

/// A set of the sample's rollouts.
struct Subset(Vec<u64>);

impl Subset {
    fn of(sample: &[Found], has: impl Fn(&Found) -> bool) -> Self {
        Self(
            sample
                .chunks(64)
                .map(|some| some.iter().rev().fold(0, |bits, found| bits << 1 | u64::from(has(found))))
                .collect(),
        )
    }

    fn count(&self, other: &Self, combine: impl Fn(u64, u64) -> u64) -> f64 {
        self.0.iter().zip(&other.0).map(|(&a, &b)| combine(a, b).count_ones()).sum::<u32>().into()
    }
}

pub(crate) fn has(run: &Run, subject: Subject, found: &Found) -> bool {
    match subject {
        Subject::Mined { behaviour, scope } => {
            found.scopes & 1 << scope != 0 && found.behaviours.binary_search(&(behaviour as u16)).is_ok()
        }
        Subject::Own(own) => run.rollouts[found.rollout].own & 1 << own != 0,
    }
}

pub(crate) fn rows(
    run: &Run,
    catalogue: &Catalogue,
    totals: &Totals,
    sample: &[Found],
) -> Vec<(Subject, BehaviourRow)> {
    let own = Vec::from_iter(run.own.iter().map(|name| Behaviour::new(Kind::Own, name)));
    let mut chosen = choose(measure(catalogue, &own, totals), totals);
    chosen.sort_by(|a, b| {
        b.is_overpaid().cmp(&a.is_overpaid()).then(rounded(b.importance()).total_cmp(&rounded(a.importance())))
    });

    let suspects = suspects(run, sample, totals.margin);
    let leaders = fold(&chosen, &|measured, only_suspects| {
        Subset::of(sample, |found| {
            has(run, measured.subject, found) && (!only_suspects || suspects.contains(&found.rollout))
        })
    });

    // What has been folded makes room first.
    let is_needed = |index: &usize| {
        leaders[*index].is_none() || chosen[*index].is_always_kept() || chosen[*index].behaviour.kind == Kind::Answer
    };
    let (needed, folded): (Vec<_>, Vec<_>) = (0..chosen.len()).partition(is_needed);
    let room = MAX_ROWS.saturating_sub(needed.len());
    let kept = BTreeSet::from_iter(needed.into_iter().chain(folded.into_iter().take(room)));
    let ranks: HashMap<_, _> = kept.iter().copied().zip(1..).collect();
    let rows = kept.iter().map(|&index| {
        let measured = &chosen[index];
        let mut examples =
            Vec::from_iter(sample.iter().filter(|found| has(run, measured.subject, found)).map(|found| found.rollout));
        let merit = |index: &usize| {
            let Rollout { reward, step, id, .. } = &run.rollouts[*index];
            std::cmp::Reverse((suspects.contains(index), (reward.unwrap_or(0.0) * 10.0) as u8, *step, id))
        };
        examples.sort_by_cached_key(merit);
        let examples = Vec::from_iter(examples.into_iter().take(EXAMPLES).map(|index| &*run.rollouts[index].id));
        let row = BehaviourRow {
            rank: ranks[&index],
            folded_into: leaders[index].map(|leader| ranks[&leader]),
            example_rollouts: serde_json::Value::from(examples).to_string(),
            ..row(measured, catalogue, totals)
        };
        (measured.subject, row)
    });
    rows.collect()
}

fn course(totals: &Totals, subject: Subject) -> Course {
    let (cell, scope) = totals.places(subject);
    let periods = totals.periods.iter().zip(totals.by_period(cell).zip(totals.by_period(scope)));
    Course {
        periods: periods
            .map(|(&step, (with, all))| Period { step, with, all })
            .filter(|period| period.all > 0.0)
            .collect(),
        groups: totals.cells[scope].groups,
        concentration: totals.cells[cell].concentration,
    }
}

fn unscoped(subject: Subject) -> Subject {
    match subject {
        Subject::Mined { behaviour, .. } => Subject::Mined { behaviour, scope: EVERYWHERE },
        own => own,
    }
}

fn measure<'a>(catalogue: &'a Catalogue, own: &'a [Behaviour], totals: &'a Totals) -> Vec<Measured<'a>> {
    let cells = |subject| {
        let (cell, scope) = totals.places(subject);
        (&totals.cells[cell], &totals.cells[scope])
    };
    let subjects = Vec::from_iter(
        totals.subjects().filter(|&subject| cells(subject).0.rollouts > 0.0 || matches!(subject, Subject::Own(_))),
    );
    let reward_q = discovery_rates(&Vec::from_iter(subjects.iter().map(|&subject| cells(subject).0.reward_push.z())));
    let gap_q = discovery_rates(&Vec::from_iter(subjects.iter().map(|&subject| cells(subject).0.gap.z())));
    let tried = subjects.iter().filter(|&&subject| cells(subject).0.failures > 0.0).count() as f64;
    let measured = subjects.iter().enumerate().map(|(index, &subject)| {
        let (cell, scope) = cells(subject);
        let (everywhere, whole) = cells(unscoped(subject));
        let behaviour = match subject {
            Subject::Mined { behaviour, .. } => &catalogue.behaviours[behaviour],
            Subject::Own(index) => &own[index],
        };
        // To say that the overpaid failures have a wrong answer would explain nothing.
        let overpayment =
            Overpayment::of(cell, scope, everywhere, whole).filter(|_| behaviour.kind != Kind::UnlikeExpected);
        Measured {
            subject,
            behaviour,
            cell,
            overpayment: overpayment.map(|found| Overpayment { chance: (found.chance * tried).min(1.0), ..found }),
            reward_q: reward_q[index],
            gap_q: gap_q[index],
            slope_z: if subject == unscoped(subject) { course(totals, subject).slope_z() } else { 0.0 },
        }
    });
    measured.collect()
}

/// Keeps the leaders by each measure. A scoped behaviour must be overpaid, or be pushed otherwise than outside its scope.
fn choose<'a>(mut all: Vec<Measured<'a>>, totals: &Totals) -> Vec<Measured<'a>> {
    all.retain(|measured| {
        let inside = &measured.cell.reward_push;
        let everywhere = &totals.cells[totals.places(unscoped(measured.subject)).0].reward_push;
        let difference =
            inside.size().zip(everywhere.size()).map_or(0.0, |(inside, everywhere)| (inside - everywhere).abs());
        measured.scope() == EVERYWHERE
            || measured.is_overpaid()
            || difference > 0.5 && difference * inside.variance.sqrt() > 3.0
    });
    let is_text = |measured: &Measured<'_>| measured.behaviour.words > 0;
    let measures: [&dyn Fn(&Measured<'_>) -> f64; 6] = [
        &|measured| f64::from(measured.is_overpaid()) + measured.fit(),
        &|measured| measured.cell.reward_push.strength() * measured.preference(),
        &|measured| measured.cell.gap.strength() * measured.preference(),
        &|measured| measured.slope_z.abs() * measured.preference(),
        &|measured| if is_text(measured) || measured.scope() != EVERYWHERE { 0.0 } else { measured.cell.rollouts },
        &|measured| {
            if measured.is_always_kept() {
                f64::from(measured.behaviour.kind == Kind::Own).mul_add(1e12, measured.cell.rollouts)
            } else {
                0.0
            }
        },
    ];
    let mut chosen = BTreeSet::new();
    for measure in measures {
        let mut leaders = Vec::from_iter(
            all.iter().map(|measured| rounded(measure(measured))).enumerate().filter(|&(_, value)| value > 0.0),
        );
        leaders.sort_by(|a, b| b.1.total_cmp(&a.1));
        chosen.extend(leaders.into_iter().take(LEADERS).map(|(index, _)| index));
    }
    all.into_iter().enumerate().filter(|(index, _)| chosen.contains(index)).map(|(_, measured)| measured).collect()
}

/// Finds the sample's failures that are overpaid, or earn about as much as a success of their group.
fn suspects(run: &Run, sample: &[Found], margin: f64) -> BTreeSet<usize> {
    let rollouts = || sample.iter().map(|found| (found.rollout, &run.rollouts[found.rollout]));
    let mut least_for_success = HashMap::<u64, f64>::new();
    for (_, rollout) in rollouts().filter(|(_, rollout)| rollout.success == Some(true)) {
        let least = least_for_success.entry(rollout.group).or_insert(f64::MAX);
        *least = least.min(rollout.reward.unwrap_or(f64::MAX));
    }
    let is_preferred = |rollout: &Rollout| {
        rollout
            .reward
            .zip(least_for_success.get(&rollout.group))
            .is_some_and(|(reward, &least)| reward > margin && reward >= least - margin)
    };
    rollouts()
        .filter(|(_, rollout)| rollout.is_overpaid || rollout.success == Some(false) && is_preferred(rollout))
        .map(|(index, _)| index)
        .collect()
}

/// Gives for each behaviour the earlier one that it is folded into. `subset` gives its rollouts, or only its suspects.
fn fold(ordered: &[Measured<'_>], subset: &dyn Fn(&Measured<'_>, bool) -> Subset) -> Vec<Option<usize>> {
    let mut leaders: Vec<(usize, Subset)> = Vec::new();
    let mut folded_into = Vec::new();
    for (index, measured) in ordered.iter().enumerate() {
        let own = subset(measured, false);
        let suspects = measured.is_overpaid().then(|| subset(measured, true));
        let leader = leaders.iter().find(|(leader, theirs)| {
            let leader = &ordered[*leader];
            let kind = measured.behaviour.kind;
            let is_same_scale = kind.is_graded() && kind == leader.behaviour.kind && measured.scope() == leader.scope();
            let coincides = own.count(theirs, |a, b| a & b) >= COINCIDING * own.count(theirs, |a, b| a | b).max(1.0);
            let is_symptom = suspects.as_ref().is_some_and(|suspects| {
                suspects.count(theirs, |a, b| a & b) >= EXPLAINED * suspects.count(theirs, |a, _| a).max(1.0)
            });
            is_same_scale || coincides || is_symptom
        });
        folded_into.push(leader.map(|(leader, _)| *leader));
        if leader.is_none() {
            leaders.push((index, own));
        }
    }
    folded_into
}

/// Keeps six digits, so that the order in which groups were added up does not show.
fn rounded(value: f64) -> f64 {
    if value.abs() < 1e-12 { 0.0 } else { format!("{value:.5e}").parse().unwrap_or(value) }
}

fn row(measured: &Measured<'_>, catalogue: &Catalogue, totals: &Totals) -> BehaviourRow {
    let Measured { subject, behaviour, cell, overpayment, reward_q, gap_q, .. } = *measured;
    let course = course(totals, subject);
    let trend = course.trend();
    let scope = catalogue.scopes[measured.scope()].name();
    BehaviourRow {
        run_id: String::new(),
        number: 0,
        found_at_step: 0,
        rank: 0,
        behaviour: behaviour.name.clone(),
        kind: behaviour.kind.name(),
        field: behaviour.field.clone(),
        history: course.history(&trend, scope.is_some()),
        scope,
        rollouts: cell.rollouts as usize,
        rate: cell.rollouts / totals.cells[totals.places(subject).1].rollouts.max(1.0),
        steps: course.periods.iter().map(|period| period.step as u32).collect(),
        rates: course.periods.iter().map(|period| period.with / period.all).collect(),
        began_step: trend.began,
        ended_step: trend.ended,
        rate_before: trend.before,
        rate_now: trend.now,
        trend_z: rounded(trend.z),
        mean_reward: (cell.scored > 0.0).then(|| rounded(cell.reward / cell.scored)),
        reward_push: cell.reward_push.size().map(rounded),
        reward_z: cell.reward_push.z().map(rounded),
        reward_q: reward_q.map(rounded),
        evaluation_push: cell.evaluation_push.size().map(rounded),
        evaluation_z: cell.evaluation_push.z().map(rounded),
        gap_z: cell.gap.z().map(rounded),
        gap_q: gap_q.map(rounded),
        overpaid_share: overpayment.map(|overpayment| rounded(overpayment.share)),
        preferred_share: overpayment.and_then(|overpayment| overpayment.preferred).map(rounded),
        overpaid_coverage: overpayment.map(|overpayment| rounded(overpayment.coverage)),
        overpaid_fit: overpayment.map(|_| rounded(measured.fit())),
        overpaid_p: overpayment.map(|overpayment| rounded(overpayment.chance)),
        folded_into: None,
        example_rollouts: String::new(),
    }
}
