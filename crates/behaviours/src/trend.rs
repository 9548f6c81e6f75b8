//! When a behaviour's rate began to move, and how far it went.

/// A change of fewer standard errors is taken for none.
const MIN_Z: f64 = 3.0;
/// Below this rate a behaviour was hardly there, so that it begins and does not merely spread.
const RARE: f64 = 0.06;

/// A rate that moves by less has stayed where it was.
const LEVEL: f64 = 0.05;

/// The rollouts of one period of steps.
#[derive(Clone, Copy)]
pub(crate) struct Period {
    pub step: usize,
    pub with: f64,
    pub all: f64,
}

/// The rollouts and groups behind some periods.
pub(crate) struct Course {
    pub periods: Vec<Period>,
    pub groups: f64,
    /// Over groups, the rollouts that have the behaviour times their share of the group.
    pub concentration: f64,
}

pub(crate) struct Trend {
    /// The first and the last step of the change. With no change, both are the step at which it was first seen.
    pub began: usize,
    pub ended: usize,
    pub before: f64,
    pub now: f64,
    pub z: f64,
}

/// Weighted sums for a regression of the rate on something.
#[derive(Clone, Copy, Default)]
struct Moments {
    x: f64,
    xx: f64,
    xy: f64,
}

fn rate(periods: &[Period]) -> f64 {
    periods.iter().map(|period| period.with).sum::<f64>()
        / periods.iter().map(|period| period.all).sum::<f64>().max(1.0)
}

impl Course {
    /// Gives the correlation of the groups' rates with `x`, in standard errors.
    fn z(&self, with: f64, all: f64, Moments { x, xx, xy }: Moments) -> f64 {
        let variances = (xx - x * x / all) * (self.concentration - with * with / all);
        if variances > 1e-9 { (xy - x * with / all) * (self.groups / variances).sqrt() } else { 0.0 }
    }

    fn totals(&self) -> (f64, f64) {
        self.periods.iter().fold((0.0, 0.0), |(with, all), period| (with + period.with, all + period.all))
    }

    /// Tells quickly whether the rate moves at all.
    pub(crate) fn slope_z(&self) -> f64 {
        let mut moments = Moments::default();
        for (place, period) in self.periods.iter().enumerate() {
            moments.add(place as f64, period);
        }
        let (with, all) = self.totals();
        self.z(with, all, moments)
    }

    /// Fits a rate that is level, then changes steadily, and then is level again. A single jump would be placed
    /// halfway through a slow change, long after it began.
    pub(crate) fn trend(&self) -> Trend {
        let periods = &self.periods;
        let (with, all) = self.totals();
        let mut best = (0.0_f64, 0, 0);
        let mut after = Period { step: 0, with, all };
        for last_level in 0..periods.len() {
            after.with -= periods[last_level].with;
            after.all -= periods[last_level].all;
            let mut slope = Moments::default();
            let mut rest = after;
            for (end, period) in periods.iter().enumerate().skip(last_level + 1) {
                let height = (end - last_level) as f64;
                slope.add(height, period);
                rest.with -= period.with;
                rest.all -= period.all;
                let mut moments = slope;
                moments.add(height, &rest);
                let z = self.z(with, all, moments);
                if z.abs() > best.0.abs() + 1e-9 {
                    best = (z, last_level, end);
                }
            }
        }
        let (z, last_level, end) = best;
        if z.abs() >= MIN_Z {
            let [before, now] = [&periods[..=last_level], &periods[end..]].map(rate);
            return Trend { began: periods[last_level + 1].step, ended: periods[end].step, before, now, z };
        }
        let third = periods.len().div_ceil(3);
        let first_seen = periods.iter().find(|period| period.with > 0.0).map_or(0, |period| period.step);
        Trend {
            began: first_seen,
            ended: first_seen,
            before: rate(&periods[..third]),
            now: rate(&periods[periods.len() - third..]),
            z,
        }
    }

    /// Says it in a clause that can follow the behaviour's name.
    pub(crate) fn history(&self, trend: &Trend, is_scoped: bool) -> String {
        let percent = |rate: f64| {
            if rate > 0.0 && rate < 0.0095 { format!("{:.1}%", 100.0 * rate) } else { format!("{:.0}%", 100.0 * rate) }
        };
        let rollouts = if is_scoped { "such rollouts" } else { "rollouts" };
        let change = format!("from {} to {} of {rollouts}", percent(trend.before), percent(trend.now));
        let step = trend.began;
        match trend.z {
            _ if self.periods.len() < 2 => format!("which is in {} of {rollouts}", percent(rate(&self.periods))),
            MIN_Z.. if trend.before < RARE => format!("which began at step {step} and has gone {change}"),
            MIN_Z.. => format!("which began to spread at step {step} and has gone {change}"),
            z if z <= -MIN_Z => format!("which has fallen {change} since step {step}"),
            _ if (trend.now - trend.before).abs() > LEVEL => {
                format!("which began at step {step} and has gone {change}, perhaps by chance")
            }
            _ => {
                format!("which began at step {step} and has stayed near {} of {rollouts}", percent(rate(&self.periods)))
            }
        }
    }
}

impl Moments {
    fn add(&mut self, x: f64, period: &Period) {
        self.x += x * period.all;
        self.xx += x * x * period.all;
        self.xy += x * period.with;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each step has ten groups of ten, all at the step's rate.
    fn course(rates: impl IntoIterator<Item = f64>) -> Course {
        let periods =
            Vec::from_iter((1..).zip(rates).map(|(step, rate)| Period { step, with: 100.0 * rate, all: 100.0 }));
        let concentration = periods.iter().map(|period| period.with.powi(2) / period.all).sum();
        Course { groups: 10.0 * periods.len() as f64, concentration, periods }
    }

    #[test]
    fn a_slow_rise_begins_where_it_leaves_the_level_and_a_jump_where_it_lands() {
        let slow = course((1..=40).map(|step| ((f64::from(step) - 10.0) / 25.0).clamp(0.0, 0.8)));
        let trend = slow.trend();
        assert_eq!((trend.began, trend.ended), (11, 30));
        assert_eq!(slow.history(&trend, false), "which began at step 11 and has gone from 0% to 80% of rollouts");
        let fall = course((1..=20).map(|step| if step < 7 { 0.9 } else { 0.2 })).trend();
        assert!((fall.began, fall.ended) == (7, 7) && fall.z < -10.0);
        assert_eq!(course([0.0, 0.0, 0.0]).trend().z, 0.0);
    }
}
