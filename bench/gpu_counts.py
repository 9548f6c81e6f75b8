"""Prints the tables of docs/gpus.md: what each set of kernels asks of a GPU, its memory, and what `ptxas` reports.

Run it under `.ci/with-emulated-gpu`. Each count is a difference between two runs, so that loading and the first check cancel.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import torch
from peers import SHAPES
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

TOKENS = 16384


def write_model(folder: Path, shape: str, **sizes: int) -> Path:
    """Its weights are zero, and take no room on the disk."""
    config = AutoConfig.for_model("qwen3", **SHAPES[shape] | sizes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).named_parameters()
    tensors, end = {}, 0
    for name, parameter in parameters:
        start, end = end, end + 2 * parameter.numel()
        tensors[name] = {"dtype": "BF16", "shape": parameter.shape, "data_offsets": [start, end]}
    header = json.dumps(tensors).encode()
    with (folder / "model.safetensors").open("wb") as weights:
        weights.write(len(header).to_bytes(8, "little") + header)
        weights.truncate(8 + len(header) + end)
    words = Tokenizer(models.WordLevel({"end": 0}, unk_token="end"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", chat_template="end").save_pretrained(folder)
    return folder


def count(rollbook: str, model: Path | str, *flags: str, **switches: object) -> Counter[str]:
    """`model` is a folder, or the name of a shape. `bench` does the work twice."""
    with tempfile.NamedTemporaryFile("r") as log:
        env = {f"EMULATED_GPU_{name.upper()}": str(value) for name, value in (switches | {"log": log.name}).items()}
        subject = f"--model={model}" if isinstance(model, Path) else f"--shape={model}"
        command = [rollbook, "bench", "--device=cuda", "--repeats=1", subject, *flags]
        subprocess.run(command, env=os.environ | env, check=True, stdout=subprocess.DEVNULL)
        counts: Counter[str] = Counter()
        for _, kind, *details in map(str.split, log):
            counts[kind] += 1
            if kind == "allocate":
                counts["peak"] = max(counts["peak"], int(details[1]))
            if kind == "launch":
                counts.update(loaded=int(details[1]), stored=int(details[2]))
    return counts


def show_counts(rollbook: str, scratch: Path) -> None:
    # The head cancels out. This one is quick to emulate, and still large enough to count as a real model's.
    by_layers = [
        write_model(scratch / f"layers-{layers}", "qwen3-0.6b", num_hidden_layers=layers, vocab_size=2048)
        for layers in (1, 2)
    ]
    print("| Kernels | Work | Launches | Waits | Loaded, GB | Stored, GB |\n|---|---|--:|--:|--:|--:|")
    # The blocks of a portable launch are all alike. In tuned attention, later ones do more.
    for kernels, blocks in (("tuned", 8), ("portable", 1)):
        choice = f"--set=model.kernels={kernels}"
        one, two = (count(rollbook, model, choice, f"--train=1x{TOKENS}", blocks=blocks) for model in by_layers)
        layer = {kind: (two[kind] - one[kind]) / 2 for kind in two}
        moved = f"{layer['loaded'] / 1e9:.0f} | {layer['stored'] / 1e9:.1f}"
        print(
            f"| {kernels} | training, for each layer | {layer['launch']:.0f} | {layer['wait']:.1f} | {moved} |",
            flush=True,
        )
        tokens = []
        for model in by_layers:
            short, long = (count(rollbook, model, choice, f"--decode=32x{length}", blocks=0) for length in (16, 48))
            tokens.append({kind: (long[kind] - short[kind]) / 64 for kind in ("launch", "wait")})
        launches, waits = ([token[kind] for token in tokens] for kind in ("launch", "wait"))
        print(
            f"| {kernels} | a decoded token, for each layer | {launches[1] - launches[0]:.0f} | {waits[1] - waits[0]:z.1f} | | |"
        )
        beside = f"{2 * launches[0] - launches[1]:.0f} | {2 * waits[0] - waits[1]:.1f}"
        print(f"| {kernels} | a decoded token, beside the layers | {beside} | | |", flush=True)


def show_memory(rollbook: str, scratch: Path) -> None:
    def show(name: str, model: Path | str, card_gib: int, tokens: int, *flags: str) -> None:
        try:
            counts = count(rollbook, model, f"--train=1x{tokens}", *flags, blocks=0, memory=card_gib << 30)
            peak = f"{counts['peak'] / 1e9:.0f}"
        except subprocess.CalledProcessError as error:
            peak = "refused" if error.returncode == 2 else "failed"
        print(f"| {name} | {card_gib} | {tokens:,} | {peak} |", flush=True)

    print("| Shape | Card, GiB | Tokens | Peak, GB |\n|---|--:|--:|--:|")
    small, large = (write_model(scratch / shape, shape) for shape in ("qwen3-0.6b", "qwen3-8b"))
    for tokens in (TOKENS, 2 * TOKENS):
        show("qwen3-0.6b", small, 80, tokens)
    for tokens in (TOKENS, 3 * TOKENS // 2, 2 * TOKENS):
        show("qwen3-8b", large, 80, tokens)
    show("qwen3-8b in 4 bits", large, 24, TOKENS // 4, "--set=model.quantize=4")
    show("gpt-oss-20b, rank 32", "gpt-oss-20b", 80, TOKENS, "--set=model.lora_rank=32")


def show_registers(rollbook: str, scratch: Path) -> None:
    print("| Shape | Target | Kernel | Variants | Registers | Spilled bytes |\n|---|---|---|--:|--:|--:|")
    for shape in ("qwen3-0.6b", "qwen3-8b"):
        model = write_model(scratch / shape, shape, num_hidden_layers=1)
        for capability, target in ((80, "sm_80"), (90, "sm_90a")):
            folder = scratch / f"{shape}-{target}"
            folder.mkdir()
            for work in (f"--train=1x{TOKENS}", "--decode=32x64"):
                count(rollbook, model, work, blocks=0, capability=capability, ptx=folder)
            found: dict[str, list[tuple[int, int]]] = {}
            for ptx in sorted(folder.iterdir()):
                command = ["ptxas", "-v", f"-arch={target}", str(ptx), "-o", os.devnull]
                report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
                [(spilled, registers)] = re.findall(
                    r"(\d+) bytes spill stores.*?Used (\d+) registers", report, re.DOTALL
                )
                found.setdefault(re.split(r"_[a-z]_|-", ptx.name)[0], []).append((int(registers), int(spilled)))
            for kernel, variants in found.items():
                registers, spilled = map(max, zip(*variants, strict=True))
                print(f"| {shape} | {target} | {kernel} | {len(variants)} | {registers} | {spilled} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = {"counts": show_counts, "memory": show_memory, "registers": show_registers}
    parser.add_argument("table", choices=tables)
    parser.add_argument("--rollbook", default="rollbook", help="a binary that was built with --features cuda")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        tables[args.table](args.rollbook, Path(scratch))


if __name__ == "__main__":
    main()
