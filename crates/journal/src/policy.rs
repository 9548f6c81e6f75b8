//! Stored policies: how users name them, and their files.

use anyhow::{Context, Result};
use rollbook_core::refuse;
use rollbook_store::rows::PolicyRow;
use rollbook_store::{File, Store};

use crate::ids::Point;
use crate::journal::Ledger;

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
pub const OPTIMIZER: &str = "optimizer.safetensors";

/// `RUN@STEP`, a policy's version such as `RUN/rl-0007`, or `RUN@best`, `RUN@sft` or `RUN@base`.
pub struct PolicyChoice<'a> {
    pub run: &'a str,
    pub place: &'a str,
}

impl<'a> PolicyChoice<'a> {
    pub fn parse(text: &'a str) -> Self {
        let (run, place) = text.split_once(['@', '/']).unwrap_or((text, ""));
        Self { run, place }
    }

    /// A run's name alone stands for its best policy.
    pub fn or_best(self) -> Self {
        Self { place: if self.place.is_empty() { "best" } else { self.place }, ..self }
    }

    /// The run, the step, and the policy in force after that step.
    pub fn find(&self, store: &Store) -> Result<(Ledger, usize, Point)> {
        let (Self { run, place }, ledger) = (self, Ledger::find(store, self.run)?);
        ledger.refuse_if_imported()?;
        let named = match *place {
            "base" => Some(Point::BASE),
            "sft" => Some(Point::SFT),
            "best" => ledger.best_policy(),
            _ => None,
        };
        let (first, last) = (ledger.inherited_steps(), ledger.trained_steps());
        let step = place.trim_start_matches("rl-").parse().ok().filter(|step| (first..=last).contains(step));
        let named = named.filter(|point| ledger.policies().contains(point)).map(|point| (point.step.max(first), point));
        match named.or_else(|| Some((step?, ledger.policy_after(step?)?))) {
            Some((step, policy)) => Ok((ledger, step, policy)),
            None if *place == "best" => refuse!(
                "the run `{run}` has no best policy until `rollbook eval` has run; write {run}@STEP, with a step from {first} to {last}"
            ),
            None => refuse!(
                "the run `{run}` has no policy `{place}`; write {run}@STEP, with a step from {first} to {last}, or {run}@best"
            ),
        }
    }
}

/// The files of a PEFT adapter.
pub struct StoredAdapter {
    pub config: Vec<u8>,
    pub weights: Vec<u8>,
}

impl Ledger {
    pub fn policy_row(&self, policy: Point) -> Result<PolicyRow> {
        self.store().rows(&self.policy_files(policy))?.pop().context("the policy has no row")
    }

    /// One of a policy's files, if it has it.
    pub fn policy_file(&self, policy: Point, name: &str) -> Result<Option<Vec<u8>>> {
        self.read_named(&self.policy_files(policy), name)
    }

    /// A fork has its own copy of the state that it starts from, since its parent may delete that.
    pub fn optimizer(&self, policy: Point) -> Result<Option<Vec<u8>>> {
        self.read_named(&self.files(|event| event.policy() == Some(policy)), OPTIMIZER)
    }

    pub fn read_named(&self, files: &[File], name: &str) -> Result<Option<Vec<u8>>> {
        let file = files.iter().find(|file| file.table().is_none() && file.path.ends_with(&format!("/{name}")));
        file.map(|file| self.store().read(file).map(Vec::from)).transpose()
    }

    /// The policy of this run or an ancestor that has a version.
    pub fn policy_named(&self, version: &str) -> Option<Point> {
        self.line().flat_map(Self::policies).find(|&point| self.version(point) == version)
    }

    /// `None` for the base model.
    pub fn adapter(&self, policy: Point) -> Result<Option<StoredAdapter>> {
        match self.policy_file(policy, ADAPTER_CONFIG)?.zip(self.policy_file(policy, ADAPTER_WEIGHTS)?) {
            None if policy != Point::BASE => {
                refuse!("the store has no adapter for the policy {}", self.version(policy))
            }
            files => Ok(files.map(|(config, weights)| StoredAdapter { config, weights })),
        }
    }

    /// RL weighs each token by how likely the sampler found it, so it needs to know the sampler.
    pub fn refuse_if_imported(&self) -> Result<()> {
        let (Some([count, with_logprobs]), run) = (self.imported(), self.run()) else { return Ok(()) };
        let lack = match count - with_logprobs {
            0 => "no policy in this store sampled them".to_owned(),
            without => format!("{without} of them have no log-probabilities"),
        };
        refuse!(
            "the run `{run}` holds {count} imported rollouts and no policy. RL cannot train on them, since {lack}. \
             In a run of another name, imitate them with sft.query = \"select rollout_id from rollouts where run_id = '{run}'\", \
             or sample new rollouts of their tasks with tasks.query = \"select * from tasks where run_id = '{run}'\""
        )
    }
}
