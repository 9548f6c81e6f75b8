"""Times `diagnose` on a million generated rollouts, with and without an evaluation."""

import argparse
import shutil
import statistics
from pathlib import Path

from store import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the store, which takes about 1 GB")
    parser.add_argument("--rollbook", default="rollbook", help="the binary")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    store = ["--store", args.folder / "store"]

    def report(name: str) -> None:
        tries = [measure(args.rollbook, "diagnose", "--run", "generated", *store) for _ in range(args.repeats)]
        seconds = statistics.median(seconds for seconds, _ in tries)
        print(f"{name}: {seconds:.1f} s, {max(peak for _, peak in tries):.2f} GB", flush=True)

    args.folder.mkdir()
    # The last step is only sampled, and so is not diagnosed.
    measure(args.rollbook, "bench", "--generate", "978x128", *store)
    report("with no evaluation")
    measure(args.rollbook, "rescore", "--evaluation", "exact_match", *store)
    report("with an evaluation")
    shutil.rmtree(args.folder)


if __name__ == "__main__":
    main()
