"""Prints the log-probabilities that transformers gives in bf16, for each model and its token sequences."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


@torch.no_grad()
def logprobs(question):
    model = AutoModelForCausalLM.from_pretrained(question["folder"], dtype=torch.bfloat16)
    for ids in question["sequences"]:
        tokens = torch.tensor([ids])
        every = model(input_ids=tokens).logits[0, :-1].float().log_softmax(-1)
        yield every.gather(1, tokens[0, 1:, None])[:, 0].tolist()


print(json.dumps([list(logprobs(question)) for question in json.loads(Path(sys.argv[1]).read_text())]))
