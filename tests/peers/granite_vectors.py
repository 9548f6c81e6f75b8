"""Writes a Granite model into a folder, with what transformers and PEFT compute from it, as `tests/vectors/tiny` has it.

The question has `folder` and `seed`. With `model` it is that model, and otherwise a small random one of `model_type`.
"""

import json
import random
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

question = json.loads(Path(sys.argv[1]).read_text())
folder = Path(question["folder"])
rng = random.Random(question["seed"])
torch.manual_seed(question["seed"])


def random_model():
    settings = {
        "vocab_size": 256,
        "max_position_embeddings": 256,
        "hidden_size": 48,
        "intermediate_size": 72,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        # Large enough to matter beside the values that are normalised.
        "rms_norm_eps": 0.01,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
        "embedding_multiplier": round(rng.uniform(2, 6), 2),
        "residual_multiplier": round(rng.uniform(0.2, 0.7), 2),
        "attention_multiplier": round(rng.uniform(0.03, 0.15), 2),
        "logits_scaling": round(rng.uniform(0.4, 0.8), 2),
        "tie_word_embeddings": True,
    }
    if question["model_type"] == "granitemoehybrid":
        settings |= {
            "layer_types": ["attention"] * 2,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 56,
            "position_embedding_type": "rope",
            "mamba_n_heads": 8,
        }
    config = AutoConfig.for_model(question["model_type"], **settings | question.get("settings", {}))
    model = AutoModelForCausalLM.from_config(config)
    for name, weights in model.named_parameters():
        weights.data.normal_(1.0, 0.2) if "norm" in name else weights.data.normal_(0.0, 0.15)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    legacy = json.loads((folder / "config.json").read_text())
    legacy["rope_theta"] = legacy.pop("rope_parameters")["rope_theta"]
    if "layer_types" in legacy:
        legacy["layer_types"] = ["attention"] * 2
    (folder / "config.legacy.json").write_text(json.dumps(legacy, indent=2) + "\n")
    return [[rng.randrange(256) for _ in range(length)] for length in (48, 29, 7)]


def real_model():
    for file in Path(question["model"]).iterdir():
        (folder / file.name).symlink_to(file)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    conversations = [question["messages"], question["messages"][:2]]
    texts = [tokenizer.apply_chat_template(own, question["tools"], tokenize=False) for own in conversations]
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


def logprobs(model, ids):
    tokens = torch.tensor([ids])
    logits = model(input_ids=tokens, use_cache=False).logits[0, :-1].float()
    return logits.log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]


@torch.no_grad()
def greedy(model, prompt):
    ids = list(prompt)
    for _ in range(16):
        ids.append(model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax().item())
    return {"prompt_ids": prompt, "token_ids": ids[-16:], "logprobs": logprobs(model, ids)[-16:].tolist()}


folder.mkdir(parents=True, exist_ok=True)
sequences = real_model() if "model" in question else random_model()
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
masks = [[int(rng.random() < 0.5) for _ in ids[1:]] for ids in sequences]
with torch.no_grad():
    expected = {"input_ids": sequences, "mask": masks, "logprobs": [logprobs(model, ids).tolist() for ids in sequences]}
    if "model" in question:
        rounded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        expected["logprobs_in_bf16"] = [logprobs(rounded, ids).tolist() for ids in sequences]
expected["greedy"] = greedy(model, sequences[1][:8])

adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=6, target_modules="all-linear"))
for name, weights in adapted.named_parameters():
    if "lora_B" in name:
        weights.data.normal_(0.0, 0.02 if "model" in question else 0.15)
adapted.peft_config["default"].base_model_name_or_path = None
adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
(folder / "adapter/README.md").unlink()
under_adapter = [logprobs(adapted, ids) for ids in sequences]
sum((own * torch.tensor(mask)).sum() for own, mask in zip(under_adapter, masks, strict=True)).backward()
gradients = {name.replace(".default", ""): own.grad for name, own in adapted.named_parameters() if own.requires_grad}
save_file(gradients, folder / "adapter_grads.safetensors")
expected["lora"] = {"logprobs": [own.tolist() for own in under_adapter]}
(folder / "expected.json").write_text(json.dumps(expected) + "\n")
print("null")
