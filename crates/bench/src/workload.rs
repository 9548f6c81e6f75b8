//! The tokens of the works that need no store.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use rollbook_core::{BlameInput, Request, Rng, Sampling, Sequence, Turn, refuse};
use rollbook_ingest::read_records;
use rollbook_model::Config;
use rollbook_train::{AdamWSettings, Example, Learner, Objective};
use serde::Deserialize;

use crate::work::{Effort, Work};

/// The tokens before a decoded sequence. The peer's script has the same number.
const PROMPT: usize = 8;
const MAX_TOKENS: usize = 1 << 24;

pub enum Workload {
    Update(Vec<Example>),
    Decode { prompts: Vec<Vec<u32>>, tokens: usize },
}

/// One episode of a batch file, with a list for each turn as in the table `turns`.
#[derive(Deserialize)]
struct Saved {
    context_ids: Vec<Vec<u32>>,
    sampled_ids: Vec<Vec<u32>>,
    logprobs: Vec<Vec<f32>>,
    advantage: f64,
}

impl Work {
    pub fn load(&self, config: &Config) -> Result<Workload> {
        // The first tokens differ, so that nothing is shared.
        let random = |[sequences, tokens]: [usize; 2], room: usize| {
            if tokens + room > config.context_length || sequences.saturating_mul(tokens + room) > MAX_TOKENS {
                refuse!(
                    "{}: the model reads {} tokens, and a work can have {MAX_TOKENS} in all",
                    self.name(),
                    config.context_length
                );
            }
            let sequence = |index: usize| {
                let mut rng = Rng::new(0, index);
                let rest = (1..tokens).map(|_| rng.below(config.vocab_size));
                Vec::from_iter([index % config.vocab_size].into_iter().chain(rest).map(|id| id as u32))
            };
            anyhow::Ok(Vec::from_iter((0..sequences).map(sequence)))
        };
        Ok(match *self {
            Self::Train(shape) => {
                let logprob = -(config.vocab_size as f32).ln();
                let episodes = random(shape, 0)?.into_iter().zip(0..).map(|(mut ids, rollout)| {
                    let sampled = ids.split_off(1);
                    let logprobs = vec![vec![logprob; sampled.len()]];
                    Saved { context_ids: vec![ids], sampled_ids: vec![sampled], logprobs, advantage: 1.0 }
                        .example(rollout)
                });
                Workload::Update(episodes.collect::<Result<_>>()?)
            }
            Self::Batch(ref path) => Workload::Update(read_batch(path)?),
            Self::Decode([sequences, tokens]) => {
                Workload::Decode { prompts: random([sequences, PROMPT], tokens)?, tokens }
            }
            Self::Step => anyhow::bail!("a step takes its tokens from the pipeline"),
        })
    }
}

fn read_batch(path: &Path) -> Result<Vec<Example>> {
    let records = read_records(path, &["context_ids", "sampled_ids", "logprobs", "advantage"])?.into_iter();
    records
        .zip(0..)
        .map(|((place, record), rollout)| Saved::deserialize(record).blame(&place)?.example(rollout).blame(&place))
        .collect()
}

impl Saved {
    fn example(self, rollout: usize) -> Result<Example> {
        let is_even = self.context_ids.len() == self.sampled_ids.len() && self.sampled_ids.len() == self.logprobs.len();
        let lists = self.context_ids.into_iter().zip(self.sampled_ids).zip(self.logprobs).enumerate();
        let turns = lists.map(|(turn, ((context_ids, sampled_ids), logprobs))| Turn {
            parent_turn: turn.checked_sub(1),
            context_ids,
            sampled_ids,
            logprobs,
            kept_ids: None,
        });
        match Sequence::from_turns(&Vec::from_iter(turns))?.pop().filter(|_| is_even) {
            Some(sequence) => Ok(Example::new(sequence, 1.0, rollout, self.advantage)),
            None => refuse!("each column needs one list for each turn, and some token must be sampled"),
        }
    }
}

impl Workload {
    pub fn longest_pass(&self, micro_batch_tokens: usize) -> usize {
        match self {
            Self::Update(examples) => {
                let lengths = examples.iter().map(|example| example.sequence.ids.len());
                lengths.clone().fold(micro_batch_tokens.min(lengths.sum()), usize::max)
            }
            Self::Decode { tokens, .. } => PROMPT + tokens,
        }
    }

    pub fn run(
        &self,
        learner: &mut dyn Learner,
        objective: Objective,
        budget: usize,
        adamw: AdamWSettings,
    ) -> Result<Effort> {
        let mut effort = Effort::default();
        match self {
            Self::Update(examples) => {
                effort.computed_tokens = learner.update(examples, objective, budget, adamw)?.computed_tokens;
                for Example { sequence, .. } in examples {
                    effort.rollout_tokens += sequence.ids.len();
                    effort.sampled_tokens += sequence.targets.len();
                }
            }
            Self::Decode { prompts, tokens } => {
                let sampling = Sampling { temperature: 1.0, top_p: 1.0, top_k: 0 };
                let deadline = Instant::now() + Duration::from_secs(86_400);
                let requests = prompts.iter().zip(0..).map(|(context, seed)| Request {
                    context,
                    max_tokens: *tokens,
                    stop_ids: &[],
                    sampling,
                    seed,
                    deadline,
                });
                let mut sampler = learner.sampler()?;
                for completion in sampler.sample(&Vec::from_iter(requests)) {
                    effort.sampled_tokens += completion?.ids.len();
                }
                effort.rollout_tokens = effort.sampled_tokens + PROMPT * prompts.len();
                effort.computed_tokens = sampler.computed_tokens();
            }
        }
        Ok(effort)
    }
}
