"""Saves a PEFT adapter of rank 3 on two kinds of layer, with random weights."""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

question = json.loads(Path(sys.argv[1]).read_text())
torch.manual_seed(0)
config = LoraConfig(
    task_type="CAUSAL_LM", r=3, lora_alpha=5, target_modules=["q_proj", "v_proj"], init_lora_weights=False
)
get_peft_model(AutoModelForCausalLM.from_pretrained(question["model"]), config).save_pretrained(question["adapter"])
print("null")
