//! `rollbook-train`.

use anyhow::Result;
use burn::prelude::*;
use rollbook_core::{Sampler, Sequence};
use rollbook_model::{Adapter, AdapterFiles, Cpu, Kernels, Lora, Model, ModelFiles, Precision};
use rollbook_train::{
    AdamWSettings, Aggregation, Checkpoint, Clip, Device, Example, Gap, Gradient, Job, KlEstimator, Learner, Loss,
    Measured, Objective, Placement, Schedule, Surrogate, Under, Update, gradient, verify,
};

#[rustfmt::skip]
mod uses {
    use super::*;

    fn read_adam_w_settings(a: AdamWSettings) { let _: f64 = a.learning_rate; let _: [f64; 2] = a.betas; let _: f64 = a.weight_decay; let _: f64 = a.max_grad_norm; }
    fn match_device(a: Device) { match a { Device::Auto { .. } | Device::Cpu { .. } | Device::Cuda { .. } => {} } }
    fn read_job(a: Job) { let _: Option<Precision> = a.precision; let _: usize = a.rank; let _: usize = a.tokens; }
    fn read_placement(a: Placement) { let _: String = a.device; let _: Precision = a.precision; let _: usize = a.bytes; }
    fn device_load(a: Device, b: &ModelFiles, c: Job) -> Result<Box<dyn Learner>> { Device::load(a, b, c) }
    fn device_gpu_memory(a: Device) -> Option<usize> { Device::gpu_memory(a) }
    fn read_example(a: Example) { let _: Sequence = a.sequence; let _: f64 = a.temperature; let _: usize = a.rollout; let _: Vec<f32> = a.advantages; let _: Vec<f32> = a.reference; let _: Vec<f32> = a.proximal; }
    fn read_measured(a: Measured) { let _: Vec<f32> = a.logprobs; let _: f64 = a.entropy; let _: f64 = a.loss; let _: usize = a.clipped; }
    fn example_new(a: Sequence, b: f64, c: usize, d: f64) -> Example { Example::new(a, b, c, d) }
    fn call_gradient<K: Kernels>(a: &Model<K>, b: &Adapter<K::Backend>, c: &[Example], d: Objective, e: usize) -> Result<Gradient<K::Backend>> { gradient(a, b, c, d, e) }
    fn read_gradient<B: Backend>(a: Gradient<B>) { let _: Vec<Tensor<B, 2>> = a.tensors; let _: Vec<Measured> = a.measured; let _: usize = a.computed_tokens; let _: usize = a.micro_batches; }
    fn read_checkpoint(a: Checkpoint) { let _: AdapterFiles = a.adapter; let _: Option<Vec<u8>> = a.optimizer; }
    fn read_update(a: Update) { let _: Vec<Measured> = a.measured; let _: f64 = a.grad_norm; let _: usize = a.computed_tokens; }
    fn match_under<'a>(a: Under<'a>) { match a { Under::Current { .. } | Under::Stored { .. } => {} } }
    fn learner_sibling<'s, X: Learner>(a: &'s X) -> Box<dyn Learner> { <X as Learner>::sibling(a) }
    fn learner_placement<'s, X: Learner>(a: &'s X) -> &'s Placement { <X as Learner>::placement(a) }
    fn learner_reset<'s, X: Learner>(a: &'s mut X, b: Lora, c: u64) { <X as Learner>::reset(a, b, c) }
    fn learner_restore<'s, X: Learner>(a: &'s mut X, b: &Checkpoint) -> Result<()> { <X as Learner>::restore(a, b) }
    fn learner_checkpoint<'s, X: Learner>(a: &'s X, b: &str, c: Option<&str>) -> Result<Checkpoint> { <X as Learner>::checkpoint(a, b, c) }
    fn learner_sampler<'s, X: Learner>(a: &'s X) -> Result<Box<dyn Sampler>> { <X as Learner>::sampler(a) }
    fn learner_logprobs<'s, X: Learner>(a: &'s X, b: Under<'_>, c: &[&Example], d: usize) -> Result<Vec<Vec<f32>>> { <X as Learner>::logprobs(a, b, c, d) }
    fn learner_differentiate<'s, X: Learner>(a: &'s X, b: &[Example]) -> Result<[Vec<f32>; 2]> { <X as Learner>::differentiate(a, b) }
    fn learner_updates<'s, X: Learner>(a: &'s X) -> usize { <X as Learner>::updates(a) }
    fn learner_update<'s, X: Learner>(a: &'s mut X, b: &[Example], c: Objective, d: usize, e: AdamWSettings) -> Result<Update> { <X as Learner>::update(a, b, c, d, e) }
    fn match_surrogate(a: Surrogate) { match a { Surrogate::Ppo { .. } | Surrogate::Cispo { .. } | Surrogate::ImportanceSampling { .. } | Surrogate::Gspo { .. } | _ => {} } }
    fn read_clip(a: Clip) { let _: f64 = a.low; let _: f64 = a.high; let _: Option<f64> = a.dual; }
    fn match_kl_estimator(a: KlEstimator) { match a { KlEstimator::K1 { .. } | KlEstimator::K2 { .. } | KlEstimator::K3 { .. } => {} } }
    fn surrogate_default_clip(a: Surrogate) -> Clip { Surrogate::default_clip(a) }
    fn match_objective(a: Objective) { match a { Objective::CrossEntropy { .. } | Objective::Rl { .. } => {} } }
    fn match_aggregation(a: Aggregation) { match a { Aggregation::TokenMean { .. } | Aggregation::SeqMeanTokenMean { .. } | Aggregation::SeqMeanTokenSumNorm { .. } | Aggregation::TokenSum { .. } => {} } }
    fn read_loss(a: Loss) { let _: Surrogate = a.surrogate; let _: Clip = a.clip; let _: Aggregation = a.aggregation; let _: usize = a.norm_length; let _: Option<(KlEstimator, f64)> = a.kl; let _: f64 = a.entropy_bonus; let _: Option<f64> = a.max_decoupled_weight; }
    fn loss_plain(a: Surrogate) -> Loss { Loss::plain(a) }
    fn read_schedule(a: Schedule) { let _: f64 = a.peak; let _: usize = a.warmup; let _: Option<usize> = a.total; }
    fn schedule_rate<'s>(a: &'s Schedule, b: usize) -> f64 { Schedule::rate(a, b) }
    fn call_verify(a: Device, b: &ModelFiles, c: Job) -> Result<(Placement, [Gap; 3])> { verify(a, b, c) }
    fn read_gap(a: Gap) { let _: &'static str = a.name; let _: f64 = a.value; let _: f64 = a.tolerance; }
}
