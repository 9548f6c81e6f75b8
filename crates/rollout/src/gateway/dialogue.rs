//! All the model calls of one episode: which of them are the policy's, and which turns the agent received.
//!
//! Each model that the agent names has a conversation of its own, and only the policy's becomes the episode. A turn whose
//! client has hung up is held back. If the next call is the same again, it gets that turn at once; if not, the turn never happened.

use std::collections::{BTreeMap, HashMap};

use rollbook_chat::Chat;
use rollbook_core::Rng;

use super::call::{Attempt, DEFAULT_MODEL, ModelAnswer, ModelCall, Refusal, Sender};
use super::conversation::{Conversation, count_tokens};
use crate::recorder::{Recorder, Stop};

const MAX_MODELS: usize = 16;
/// A simulated user or a judge must not run out of turns before the policy does.
const OTHERS_TURNS_PER_TURN: usize = 8;

pub(crate) struct Dialogue<'a> {
    chat: &'a Chat,
    /// The names that mean the policy. With none, [`Self::policy`] chooses.
    policy_models: &'a [String],
    /// It has no turn, and each model gets one like it.
    blank: Recorder<'a>,
    models: Vec<Model<'a>>,
    /// The answers that were sent, by the digests of their requests.
    sent: HashMap<String, ModelAnswer>,
    held: Option<Held>,
    unreceived: usize,
    /// Why calls to other models' servers failed, by their digests, unless a retry has passed.
    failed_forwards: BTreeMap<String, String>,
}

struct Model<'a> {
    name: String,
    has_had_tools: bool,
    conversation: Conversation,
    recorder: Recorder<'a>,
}

/// The last turn of one model, which its client did not wait for.
struct Held {
    model: usize,
    digest: String,
    answer: ModelAnswer,
}

/// What came of the policy's conversation.
pub(crate) struct Outcome {
    /// The budget, or the sampler's failure, that ended it.
    pub stop: Option<Stop>,
    /// How its last turn is not what the agent asked for.
    pub breach: Option<String>,
    /// Why another model gave no answer, which the agent may have taken for a verdict.
    pub other_failure: Option<String>,
    pub untrained: Untrained,
}

/// Counts the turns that were sampled and are in no episode.
#[derive(Default)]
pub(crate) struct Untrained {
    /// These were for other models, by name.
    pub of_models: BTreeMap<String, usize>,
    /// Their clients had stopped waiting.
    pub unreceived: usize,
}

impl<'a> Dialogue<'a> {
    pub(crate) fn new(chat: &'a Chat, policy_models: &'a [String], blank: Recorder<'a>) -> Self {
        Self {
            chat,
            policy_models,
            blank,
            models: Vec::new(),
            sent: HashMap::new(),
            held: None,
            unreceived: 0,
            failed_forwards: BTreeMap::new(),
        }
    }

    pub(crate) fn answer(&mut self, call: ModelCall, attempt: Attempt, client: Sender<ModelAnswer>) {
        if client.is_closed() {
            return;
        }
        if let Some(answer) = self.sent.get(&attempt.digest).filter(|_| attempt.is_retry && !self.holds(&attempt)) {
            client.send(Ok(answer.clone())).ok();
            return;
        }
        let turn = match self.held.take_if(|held| held.digest == attempt.digest) {
            Some(held) => Ok(held),
            None => self.sample(call, attempt.digest),
        };
        match turn {
            Err(refusal) => _ = client.send(Err(refusal)),
            Ok(turn) => match client.send(Ok(turn.answer.clone())) {
                Ok(()) => _ = self.sent.insert(turn.digest, turn.answer),
                Err(_) => self.held = Some(turn),
            },
        }
    }

    fn holds(&self, attempt: &Attempt) -> bool {
        self.held.as_ref().is_some_and(|held| held.digest == attempt.digest)
    }

