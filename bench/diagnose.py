"""Times `report` and `diagnose` on a million generated rollouts that have an evaluation, and gives their peaks of memory."""

import argparse
import os
import shutil
import statistics
from pathlib import Path

from store import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="takes about 1 GB; what store.py has generated there is used again")
    parser.add_argument("--rollbook", default="rollbook", help="the binary")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    large, work = args.folder / "large", args.folder / "work"
    if not large.exists():
        measure(args.rollbook, "bench", "--generate", "977x128", "--store", large)
    shutil.rmtree(work, ignore_errors=True)
    shutil.copytree(large, work, copy_function=os.link)
    measure(args.rollbook, "rescore", "--evaluation", "exact_match", "--store", work)
    # The run has no stored diagnosis, so the report makes one too.
    for command, *flags in [("diagnose", "--run", "generated"), ("report", "-o", work / "report.html")]:
        tries = [measure(args.rollbook, command, *flags, "--store", work) for _ in range(args.repeats)]
        seconds = statistics.median(seconds for seconds, _ in tries)
        print(f"{command}: {seconds:.1f} s, {max(peak for _, peak in tries):.2f} GB", flush=True)
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
