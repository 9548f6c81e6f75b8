//! Episodes that failed: telling the user, and telling a broken sampler from broken tasks.

use anyhow::{Result, bail};
use rollbook_core::{Episode, Progress, Replay, RoutedEpisode, StopReason, list_counts};
use rollbook_journal::Round;
use rollbook_rollout::Start;

use super::Plan;

/// A replay miss would only happen again, so it does not count.
pub(super) fn is_broken(episode: &Episode) -> bool {
    episode.stop_reason.is_failure() && episode.stop_reason != StopReason::ReplayMiss
}

pub(super) fn are_all_broken(played: &[RoutedEpisode]) -> bool {
    played.iter().all(|routed| is_broken(&routed.episode))
}

/// Follows a set whose `episodes` all failed. They stay pending, unless other tasks work: then the fault is in these, which
/// must not block the step, and they are played once more.
pub(super) fn play_again(
    run: &str,
    plan: &Plan,
    starts: &[Start<'_>],
    episodes: &[RoutedEpisode],
    mut play: impl FnMut(&[Start<'_>]) -> Result<Vec<RoutedEpisode>>,
) -> Result<Vec<RoutedEpisode>> {
    let others = plan.tasks.iter().filter(|task| starts.iter().all(|start| start.task.task_id != task.task_id));
    let id = format!("{run}/trial");
    let trials = Vec::from_iter(others.take(3).map(|task| Start { id: &id, task, seed: 0 }));
    if trials.is_empty() || are_all_broken(&play(&trials)?) {
        let cause = episodes.first().and_then(|first| first.episode.error.as_deref()).unwrap_or_default();
        bail!(
            "all {} episodes failed while sampling {}, and none was stored; the first: {cause}",
            starts.len(),
            plan.round
        );
    }
    play(starts)
}

pub(super) fn note_trouble<'a>(
    round: Round,
    episodes: impl ExactSizeIterator<Item = &'a Episode> + Clone,
    progress: &dyn Progress,
) {
    let broken = Vec::from_iter(episodes.clone().filter(|episode| is_broken(episode)));
    if let Some(first) = broken.first() {
        let cause = first.error.as_deref().unwrap_or_default();
        let share = format!("{} of {}", broken.len(), episodes.len());
        progress.note(&format!("{round}: {share} episodes failed, and get no reward; the first: {cause}"));
    }
    let misses = episodes.flat_map(|episode| &episode.calls).filter(|call| call.replay == Some(Replay::Miss));
    let misses = list_counts(misses.filter_map(|call| call.name.as_deref()));
    if !misses.is_empty() {
        progress.note(&format!("{round}: calls with no recording: {misses}"));
    }
}
