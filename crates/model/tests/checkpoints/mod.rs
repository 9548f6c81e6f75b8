//! New random checkpoints of every architecture and layout, into rollbook and back out to transformers and PEFT.

use std::path::{Path, PathBuf};

use rollbook_model::{Adapter, Cpu, ModelFiles, Native, Portable, Precision, RequiresGrad};
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::reference::{adapter_of, check_lora, whole};
use crate::support::*;
use crate::{load, with_both_kernels};

fn kinds() -> Vec<Value> {
    let yarn = json!({"rope_type": "yarn", "rope_theta": 50.0, "factor": 8.0, "original_max_position_embeddings": 32, "partial_rotary_factor": 0.5});
    vec![
        json!({"model_type": "granitemoehybrid", "settings": {"position_embedding_type": null, "tie_word_embeddings": false, "attention_bias": true}}),
        json!({"model_type": "granite", "settings": {"mlp_bias": true, "attention_bias": true}}),
        json!({"model_type": "granitemoe", "lora_experts": true}),
        json!({"model_type": "granitemoe", "layout": "fused", "settings": {"attention_bias": true, "num_experts_per_tok": 1}}),
        json!({"model_type": "qwen3_moe", "layout": "fused", "lora_experts": true, "settings": {"norm_topk_prob": true}}),
        json!({"model_type": "qwen3_moe", "settings": {"decoder_sparse_step": 2, "num_experts": 70, "tie_word_embeddings": false}}),
        json!({"model_type": "qwen3_moe", "lora_experts": true, "settings": {"mlp_only_layers": [0]}}),
        json!({"model_type": "gpt_oss", "lora_experts": true, "settings": {"sliding_window": 70, "intermediate_size": 22}}),
        json!({"model_type": "gpt_oss", "layout": "mxfp4", "settings": {"rope_parameters": null, "swiglu_limit": 7.0}}),
        json!({"model_type": "gpt_oss", "layout": "mxfp4", "lora_experts": true, "settings": {"tie_word_embeddings": false}}),
        json!({"model_type": "qwen3_5_text", "settings": {"linear_conv_kernel_dim": 2, "attention_bias": true, "rope_parameters": yarn}}),
        json!({"model_type": "qwen3_5", "settings": {"tie_word_embeddings": false, "linear_key_head_dim": 40, "linear_value_head_dim": 36}}),
        json!({"model_type": "qwen3_5_moe", "lora_experts": true}),
        json!({"model_type": "qwen3_5_moe_text", "layout": "fused"}),
    ]
}

/// Writes the model's adapter as a run stores it, and merged as an export has it. Gives both folders.
fn write_out(folder: &Path) -> [PathBuf; 2] {
    let files = ModelFiles::in_folder(folder).unwrap();
    let adapter = Adapter::<Cpu>::from_peft(&adapter_of(&files), &files.config, &Default::default()).unwrap();
    let stored = adapter.to_peft(&files.config, folder.to_str().unwrap(), None).unwrap();
    let [of_adapter, merged] = ["stored", "merged"].map(|name| folder.join(name));
    [&of_adapter, &merged].into_iter().for_each(|path| std::fs::create_dir(path).unwrap());
    std::fs::write(of_adapter.join("adapter_config.json"), &stored.config).unwrap();
    std::fs::write(of_adapter.join("adapter_model.safetensors"), &stored.weights).unwrap();
    files.write_merged(Some(&stored), &merged).unwrap();
    [of_adapter, merged]
}

#[test]
#[ignore = "needs Python with transformers and PEFT"]
fn new_random_checkpoints_match_transformers_and_peft_which_load_what_we_write() {
    let root = tempfile::tempdir().unwrap();
    let mut questions = kinds();
    let folders = Vec::from_iter((0..questions.len()).map(|index| root.path().join(index.to_string())));
    for (seed, (question, folder)) in questions.iter_mut().zip(&folders).enumerate() {
        question["folder"] = json!(folder);
        question["seed"] = json!(seed);
        question["lengths"] = json!([200, 70, 3]);
    }
    ask_peer("model_vectors.py", &json!(questions));
    for folder in &folders {
        with_both_kernels!(check_lora(folder, Precision::F32, [1e-4, 1e-4]));
    }

    let tokens = json!(Vec::from_iter((0..90).map(|place| place * place % 251)));
    let written = Vec::from_iter(folders.iter().flat_map(|folder| write_out(folder)));
    let answers = ask_peer("peft_logprobs.py", &json!({"folders": written, "sequences": [tokens]}));
    for (written, theirs) in written.iter().zip(items(&answers)) {
        let files = ModelFiles::in_folder(written.parent().unwrap()).unwrap();
        let adapter = Adapter::from_peft(&adapter_of(&files), &files.config, &Default::default()).unwrap();
        let model = load::<Native>(&files, Precision::F32);
        let ours = model.logprobs(&adapter, &[(&whole(&tokens), 1.0)], RequiresGrad::None).unwrap().logprobs;
        assert_close(&ours, &numbers(theirs), [1e-4, 0.0], &written.display().to_string());
    }
}

#[test]
fn a_server_gets_the_names_of_the_model_that_reads_images_and_such_an_adapter_is_taken_back() {
    let files = ModelFiles::in_folder(&tiny_model("qwen3_5")).unwrap();
    let stored = adapter_of(&files);
    let served = stored.for_server(&files.config).unwrap().unwrap();
    let names = SafeTensors::deserialize(&served.weights).unwrap();
    assert!(names.names().iter().all(|name| name.starts_with("base_model.model.model.language_model.layers.")));
    assert!(served.adopt(&files.config, 1, "qwen3_5", None).unwrap().weights == stored.weights);

    let text_alone = ModelFiles::in_folder(&tiny_model("qwen3_5_moe")).unwrap();
    assert!(adapter_of(&text_alone).for_server(&text_alone.config).unwrap().is_none());
}
