//! A model with its current adapter and optimizer.

use anyhow::{Context, Result, anyhow};
use burn::prelude::Backend;
use rollbook_core::Sampler;
use rollbook_model::{Adapter, AdapterFiles, Kernels, Lora, Model, TreeSampler, to_floats};

use crate::adamw::{AdamW, AdamWSettings};
use crate::device::Placement;
use crate::example::{Example, Measured};
use crate::gradient::{gradient, logprobs};
use crate::objective::Objective;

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
}

type State<B> = (Adapter<B>, AdamW<B>);

pub(crate) struct BurnLearner<K: Kernels> {
    model: Model<K>,
    placement: Placement,
    /// `None` until a policy is chosen.
    state: Option<State<K::Backend>>,
}

impl<K: Kernels> BurnLearner<K> {
    pub(crate) fn new(model: Model<K>, placement: Placement) -> Self {
        Self { model, placement, state: None }
    }

    /// Sampling and training fill different pools of a GPU's memory, and burn frees neither by itself. An inference
    /// server may want it too.
    fn release_memory(&self) -> Result<()> {
        K::Backend::sync(&self.model.device).map_err(|error| anyhow!("the device failed: {error}"))?;
        K::Backend::memory_cleanup(&self.model.device);
        Ok(())
    }

    fn state(&self) -> Result<&State<K::Backend>> {
        self.state.as_ref().context("no policy has been chosen")
    }
}

impl<K: Kernels> Learner for BurnLearner<K> {
    fn sibling(&self) -> Box<dyn Learner> {
        Box::new(Self::new(self.model.clone(), self.placement.clone()))
    }

    fn placement(&self) -> &Placement {
        &self.placement
    }

    fn reset(&mut self, lora: Lora, seed: u64) {
        let adapter = Adapter::new(&self.model.config, lora, seed, &self.model.device);
        let optimizer = AdamW::new(&adapter.parameters);
        self.state = Some((adapter, optimizer));
    }

    fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let Model { config, device, .. } = &self.model;
        let adapter = Adapter::from_peft(&checkpoint.adapter, config, device)?;
        let optimizer = match &checkpoint.optimizer {
            Some(bytes) => AdamW::read(bytes, adapter.lora.shapes(config), device).context("optimizer.safetensors")?,
            None => AdamW::new(&adapter.parameters),
        };
        self.state = Some((adapter, optimizer));
        Ok(())
    }

    fn checkpoint(&self, base_model: &str, revision: Option<&str>) -> Result<Checkpoint> {
        let Model { config, device, .. } = &self.model;
        let (adapter, optimizer) = self.state()?;
        Ok(Checkpoint {
            adapter: adapter.to_peft(config, base_model, revision)?,
            optimizer: Some(optimizer.write(adapter.lora.shapes(config), device)?),
        })
    }

    fn sampler(&self) -> Result<Box<dyn Sampler>> {
        self.release_memory()?;
        Ok(Box::new(TreeSampler::new(&self.model, &self.state()?.0)))
    }

    fn logprobs(&self, under: Under<'_>, examples: &[&Example], token_budget: usize) -> Result<Vec<Vec<f32>>> {
        let (Model { config, device, .. }, (current, _)) = (&self.model, self.state()?);
        let adapter = match under {
            Under::Current => current,
            Under::Stored(Some(files)) => &Adapter::from_peft(files, config, device)?,
            Under::Stored(None) => &Adapter::new(config, current.lora, 0, device),
        };
        logprobs(&self.model, adapter, examples, token_budget)
    }

    fn differentiate(&self, examples: &[Example]) -> Result<[Vec<f32>; 2]> {
        let found = gradient(&self.model, &self.state()?.0, examples, Objective::CrossEntropy, usize::MAX)?;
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
        self.release_memory()?;
        let (adapter, optimizer) = self.state.as_mut().context("there is no adapter to train")?;
        let gradient = gradient(&self.model, adapter, examples, objective, token_budget)?;
        let grad_norm = optimizer.step::<K>(&mut adapter.parameters, gradient.tensors, settings)?;
        self.release_memory()?;
        Ok(Update { measured: gradient.measured, grad_norm, computed_tokens: gradient.computed_tokens })
    }
}
