"""Writes models into folders, with what transformers and PEFT compute from them, as `tests/vectors/tiny` has it.

Each question has `folder` and `seed`. With `model` it is that model, and otherwise a small random one of `model_type`.
With `lora_experts`, the adapter covers the experts too.
"""

import json
import random
import sys
from pathlib import Path

import random_models
import torch
from model_loading import load, logprobs
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def link_real_model(folder, question):
    for file in Path(question["model"]).iterdir():
        (folder / file.name).symlink_to(file)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    conversations = [question["messages"], question["messages"][:2]]
    tokenizer.chat_template = question["template"] or tokenizer.chat_template
    texts = [tokenizer.apply_chat_template(own, question["tools"], tokenize=False) for own in conversations]
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


@torch.no_grad()
def greedy(model, prompt):
    ids = list(prompt)
    for _ in range(16):
        ids.append(model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax().item())
    return {"prompt_ids": prompt, "token_ids": ids[-16:], "logprobs": logprobs(model, ids)[-16:].tolist()}


def adapt(model, question):
    # On some mixtures of experts, `all-linear` would take in the router.
    linears = [name for name, module in model.model.named_modules() if isinstance(module, torch.nn.Linear)]
    modules = sorted({name.split(".", 2)[2] for name in linears})
    experts = ["experts.gate_up_proj", "experts.down_proj"] if question.get("lora_experts") else None
    settings = LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=6, target_modules=modules, target_parameters=experts)
    adapted = get_peft_model(model, settings)
    for name, weights in adapted.named_parameters():
        if "lora_B" in name:
            weights.data.normal_(0.0, 0.02 if "model" in question else 0.15)
    adapted.peft_config["default"].base_model_name_or_path = None
    return adapted


def answer(question):
    folder = Path(question["folder"])
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(question["seed"])
    torch.manual_seed(question["seed"])
    if "model" in question:
        sequences = link_real_model(folder, question)
    else:
        random_models.write(folder, question, rng)
        sequences = [[rng.randrange(256) for _ in range(length)] for length in question.get("lengths", (48, 29, 7))]

    model = load(folder)
    masks = [[int(rng.random() < 0.5) for _ in ids[1:]] for ids in sequences]
    expected = {"input_ids": sequences, "mask": masks}
    with torch.no_grad():
        expected["logprobs"] = [logprobs(model, ids).tolist() for ids in sequences]
        if "model" in question:
            rounded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
            expected["logprobs_in_bf16"] = [logprobs(rounded, ids).tolist() for ids in sequences]
            del rounded
    if "model" not in question:
        expected["greedy"] = greedy(model, sequences[1][:8])

    adapted = adapt(model, question)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    (folder / "adapter/README.md").unlink()
    under_adapter = [logprobs(adapted, ids) for ids in sequences]
    sum((own * torch.tensor(mask)).sum() for own, mask in zip(under_adapter, masks, strict=True)).backward()
    trained = {name.replace(".default", ""): own for name, own in adapted.named_parameters() if own.requires_grad}
    save_file({name: own.grad for name, own in trained.items()}, folder / "adapter_grads.safetensors")
    expected["lora"] = {"logprobs": [own.tolist() for own in under_adapter]}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


for question in json.loads(Path(sys.argv[1]).read_text()):
    answer(question)
print("null")
