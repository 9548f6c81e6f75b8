"""Converts SmolLM2, in a folder, to a GGUF file in f16, or in bf16 if asked. conda-forge's llama.cpp comes without its converter."""

import json
import sys
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

question = json.loads(Path(sys.argv[1]).read_text())
folder = Path(question["folder"])
config, tokenizer, settings = (
    json.loads((folder / f"{name}.json").read_text()) for name in ("config", "tokenizer", "tokenizer_config")
)
writer = gguf.GGUFWriter(question["output"], "llama")
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_block_count(config["num_hidden_layers"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(config["num_attention_heads"])
writer.add_head_count_kv(config["num_key_value_heads"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config["rope_theta"])

vocabulary, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
writer.add_token_types(
    [gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in range(len(vocabulary))]
)
writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]])
writer.add_bos_token_id(config["bos_token_id"])
writer.add_eos_token_id(config["eos_token_id"])
writer.add_add_bos_token(False)
writer.add_chat_template(settings["chat_template"])

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
head_size = config["hidden_size"] // config["num_attention_heads"]
for name, tensor in load_file(folder / "model.safetensors").items():
    if name.endswith(("q_proj.weight", "k_proj.weight")):
        # llama.cpp rotates neighbours, where transformers rotates the halves of a head.
        tensor = tensor.reshape(-1, 2, head_size // 2, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
    name = names.get_name(name, try_suffixes=[".weight"])
    if tensor.dim() == 1:
        writer.add_tensor(name, tensor.float().numpy())
    elif question.get("weights") == "bf16":
        writer.add_tensor(name, tensor.bfloat16().view(torch.int16).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    else:
        writer.add_tensor(name, tensor.half().numpy())
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
print("null")
