"""Times what the viewer's page asks of `rollbook ui`, on a generated run, and prints the figures of docs/viewer.md."""

import argparse
import json
import statistics
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Any

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path, help="takes about 1 GB; what is generated there is used again")
    parser.add_argument("--rollbook", default="rollbook", help="the binary")
    parser.add_argument("--steps", type=int, default=977, help="of 1,024 rollouts each")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if not args.store.exists():
        subprocess.run([args.rollbook, "bench", "--generate", f"{args.steps}x128", "--store", args.store], check=True)

    started = time.perf_counter()
    command = [args.rollbook, "ui", "--port", "0", "--store", args.store]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            root, token = server.stdout.readline().split()[-1].split("#token=")
            print(f"start: {time.perf_counter() - started:.1f} s")
            measure(root, token, args.repeats)
            memory = subprocess.run(["ps", "-o", "rss=", "-p", str(server.pid)], capture_output=True, check=True)
            print(f"memory: {int(memory.stdout) / 1e6:.1f} GB")
        finally:
            server.kill()


def measure(root: str, token: str, repeats: int) -> None:
    def ask(question: dict[str, Any]) -> Any:
        request = urllib.request.Request(
            f"{root}api", json.dumps(question).encode(), {"authorization": f"Bearer {token}"}
        )
        return json.load(DIRECT.open(request))

    def listing(**parts: Any) -> dict[str, Any]:
        return {"ask": "rollouts", "listing": parts}

    run = ask({"ask": "overview"})[0]
    print(f"{run['totals']['rollouts']} rollouts")
    row = ask(listing(sort="reward"))["rows"][0]
    questions = {
        "the overview": {"ask": "overview"},
        "a run with its curves": {"ask": "run", "name": run["name"]},
        "a page of rollouts": listing(),
        "page 20 of those that ended, by reward": listing(stop="completed", sort="reward", page=19),
        "a search that finds nothing": listing(search="no such words"),
        "a search for a task": listing(search=row["task_id"]),
        "a search that finds nearly all": listing(search="e"),
        "an episode": {"ask": "episode", "id": row["rollout_id"]},
    }
    for name, question in questions.items():
        seconds = []
        for _ in range(repeats):
            started = time.perf_counter()
            answer = ask(question)
            seconds.append(time.perf_counter() - started)
        found = f", {answer['total']} found" if "total" in answer else ""
        print(f"{name}: {statistics.median(seconds):.2f} s, at most {max(seconds):.2f}{found}", flush=True)


if __name__ == "__main__":
    main()
