"""Counts the rollouts, calls and scores of public logs by itself, and compares each file with what rollbook imports.

Usage: count_logs.py ROLLBOOK FILE...   The files are NeMo Gym's rollouts, Inspect's logs or Langfuse's traces.
"""

import json
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
COUNTS = """
select count(*) as rollouts, sum(call_count) as calls, count(reward) as scored, round(coalesce(sum(reward), 0), 4) as total
from rollouts join rewards using (rollout_id)
"""


def gym(path):
    for record in map(json.loads, path.read_text().splitlines()):
        asked, output = record["responses_create_params"]["input"], record["response"]["output"]
        items = (asked if isinstance(asked, list) else []) + (
            output[-1] if output and isinstance(output[0], list) else output
        )
        yield sum(item.get("type") == "function_call" for item in items), record.get("reward")


def inspect(samples):
    for sample in samples:
        calls = sum(len(message.get("tool_calls") or []) for message in sample["messages"])
        grade = next((score["value"] for score in (sample.get("scores") or {}).values()), None)
        yield calls, None if sample.get("error") else GRADES.get(grade, grade)


def langfuse(log):
    """Each tool that ran is a call. Where no observation shows one, the distinct ids of calls in the generations do."""
    ran = sum(observation["type"] == "TOOL" for observation in log["observations"])
    generations = json.dumps(
        [[own.get("input"), own.get("output")] for own in log["observations"] if own["type"] == "GENERATION"]
    )
    scores = {score["name"]: score["value"] for score in log["trace"].get("scores") or []}
    yield (
        ran or len(set(re.findall(r"call_[A-Za-z0-9]{20,}", generations))),
        next(iter(scores.values())) if len(scores) == 1 else None,
    )


def rollouts(path):
    if path.suffix == ".jsonl":
        return gym(path)
    if path.suffix == ".eval":
        archive = zipfile.ZipFile(path)
        return inspect(
            json.loads(archive.read(name)) for name in set(archive.namelist()) if name.startswith("samples/")
        )
    log = json.loads(path.read_text())
    return langfuse(log) if "observations" in log else inspect(log["samples"])


def imported(rollbook, path):
    with tempfile.TemporaryDirectory() as store:
        if subprocess.run(
            [rollbook, "import", path, "--run", "r", "--store", store], capture_output=True, check=False
        ).returncode:
            return "refused"
        rows = subprocess.check_output([rollbook, "sql", COUNTS, "--format", "json", "--store", store])
        return list(json.loads(rows)[0].values())


agreeing = []
for path in map(Path, sys.argv[2:]):
    try:
        counted = list(rollouts(path))
    except (KeyError, TypeError, ValueError):
        counted = []
    if not counted:
        continue
    scores = [score for _, score in counted if score is not None]
    expected = [len(counted), sum(calls for calls, _ in counted), len(scores), round(sum(scores), 4)]
    found = imported(sys.argv[1], path)
    if found == expected:
        agreeing.append(len(counted))
    else:
        print(f"{path}: counted {expected}, imported {found}")
print(f"{len(agreeing)} files agree, with {sum(agreeing)} rollouts")
