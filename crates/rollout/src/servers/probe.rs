//! Whether a server runs the policy that it was given: it must score some fixed tokens as the trainer does.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Server;

/// Some tokens, and the trainer's log-probability of each after the first.
#[derive(Serialize, Deserialize)]
pub struct ServerProbe {
    /// These are the start of a real prompt.
    pub ids: Vec<u32>,
    /// These were computed with no adapter.
    pub base: Vec<f32>,
    /// These were computed under the policy.
    pub policy: Vec<f32>,
}

/// The server's log-probabilities of the same tokens.
struct Answers {
    base: Vec<f32>,
    /// Asking twice shows the server's noise.
    base_again: Vec<f32>,
    policy: Vec<f32>,
}

fn gap(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(a, b)| f64::from(a - b).abs()).sum::<f64>() / a.len().max(1) as f64
}

impl ServerProbe {
    /// Says what is wrong with how `server` runs `adapter`, if anything.
    pub fn run(&self, server: &Server, adapter: Option<&str>, tolerance: f64) -> Result<Option<String>> {
        let answers = Answers {
            base: server.score(None, &self.ids)?,
            base_again: server.score(None, &self.ids)?,
            policy: server.score(adapter, &self.ids)?,
        };
        Ok(self.objection(&answers, tolerance))
    }

    fn objection(&self, server: &Answers, tolerance: f64) -> Option<String> {
        let base_gap = gap(&server.base, &self.base);
        if base_gap > tolerance {
            return Some(format!(
                "its base model is {base_gap:.3} nats a token from the trainer's, and sampler.max_probe_gap is {tolerance}; is it the same model and revision, unquantised?"
            ));
        }
        // An early adapter moves the model by less than bf16 rounds, so it shows only as a move beyond the server's noise.
        let noise = gap(&server.base, &server.base_again);
        let trainer_move = gap(&self.policy, &self.base);
        let server_move = gap(&server.policy, &server.base);
        let is_unmoved = trainer_move > 1e-4 + 8.0 * noise && server_move <= 2.0 * noise;
        if is_unmoved || trainer_move > tolerance && server_move < trainer_move / 4.0 {
            return Some(format!(
                "it ignores the adapter, which moves the trainer by {trainer_move:.1e} nats a token and the server by {server_move:.1e}"
            ));
        }
        let policy_gap = gap(&server.policy, &self.policy);
        (policy_gap > tolerance).then(|| {
            format!("under the adapter it is {policy_gap:.3} nats a token from the trainer, and sampler.max_probe_gap is {tolerance}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_passes_and_an_ignored_or_wrong_adapter_does_not() {
        let objection = |meant: f32, base: f32, policy: f32| {
            let probe = ServerProbe { ids: Vec::new(), base: vec![-1.0], policy: vec![-1.0 + meant] };
            probe
                .objection(
                    &Answers { base: vec![-1.0 + base], base_again: vec![-1.0 + base], policy: vec![-1.0 + policy] },
                    0.1,
                )
                .unwrap_or_default()
        };
        assert_eq!([objection(0.001, 0.03, -0.02), objection(0.5, 0.03, 0.47), objection(0.0, 0.03, 0.03)], [""; 3]);
        let probe = ServerProbe { ids: Vec::new(), base: vec![-1.0], policy: vec![-0.95] };
        assert!(
            probe
                .objection(&Answers { base: vec![-1.0], base_again: vec![-1.001], policy: vec![-0.999] }, 0.1)
                .is_some()
        );
        assert!(objection(0.001, 0.03, 0.03).contains("ignores") && objection(0.12, 0.03, 0.04).contains("ignores"));
        assert!(
            objection(0.5, 0.0, 0.3).contains("under the adapter") && objection(0.0, 0.2, 0.2).contains("base model")
        );
    }
}
