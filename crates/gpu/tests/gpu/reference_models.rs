//! The tiny reference models against transformers and PEFT.

use rollbook_gpu::{Gpu, Tuned};
use rollbook_model::Precision;

use crate::{reference, support};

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
