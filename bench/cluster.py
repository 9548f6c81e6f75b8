"""Times rescoring a generated run on one machine alone, and on a cluster of one executor and of two on that machine."""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from store import measure

SCHEDULER = "http://127.0.0.1:50050"
STARTING_SECONDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollbook", default="rollbook", help="a binary that was built with --features cluster")
    parser.add_argument("--steps", type=int, default=98, help="of 1,024 rollouts each")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        made, store = Path(folder, "made"), Path(folder, "store")
        measure(args.rollbook, "bench", "--generate", f"{args.steps}x128", "--store", made)

        def start(*words: str) -> None:
            server = subprocess.Popen([args.rollbook, "cluster", *words, "--store", store], stderr=subprocess.DEVNULL)
            servers.callback(server.wait)
            servers.callback(server.terminate)
            time.sleep(STARTING_SECONDS)

        def report(name: str, *flags: str) -> None:
            tries = []
            for _ in range(args.repeats):
                shutil.rmtree(store, ignore_errors=True)
                shutil.copytree(made, store, copy_function=os.link)
                tries.append(measure(args.rollbook, "rescore", "--reward", "dense", "--store", store, *flags)[0])
            print(f"{name}: {statistics.median(tries):.1f} s", flush=True)

        report("no cluster")
        start("scheduler")
        for name, port in [("one executor", 50051), ("two executors", 50053)]:
            start("executor", "--listen", f"127.0.0.1:{port}")
            report(name, "--cluster", SCHEDULER)


if __name__ == "__main__":
    main()
