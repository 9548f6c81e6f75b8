"""Times early and late steps of one long run, with `diagnose` on. The model is the tests' tiny one, so that all else shows."""

import argparse
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent / "tests"
# Steps are timed in runs of this many, each of which has two diagnoses and one validation.
SPAN = 10
PIPELINE = """
model = { name = "model", lora_rank = 4, device = "cpu" }
tasks.path = "tasks.csv"
score.reward = "lottery.sql"
rollout = { tasks_per_step = 2, group_size = 4, max_turns = 3, max_tokens_per_turn = 6 }
"""


def write_project(folder: Path) -> None:
    model = folder / "model"
    shutil.copytree(TESTS / "vectors" / "tiny" / "llama", model)
    shutil.copy(TESTS / "tiny" / "tokenizer.json", model)
    shutil.copy(TESTS / "tiny" / "hermes.jinja", model / "chat_template.jinja")
    (model / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    tasks = [f"t{task},{task} red,stop,{split}" for task, split in enumerate(["val", "test"] * 2 + ["train"] * 8)]
    (folder / "tasks.csv").write_text("\n".join(["id,prompt,expected,split", *tasks]))
    (folder / "lottery.sql").write_text("select rollout_id, seeded_random(rollout_id) as reward from rollouts")
    (folder / "p.toml").write_text(PIPELINE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollbook", default="rollbook", help="the binary")
    parser.add_argument("--step", type=int, default=1000, help="the late one")
    args = parser.parse_args()
    ends = {}
    with tempfile.TemporaryDirectory() as folder:
        write_project(Path(folder))
        command = [args.rollbook, "run", f"{folder}/p.toml", "--store", f"{folder}/store"]
        steps = ["--steps", str(args.step + 2 * SPAN)]
        with subprocess.Popen(command + steps, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
            for line in run.stderr or []:
                if step := re.match(r"step (\d+):", line):
                    ends[int(step[1])] = time.perf_counter()

    def around(middle: int) -> float:
        """The first diagnosis plans its queries, and is left out."""
        firsts = [middle - 4, middle + 1, middle + 6]
        return statistics.median((ends[first + SPAN] - ends[first]) / SPAN for first in firsts)

    early, late = around(10), around(args.step)
    half = args.step // 2
    mean = (ends[args.step] - ends[half]) / (args.step - half)
    print(f"A step takes {early:.3f} s at step 10, and {late:.3f} s at step {args.step}: {late / early:.2f} times.")
    print(f"From step {half} on, with the diagnoses of the whole run, it takes {mean:.3f} s: {mean / early:.2f} times.")


if __name__ == "__main__":
    main()
