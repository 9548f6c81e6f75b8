//! A model's log-probabilities and gradients against those that transformers and PEFT saved beside it.

use std::path::Path;
use std::time::{Duration, Instant};

use rollbook_core::{Request, Route, Sampler, Sampling, Sequence, Target};
use rollbook_model::{
    Adapter, AdapterFiles, Cpu, Kernels, Model, ModelFiles, Native, Precision, RequiresGrad, TreeSampler, to_floats,
};
use safetensors::SafeTensors;
use serde_json::Value;

use crate::support::*;

/// Every token but the first is a target.
pub(crate) fn whole(list: &Value) -> Sequence {
    let targets = (1..items(list).len()).map(|position| Target { position, ..Target::default() });
    Sequence { ids: ids(list), targets: targets.collect() }
}

/// The adapter beside a model, with zeros for any linear layer that it lacks.
pub(crate) fn adapter_of(files: &ModelFiles) -> AdapterFiles {
    let read = |name: &str| std::fs::read(files.folder.join("adapter").join(name)).unwrap();
    let saved = AdapterFiles { config: read("adapter_config.json"), weights: read("adapter_model.safetensors") };
    let settings: Value = serde_json::from_slice(&saved.config).unwrap();
    saved.adopt(&files.config, 0, settings["base_model_name_or_path"].as_str().unwrap_or_default(), None).unwrap()
}

/// The route that each token of each sequence takes in f32, but the last.
pub(crate) fn exact_routes(files: &ModelFiles, adapter: &Adapter<Cpu>, sequences: &[Sequence]) -> Vec<Vec<Route>> {
    if !files.config.has_experts() {
        return Vec::new();
    }
    let sampling = Sampling { temperature: 0.0, top_p: 1.0, top_k: 0 };
    let deadline = Instant::now() + Duration::from_secs(3600);
    let request = |context| Request { context, max_tokens: 1, stop_ids: &[], sampling, seed: 0, deadline };
    let requests = Vec::from_iter(sequences.iter().map(Sequence::inputs).map(request));
    let mut sampler = TreeSampler::new(&Model::<Native>::read(files, Precision::F32).unwrap(), adapter);
    sampler
        .sample_routed(&requests, &vec![0; requests.len()])
        .into_iter()
        .map(|answer| answer.unwrap().routes)
        .collect()
}

/// The first tolerance is in nats, and the second is a share of each gradient's largest element.
pub(crate) fn check_lora<K: Kernels>(folder: &Path, precision: Precision, tolerances: [f64; 2]) {
    check_lora_of::<K>(ModelFiles::in_folder(folder).unwrap(), precision, tolerances);
}

pub(crate) fn check_lora_of<K: Kernels>(files: ModelFiles, precision: Precision, [nats, share]: [f64; 2]) {
    let folder = &files.folder;
    let expected = read_json(folder.join("expected.json"));
    let adapter = Adapter::<Cpu>::from_peft(&adapter_of(&files), &files.config, &Default::default()).unwrap();
    let sequences: Vec<_> = items(&expected["input_ids"]).iter().map(whole).collect();
    let tempered = Vec::from_iter(sequences.iter().map(|sequence| (sequence, 1.0)));
    // Rounding sends a few tokens to other experts, which would drown the arithmetic that is checked here.
    let routes = if precision == Precision::Bf16 { exact_routes(&files, &adapter, &sequences) } else { Vec::new() };
    let routes = Vec::from_iter(routes.iter().map(Vec::as_slice));
    let mask = Vec::from_iter(numbers(&expected["mask"]).into_iter().map(|weight| weight as f32));
    let place = |what: &str| format!("{}: {what}", folder.display());
    let differentiate = |model: &Model<K>| {
        let scored = model.under(&adapter).logprobs(&tempered, &routes, RequiresGrad::Logprobs).unwrap();
        assert_close(&scored.logprobs, &numbers(&expected["lora"]["logprobs"]), [nats, 0.0], &place("logprobs"));
        Vec::from_iter(scored.backward(&mask, &[]).unwrap().into_iter().map(|gradient| to_floats(gradient).unwrap()))
    };

    let mut model = Model::<K>::read(&files, precision).unwrap();
    let gradients = differentiate(&model);
    let shapes = adapter.shapes(&model.config);
    // In bf16, a value that is rounded across GPT-OSS's clamp loses its whole gradient, and the gradients of Qwen3.5's gates
    // are small differences of large sums. So there only the norm of the error is small.
    let family = read_json(folder.join("config.json"))["model_type"].to_string();
    let is_held_by_norm =
        precision == Precision::Bf16 && ["gpt_oss", "qwen3_5"].iter().any(|name| family.contains(name));
    let saved = std::fs::read(folder.join("adapter_grads.safetensors")).unwrap();
    for (name, wanted) in SafeTensors::deserialize(&saved).unwrap().iter() {
        let index = shapes.iter().position(|(own, _)| *own == name.replace(".language_model", "")).expect(name);
        let wanted = Vec::from_iter(wanted.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
        if is_held_by_norm {
            let norm = |values: &mut dyn Iterator<Item = f32>| {
                values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
            };
            let error = norm(&mut gradients[index].iter().zip(&wanted).map(|(got, wanted)| got - wanted))
                / norm(&mut wanted.into_iter());
            assert!(error < share, "{} is off by {error} of its norm", place(name));
        } else {
            assert_gradient_within(&gradients[index], &wanted, share, &place(name));
        }
    }
    model.budget.activations = 0;
    assert!(differentiate(&model) == gradients, "computing the layers again changed the gradient");
}
