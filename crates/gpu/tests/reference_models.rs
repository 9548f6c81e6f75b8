//! The tiny reference models on a GPU, or under `.ci/with-emulated-gpu`, against transformers and PEFT.

#![allow(clippy::unwrap_used)]

#[path = "../../model/tests/reference/mod.rs"]
mod reference;
#[path = "../../../tests/support.rs"]
mod support;

use rollbook_gpu::{Gpu, Tuned};
use rollbook_model::Precision;

/// Unlike the CPU's kernels, these round queries and attention's weights too. transformers in bf16 is up to 0.17 nats off here.
#[test]
#[ignore = "needs a GPU"]
fn reference_lora_logprobs_and_gradients() {
    for folder in support::tiny_models() {
        let checked = Gpu::open(0).unwrap().run(|| {
            reference::check_lora::<Tuned>(&folder, Precision::Bf16, [0.15, 0.1]);
            Ok(())
        });
        checked.unwrap();
    }
}
