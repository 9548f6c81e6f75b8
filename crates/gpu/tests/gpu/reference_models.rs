//! The tiny reference models against transformers and PEFT.

use std::process::Command;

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

/// From the A100 on, burn rounds products to TF32. So this starts itself again on an older card.
#[test]
#[ignore = "needs the emulated GPU"]
fn experts_sinks_and_recurrence_match_in_f32() {
    const CARD: &str = "EMULATED_GPU_CAPABILITY";
    if std::env::var_os(CARD).is_none() {
        let name = std::thread::current().name().unwrap().to_owned();
        let mut again = Command::new(std::env::current_exe().unwrap());
        let output = again.args(["--ignored", "--exact", &name]).env(CARD, "75").output().unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        return assert!(printed.contains("1 passed"), "{printed}");
    }
    for name in ["granitemoe", "qwen3_moe", "gpt_oss", "qwen3_5", "qwen3_5_moe"] {
        let checked = Gpu::open(0).unwrap().run(|| {
            reference::check_lora::<Portable<Cuda>>(&support::tiny_model(name), Precision::F32, [1e-4, 1e-4]);
            Ok(())
        });
        checked.unwrap();
    }
}
