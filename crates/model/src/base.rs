//! A base model, with its frozen weights on a device.

use std::sync::Arc;

use anyhow::{Result, ensure};
use burn::prelude::*;

use crate::config::Config;
use crate::files::ModelFiles;
use crate::kernels::{Kernels, Matrix};
use crate::memory::Budget;
use crate::precision::Precision;
use crate::tensors::scaled;
use crate::weights::Weights;

/// A base model on a device. Clones share their memory.
#[derive(Clone)]
pub struct Model<K: Kernels> {
    /// Its shape.
    pub config: Config,
    /// Where its weights are.
    pub device: Device<K::Backend>,
    /// The memory that it may use to save work. No result depends on it.
    pub budget: Budget,
    /// The most nodes that the sampler's tables may have, whatever the budget has room for.
    #[doc(hidden)]
    pub max_cached_nodes: usize,
    pub(crate) precision: Precision,
    pub(crate) weights: Arc<Weights<K>>,
}

impl<K: Kernels> Model<K> {
    /// Reads the weights, with no limit on the memory that it then uses.
    pub fn read(files: &ModelFiles, precision: Precision) -> Result<Self> {
        Self::read_onto(files, precision, Default::default())
    }

    /// The same, on one of several devices.
    #[doc(hidden)]
    pub fn read_onto(files: &ModelFiles, precision: Precision, device: Device<K::Backend>) -> Result<Self> {
        let config = files.config.clone();
        let weights = Arc::new(Weights::read(&files.shards, &config, precision, &device)?);
        Ok(Self { config, device, budget: Budget::UNLIMITED, max_cached_nodes: usize::MAX, precision, weights })
    }

    /// Checks that the model can read `ids`, as a mismatched tokenizer would otherwise crash a kernel.
    pub(crate) fn check(&self, ids: &[u32]) -> Result<()> {
        let Config { vocab_size, context_length, .. } = self.config;
        ensure!(ids.len() <= context_length, "{} tokens exceed the model's context of {context_length}", ids.len());
        let largest = ids.iter().max().map_or(0, |&id| id as usize);
        ensure!(largest < vocab_size, "token {largest} is outside the model's vocabulary of {vocab_size}");
        Ok(())
    }

    pub(crate) fn embed(&self, tokens: &[usize]) -> Matrix<K> {
        scaled(K::select(&self.weights.embedding, tokens), self.config.scales.embedding)
    }

    /// `[rows, vocabulary]` from final hidden states.
    pub(crate) fn logits(&self, hidden: &Matrix<K>) -> Matrix<K> {
        K::product(None, &[(&K::operand(hidden, self.precision), self.weights.head())])
    }
}
