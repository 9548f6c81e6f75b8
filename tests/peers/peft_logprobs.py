"""Prints the log-probabilities of token sequences under each of some folders: PEFT adapters, or whole models."""

import json
import sys
from pathlib import Path

import torch
from model_loading import load, logprobs, options_for
from peft import AutoPeftModelForCausalLM


@torch.no_grad()
def under(folder, sequences):
    if Path(folder, "adapter_config.json").exists():
        model = AutoPeftModelForCausalLM.from_pretrained(folder, **options_for(base_of(folder))).float()
    else:
        model = load(folder)
    return [logprobs(model, ids).tolist() for ids in sequences]


def base_of(adapter):
    return json.loads(Path(adapter, "adapter_config.json").read_text())["base_model_name_or_path"]


question = json.loads(Path(sys.argv[1]).read_text())
print(json.dumps([under(folder, question["sequences"]) for folder in question["folders"]]))
