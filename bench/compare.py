"""Times rollbook and then its peer on each work, one process at a time, and prints the tables of docs/performance.md.

`cpu` has the works that share little or nothing, and `desk` those of the refund desk. Both download their models.
gpu.py is for a GPU.
"""

import argparse
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
PIPELINES = HERE.parent / "pipelines"
BATCH = HERE / "refund-desk-batch.jsonl"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MID_RUN_STEP = 15
ROLLOUTS = 64
PROMPT = 8  # As in `rollbook bench --decode`.
# A peer in bf16 attends in bf16.
BF16_ATTENTION = ["--set", "model.bf16_attention=true"]
# TRL trains on dead groups too.
EVERY_GROUP = "select rollout_id, null::text as excluded_reason from rollouts"
QUESTIONS = """
select system, prompt, json_get_str(input, 'db_id') as db_id, json_get_str(expected, 'gold_query') as gold_query
from tasks where task_id in (select task_id from rollouts) order by task_id
"""
SAMPLED = "select count(*) as turns, sum(cardinality(sampled_ids)) as sampled_tokens from turns"

Json = dict[str, Any]


def printed(*command: object) -> str:
    return subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True).stdout


def ask(*command: object) -> Any:
    """Runs a command, and parses the last line that it prints."""
    return json.loads(printed(*command).splitlines()[-1])


def operations(work: str, sequences: int, tokens: int) -> float:
    """The multiplications and additions that SmolLM2 needs for a work, leaving out the adapter and the norms."""
    hidden, keys, wide, layers, vocabulary = 576, 192, 1536, 30, 49152
    per_token = 2 * layers * hidden * (2 * hidden + 2 * keys + 3 * wide)
    head = 2 * hidden * vocabulary
    length = tokens + PROMPT - 1 if work == "decode" else tokens - 1
    attention = 4 * layers * hidden * length * (length + 1) / 2
    if work == "decode":
        return sequences * (length * per_token + tokens * head + attention)
    # The frozen weights are met once more on the way back, and attention's two products become four.
    return sequences * (2 * length * (per_token + head) + 3 * attention)


def show(work: str, peer: str, ours: Json, theirs: Json, middle: str) -> None:
    times = f"{ours['seconds']:.2f} | {theirs['seconds']:.2f} | {theirs['seconds'] / ours['seconds']:.1f}×"
    print(f"| {work} | {middle} | {peer} | {times} |", flush=True)
    print(json.dumps({"rollbook": ours, "peer": theirs}), file=sys.stderr)


