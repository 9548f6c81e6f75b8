//! The gateway for a trained policy, with no rollout and nothing kept.

use std::net::SocketAddr;
use std::sync::mpsc::Receiver;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use rollbook_chat::Chat;
use rollbook_core::{Sampler, Sampling};

use super::call::{ModelAnswer, ModelCall};
use super::conversation::{Conversation, count_tokens};
use super::{Gateway, Letter, OtherModels, Refusal};
use crate::batcher::{Batcher, Batching};
use crate::recorder::{Recorder, Seat};
use crate::{AgentSettings, Budgets};

const REQUESTS_AT_ONCE: usize = 32;

/// A listening gateway that will serve one policy.
pub struct PolicyServer {
    gateway: Gateway,
    letters: Mutex<Receiver<Letter>>,
}

impl PolicyServer {
    /// Requests must bear `token`.
    pub fn listen(listen: &str, token: &str) -> Result<Self> {
        let gateway = Gateway::start(listen, AgentSettings::default().max_request_bytes, OtherModels::default())?;
        Ok(Self { letters: Mutex::new(gateway.open("", token)), gateway })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.gateway.address
    }

    /// Answers until `is_over`. `sampling` and the budget for a turn hold where a request does not say.
    pub fn serve(
        &self,
        sampler: &mut dyn Sampler,
        chat: &Chat,
        sampling: Sampling,
        budgets: Budgets,
        is_over: &(dyn Fn() -> bool + Sync),
    ) {
        let mut batcher = Batcher::new(Batching::Continuous);
        let context_length = sampler.context_length();
        let next = || {
            let letters = self.letters.lock().unwrap_or_else(PoisonError::into_inner);
            std::iter::from_fn(|| (!is_over()).then(|| letters.recv_timeout(Duration::from_millis(50))))
                .flatten()
                .next()
        };
        std::thread::scope(|scope| {
            for _ in 0..REQUESTS_AT_ONCE {
                let place = batcher.new_place();
                scope.spawn(move || {
                    let seat = Seat::Local { place: &place, context_length };
                    while let Some(letter) = next() {
                        match letter {
                            Letter::Call(.., client) if client.is_closed() => {}
                            Letter::Call(call, _, client) => {
                                _ = client.send(answer(call, chat, &seat, sampling, budgets))
                            }
                            Letter::CountTokens(call, client) => _ = client.send(count_tokens(call, chat)),
                            Letter::Forwarded { .. } => {}
                            Letter::Complete(_, client) | Letter::Reward(_, client) => {
                                client.send(Err(Refusal::invalid("there is no rollout to report on"))).ok();
                            }
                        }
                    }
                });
            }
            while batcher.next_vacated(Some(sampler)).is_some() {}
        });
    }
}

fn answer(
    call: ModelCall,
    chat: &Chat,
    seat: &Seat<'_>,
    usual: Sampling,
    budgets: Budgets,
) -> Result<ModelAnswer, Refusal> {
    let asked = &call.sampling;
    let sampling = Sampling {
        temperature: asked.temperature.map_or(usual.temperature, |asked| if asked.abs() < 0.01 { 0.0 } else { asked }),
        top_p: asked.top_p.unwrap_or(usual.top_p),
        top_k: asked.top_k.map_or(usual.top_k, |asked| asked.max(0) as usize),
    };
    if !(0.0..=10.0).contains(&sampling.temperature) || !(f64::MIN_POSITIVE..=1.0).contains(&sampling.top_p) {
        return Err(Refusal::invalid("`temperature` must be from 0 to 10, and `top_p` above 0 and at most 1"));
    }
    let tokens_per_turn = if call.max_tokens.is_some() { usize::MAX } else { budgets.tokens_per_turn };
    let seed = asked.seed.map_or_else(|| uuid::Uuid::new_v4().as_u64_pair().0, |seed| seed as u64);
    let budgets = Budgets { tokens_per_turn, tokens_per_episode: usize::MAX, ..budgets };
    Conversation::new().answer(call, chat, &mut Recorder::new(seat, sampling, budgets, seed))
}
