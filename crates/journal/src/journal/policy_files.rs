//! The stored files of a policy.

use anyhow::{Context, Result};
use rollbook_core::refuse;
use rollbook_store::File;
use rollbook_store::rows::PolicyRow;

use super::Journal;
use crate::ids::PolicyId;

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
pub const OPTIMIZER: &str = "optimizer.safetensors";

/// The files of a PEFT adapter.
pub struct StoredAdapter {
    pub config: Vec<u8>,
    pub weights: Vec<u8>,
}

impl Journal {
    pub fn policy_files(&self, policy: PolicyId) -> Vec<File> {
        self.maker(policy).files(|event| event.policy() == Some(policy))
    }

    pub fn policy_row(&self, policy: PolicyId) -> Result<PolicyRow> {
        self.store().rows(&self.policy_files(policy))?.pop().context("the policy has no row")
    }

    /// Reads one of a policy's files, if it has it.
    pub fn policy_file(&self, policy: PolicyId, name: &str) -> Result<Option<Vec<u8>>> {
        self.read_named(&self.policy_files(policy), name)
    }

    /// A fork has its own copy of the state that it starts from, since its parent may delete that.
    pub fn optimizer(&self, policy: PolicyId) -> Result<Option<Vec<u8>>> {
        self.read_named(&self.files(|event| event.policy() == Some(policy)), OPTIMIZER)
    }

    pub fn read_named(&self, files: &[File], name: &str) -> Result<Option<Vec<u8>>> {
        let file = files.iter().find(|file| file.table().is_none() && file.path.ends_with(&format!("/{name}")));
        file.map(|file| self.store().read(file).map(Vec::from)).transpose()
    }

    /// The base model has no adapter.
    pub fn adapter(&self, policy: PolicyId) -> Result<Option<StoredAdapter>> {
        match self.policy_file(policy, ADAPTER_CONFIG)?.zip(self.policy_file(policy, ADAPTER_WEIGHTS)?) {
            None if policy != PolicyId::BASE => {
                refuse!("the store has no adapter for the policy {}", self.version(policy))
            }
            files => Ok(files.map(|(config, weights)| StoredAdapter { config, weights })),
        }
    }
}
