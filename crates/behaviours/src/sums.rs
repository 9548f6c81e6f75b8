//! What the groups of a run add up to, for each behaviour within each scope.

use crate::Run;
use crate::behaviour::ByKey;
use crate::catalogue::{Catalogue, EVERYWHERE, Found, MAX_SCOPED};
use crate::group::{self, Group, Member, count, mask_of, members};

/// Longer runs have their steps put together in this many periods.
const MAX_PERIODS: usize = 200;
/// A failure is paid as well as a success within this share of a wide spread of a group's rewards.
const MARGIN: f64 = 0.05;

/// The covariance of a behaviour with an advantage, by group.
#[derive(Clone, Copy, Default)]
pub(crate) struct Push {
    /// The groups in which some rollouts have the behaviour, and some do not.
    pub groups: f64,
    /// The variance of the behaviour within those.
    pub variance: f64,
    pub sum: f64,
    pub squares: f64,
}

impl Push {
    fn add(&mut self, group: &Group, has: u64, among: u64, advantage: impl Fn(&Member) -> f64) {
        let has = has & among;
        if has == 0 || has == among {
            return;
        }
        let share = count(has) / count(among);
        let covariance = group.sum(has, &advantage) - share * group.sum(among, &advantage);
        self.groups += 1.0;
        self.variance += count(has) * (1.0 - share);
        self.sum += covariance;
        self.squares += covariance * covariance;
    }
}

/// A share that each of some groups has.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shares {
    pub groups: f64,
    pub sum: f64,
}

/// The sums of one behaviour within one scope, or of all the rollouts in a scope.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cell {
    pub rollouts: f64,
    pub groups: f64,
    /// Over groups, the rollouts that have it times their share of the group.
    pub concentration: f64,
    pub scored: f64,
    pub reward: f64,
    pub reward_push: Push,
    pub evaluation_push: Push,
    pub gap: Push,
    pub successes: f64,
    pub failures: f64,
    /// The sum of [`Member::overpaid`].
    pub overpaid: f64,
    /// Of the pairs of a failure that has it and a success that does not, the share where the failure is paid as well.
    pub paired: Shares,
    /// The same sum, of the pairs where it is paid better.
    pub preferred: f64,
    /// In groups with no success, the share of the failures that have it and are overpaid.
    pub unpaired: Shares,
}

impl Cell {
    fn add(&mut self, group: &Group, has: u64, scope: u64) {
        self.rollouts += count(has);
        self.groups += 1.0;
        self.concentration += count(has).powi(2) / count(scope);
        self.scored += count(has & group.scored);
        self.reward += group.sum(has & group.scored, |member| member.reward);
        self.reward_push.add(group, has, scope & group.scored, |member| member.advantage);
        let judged = scope & (group.successes | group.failures);
        self.evaluation_push.add(group, has, judged, |member| member.merit);
        self.gap.add(group, has, judged, |member| member.advantage - member.merit);

        self.successes += count(has & group.successes);
        let failures = has & group.failures;
        if failures == 0 {
            return;
        }
        let overpaid = group.sum(failures, |member| member.overpaid);
        self.failures += count(failures);
        self.overpaid += overpaid;
        let rivals = scope & group.successes & !has;
        if rivals != 0 {
            let pairs = count(failures) * count(rivals);
            self.paired.groups += 1.0;
            self.paired.sum += group.sum(failures, |member| count(member.matches & rivals)) / pairs;
            self.preferred += group.sum(failures, |member| count(member.beats & rivals)) / pairs;
        } else if group.successes == 0 {
            self.unpaired.groups += 1.0;
            self.unpaired.sum += overpaid / count(failures);
        }
    }
}

/// What is measured: a behaviour of the catalogue within a scope, or one of the user's.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Subject {
    Mined { behaviour: usize, scope: usize },
    Own(usize),
}

/// The cells of a run. Each scope has one of all its rollouts, and then one for each behaviour.
pub(crate) struct Totals {
    pub cells: Vec<Cell>,
    /// For each period, the rollouts of each cell.
    counts: Vec<Vec<u32>>,
    /// The first step of each period.
    pub periods: Vec<usize>,
    /// The first cell of each scope. Each of the user's behaviours has a scope of its own, after the catalogue's.
    starts: Vec<usize>,
    mined_scopes: usize,
    /// A failure that earns within this of a success is paid as well as that.
    pub margin: f64,
}

impl Totals {
    /// Gives the subject's cell, and that of all the rollouts in its scope.
    pub(crate) fn places(&self, subject: Subject) -> (usize, usize) {
        let (scope, behaviour) = match subject {
            Subject::Mined { behaviour, scope } => (scope, behaviour),
            Subject::Own(own) => (self.mined_scopes + own, 0),
        };
        (self.starts[scope] + 1 + behaviour, self.starts[scope])
    }

    pub(crate) fn subjects(&self) -> impl Iterator<Item = Subject> {
        (0..self.starts.len() - 1).flat_map(move |scope| {
            (0..self.starts[scope + 1] - self.starts[scope] - 1).map(move |behaviour| {
                match scope.checked_sub(self.mined_scopes) {
                    Some(own) => Subject::Own(own),
                    None => Subject::Mined { behaviour, scope },
                }
            })
        })
    }

