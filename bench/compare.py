"""Times rollbook and then its peer on each work, one process at a time, and prints the table of docs/performance.md.

It runs on the CPU, and downloads SmolLM2. gpu.py is for a GPU.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
PIPELINE = HERE.parent / "pipelines" / "refund-desk.toml"
BATCH = HERE / "refund-desk-batch.jsonl"
MID_RUN_STEP = 15
ROLLOUTS = 64

Json = dict[str, Any]


def ask(*command: object) -> Any:
    """Runs a command, and parses the last line that it prints."""
    printed = subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(printed.splitlines()[-1])


def show(work: str, peer: str, ours: Json, theirs: Json) -> None:
    tokens = f"{ours['rollout_tokens']:,} ({ours['computed_tokens']:,})"
    times = f"{ours['seconds']:.2f} | {theirs['seconds']:.2f} | {theirs['seconds'] / ours['seconds']:.1f}×"
    print(f"| {work} | {tokens} | {peer} | {times} |", flush=True)
    print(json.dumps({"rollbook": ours, "peer": theirs}), file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollbook", default="rollbook", help="the binary")
    parser.add_argument("--store", default="rollbook-store", help=f"holds the refund desk up to step {MID_RUN_STEP}")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    bench = [args.rollbook, "bench", PIPELINE, "--device", "cpu", "--format", "json"]
    peer = [sys.executable, HERE / "peers.py", "--repeats", args.repeats]
    print(json.dumps(ask(*bench, "--verify")), file=sys.stderr)
    print("| Work | Tokens (computed) | Beside | rollbook, s | Peer, s | Ratio |\n|---|--:|---|--:|--:|--:|")

    works: list[tuple[str, object]] = [("batch", BATCH), ("train", "4x256"), ("train", "1x2048"), ("decode", "32x64")]
    for work, size in works:
        [ours] = ask(*bench, "--repeats", args.repeats, f"--{work}", size)
        show(ours["work"], "transformers" if work == "decode" else "PyTorch + PEFT", ours, ask(*peer, work, size))

    with tempfile.TemporaryDirectory() as folder:
        adapter, every_group = Path(folder, "adapter"), Path(folder, "every_group.sql")
        policy = f"refund-desk@{MID_RUN_STEP}"
        subprocess.run([args.rollbook, "export", "--store", args.store, "--policy", policy, "-o", adapter], check=True)
        # TRL trains on dead groups too.
        every_group.write_text("select rollout_id, null::text as excluded_reason from rollouts")
        flags = ["--repeats", args.repeats, "--from", adapter, "--set", f"train.filter={every_group}"]
        [ours] = ask(*bench, *flags, "--step")
    context, sampled = ours["rollout_tokens"] - ours["sampled_tokens"], ours["sampled_tokens"]
    show("step", "TRL", ours, ask(*peer, "step", f"{context // ROLLOUTS}x{sampled // ROLLOUTS}"))
    print(f"\nParquet, SQL, checkpoints and commits take {ours['store_share']:.1%} of that step.")


if __name__ == "__main__":
    main()
