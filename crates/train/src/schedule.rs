//! The learning rate of each update.

/// A linear rise, a plateau, and an optional linear fall.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    /// The rate on the plateau.
    pub peak: f64,
    /// The update that first reaches the peak.
    pub warmup: usize,
    /// If the number of updates is fixed: the rate falls over the second half of them.
    pub total: Option<usize>,
}

impl Schedule {
    /// The rate of update `number`, counted from 1. It is never 0, so no update is wasted.
    pub fn rate(&self, number: usize) -> f64 {
        let rise = number as f64 / self.warmup.max(1) as f64;
        let fall = self.total.map_or(1.0, |total| 2.0 * (total + 1).saturating_sub(number) as f64 / total as f64);
        self.peak * rise.min(fall).min(1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rises_holds_and_falls() {
        let rates =
            |total| (1..=8).map(|number| Schedule { peak: 4.0, warmup: 2, total }.rate(number)).collect::<Vec<_>>();
        assert_eq!(rates(Some(8)), [2.0, 4.0, 4.0, 4.0, 4.0, 3.0, 2.0, 1.0]);
        assert_eq!(rates(None), [2.0, 4.0, 4.0, 4.0, 4.0, 4.0, 4.0, 4.0]);
    }
}
