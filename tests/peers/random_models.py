"""Small random checkpoints of each architecture, as transformers saves them."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

USUAL = {
    "vocab_size": 256,
    "max_position_embeddings": 256,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    # Large enough to matter beside the values that are normalised.
    "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
    "tie_word_embeddings": True,
}
QWEN3_5 = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 0]},
}
OWN = {
    "granite": {"intermediate_size": 72},
    "granitemoehybrid": {
        "intermediate_size": 72,
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 56,
        "position_embedding_type": "rope",
        "mamba_n_heads": 8,
    },
    "granitemoe": {"intermediate_size": 12, "num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "hidden_size": 32,
        "head_dim": 12,
        "intermediate_size": 40,
        "moe_intermediate_size": 14,
        "num_experts": 6,
        "num_experts_per_tok": 3,
    },
    "gpt_oss": {
        "hidden_size": 32,
        "head_dim": 16,
        "intermediate_size": 64,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 9,
        # Low enough that many values are clamped.
        "swiglu_limit": 1.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1000.0,
            "factor": 4.0,
            "beta_fast": 4.0,
            "beta_slow": 1.0,
            "truncate": False,
            "original_max_position_embeddings": 64,
        },
    },
    "qwen3_5_text": QWEN3_5 | {"intermediate_size": 40},
    "qwen3_5_moe_text": QWEN3_5
    | {"moe_intermediate_size": 10, "shared_expert_intermediate_size": 12, "num_experts": 4, "num_experts_per_tok": 2},
}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2, "out_hidden_size": 32}


def build(model_type, settings, rng):
    if model_type.startswith("granite"):
        settings = {
            "embedding_multiplier": round(rng.uniform(2, 6), 2),
            "residual_multiplier": round(rng.uniform(0.2, 0.7), 2),
            "attention_multiplier": round(rng.uniform(0.03, 0.15), 2),
            "logits_scaling": round(rng.uniform(0.4, 0.8), 2),
        } | settings
    if model_type in OWN:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **USUAL | OWN[model_type] | settings))
    text = USUAL | OWN[f"{model_type}_text"] | settings
    vision = VISION | {"num_position_embeddings": 4}
    is_tied = text["tie_word_embeddings"]
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision, tie_word_embeddings=is_tied)
    return AutoModelForImageTextToText.from_config(config)


def pack_experts(folder):
    """Replaces GPT-OSS's experts with random ones in MXFP4."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_legacy_config(folder):
    """Writes `config.json` as transformers 4 spelt it."""
    legacy = json.loads((folder / "config.json").read_text())
    text = legacy.get("text_config", legacy)
    rope = text.pop("rope_parameters")
    text["rope_theta"] = rope.pop("rope_theta")
    if rope["rope_type"] != "default":
        text["rope_scaling"] = rope
    if legacy["model_type"] == "granitemoehybrid":
        legacy["layer_types"] = ["attention"] * 2
    (folder / "config.legacy.json").write_text(json.dumps(legacy, indent=2) + "\n")


def write(folder, question, rng):
    """`layout` may be `mxfp4`, or `fused` for the names that transformers uses in memory."""
    model = build(question["model_type"], question.get("settings", {}), rng)
    for name, weights in model.named_parameters():
        if "norm" in name:
            weights.data += torch.randn_like(weights) * 0.2
        elif name.endswith(("sinks", "conv1d.weight", "A_log", "dt_bias")):
            weights.data.normal_(-0.5 if name.endswith("A_log") else 0.0, 0.7)
        else:
            weights.data.normal_(0.0, 0.15)
    model.save_pretrained(folder, save_original_format=question.get("layout") != "fused")
    (folder / "generation_config.json").unlink()
    if question.get("layout") == "mxfp4":
        pack_experts(folder)
    write_legacy_config(folder)
