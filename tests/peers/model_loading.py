"""Loads a checkpoint in transformers, in f32 and with its plainest attention."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Mxfp4Config


def options_for(folder):
    is_packed = "quantization_config" in json.loads(Path(folder, "config.json").read_text())
    unpacked = {"quantization_config": Mxfp4Config(dequantize=True)} if is_packed else {}
    return {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"} | unpacked


def load(folder):
    # Unpacked experts come in bf16, which holds them exactly.
    return AutoModelForCausalLM.from_pretrained(folder, **options_for(folder)).float()


def logprobs(model, ids):
    """Gives the log-probability of each token but the first."""
    tokens = torch.tensor([ids])
    logits = model(input_ids=tokens, use_cache=False).logits[0, :-1].float()
    return logits.log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]
