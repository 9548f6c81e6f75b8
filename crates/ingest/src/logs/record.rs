//! One item of a log, as an episode with its task, its reward and its place in a training run.

use anyhow::Result;
use rollbook_core::{BlameInput, Episode, Missing, Record, Role, Score, Split, content_hash, refuse, value_at};
use serde_json::{Value, json};

use super::formats::{self, Source, Stated, number, whole_number};
use super::{Format, Layout, ending};
use crate::conversation;
use crate::fields::{into_text, take, without_secrets};
use crate::json;

/// One imported episode.
#[derive(Clone, Debug)]
pub struct Imported {
    /// A hash of the record, whatever its spacing and the order of its keys.
    pub fingerprint: String,
    /// The line on which it starts.
    pub line: usize,
    /// Its format.
    pub format: Format,
    /// The conversation.
    pub episode: Episode,
    /// The file's id for the task, or else a hash of the opening messages.
    pub task_id: String,
    /// What the file says of the task, besides its answer.
    pub input: Record,
    /// The expected answer.
    pub expected: Option<Value>,
    /// The split, if the record names one.
    pub split: Option<Split>,
    /// The file's own score.
    pub score: Score,
    /// The fields that have no other place.
    pub metadata: Record,
}

/// Where a rollout stands in a training run, as far as its log says.
#[derive(Clone, Debug, Default)]
pub struct Position {
    /// The step that it was sampled for.
    pub step: Option<usize>,
    /// Only the file's path gives the step, so an equal record elsewhere is another rollout.
    pub is_step_in_path: bool,
    /// What tells its group from the others of its step.
    pub group: Option<String>,
    /// The kind of its task.
    pub family: Option<String>,
    /// The advantage that its trainer gave it.
    pub advantage: Option<f64>,
}

/// An episode with its position.
pub struct Logged {
    /// The episode.
    pub imported: Imported,
    /// Its position.
    pub position: Position,
}

/// The values at the paths that the user has named.
struct Named {
    task_id: Option<Value>,
    expected: Option<Value>,
    reward: Option<Value>,
    max_reward: Option<Value>,
    step: Option<Value>,
    group: Option<Value>,
}

impl Named {
    fn find(item: &Value, layout: &Layout) -> Result<Self> {
        let at = |path: &Option<String>| {
            let mut found = path.as_ref().and_then(|path| value_at(item, path)).filter(|value| *value != "").cloned();
            found.as_mut().map(json::unpack_lists).transpose().map(|_| found)
        };
        Ok(Self {
            task_id: at(&layout.task_id_at)?,
            expected: at(&layout.expected_at)?,
            reward: at(&layout.reward_at)?,
            max_reward: at(&layout.max_reward_at)?,
            step: at(&layout.step_at)?,
            group: at(&layout.group_at)?,
        })
    }

    fn replace(self, stated: &mut Stated, layout: &Layout) -> Result<()> {
        let required = |value: Option<Value>, what: &str, path: &str| match value {
            Some(value) => anyhow::Ok(value),
            None => refuse!("there is no {what} at `{path}`"),
        };
        if let Some(path) = &layout.task_id_at {
            stated.task_id = Some(required(self.task_id, "task id", path)?);
        }
        if let Some(path) = &layout.group_at {
            stated.group = Some(required(self.group, "group id", path)?);
        }
        if let Some(path) = &layout.step_at {
            let Some(step) = self.step.as_ref().and_then(whole_number) else {
                refuse!("there is no whole number at `{path}`")
            };
            stated.step = Some(step);
            stated.is_step_in_path = false;
        }
        if layout.expected_at.is_some() {
            stated.expected = self.expected;
        }
        if let Some(path) = &layout.reward_at {
            stated.reward = self.reward.or(stated.components.get(path).cloned());
        }
        if let Some(path) = &layout.max_reward_at
            && let Some(reward) = number(stated.reward.as_ref()).blame("the reward")?
        {
            let Some(most) = number(self.max_reward.as_ref()).blame(path)? else {
                refuse!("there is no number at `{path}`")
            };
            stated.reward = Some((reward / most).to_string().into());
        }
        Ok(())
    }
}

