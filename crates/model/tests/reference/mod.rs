//! A model's log-probabilities and gradients against those that transformers and PEFT saved beside it.

use std::path::Path;

use rollbook_core::{Sequence, Target};
use rollbook_model::{Adapter, AdapterFiles, Cpu, Kernels, Model, ModelFiles, Precision, from_safetensors, to_floats};
use serde_json::Value;

use crate::support::*;

/// Every token but the first is a target.
pub(crate) fn whole(list: &Value) -> Sequence {
    let targets = (1..items(list).len()).map(|position| Target { position, ..Target::default() });
    Sequence { ids: ids(list), targets: targets.collect() }
}

/// The first tolerance is in nats, and the second is a share of each gradient's largest element.
pub(crate) fn check_lora<K: Kernels>(folder: &Path, precision: Precision, [nats, share]: [f64; 2]) {
    let mut model = Model::<K>::read(&ModelFiles::in_folder(folder).unwrap(), precision).unwrap();
    let expected = read_json(folder.join("expected.json"));
    let read = |name: &str| std::fs::read(folder.join(name)).unwrap();
    let files = AdapterFiles {
        config: read("adapter/adapter_config.json"),
        weights: read("adapter/adapter_model.safetensors"),
    };
    let adapter = Adapter::from_peft(&files, &model.config, &model.device).unwrap();
    let sequences: Vec<_> = items(&expected["input_ids"]).iter().map(whole).collect();
    let mask = Vec::from_iter(numbers(&expected["mask"]).into_iter().map(|weight| weight as f32));
    let differentiate = |model: &Model<K>| {
        let scored = model
            .logprobs(
                &adapter,
                &Vec::from_iter(sequences.iter().map(|sequence| (sequence, 1.0))),
                rollbook_model::RequiresGrad::Logprobs,
            )
            .unwrap();
        assert_close(&scored.logprobs, &numbers(&expected["lora"]["logprobs"]), [nats, 0.0], "logprobs");
        Vec::from_iter(scored.backward(&mask, &[]).unwrap().into_iter().map(|gradient| to_floats(gradient).unwrap()))
    };

    let gradients = differentiate(&model);
    let shapes = adapter.lora.shapes(&model.config);
    let wanted = from_safetensors::<Cpu>(&read("adapter_grads.safetensors"), &shapes, &Default::default()).unwrap();
    assert_eq!(gradients.len(), wanted.len());
    for ((got, wanted), (name, _)) in gradients.iter().zip(wanted).zip(shapes) {
        assert_gradient_within(got, &to_floats(wanted).unwrap(), share, &name);
    }
    model.budget.activations = 0;
    assert!(differentiate(&model) == gradients, "computing the layers again changed the gradient");
}
