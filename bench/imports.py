"""Times importing and rescoring a million short conversations, and a tenth of them."""

import argparse
import json
import random
import shutil
import statistics
import tempfile
from pathlib import Path

from store import measure

GROUP_SIZE = 8
REWARD = "select rollout_id, count(*) as reward from messages group by rollout_id"


def write_log(path: Path, count: int) -> None:
    """The order is random, so that each group is spread over the whole file."""
    rng = random.Random(0)
    with path.open("w") as log:
        for number in rng.sample(range(count), count):
            task = number // GROUP_SIZE
            question = {"role": "user", "content": f"What is {task} plus seven?"}
            answer = {"role": "assistant", "content": f"It is {rng.randrange(1000)}, at try {number}."}
            print(json.dumps({"task_id": f"t{task}", "messages": [question, answer], "reward": number % 2}), file=log)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollbook", default="rollbook", help="the binary")
    parser.add_argument("--conversations", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    totals = []
    with tempfile.TemporaryDirectory() as folder:
        log, store, reward = (Path(folder, name) for name in ["log.jsonl", "store", "count.sql"])
        reward.write_text(REWARD)
        for count in [args.conversations // 10, args.conversations]:
            write_log(log, count)
            tries = []
            for _ in range(args.repeats):
                shutil.rmtree(store, ignore_errors=True)
                imported = measure(args.rollbook, "import", log, "--run", "logs", "--store", store)
                tries.append((imported, measure(args.rollbook, "rescore", "--reward", reward, "--store", store)))
            for name, own in zip(["import", "rescore"], zip(*tries, strict=True), strict=True):
                seconds = statistics.median(seconds for seconds, _ in own)
                print(f"{name} {count:,}: {seconds:.2f} s, {max(peak for _, peak in own):.2f} GB", flush=True)
            totals.append(statistics.median(imported[0] + rescored[0] for imported, rescored in tries))
    print(f"Ten times as many take {totals[1] / totals[0]:.1f} times as long.")


if __name__ == "__main__":
    main()
