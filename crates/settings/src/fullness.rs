//! How many more tasks a step draws to have enough live groups.

/// What a step that is filled must reach.
#[derive(Clone, Copy, Debug)]
pub struct Fullness {
    pub live_groups: usize,
    /// It ends with this many groups, however few are live.
    pub max_groups: usize,
}

impl Fullness {
    /// As many as should supply the missing live groups, at the rate so far. With 0, the step is complete.
    pub fn further_tasks(self, groups: usize, live_groups: usize) -> usize {
        let missing = self.live_groups.saturating_sub(live_groups);
        // One made-up live group keeps an unlucky start from drawing up to the bound.
        let wanted = (missing * (groups + 1)).div_ceil(live_groups + 1);
        wanted.min(self.max_groups.saturating_sub(groups))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_draws_at_its_own_rate_of_live_groups_and_stops_at_either_limit() {
        let fullness = Fullness { live_groups: 8, max_groups: 32 };
        let further = [(15, 3), (15, 7), (15, 8), (15, 12), (32, 0), (40, 0)]
            .map(|(all, live)| fullness.further_tasks(all, live));
        assert_eq!(further, [17, 2, 0, 0, 0, 0]);
    }
}
