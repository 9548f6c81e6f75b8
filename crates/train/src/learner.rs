//! A model with its current adapter and optimizer.

use anyhow::{Context, Result};
use rollbook_core::Sampler;
use rollbook_model::internal::RouteCounts;
use rollbook_model::{Adapter, AdapterFiles, Config, Cpu, Kernels, Lora, to_floats};

use crate::adamw::{AdamW, AdamWSettings};
use crate::device::Placement;
use crate::example::{Example, Measured};
use crate::gradient::{gradient_on, logprobs};
use crate::objective::Objective;
use crate::replica::Replica;
use crate::routes::SampledRoutes;
use crate::samplers::Samplers;

/// The state of a policy, as it is stored.
#[derive(Clone, Debug, PartialEq)]
pub struct Checkpoint {
    /// The adapter, in PEFT's format.
    pub adapter: AdapterFiles,
    /// The optimizer's state as safetensors. Without it, the optimizer starts afresh.
    pub optimizer: Option<Vec<u8>>,
}

/// What one update measured.
#[derive(Clone, Debug, Default)]
pub struct Update {
    /// One for each example, in their order.
    pub measured: Vec<Measured>,
    /// The gradient's norm before clipping.
    pub grad_norm: f64,
    /// The tokens that went through the model.
    pub computed_tokens: usize,
}

/// Whose log-probabilities are asked for.
#[derive(Clone, Copy)]
pub enum Under<'a> {
    /// The current policy.
    Current,
    /// A stored adapter, or with none, the base model.
    Stored(Option<&'a AdapterFiles>),
}

/// Samples from and trains one base model. It is a trait object so that burn's generic code is
/// compiled in this crate alone.
pub trait Learner: Send {
    /// Another learner on the same frozen weights, with no policy yet.
    fn sibling(&self) -> Box<dyn Learner>;

    /// Where and how it runs.
    fn placement(&self) -> &Placement;

    /// Returns to the base model, with a seeded adapter that changes nothing yet.
    fn reset(&mut self, lora: Lora, seed: u64);

    /// Takes on a stored policy.
    fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()>;

    /// The current policy and optimizer, naming the base model as PEFT does.
    fn checkpoint(&self, base_model: &str, revision: Option<&str>) -> Result<Checkpoint>;

    /// A sampler of the current policy, with an empty cache. Later updates do not reach it.
    fn sampler(&self) -> Result<Box<dyn Sampler>>;

    /// The log-probability of each example's targets, under any adapter on these weights.
    fn logprobs(&self, under: Under<'_>, examples: &[&Example], token_budget: usize) -> Result<Vec<Vec<f32>>>;

    /// The log-probability of each target and the gradient of their cross-entropy, in one pass and with no update.
    fn differentiate(&self, examples: &[Example]) -> Result<[Vec<f32>; 2]>;

    /// The number of updates that the current optimizer has made.
    fn updates(&self) -> usize;

    /// Makes one optimizer step on `examples`, in micro-batches of at most `token_budget` tokens.
    fn update(
        &mut self,
        examples: &[Example],
        objective: Objective,
        token_budget: usize,
        settings: AdamWSettings,
    ) -> Result<Update>;

    // In the next three, each token goes to the experts that `routes` has for it.

    #[doc(hidden)]
    fn logprobs_routed(
        &self,
        under: Under<'_>,
        examples: &[&Example],
        _routes: &SampledRoutes,
        token_budget: usize,
    ) -> Result<Vec<Vec<f32>>> {
        self.logprobs(under, examples, token_budget)
    }

    #[doc(hidden)]
    fn differentiate_routed(&self, examples: &[Example], _routes: &SampledRoutes) -> Result<[Vec<f32>; 2]> {
        self.differentiate(examples)
    }

    #[doc(hidden)]
    fn update_routed(
        &mut self,
        examples: &[Example],
        _routes: &SampledRoutes,
        objective: Objective,
        token_budget: usize,
        settings: AdamWSettings,
    ) -> Result<(Update, RouteCounts)> {
        Ok((self.update(examples, objective, token_budget, settings)?, RouteCounts::default()))
    }
}

/// The policy and its optimizer stay on the host, so a checkpoint never depends on a GPU, and all replicas have one.
type State = (Adapter<Cpu>, AdamW<Cpu>);

pub(crate) struct BurnLearner<K: Kernels> {
    trainers: Vec<Replica<K>>,
    samplers: Vec<Replica<K>>,
    placement: Placement,
    /// `None` until a policy is chosen.
    state: Option<State>,
}

impl<K: Kernels> BurnLearner<K> {
    /// Each list has at least one replica, and they may have some in common.
    pub(crate) fn new(trainers: Vec<Replica<K>>, samplers: Vec<Replica<K>>, placement: Placement) -> Self {
        Self { trainers, samplers, placement, state: None }
    }

