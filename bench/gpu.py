"""Checks and times rollbook on a GPU, beside PyTorch with PEFT, within nine minutes and with no network.

The most needed results come first. Each is printed, and added to OUT/results.jsonl, as soon as it is known.
"""

import argparse
import json
import lzma
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
MAX_SECONDS = 530
SECONDS_IN = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1.0}

Json = dict[str, Any]


@dataclass(frozen=True)
class Size:
    shape: str
    train: str
    decode: str


@dataclass(frozen=True)
class Suite:
    small: Size
    large: Size
    verified_tokens: int
    peer_device: str


# PyTorch keeps every activation, so at the larger shape 16,384 tokens would not fit.
REAL = Suite(Size("qwen3-0.6b", "1x16384", "32x64"), Size("qwen3-8b", "1x4096", "32x64"), 16384, "cuda")
REHEARSAL = Suite(Size("tiny", "1x64", "3x4"), Size("tiny", "2x32", "2x4"), 300, "cpu")


@dataclass
class Session:
    rollbook: Path
    out: Path
    deadline: float
    failures: int = 0

    def ask(self, *command: object, env: dict[str, str] | None = None) -> Any:
        """Runs a command, and parses the last line that it prints. One that hangs leaves time for the others."""
        seconds = min(self.deadline - time.monotonic(), MAX_SECONDS / 3)
        words = [str(word) for word in command]
        done = subprocess.run(
            words, check=False, capture_output=True, text=True, timeout=seconds, env=os.environ | (env or {})
        )
        if done.returncode != 0:
            raise RuntimeError(f"exit {done.returncode}: {done.stdout[-600:]} {done.stderr[-1200:]}")
        return json.loads(done.stdout.splitlines()[-1])

    def bench(self, shape: str, *flags: object, env: dict[str, str] | None = None) -> Any:
        return self.ask(self.rollbook, "bench", "--device=cuda", "--format=json", "--shape", shape, *flags, env=env)

    def record(self, name: str, measure: Callable[[], object]) -> None:
        started = time.monotonic()
        result: Json = {"name": name}
        try:
            result["result"] = measure()
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            result["error"] = str(error)
            self.failures += 1
        result["took"] = round(time.monotonic() - started)
        with (self.out / "results.jsonl").open("a") as results:
            print(json.dumps(result), file=results)
        print(json.dumps(result), flush=True)

    def kernel_times(self, shape: str, work: str, size: str) -> Json:
        """CubeCL waits before and after each launch, so these are too long for short kernels."""
        log = self.out / f"kernels-{work}.log"
        log.unlink(missing_ok=True)
        profiling = {"CUBECL_DEBUG_LOG": str(log), "CUBECL_DEBUG_OPTION": "profile"}
        self.bench(shape, "--repeats=2", f"--{work}", size, env=profiling)
        launches = re.findall(r"^\| ([\d.]+)(ns|µs|ms|s) *\| (\w+)", log.read_text(), re.MULTILINE)
        names = [name for _, _, name in launches]
        # The last repeat is the longest run of launches that came twice.
        repeat = next(count for count in range(len(names) // 2, 0, -1) if names[-count:] == names[-2 * count : -count])
        seconds: dict[str, float] = {}
        for number, unit, name in launches[-repeat:]:
            seconds[name] = seconds.get(name, 0.0) + float(number) * SECONDS_IN[unit]
        counts = Counter(names[-repeat:])
        slowest_first = sorted(seconds, key=lambda name: -seconds[name])
        return {name: {"launches": counts[name], "seconds": round(seconds[name], 5)} for name in slowest_first}

    def compare(self, size: Size, peer_device: str) -> None:
        works = ["--train", size.train, "--decode", size.decode]
        self.record(f"rollbook, {size.shape}", lambda: rates(self.bench(size.shape, "--repeats=3", *works)))
        peer = [sys.executable, HERE / "peers.py", "--device", peer_device, "--model", size.shape, "--repeats=3"]
        self.record(f"PyTorch + PEFT, {size.shape}", lambda: rates([self.ask(*peer, "train", size.train)]))
        self.record(f"transformers, {size.shape}", lambda: rates([self.ask(*peer, "decode", size.decode)]))


def rates(timings: list[Json]) -> list[Json]:
    return [timing | {"tokens_a_second": round(timing["sampled_tokens"] / timing["seconds"])} for timing in timings]


def measure_all(session: Session, suite: Suite) -> None:
    small, tokens = suite.small, suite.verified_tokens
    session.record("parity with the CPU", lambda: session.bench(small.shape, "--verify"))
    session.compare(small, suite.peer_device)
    session.record("kernels in training", lambda: session.kernel_times(small.shape, "train", small.train))
    session.record(f"parity on {tokens} tokens", lambda: session.bench(small.shape, "--verify", "--tokens", tokens))
    session.record("kernels in decoding", lambda: session.kernel_times(small.shape, "decode", small.decode))
    step = ["--repeats=3", "--step", "--set=optimizer.micro_batch_tokens=16384"]
    if suite is REHEARSAL:
        step += ["--set=rollout.tasks_per_step=1", "--set=rollout.max_tokens_per_turn=4"]
    session.record("whole steps", lambda: session.bench(small.shape, *step))
    session.compare(suite.large, suite.peer_device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the results")
    parser.add_argument("--rollbook", type=Path, default=HERE / "rollbook.xz", help="the binary, or it under xz")
    parser.add_argument("--rehearse", action="store_true", help="at a tiny shape, with the peers on the CPU")
    args = parser.parse_args()
    deadline = time.monotonic() + MAX_SECONDS
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        # A command that is cut short leaves its random weights behind.
        os.environ.update(TMPDIR=scratch, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
        binary = args.rollbook
        if binary.suffix == ".xz":
            binary = Path(scratch, "rollbook")
            with lzma.open(args.rollbook) as packed, binary.open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
            binary.chmod(0o755)
        session = Session(binary, args.out, deadline)
        measure_all(session, REHEARSAL if args.rehearse else REAL)
    sys.exit(1 if session.failures else 0)


if __name__ == "__main__":
    main()
