//! Whether prompts and demonstrations fit the model.

use anyhow::Result;
use rollbook_core::{BlameInput, refuse};
use rollbook_ingest::Demonstration;
use rollbook_journal::Journal;
use rollbook_rollout::SamplerKind;
use rollbook_store::rows::TaskRow;

use crate::context::Context;
use crate::imitation;

/// A prompt that fills a budget would end every episode before its first token.
pub(super) fn check(
    context: &Context<'_>,
    journal: &Journal,
    tasks: &[TaskRow],
    demonstrations: &[Demonstration],
) -> Result<()> {
    // Neither is shown what the template would write here.
    if context.settings().sampler.kind == SamplerKind::Chat || context.pipeline.has_agent() && demonstrations.is_empty()
    {
        return Ok(());
    }
    let chat = context.chat(journal)?;
    let context_length = context.model_files(journal)?.config.context_length;
    let budget = context.settings().rollout.max_tokens_per_episode;
    for task in tasks.iter().map(TaskRow::task) {
        let task_id = &task.task_id;
        let room = budget.min(context_length);
        let opening = task.opening();
        let excess = match chat.is_far_longer_than(&opening, room)? {
            true => Some(format!("far more than {room}")),
            false => {
                let length = chat.context(&opening).blame(format!("the task `{task_id}`"))?.ids.len();
                (length >= room).then(|| length.to_string())
            }
        };
        if let Some(length) = excess {
            refuse!(
                "the task `{task_id}` opens with {length} tokens, which leaves no room: rollout.max_tokens_per_episode is {budget}, and the model reads {context_length}"
            );
        }
    }
    for Demonstration { episode, place, .. } in demonstrations {
        if chat.is_far_longer_than(&episode.messages, context_length)? {
            refuse!("{place}: the conversation has far more tokens than the {context_length} that the model reads");
        }
        let sequences = imitation::sequences(context, journal, episode).blame(place)?;
        if let Some(length) =
            sequences.iter().map(|sequence| sequence.ids.len()).find(|&length| length > context_length)
        {
            refuse!("{place}: the conversation has {length} tokens, and the model reads {context_length}");
        }
    }
    Ok(())
}
