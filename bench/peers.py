"""Times one work in PyTorch with PEFT, in transformers or in TRL, and prints one JSON object.

Each peer is in its fastest setting: weights and adapter in bf16, no gradient checkpointing, logits only
where they are trained, and no reference model or second forward pass. On a CPU without bf16 instructions,
`--dtype float32` is faster.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback

PROMPT = 8  # As in `rollbook bench --decode`.
GROUPS = GROUP_SIZE = 8
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
SIZES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
SIZES += ["num_key_value_heads", "head_dim", "tie_word_embeddings"]
# As in `rollbook bench --shape`.
SHAPES = {
    "tiny": dict(zip(SIZES, [1000, 48, 80, 2, 4, 2, 16, False], strict=True)),
    "qwen3-0.6b": dict(zip(SIZES, [151936, 1024, 3072, 28, 16, 8, 128, True], strict=True)),
    "qwen3-8b": dict(zip(SIZES, [151936, 4096, 12288, 36, 32, 8, 128, False], strict=True)),
}

Json = dict[str, Any]


def load(args: argparse.Namespace) -> Any:
    if args.model not in SHAPES:
        experts = {"experts_implementation": args.experts} if args.experts else {}
        return AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype, **experts).to(args.device)
    # Drawing billions of weights on the CPU would take minutes.
    with torch.device(args.device):
        config = AutoConfig.for_model("qwen3", **SHAPES[args.model])
        return AutoModelForCausalLM.from_config(config, dtype=args.dtype)


def with_lora(model: Any) -> Any:
    """On the layers that rollbook adapts by default, which leaves out routers and experts."""
    targets = ATTENTION if getattr(model.config, "num_experts_per_tok", 0) else "all-linear"
    lora = LoraConfig(r=16, lora_alpha=32, lora_dropout=0.0, target_modules=targets, task_type="CAUSAL_LM")
    return get_peft_model(model, lora, autocast_adapter_dtype=False)


def median_seconds(args: argparse.Namespace, work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(1 + args.repeats):
        started = time.perf_counter()
        work()
        if args.device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def padded(episodes: list[Json], device: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Tokens, which of them were sampled, and their stored log-probabilities. Padding on the right needs no mask."""
    rows = []
    for episode in episodes:
        row = []
        for context, sampled, logprobs in zip(
            episode["context_ids"], episode["sampled_ids"], episode["logprobs"], strict=True
        ):
            row += [(token, 0, 0.0) for token in context]
            row += [(token, 1, logprob) for token, logprob in zip(sampled, logprobs, strict=True)]
        rows.append(torch.tensor(row))
    ids, mask, stored = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device).unbind(2)
    return ids.long(), mask.bool(), stored


def update(args: argparse.Namespace, episodes: list[Json]) -> Json:
    model = with_lora(load(args)).train()
    optimizer = torch.optim.AdamW([part for part in model.parameters() if part.requires_grad], lr=4e-5, fused=True)
    body, head = model.get_base_model().model, model.get_output_embeddings()
    # Sorted by length, so that there is little padding.
    episodes.sort(key=lambda episode: sum(map(len, episode["context_ids"] + episode["sampled_ids"])))
    parts = [episodes[start : start + args.micro_batch] for start in range(0, len(episodes), args.micro_batch)]
    batches = [(*padded(part, args.device), [episode["advantage"] for episode in part]) for part in parts]
    targets = sum(len(turn) for episode in episodes for turn in episode["sampled_ids"])

    def step() -> None:
        for ids, mask, stored, advantages in batches:
            trained = mask[:, 1:]
            hidden = body(input_ids=ids[:, :-1], use_cache=False).last_hidden_state[trained]
            logprobs = -torch.nn.functional.cross_entropy(head(hidden), ids[:, 1:][trained], reduction="none")
            ratio = (logprobs.float() - stored[:, 1:][trained]).exp()
            advantage = torch.tensor(advantages, device=args.device)[:, None].expand_as(trained)[trained]
            (-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).sum() / targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    context = sum(len(turn) for episode in episodes for turn in episode["context_ids"])
    return {"seconds": median_seconds(args, step), "rollout_tokens": context + targets, "sampled_tokens": targets}


def train(args: argparse.Namespace, sequences: int, tokens: int) -> Json:
    rows = torch.randint(1000, (sequences, tokens)).tolist()
    logprobs = [[-12.0] * (tokens - 1)]
    episodes = [{"context_ids": [row[:1]], "sampled_ids": [row[1:]], "logprobs": logprobs} for row in rows]
    return update(args, [{**episode, "advantage": 1.0} for episode in episodes])


def decode(args: argparse.Namespace, sequences: int, tokens: int) -> Json:
    """With no adapter, as if it had been merged."""
    model, ids = load(args).eval(), torch.randint(1000, (sequences, PROMPT), device=args.device)
    settings = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "eos_token_id": None}

    def generate() -> None:
        sampled = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **settings)
        assert sampled.shape == (sequences, PROMPT + tokens)

    with torch.inference_mode():
        seconds = median_seconds(args, generate)
    return {"seconds": seconds, "rollout_tokens": sequences * (PROMPT + tokens), "sampled_tokens": sequences * tokens}


def step(args: argparse.Namespace, context: int, sampled: int) -> Json:
    """Each rollout is one turn of `sampled` tokens after `context`, so TRL pays for no padding and no second turn."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    ends: list[float] = []
    lengths: set[int] = set()

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    def coin(completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths.update(map(len, completion_ids))
        return [float(index % 2) for index in range(len(completion_ids))]

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompts = [" the" * (context - 1) + f" {letter}" for letter in "abcdefgh"]
    assert {len(ids) for ids in tokenizer(prompts).input_ids} == {context}
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            output_dir=folder,
            use_cpu=args.device == "cpu",
            bf16=False,  # The model is in bf16 already, and autocast would only add work.
            gradient_checkpointing=False,
            beta=0.0,
            num_generations=GROUP_SIZE,
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=GROUPS * GROUP_SIZE // args.micro_batch,
            max_completion_length=sampled,
            generation_kwargs={"min_new_tokens": sampled},
            max_steps=1 + args.repeats,
            learning_rate=4e-5,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
        )
        GRPOTrainer(
            model=with_lora(load(args)),
            processing_class=tokenizer,
            reward_funcs=coin,
            args=settings,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            callbacks=[Clock()],
        ).train()
    assert lengths == {sampled}
    rollouts = GROUPS * GROUP_SIZE
    return {
        "seconds": statistics.median(end - start for start, end in pairwise(ends)),
        "rollout_tokens": rollouts * (context + sampled),
        "sampled_tokens": rollouts * sampled,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["train", "batch", "decode", "step"])
    parser.add_argument("size", help="a file for `batch`, CONTEXTxSAMPLED for `step`, and otherwise SEQUENCESxTOKENS")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=f"or random weights: {', '.join(SHAPES)}"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--experts", choices=["eager", "grouped_mm"], help="how transformers multiplies experts")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--micro-batch", type=int, default=8, help="sequences in one forward pass")
    args = parser.parse_args()
    torch.manual_seed(0)
    if args.work == "batch":
        result = update(args, [json.loads(line) for line in Path(args.size).read_text().splitlines()])
    else:
        result = {"train": train, "decode": decode, "step": step}[args.work](args, *map(int, args.size.split("x")))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
