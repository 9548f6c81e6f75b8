//! A quantised model is exactly the plain model that has its rounded weights.

use rollbook_model::{Adapter, Footprint, Model, ModelFiles, Native, Precision, RequiresGrad, Shape, to_floats};
use serde_json::json;

use crate::load;
use crate::reference::{adapter_of, whole};
use crate::support::*;

#[test]
fn every_architecture_computes_what_its_exported_weights_do_and_more_bits_come_nearer() {
    let sequence = whole(&json!(Vec::from_iter((0..60).map(|place| place * place % 251))));
    for name in ["llama", "granite4", "granitemoe", "qwen3_moe", "gpt_oss", "qwen3_5_moe"] {
        let mut files = ModelFiles::in_folder(&tiny_model(name)).unwrap();
        let adapter = Adapter::from_peft(&adapter_of(&files), &files.config, &Default::default()).unwrap();
        let differentiate = |model: Model<Native>| {
            let scored = model.logprobs(&adapter, &[(&sequence, 1.0)], RequiresGrad::Logprobs).unwrap();
            let logprobs = scored.logprobs.clone();
            let gradient = scored.backward(&vec![1.0; logprobs.len()], &[]).unwrap();
            (logprobs, Vec::from_iter(gradient.into_iter().flat_map(|part| to_floats(part).unwrap())))
        };
        let (exact, _) = differentiate(load(&files, Precision::F32));
        let gaps = [8, 4].map(|bits| {
            files.config.quantize(Some(bits));
            let folder = tempfile::tempdir().unwrap();
            files.write_merged(None, folder.path()).unwrap();
            let exported = ModelFiles::in_folder(folder.path()).unwrap();
            let [_, in_f32] = [Precision::Bf16, Precision::F32].map(|precision| {
                let quantised = differentiate(load(&files, precision));
                assert!(
                    quantised == differentiate(load(&exported, precision)),
                    "{name} in {bits} bits and {precision}"
                );
                quantised.0
            });
            in_f32.iter().zip(&exact).map(|(rounded, exact)| (rounded - exact).abs()).sum::<f32>() / exact.len() as f32
        });
        assert!(0.0 < gaps[0] && gaps[0] < 0.06 && 3.0 * gaps[0] < gaps[1], "{name}: {gaps:?}");
    }
}

#[test]
fn the_plan_counts_packed_weights() {
    let gigabytes = |name: &str, bits| {
        let mut config = Shape::named(name).unwrap().config().unwrap();
        config.quantize(bits);
        Footprint::new::<Native>(&config, Precision::Bf16, 1, 1).least() as f64 / 1e9
    };
    // The layers of Qwen3-8B have 6.946 billion weights, and a scale adds half a bit to each.
    let saved = [8, 4].map(|bits| gigabytes("qwen3-8b", None) - gigabytes("qwen3-8b", Some(bits)));
    assert_close(&saved, &[6.946 * 7.5 / 8.0, 6.946 * 11.5 / 8.0], [0.01, 0.0], "the memory that is saved");
    assert!((14.3..17.0).contains(&gigabytes("gpt-oss-20b", None)));
}