    fn config(&self) -> &Config {
        &self.trainers[0].model.config
    }

    fn state(&self) -> Result<&State> {
        self.state.as_ref().context("no policy has been chosen")
    }
}

impl<K: Kernels> Learner for BurnLearner<K> {
    fn sibling(&self) -> Box<dyn Learner> {
        Box::new(Self::new(self.trainers.clone(), self.samplers.clone(), self.placement.clone()))
    }

    fn placement(&self) -> &Placement {
        &self.placement
    }

    fn reset(&mut self, lora: Lora, seed: u64) {
        let adapter = Adapter::new(self.config(), lora, seed, &Default::default());
        let optimizer = AdamW::new(&adapter.parameters);
        self.state = Some((adapter, optimizer));
    }

    fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let config = self.config();
        let device = &Default::default();
        let adapter = Adapter::from_peft(&checkpoint.adapter, config, device)?;
        let optimizer = match &checkpoint.optimizer {
            Some(bytes) => AdamW::read(bytes, adapter.shapes(config), device).context("optimizer.safetensors")?,
            None => AdamW::new(&adapter.parameters),
        };
        self.state = Some((adapter, optimizer));
        Ok(())
    }

    fn checkpoint(&self, base_model: &str, revision: Option<&str>) -> Result<Checkpoint> {
        let config = self.config();
        let device = &Default::default();
        let (adapter, optimizer) = self.state()?;
        Ok(Checkpoint {
            adapter: adapter.to_peft(config, base_model, revision)?,
            optimizer: Some(optimizer.write(adapter.shapes(config), device)?),
        })
    }

    fn sampler(&self) -> Result<Box<dyn Sampler>> {
        Ok(Box::new(Samplers::new(&self.samplers, &self.state()?.0)?))
    }

    fn logprobs(&self, under: Under<'_>, examples: &[&Example], token_budget: usize) -> Result<Vec<Vec<f32>>> {
        self.logprobs_routed(under, examples, &SampledRoutes::default(), token_budget)
    }

    fn logprobs_routed(
        &self,
        under: Under<'_>,
        examples: &[&Example],
        routes: &SampledRoutes,
        token_budget: usize,
    ) -> Result<Vec<Vec<f32>>> {
        let config = self.config();
        let device = &Default::default();
        let (current, _) = self.state()?;
        let adapter = match under {
            Under::Current => current,
            Under::Stored(Some(files)) => &Adapter::from_peft(files, config, device)?,
            Under::Stored(None) => &Adapter::new(config, current.lora, 0, device),
        };
        logprobs(&self.trainers, adapter, examples, routes, token_budget)
    }

    fn differentiate(&self, examples: &[Example]) -> Result<[Vec<f32>; 2]> {
        self.differentiate_routed(examples, &SampledRoutes::default())
    }

    fn differentiate_routed(&self, examples: &[Example], routes: &SampledRoutes) -> Result<[Vec<f32>; 2]> {
        let (found, _) =
            gradient_on(&self.trainers, &self.state()?.0, examples, routes, Objective::CrossEntropy, usize::MAX)?;
        let tensors = found.tensors.into_iter().map(to_floats).collect::<Result<Vec<_>>>()?;
        Ok([found.measured.into_iter().flat_map(|measured| measured.logprobs).collect(), tensors.concat()])
    }

    fn updates(&self) -> usize {
        self.state.as_ref().map_or(0, |(_, optimizer)| optimizer.updates)
    }

    fn update(
        &mut self,
        examples: &[Example],
        objective: Objective,
        token_budget: usize,
        settings: AdamWSettings,
    ) -> Result<Update> {
        Ok(self.update_routed(examples, &SampledRoutes::default(), objective, token_budget, settings)?.0)
    }

    fn update_routed(
        &mut self,
        examples: &[Example],
        routes: &SampledRoutes,
        objective: Objective,
        token_budget: usize,
        settings: AdamWSettings,
    ) -> Result<(Update, RouteCounts)> {
        self.trainers.iter().try_for_each(Replica::release_memory)?;
        let (adapter, optimizer) = self.state.as_mut().context("there is no adapter to train")?;
        let (gradient, route_counts) = gradient_on(&self.trainers, adapter, examples, routes, objective, token_budget)?;
        let grad_norm = optimizer.step(&mut adapter.parameters, gradient.tensors, settings)?;
        self.trainers.iter().try_for_each(Replica::release_memory)?;
        Ok((Update { measured: gradient.measured, grad_norm, computed_tokens: gradient.computed_tokens }, route_counts))
    }
}
