"""Measures a generated store beside DuckDB and a Python loop, and prints the figures of docs/performance.md."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import duckdb

PEERS = Path(__file__).parent / "store_peers.py"
PIPELINE = "name = 'generated'\nmodel.name = 'none/none'\ntasks.path = 'none.csv'\ntrain.steps = 9999"
CAP = ["bash", "-c", 'ulimit -d 2000000; exec "$@"', "capped"]
AGREEMENT = """
select count(*), count(*) filter (abs(a.advantage - b.advantage) > 1e-6 or (a.advantage is null) <> (b.advantage is null))
from (select * from read_parquet($ours) where reward_name = 'dense') as a join query_table($theirs) as b using (rollout_id)
"""


def measure(*command: object) -> tuple[float, float]:
    """Seconds, and the peak of memory in GB."""
    os.sync()
    started = time.perf_counter()
    process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="takes 1 GB, or with --python 7; what is generated there is used again"
    )
    parser.add_argument("--rollbook", default="rollbook", help="the binary")
    parser.add_argument("--steps", type=int, default=977, help="of 1,024 rollouts each")
    parser.add_argument("--python", action="store_true", help="time a loop over the same rollouts as JSONL too")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    folder, sizes = args.folder, {"large": args.steps, "tenth": round(args.steps / 10), "empty": 1}
    lines, work, pipeline = folder / "rollouts.jsonl", folder / "work", folder / "generated.toml"
    folder.mkdir(exist_ok=True)
    pipeline.write_text(PIPELINE)
    for name, steps in sizes.items():
        if not (folder / name).exists():
            more = ["--jsonl", lines] if name == "large" and args.python else []
            measure(args.rollbook, "bench", "--generate", f"{steps}x128", "--store", folder / name, *more)

    def on_copy(name: str, *words: object) -> tuple[float, float]:
        shutil.rmtree(work, ignore_errors=True)
        # Only the summary of the log is ever replaced, and that by a new file, so links will do.
        shutil.copytree(folder / name, work, copy_function=os.link)
        return measure(*CAP, args.rollbook, *words, "--store", work)

    rounds = [
        {
            "score, first step": on_copy("empty", "score", pipeline),
            "score, last step": on_copy("large", "score", pipeline),
            "DuckDB": measure(sys.executable, PEERS, "duckdb", folder / "large", folder),
            "rescore, a tenth": on_copy("tenth", "rescore", "--reward", "dense"),
            "rescore": on_copy("large", "rescore", "--reward", "dense"),
        }
        for _ in range(args.repeats)
    ]
    for name in rounds[0]:
        seconds, peak = statistics.median(own[name][0] for own in rounds), max(own[name][1] for own in rounds)
        print(f"{name}: {seconds:.3f} s, {peak:.2f} GB", flush=True)
    if args.python:
        print("Python, once: {:.1f} s, {:.2f} GB".format(*measure(sys.executable, PEERS, "python", lines, folder)))
        print(f"The JSONL has {lines.stat().st_size / 1e9:.3f} GB")
    for theirs in ["advantages.parquet"] + ["scores.jsonl"] * args.python:
        paths = {"ours": f"{work}/tables/advantages/**/*.parquet", "theirs": str(folder / theirs)}
        [(compared, different)] = duckdb.execute(AGREEMENT, paths).fetchall()
        print(f"{different} of {compared} advantages differ from {theirs}")
    stored = sum(path.stat().st_size for path in (folder / "large").rglob("*") if path.is_file())
    print(f"The store has {stored / 1e9:.3f} GB")


if __name__ == "__main__":
    main()
