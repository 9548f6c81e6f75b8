//! The tiny reference models against transformers and PEFT.

use rollbook_gpu::{Cuda, Gpu, Tuned};
use rollbook_model::{Portable, Precision};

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

#[test]
#[ignore = "needs a GPU"]
fn experts_sinks_and_recurrence_match_in_f32() {
    for name in ["granitemoe", "qwen3_moe", "gpt_oss", "qwen3_5", "qwen3_5_moe"] {
        let checked = Gpu::open(0).unwrap().run(|| {
            reference::check_lora::<Portable<Cuda>>(&support::tiny_model(name), Precision::F32, [1e-4, 1e-4]);
            Ok(())
        });
        checked.unwrap();
    }
}
