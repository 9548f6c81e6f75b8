//! Sending tokens to the experts that a sampler chose.

use rollbook_core::{Route, Sequence};
use rollbook_model::internal::RouteCounts;
use rollbook_model::{Adapter, Cpu, Model, ModelFiles, Native, Precision, RequiresGrad, to_floats};
use serde_json::json;

use crate::load;
use crate::reference::{adapter_of, exact_routes, whole};
use crate::support::*;

const EXPERTS: u16 = 6;

/// Two of the model's three layers have experts, of which a token takes three.
struct Case {
    model: Model<Native>,
    adapter: Adapter<Cpu>,
    sequence: Sequence,
    own_routes: Vec<Route>,
}

struct Found {
    logprobs: Vec<f32>,
    gradient: Vec<f32>,
    counts: RouteCounts,
}

impl Case {
    fn new() -> Self {
        let files = ModelFiles::in_folder(&tiny_model("qwen3_moe")).unwrap();
        let adapter = Adapter::from_peft(&adapter_of(&files), &files.config, &Default::default()).unwrap();
        let sequence = whole(&json!(Vec::from_iter(40..51)));
        let own_routes = exact_routes(&files, &adapter, std::slice::from_ref(&sequence)).remove(0);
        Self { model: load(&files, Precision::F32), adapter, sequence, own_routes }
    }

    /// From the seventh token on, the last layer takes other experts.
    fn other_routes(&self) -> Vec<Route> {
        let mut routes = self.own_routes.clone();
        routes[6..].iter_mut().flat_map(|route| &mut route[6..]).for_each(|expert| *expert = (*expert + 1) % EXPERTS);
        routes
    }

    /// The sequence goes through once for each of `routes`, in one tree.
    fn under(&self, adapter: &Adapter<Cpu>, routes: &[&[Route]]) -> anyhow::Result<Found> {
        let sequences = vec![(&self.sequence, 1.0); routes.len()];
        let scored = self.model.under(adapter).logprobs(&sequences, routes, RequiresGrad::Logprobs)?;
        let logprobs = scored.logprobs.clone();
        let counts = scored.route_counts;
        let gradient =
            scored.backward(&vec![1.0; logprobs.len()], &[])?.into_iter().flat_map(|part| to_floats(part).unwrap());
        Ok(Found { logprobs, gradient: gradient.collect(), counts })
    }

    fn along(&self, routes: &[&[Route]]) -> Found {
        self.under(&self.adapter, routes).unwrap()
    }
}

#[test]
fn the_samplers_routes_are_taken_and_those_that_differ_are_counted() {
    let case = Case::new();
    let free = case.along(&[&[]]);
    let own = case.along(&[&case.own_routes]);
    let other = case.along(&[&case.other_routes()]);
    assert!(own.logprobs == free.logprobs && own.gradient == free.gradient);
    assert!(
        other.logprobs[..6] == own.logprobs[..6]
            && other.logprobs[6..].iter().zip(&own.logprobs[6..]).all(|(a, b)| a != b)
    );
    let counts = |replayed, overruled| RouteCounts { choices: 20, replayed, overruled };
    assert_eq!([free.counts, own.counts, other.counts], [counts(0, 0), counts(20, 0), counts(20, 4)]);
}

#[test]
fn a_servers_order_and_its_zeros_change_nothing() {
    let case = Case::new();
    let mut routes = case.own_routes.clone();
    routes.iter_mut().for_each(|route| route[..3].reverse());
    routes[2].fill(0);
    let found = case.along(&[&routes]);
    assert_eq!(found.logprobs, case.along(&[&[]]).logprobs);
    assert_eq!(found.counts, RouteCounts { choices: 20, replayed: 18, overruled: 0 });
}

#[test]
fn equal_tokens_that_took_other_routes_are_other_nodes() {
    let case = Case::new();
    let both = [&case.own_routes[..], &case.other_routes()];
    let [own, other] = both.map(|routes| case.along(&[routes]));
    let together = case.along(&both);
    assert_eq!(together.logprobs, [own.logprobs, other.logprobs].concat());
    assert_eq!(together.counts.choices, 2 * (10 + 4));
    let sum = Vec::from_iter(own.gradient.iter().zip(other.gradient).map(|(own, other)| own + other));
    assert_same_gradient(&together.gradient, &sum, "the tree's gradient");
}

#[test]
fn the_gradient_along_other_routes_is_the_slope_along_them() {
    let case = Case::new();
    let routes = case.other_routes();
    let gradient = case.along(&[&routes]).gradient;
    let norm = gradient.iter().map(|value| value * value).sum::<f32>().sqrt();
    let objective_at = |distance: f32| {
        let mut rest = &gradient[..];
        let moved = case.adapter.parameters.iter().map(|start| {
            let own = rest.split_off(..start.shape().num_elements()).unwrap();
            start.clone()
                + burn::Tensor::<Cpu, 1>::from_data(own, &start.device()).reshape(start.dims()) * (distance / norm)
        });
        let adapter = Adapter { lora: case.adapter.lora, parameters: moved.collect() };
        case.under(&adapter, &[&routes]).unwrap().logprobs.into_iter().map(f64::from).sum::<f64>()
    };
    assert_close(&[(objective_at(1e-3) - objective_at(-1e-3)) / 2e-3], &[norm], [0.0, 0.005], "the slope");
}

#[test]
fn routes_of_another_model_are_refused() {
    let case = Case::new();
    for route in [vec![0, 1, 2], vec![EXPERTS; 9]] {
        let error = case.under(&case.adapter, &[&[route]]).err().unwrap().to_string();
        assert!(error.contains("takes 3 of 6 in each of 3 layers"), "{error}");
    }
}