class Bench:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args = args
        self.folder = folder
        self.every_group = folder / "every_group.sql"
        self.every_group.write_text(EVERY_GROUP)

    def ours(self, *flags: object) -> Json:
        bench = [self.args.rollbook, "bench", PIPELINES / "refund-desk.toml", "--device", "cpu", "--format", "json"]
        timing: Json = ask(*bench, "--repeats", self.args.repeats, *flags)[0]
        return timing

    def pytorch(self, work: str, size: object) -> Json:
        flags = ["--repeats", self.args.repeats, "--dtype", self.args.dtype]
        timing: Json = ask(sys.executable, HERE / "peers.py", *flags, work, size)
        return timing

    def gguf(self, weights: str) -> Path:
        from huggingface_hub import snapshot_download

        model = self.folder / f"{weights}.gguf"
        if not model.exists():
            job = self.folder / "convert.json"
            folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
            job.write_text(json.dumps({"folder": folder, "output": str(model), "weights": weights}))
            printed(sys.executable, HERE.parent / "tests" / "peers" / "to_gguf.py", job)
        return model

    def llama_cpp(self, sequences: int, tokens: int) -> Json:
        """It draws no token and has no adapter. It gets the fastest of its 16-bit weights and kinds of attention."""
        batches = ",".join([str(sequences)] * (1 + self.args.repeats))
        sizes = ["-c", sequences * 256, "-npp", PROMPT, "-ntg", tokens - 1, "-npl", batches]
        medians = {}
        for weights, flash in itertools.product(["f16", "bf16"], ["on", "off"]):
            flags = ["-m", self.gguf(weights), "-fa", flash, "--output-format", "jsonl"]
            lines = printed(self.args.llama_cpp, *flags, *sizes).splitlines()
            seconds = [json.loads(line)["t"] for line in lines if line.startswith("{")]
            medians[f"{weights}, flash attention {flash}"] = statistics.median(seconds[1:])
        return {"seconds": min(medians.values()), "medians": medians}

    def kernels(self) -> None:
        works = [("train", 4, 256), ("train", 1, 2048), ("decode", 32, 64), ("decode", 8, 64)]
        for work, sequences, tokens in works:
            size = f"{sequences}x{tokens}"
            ours = self.ours(f"--{work}", size, *BF16_ATTENTION)
            share = f"{operations(work, sequences, tokens) / ours['seconds'] / ours['arithmetic_limit']:.0%}"
            if sequences != 8:
                peer = "transformers" if work == "decode" else "PyTorch + PEFT"
                show(ours["work"], peer, ours, self.pytorch(work, size), share)
            if work == "decode" and self.args.llama_cpp:
                show(ours["work"], "llama.cpp", ours, self.llama_cpp(sequences, tokens), share)

    def spider(self) -> None:
        """Each side takes the run's first step. rollbook's time has its four processes, and so two loadings of the model."""
        shutil.copytree(PIPELINES, self.folder / "pipelines")
        (self.folder / "data").mkdir()
        (self.folder / "data" / "spider").symlink_to(self.args.spider.resolve())
        store = self.folder / "store"
        flags = [self.folder / "pipelines" / "spider.toml", "--store", store, "--set", "model.device=cpu"]
        flags += ["--set", f"train.filter={self.every_group}", "--set", "rollout.live_groups=1", *BF16_ATTENTION]
        seconds = []
        for _ in range(self.args.step_repeats):
            shutil.rmtree(store, ignore_errors=True)
            printed(self.args.rollbook, "prepare", *flags)
            started = time.perf_counter()
            for stage in ["rollout", "score", "advantage", "train"]:
                printed(self.args.rollbook, stage, *flags)
            seconds.append(time.perf_counter() - started)
        sql = [self.args.rollbook, "sql", "--store", store, "--format", "json"]
        questions = self.folder / "questions.json"
        questions.write_text(printed(*sql, QUESTIONS))
        ours = {"seconds": statistics.median(seconds), **ask(*sql, SAMPLED)[0]}
        print(f"rollbook took {ours['seconds']:.0f} s. Each of TRL's tries can take half an hour.", file=sys.stderr)
        trl = [sys.executable, HERE / "trl_spider.py", self.args.spider, questions, self.args.dtype]
        tries = sorted((ask(*trl) for _ in range(self.args.step_repeats)), key=lambda one: one["seconds"])
        show("step on Spider", "TRL", ours, tries[len(tries) // 2], "")

    def cpu(self) -> None:
        print("| Work | Of the limit | Beside | rollbook, s | Peer, s | Ratio |\n|---|--:|---|--:|--:|--:|")
        self.kernels()
        if self.args.spider:
            self.spider()
        if not (self.args.spider and self.args.llama_cpp):
            print("\nThe rows of TRL and llama.cpp need --spider and --llama-cpp.")

    def desk(self) -> None:
        def tokens(timing: Json) -> str:
            return f"{timing['rollout_tokens']:,} ({timing['computed_tokens']:,})"

        print("| Work | Tokens (computed) | Beside | rollbook, s | Peer, s | Ratio |\n|---|--:|---|--:|--:|--:|")
        ours = self.ours("--batch", BATCH)
        show(ours["work"], "PyTorch + PEFT", ours, self.pytorch("batch", BATCH), tokens(ours))
        adapter = self.folder / "adapter"
        policy = f"refund-desk@{MID_RUN_STEP}"
        printed(self.args.rollbook, "export", "--store", self.args.store, "--policy", policy, "-o", adapter)
        ours = self.ours("--from", adapter, "--set", f"train.filter={self.every_group}", "--step")
        context = (ours["rollout_tokens"] - ours["sampled_tokens"]) // ROLLOUTS
        theirs = self.pytorch("step", f"{context}x{ours['sampled_tokens'] // ROLLOUTS}")
        show("step", "TRL", ours, theirs, tokens(ours))
        print(f"\nParquet, SQL, checkpoints and commits take {ours['store_share']:.1%} of that step.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["cpu", "desk"], nargs="?", default="cpu")
    parser.add_argument("--rollbook", default="rollbook", help="the binary")
    parser.add_argument("--store", default="rollbook-store", help=f"holds the refund desk up to step {MID_RUN_STEP}")
    parser.add_argument("--spider", type=Path, help="the folder of Spider's dev.json and databases")
    parser.add_argument("--llama-cpp", help="a llama-batched-bench that was compiled for this CPU")
    parser.add_argument("--dtype", default="bfloat16", help="PyTorch's; with no bf16 instructions, float32 is faster")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--step-repeats", type=int, default=3, help="of the step on Spider, which takes TRL long")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        {"cpu": bench.cpu, "desk": bench.desk}[args.table]()


if __name__ == "__main__":
    main()
