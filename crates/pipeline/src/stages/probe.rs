//! Whether a server runs the policy that it was given: it must score some fixed tokens as the trainer does.

use anyhow::{Context, Result};
use rollbook_core::{Sequence, Split, Target};
use rollbook_journal::Point;
use rollbook_train::{Example, Learner, Under};
use serde::{Deserialize, Serialize};

use crate::run::Run;

pub(super) const PROBE: &str = "probe.json";
const MAX_TOKENS: usize = 256;

/// The trainer keeps this with each policy, so that a worker needs no weights of its own.
#[derive(Serialize, Deserialize)]
pub(super) struct Probe {
    pub ids: Vec<u32>,
    /// The log-probability of each id after the first, with no adapter.
    base: Vec<f32>,
    /// The same, under the policy.
    policy: Vec<f32>,
}

fn gap(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(a, b)| f64::from(a - b).abs()).sum::<f64>() / a.len().max(1) as f64
}

impl Probe {
    /// What is wrong with a server that gives these log-probabilities, if anything. `again` repeats `base`.
    pub(super) fn objection(&self, [base, again, policy]: [&[f32]; 3], tolerance: f64) -> Option<String> {
        // An early adapter moves the model by less than bf16 rounds, so it shows only as a move beyond the server's noise.
        let noise = gap(base, again);
        let (meant, made, off) = (gap(&self.policy, &self.base), gap(policy, base), gap(policy, &self.policy));
        if gap(base, &self.base) > tolerance {
            let off = gap(base, &self.base);
            Some(format!(
                "its base model is {off:.3} nats a token from the trainer's, and sampler.max_probe_gap is {tolerance}; is it the same model and revision, unquantised?"
            ))
        } else if meant > 1e-4 + 8.0 * noise && made <= 2.0 * noise || meant > tolerance && made < meant / 4.0 {
            Some(format!(
                "it ignores the adapter, which moves the trainer by {meant:.1e} nats a token and the server by {made:.1e}"
            ))
        } else {
            (off > tolerance).then(|| format!("under the adapter it is {off:.3} nats a token from the trainer, and sampler.max_probe_gap is {tolerance}"))
        }
    }
}

impl Run<'_> {
    /// The start of a training task's first context.
    pub(super) fn probe_ids(&self) -> Result<Vec<u32>> {
        let task = self
            .tasks()?
            .iter()
            .find(|task| task.split == Some(Split::Train))
            .context("there is no training task")?
            .task();
        let mut ids = self.chat()?.context(&task.opening())?.ids;
        ids.truncate(MAX_TOKENS);
        Ok(ids)
    }

    pub(super) fn probe_of(&self, learner: &dyn Learner) -> Result<Probe> {
        let ids = self.probe_ids()?;
        let targets = (1..ids.len()).map(|position| Target { position, ..Target::default() }).collect();
        let example = Example::new(Sequence { ids: ids.clone(), targets }, 1.0, 0, 0.0);
        let [base, policy] =
            [Under::Stored(None), Under::Current].map(|under| learner.logprobs(under, &[&example], usize::MAX));
        Ok(Probe { ids, base: base?.concat(), policy: policy?.concat() })
    }

    /// The base model has no stored probe, and nor has a policy that was made for another sampler.
    pub(super) fn probe(&self, policy: Point) -> Result<Probe> {
        match self.ledger.policy_file(policy, PROBE)? {
            Some(json) => Ok(serde_json::from_slice(&json)?),
            None => self.probe_of(self.learner(policy, false)?.as_ref()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_passes_and_an_ignored_or_wrong_adapter_does_not() {
        let objection = |meant: f32, base: f32, policy: f32| {
            let probe = Probe { ids: Vec::new(), base: vec![-1.0], policy: vec![-1.0 + meant] };
            probe.objection([&[-1.0 + base], &[-1.0 + base], &[-1.0 + policy]], 0.1).unwrap_or_default()
        };
        assert_eq!([objection(0.001, 0.03, -0.02), objection(0.5, 0.03, 0.47), objection(0.0, 0.03, 0.03)], [""; 3]);
        let probe = Probe { ids: Vec::new(), base: vec![-1.0], policy: vec![-0.95] };
        assert!(probe.objection([&[-1.0], &[-1.001], &[-0.999]], 0.1).is_some());
        assert!(objection(0.001, 0.03, 0.03).contains("ignores") && objection(0.12, 0.03, 0.04).contains("ignores"));
        assert!(
            objection(0.5, 0.0, 0.3).contains("under the adapter") && objection(0.0, 0.2, 0.2).contains("base model")
        );
    }
}
