"""Prints the log-probabilities that transformers and PEFT give to token sequences under an adapter."""

import json
import sys
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM

question = json.loads(Path(sys.argv[1]).read_text())
model = AutoPeftModelForCausalLM.from_pretrained(question["adapter"], dtype=torch.float32)


@torch.no_grad()
def logprobs(ids):
    tokens = torch.tensor([ids])
    every = model(input_ids=tokens).logits[0, :-1].log_softmax(-1)
    return every.gather(1, tokens[0, 1:, None])[:, 0].tolist()


adapted = [logprobs(ids) for ids in question["sequences"]]
with model.disable_adapter():
    base = [logprobs(ids) for ids in question["sequences"]]
print(json.dumps({"adapted": adapted, "base": base}))
