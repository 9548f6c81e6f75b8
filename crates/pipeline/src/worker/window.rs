//! The sets that a worker has claimed and not yet committed. A group begins as soon as enough episodes have ended.

use std::collections::HashMap;

use rollbook_core::{RoutedEpisode, StopReason};
use rollbook_rollout::Arena;

use super::set::{Member, Set};

/// Sets are given out in order, so that the log does not depend on timing, unless one slow set holds up this many.
const MAX_HELD_UP: usize = 4;

struct Open<'a> {
    set: Set<'a>,
    /// Each member that has begun has a place.
    episodes: Vec<Option<RoutedEpisode>>,
    ended: usize,
}

/// An episode that is under way.
struct Playing {
    /// Its set's first group.
    first_group: usize,
    /// Its place among the set's members.
    place: usize,
    /// Whether the sampler has stood still since it began.
    was_stalled: bool,
}

pub(super) struct Window<'a> {
    sets: Vec<Open<'a>>,
    /// By the arena's number for each.
    playing: HashMap<usize, Playing>,
    group_size: usize,
    max_playing: usize,
}

impl<'a> Window<'a> {
    pub(super) fn new(group_size: usize, max_playing: usize) -> Self {
        Self { sets: Vec::new(), playing: HashMap::new(), group_size, max_playing }
    }

    pub(super) fn add(&mut self, set: Set<'a>) {
        self.sets.push(Open { set, episodes: Vec::new(), ended: 0 });
    }

    pub(super) fn sets(&self) -> impl Iterator<Item = &Set<'a>> {
        self.sets.iter().map(|open| &open.set)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.sets.is_empty()
    }

    pub(super) fn clear(&mut self) -> impl Iterator<Item = Set<'a>> {
        self.playing.clear();
        self.sets.drain(..).map(|open| open.set)
    }

    /// Begins the groups that there is room for, and says whether there is room for another. A group's episodes begin
    /// together, since they then share their tokens.
    pub(super) fn begin_groups(&mut self, arena: &mut dyn Arena) -> bool {
        for Open { set, episodes, .. } in &mut self.sets {
            while episodes.len() < set.members.len() && self.playing.len() + self.group_size <= self.max_playing {
                for member in &set.members[episodes.len()..][..self.group_size] {
                    let playing = Playing { first_group: set.groups[0], place: episodes.len(), was_stalled: false };
                    self.playing.insert(arena.begin(&member.start()), playing);
                    episodes.push(None);
                }
            }
        }
        self.playing.len() + self.group_size <= self.max_playing
    }

    /// Notes that the episodes under way have lost time through no fault of their own.
    pub(super) fn note_stall(&mut self) {
        self.playing.values_mut().for_each(|playing| playing.was_stalled = true);
    }

    /// Begins an episode anew if a stall may be why it ended, and says whether it did.
    pub(super) fn begin_again(&mut self, arena: &mut dyn Arena, number: usize, stop_reason: StopReason) -> bool {
        if stop_reason != StopReason::TimeLimit && !stop_reason.is_failure() {
            return false;
        }
        let Some(&Playing { first_group, place, was_stalled: true }) = self.playing.get(&number) else { return false };
        let Some(set) = self.sets().find(|set| set.groups[0] == first_group) else { return false };
        let again = arena.begin(&set.members[place].start());
        self.playing.remove(&number);
        self.playing.insert(again, Playing { first_group, place, was_stalled: false });
        true
    }

    /// Takes in an episode that has ended. If it is the last of its group, it gives that group.
    pub(super) fn end(&mut self, number: usize, episode: RoutedEpisode) -> Option<Vec<(&Member<'a>, &RoutedEpisode)>> {
        let Playing { first_group, place, .. } = self.playing.remove(&number)?;
        let open = self.sets.iter_mut().find(|open| open.set.groups[0] == first_group)?;
        open.episodes[place] = Some(episode);
        open.ended += 1;
        let group = open.set.members.iter().zip(&open.episodes).skip(place - place % self.group_size);
        group.take(self.group_size).map(|(member, episode)| Some((member, episode.as_ref()?))).collect()
    }

    /// Takes out a set whose episodes have all ended.
    pub(super) fn take_played(&mut self) -> Option<(Set<'a>, Vec<RoutedEpisode>)> {
        let is_played = |open: &Open<'_>| open.ended == open.set.members.len();
        let played = self.sets.iter().filter(|open| is_played(open)).count();
        let index = self.sets.iter().position(is_played).filter(|&index| index == 0 || played >= MAX_HELD_UP)?;
        let Open { set, episodes, .. } = self.sets.remove(index);
        Some((set, episodes.into_iter().flatten().collect()))
    }
}

#[cfg(test)]
mod tests {
    use rollbook_core::{Episode, Sampling, Task};
    use rollbook_journal::Round;
    use rollbook_rollout::Start;

    use super::*;
    use crate::worker::Plan;

    /// The id and the seed of each episode that was begun.
    struct Begun(Vec<(String, u64)>);

    impl Arena for Begun {
        fn begin(&mut self, start: &Start<'_>) -> usize {
            self.0.push((start.id.to_owned(), start.seed));
            self.0.len() - 1
        }

        fn next_ended(&mut self) -> Option<(usize, RoutedEpisode)> {
            None
        }
    }

    #[test]
    fn an_episode_is_begun_again_only_if_it_was_stalled_and_then_ran_out_of_time() {
        let round = Round::of_step(1);
        let sampling = Sampling { temperature: 1.0, top_p: 1.0, top_k: 0 };
        let plan = Plan { round, policy: round.policy, tasks: vec![Task::default()], group_size: 2, sampling };
        let mut arena = Begun(Vec::new());
        let mut window = Window::new(2, 2);
        window.add(Set::new(0, "run", &plan, &[0]));
        window.begin_groups(&mut arena);
        assert!(!window.begin_again(&mut arena, 0, StopReason::TimeLimit));

        window.note_stall();
        assert!(!window.begin_again(&mut arena, 0, StopReason::Completed));
        assert!(window.begin_again(&mut arena, 1, StopReason::TimeLimit));
        assert_eq!(arena.0[2], arena.0[1]);
        assert!(!window.begin_again(&mut arena, 2, StopReason::TimeLimit));

        for number in [0, 2] {
            assert!(window.take_played().is_none());
            window.end(number, RoutedEpisode { episode: Episode::new(Vec::new()), routes: Vec::new() });
        }
        assert_eq!(window.take_played().unwrap().1.len(), 2);
    }
}