impl Logged {
    pub(super) fn read(item: Value, format: Format, source: &Source<'_>) -> Result<Self> {
        let mut fingerprint = json::fingerprint(&item)?;
        let named = Named::find(&item, source.layout)?;
        let Value::Object(mut fields) = item else { refuse!("the record is not a JSON object") };
        let mut stated = formats::read(format, &mut fields, source)?;
        named.replace(&mut stated, source.layout)?;
        if let Some(id) = &stated.id {
            fingerprint = json::fingerprint(&json!(id))?;
        } else if stated.is_split_in_path {
            fingerprint = json::fingerprint(&json!([fingerprint, stated.split]))?;
        }

        let mut episode = conversation::episode(stated.messages)?;
        ending::settle(&mut episode, stated.ending, stated.error);
        if episode.messages.is_empty() && !episode.stop_reason.is_failure() && stated.group.is_none() {
            refuse!("the record has no messages");
        }
        restore_statuses(&mut episode, &mut fields)?;
        let task_id = stated.task_id.map(|id| id_text(id, "task id")).transpose()?;
        let group = stated.group.map(|id| id_text(id, "group id")).transpose()?;
        let task_id = task_id.unwrap_or_else(|| opening_hash(&episode));
        if stated.is_prompt_the_input {
            stated.input.insert("prompt".into(), episode.prompt().into());
        }

        let reward = number(stated.reward.as_ref().filter(|_| !stated.is_score_invalid)).blame("the reward")?;
        let mut score = Score { components: stated.components, ..Score::of(reward) };
        fields.retain(|key, _| !["task_id", "reward"].contains(&key.as_str()));
        if episode.stop_reason.is_failure() {
            score = Err(Missing::Failure).into();
            fields.extend(reward.map(|reward| ("logged_reward".to_owned(), reward.into())));
        }
        let imported = Imported {
            fingerprint,
            line: source.line,
            format,
            episode,
            task_id,
            input: without_secrets(unpacked(stated.input)?),
            expected: stated
                .expected
                .map(|mut expected| json::unpack_lists(&mut expected).map(|()| expected))
                .transpose()?,
            split: stated.split,
            score,
            metadata: without_secrets(unpacked(fields)?),
        };
        let position = Position {
            step: stated.step,
            is_step_in_path: stated.is_step_in_path && stated.id.is_none(),
            group,
            family: stated.family,
            advantage: stated.advantage,
        };
        Ok(Self { imported, position })
    }
}

impl Imported {
    /// Whether this is `earlier` with more messages.
    pub(super) fn extends(&self, earlier: &Self) -> bool {
        let now = &self.episode.messages;
        let then = &earlier.episode.messages;
        now.len() > then.len()
            && now
                .iter()
                .zip(then)
                .all(|(a, b)| (a.role, &a.content, &a.tool_calls) == (b.role, &b.content, &b.tool_calls))
    }
}

fn unpacked(fields: Record) -> Result<Record> {
    let mut whole = Value::from(fields);
    json::unpack_lists(&mut whole)?;
    Ok(whole.as_object_mut().map(std::mem::take).unwrap_or_default())
}

fn id_text(id: Value, what: &str) -> Result<String> {
    if id.is_array() || id.is_object() {
        refuse!("the {what} is a list or an object");
    }
    json::check_id(&id).map(|()| into_text(id))
}

/// Our own exports list the statuses that OpenAI's format has no field for.
fn restore_statuses(episode: &mut Episode, fields: &mut Record) -> Result<()> {
    if let Some(statuses) = take(fields, &["call_statuses"]) {
        let statuses: Vec<_> = serde_json::from_value(statuses).blame("`call_statuses`")?;
        if statuses.len() != episode.calls.len() {
            refuse!("`call_statuses` has {} entries, for {} calls", statuses.len(), episode.calls.len());
        }
        episode.calls.iter_mut().zip(statuses).for_each(|(call, status)| call.status = status);
    }
    Ok(())
}

/// Hashes the messages up to the first of the user's.
fn opening_hash(episode: &Episode) -> String {
    let system = episode.messages.first().filter(|first| first.role == Role::System);
    content_hash(&format!("{} {}", system.map_or("", |system| &system.content), episode.prompt().unwrap_or_default()))
}
