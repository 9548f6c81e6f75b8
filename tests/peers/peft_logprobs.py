"""Prints the log-probabilities of token sequences under each of some folders: PEFT adapters, or whole models."""

import json
import sys
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM


@torch.no_grad()
def logprobs(folder, sequences):
    kind = AutoPeftModelForCausalLM if Path(folder, "adapter_config.json").exists() else AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=torch.float32)
    for ids in sequences:
        tokens = torch.tensor([ids])
        every = model(input_ids=tokens).logits[0, :-1].log_softmax(-1)
        yield every.gather(1, tokens[0, 1:, None])[:, 0].tolist()


question = json.loads(Path(sys.argv[1]).read_text())
print(json.dumps([list(logprobs(folder, question["sequences"])) for folder in question["folders"]]))