    pub(crate) fn by_period(&self, cell: usize) -> impl Iterator<Item = f64> {
        self.counts.iter().map(move |counts| counts[cell].into())
    }

    fn add(&mut self, cell: usize, period: usize, group: &Group, has: u64, scope: u64) {
        if has != 0 {
            self.cells[cell].add(group, has, scope);
            self.counts[period][cell] += has.count_ones();
        }
    }
}

/// The rollouts of a group that have come so far.
#[derive(Default)]
struct Waiting {
    found: Vec<Found>,
    missing: usize,
}

pub(crate) struct Sums<'a> {
    run: &'a Run,
    totals: Totals,
    waiting: ByKey<Waiting>,
    /// For each behaviour, the members of the group at hand that have it.
    masks: Vec<u64>,
}

impl<'a> Sums<'a> {
    pub(crate) fn new(run: &'a Run, catalogue: &Catalogue) -> Self {
        let mut waiting = ByKey::<Waiting>::default();
        let mut ranges = ByKey::<(f64, f64)>::default();
        for rollout in &run.rollouts {
            waiting.entry(rollout.group).or_default().missing += 1;
            if let Some(reward) = rollout.reward {
                let (low, high) = ranges.entry(rollout.group).or_insert((reward, reward));
                *low = low.min(reward);
                *high = high.max(reward);
            }
        }
        let mut spreads =
            Vec::from_iter(ranges.into_values().map(|(low, high)| high - low).filter(|&spread| spread > 0.0));
        spreads.sort_by(f64::total_cmp);
        let margin = MARGIN * spreads.get(spreads.len() * 9 / 10).unwrap_or(&0.0);

        let steps =
            Vec::from_iter(std::collections::BTreeSet::from_iter(run.rollouts.iter().map(|rollout| rollout.step)));
        let periods = Vec::from_iter(steps.iter().copied().step_by(steps.len().div_ceil(MAX_PERIODS).max(1)));
        let behaviours = catalogue.behaviours.len();
        let sizes = (0..catalogue.scopes.len())
            .map(|scope| if scope == EVERYWHERE { behaviours } else { behaviours.min(MAX_SCOPED) });
        let mut starts = vec![0];
        let mut cells = 0;
        for size in sizes.chain(run.own.iter().map(|_| 1)) {
            cells += 1 + size;
            starts.push(cells);
        }
        let totals = Totals {
            cells: vec![Cell::default(); cells],
            counts: vec![vec![0; cells]; periods.len()],
            periods,
            starts,
            mined_scopes: catalogue.scopes.len(),
            margin,
        };
        Self { run, totals, waiting, masks: vec![0; behaviours] }
    }

    pub(crate) fn add(&mut self, found: Found) {
        let waiting = self.waiting.entry(self.run.rollouts[found.rollout].group).or_default();
        waiting.found.push(found);
        waiting.missing = waiting.missing.saturating_sub(1);
        if waiting.missing == 0 || waiting.found.len() == group::MAX_SIZE {
            let whole = std::mem::take(&mut waiting.found);
            self.add_group(&whole);
        }
    }

    /// A group is still waiting if the transcripts of some of its rollouts could not be read.
    pub(crate) fn finish(mut self) -> Totals {
        for waiting in std::mem::take(&mut self.waiting).into_values().filter(|waiting| !waiting.found.is_empty()) {
            self.add_group(&waiting.found);
        }
        self.totals
    }

    fn add_group(&mut self, found: &[Found]) {
        let rollouts = Vec::from_iter(found.iter().map(|found| &self.run.rollouts[found.rollout]));
        let group = Group::of(&rollouts, self.totals.margin);
        let period = self.totals.periods.partition_point(|&first| first <= rollouts[0].step) - 1;
        let mask = |has: &dyn Fn(usize) -> bool| mask_of((0..found.len()).filter(|&member| has(member)));

        let mut present = Vec::new();
        for (member, found) in found.iter().enumerate() {
            for behaviour in found.behaviours.iter().map(|&behaviour| usize::from(behaviour)) {
                present.extend((self.masks[behaviour] == 0).then_some(behaviour));
                self.masks[behaviour] |= 1 << member;
            }
        }
        for scope in members(found.iter().fold(0, |scopes, found| scopes | found.scopes)) {
            let within = mask(&|member| found[member].scopes & 1 << scope != 0);
            let start = self.totals.starts[scope];
            self.totals.add(start, period, &group, within, within);
            for &behaviour in present.iter().filter(|&&behaviour| scope == EVERYWHERE || behaviour < MAX_SCOPED) {
                self.totals.add(start + 1 + behaviour, period, &group, self.masks[behaviour] & within, within);
            }
        }
        present.into_iter().for_each(|behaviour| self.masks[behaviour] = 0);

        for own in 0..self.run.own.len() {
            let asked = mask(&|member| rollouts[member].unasked & 1 << own == 0);
            let (cell, scope) = self.totals.places(Subject::Own(own));
            self.totals.add(scope, period, &group, asked, asked);
            self.totals.add(cell, period, &group, asked & mask(&|member| rollouts[member].own & 1 << own != 0), asked);
        }
    }
}
