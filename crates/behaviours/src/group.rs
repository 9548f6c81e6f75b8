//! How the reward and the evaluation rank the rollouts of one group. A set of those rollouts is a mask of bits.

use crate::Rollout;

/// A larger group is measured in parts.
pub(crate) const MAX_SIZE: usize = u64::BITS as usize;
/// Rewards that differ by less are a tie, and so are logged advantages, which are computed in 32 bits.
const TIE: f64 = 1e-9;
const LOGGED_TIE: f64 = 1e-4;

pub(crate) fn members(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let member = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        member
    })
}

pub(crate) fn mask_of(members: impl Iterator<Item = usize>) -> u64 {
    members.fold(0, |mask, member| mask | 1 << member)
}

pub(crate) fn count(mask: u64) -> f64 {
    mask.count_ones().into()
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Member {
    pub reward: f64,
    /// Its advantage by the reward and by the evaluation, in standard deviations of the group.
    pub advantage: f64,
    pub merit: f64,
    /// Of a failure: the successes that it is paid as well as, and those that it is paid better than.
    pub matches: u64,
    pub beats: u64,
    /// The share of the successes that it matches. With none in the group, it is whether it earns what the run's do.
    pub overpaid: f64,
}

pub(crate) struct Group {
    pub members: Vec<Member>,
    pub scored: u64,
    /// These two have only scored rollouts.
    pub successes: u64,
    pub failures: u64,
}

impl Group {
    /// A failure that earns within `margin` of a success is paid as well as that.
    pub(crate) fn of(rollouts: &[&Rollout], margin: f64) -> Self {
        let mask =
            |has: &dyn Fn(&Rollout) -> bool| mask_of((0..rollouts.len()).filter(|&member| has(rollouts[member])));
        let scored = mask(&|rollout| rollout.reward.is_some());
        let successes = scored & mask(&|rollout| rollout.success == Some(true));
        let failures = scored & mask(&|rollout| rollout.success == Some(false));
        let rewards = Vec::from_iter(rollouts.iter().map(|rollout| rollout.reward.unwrap_or_default()));
        let logged = logged_ranking(rollouts, &rewards, scored);
        let pay = logged.as_ref().unwrap_or(&rewards);
        let advantages = standardised(pay, scored);
        let verdicts = Vec::from_iter((0..rollouts.len()).map(|member| count(successes & 1 << member)));
        let merits = standardised(&verdicts, successes | failures);

        let member = |member: usize| {
            let of_successes = |holds: &dyn Fn(f64) -> bool| {
                let rivals = if failures & 1 << member != 0 { successes } else { 0 };
                mask_of(members(rivals).filter(|&rival| holds(pay[member] - pay[rival])))
            };
            let (margin, tie) = if logged.is_some() { (LOGGED_TIE, LOGGED_TIE) } else { (margin + TIE, TIE) };
            let beats = of_successes(&|lead| lead > tie);
            // To earn nothing, as a success wrongly did too, is not to be paid.
            let matches = beats | of_successes(&|lead| lead >= -margin && rewards[member] > margin);
            let overpaid =
                if successes == 0 { rollouts[member].is_overpaid.into() } else { count(matches) / count(successes) };
            Member {
                reward: rewards[member],
                advantage: advantages[member],
                merit: merits[member],
                matches,
                beats,
                overpaid,
            }
        };
        Self { members: (0..rollouts.len()).map(member).collect(), scored, successes, failures }
    }

    pub(crate) fn sum(&self, mask: u64, value: impl Fn(&Member) -> f64) -> f64 {
        members(mask).map(|member| value(&self.members[member])).sum()
    }
}

/// Gives the trainer's own advantages, if they rank the group otherwise than the rewards do.
fn logged_ranking(rollouts: &[&Rollout], rewards: &[f64], scored: u64) -> Option<Vec<f64>> {
    if members(scored).any(|member| rollouts[member].advantage.is_none()) {
        return None;
    }
    let logged = Vec::from_iter(rollouts.iter().map(|rollout| rollout.advantage.unwrap_or_default()));
    let is_misordered = |a: usize, b: usize| logged[a] - logged[b] > LOGGED_TIE && rewards[a] - rewards[b] < TIE;
    members(scored).any(|a| members(scored).any(|b| is_misordered(a, b))).then_some(logged)
}

fn standardised(values: &[f64], among: u64) -> Vec<f64> {
    let mean = members(among).map(|member| values[member]).sum::<f64>() / count(among);
    let deviation = (members(among).map(|member| (values[member] - mean).powi(2)).sum::<f64>() / count(among)).sqrt();
    let of_member = |member: usize| {
        if among & 1 << member != 0 && deviation > TIE { (values[member] - mean) / deviation } else { 0.0 }
    };
    (0..values.len()).map(of_member).collect()
}