    fn sample(&mut self, call: ModelCall, digest: String) -> Result<Held, Refusal> {
        self.withdraw_held();
        let index = self.model_named(&call.model)?;
        let model = &mut self.models[index];
        model.has_had_tools |= !call.tools.is_empty();
        let answer = model.conversation.answer(call, self.chat, &mut model.recorder)?;
        Ok(Held { model: index, digest, answer })
    }

    fn withdraw_held(&mut self) {
        if let Some(held) = self.held.take() {
            let model = &mut self.models[held.model];
            model.conversation.withdraw(&mut model.recorder);
            self.unreceived += 1;
        }
    }

    fn model_named(&mut self, name: &str) -> Result<usize, Refusal> {
        let name = if self.policy_models.iter().any(|known| known == name) { DEFAULT_MODEL } else { name };
        if let Some(index) = self.models.iter().position(|model| model.name == name) {
            return Ok(index);
        } else if self.models.len() == MAX_MODELS {
            return Err(Refusal::invalid(format_args!("one rollout can name at most {MAX_MODELS} models")));
        }
        let may_be_policy = name == DEFAULT_MODEL || self.models.is_empty() && self.policy_models.is_empty();
        let mut recorder = self.blank.blank();
        if !may_be_policy {
            recorder.seed = Rng::new(recorder.seed, name).bits();
            recorder.budgets.turns = recorder.budgets.turns.saturating_mul(OTHERS_TURNS_PER_TURN);
        }
        self.models.push(Model {
            name: name.to_owned(),
            has_had_tools: false,
            conversation: Conversation::new(),
            recorder,
        });
        Ok(self.models.len() - 1)
    }

    pub(crate) fn count_tokens(&self, call: ModelCall) -> Result<usize, Refusal> {
        count_tokens(call, self.chat)
    }

    pub(crate) fn note_forwarded(&mut self, digest: String, failure: Option<String>) {
        match failure {
            Some(cause) => self.failed_forwards.insert(digest, cause),
            None => self.failed_forwards.remove(&digest),
        };
    }

    /// The policy is `default`. If no name is set for it, it can also be the first model: if that is the only one, or
    /// the only one with tools.
    fn policy(&self) -> Option<usize> {
        let named = self.models.iter().position(|model| model.name == DEFAULT_MODEL);
        let (first, others) = self.models.split_first()?;
        let is_plain = others.is_empty() || first.has_had_tools && others.iter().all(|other| !other.has_had_tools);
        named.or((is_plain && self.policy_models.is_empty()).then_some(0))
    }

    /// Counts the policy's turns that the agent has received.
    pub(crate) fn turns(&self) -> usize {
        self.policy().map_or(0, |index| {
            let is_held = self.held.as_ref().is_some_and(|held| held.model == index);
            self.models[index].recorder.episode.turns.len() - usize::from(is_held)
        })
    }

    /// Puts the policy's conversation into `recorder`.
    pub(crate) fn finish(mut self, recorder: &mut Recorder<'_>) -> Outcome {
        self.withdraw_held();
        let untrained = Untrained { unreceived: self.unreceived, ..Untrained::default() };
        let other_failure = self.failed_forwards.pop_first().map(|(_, cause)| cause);
        let mut outcome = Outcome { stop: None, breach: None, other_failure, untrained };
        if let Some(mut policy) = self.policy().map(|index| self.models.remove(index)) {
            outcome.stop = policy.conversation.take_stop();
            outcome.breach = policy.conversation.breach();
            recorder.episode = policy.recorder.episode;
            recorder.routes = policy.recorder.routes;
        }
        for mut other in self.models {
            outcome.untrained.of_models.insert(other.name, other.recorder.episode.turns.len());
            // A judge that the sampler failed may have been taken for a verdict.
            outcome.stop = other.conversation.take_stop().filter(|stop| stop.0.is_failure()).or(outcome.stop);
        }
        outcome
    }
}

impl Untrained {
    pub(crate) fn add(&mut self, more: Self) {
        for (name, count) in more.of_models {
            *self.of_models.entry(name).or_default() += count;
        }
        self.unreceived += more.unreceived;
    }
}
