"""The dense reward and GRPO's advantages, as a user would write them without rollbook.

`duckdb STORE FOLDER` reads the store's Parquet, and `python FILE FOLDER` the same rollouts as JSONL.
"""

import json
import re
import sys
from collections import defaultdict
from math import sqrt
from pathlib import Path
from typing import Any

FAILURES = ("sampler_error", "environment_error", "agent_error", "replay_miss", "time_limit")
ANSWER = re.compile(r"<final_output>(.*?)</final_output>", re.DOTALL)

# It knows the three fields, which is quicker than finding each task's own.
SCORES = r"""
create table scores as
with answers as (
    select rollouts.run_id, rollout_id, group_id, stop_reason, wanted,
        regexp_extract_all(final_text, '(?s)<final_output>(.*?)</final_output>', 1) as tagged
    from read_parquet($store || '/tables/rollouts/**/*.parquet') as rollouts
    join (
        select run_id, task_id, json_extract(expected, ['order_id', 'action', 'amount']) as wanted
        from read_parquet($store || '/tables/tasks/**/*.parquet')
    ) using (run_id, task_id)
), parsed as (
    select *, coalesce(len(tagged) = 1, false) as is_tagged,
        case when len(tagged) = 1 then try(json_extract(tagged[1], ['order_id', 'action', 'amount'])) end as given
    from answers
), shares as (
    select *, coalesce(((given[1] = wanted[1])::int + (given[2] = wanted[2])::int + (given[3] = wanted[3])::int) / 3, 0) as share
    from parsed
)
select run_id, rollout_id, group_id, share = 1 as is_exact, is_tagged,
    case when not list_contains($failures, stop_reason) then share end as reward
from shares
"""
REWARDS = "select run_id, rollout_id, reward, is_exact, is_tagged from scores"
ADVANTAGES = """
select run_id, rollout_id, (reward - mean) / (coalesce(spread, 0) + 1e-6) as advantage
from scores join (select group_id, avg(reward) as mean, stddev_samp(reward) as spread from scores group by group_id) using (group_id)
"""


def with_duckdb(store: str, folder: Path) -> None:
    import duckdb

    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    database.execute(SCORES, {"store": store, "failures": list(FAILURES)})
    for name, query in [("rewards", REWARDS), ("advantages", ADVANTAGES)]:
        database.sql(query).write_parquet(str(folder / f"{name}.parquet"), compression="zstd")


def dense(rollout: dict[str, Any]) -> float | None:
    if rollout["stop_reason"] in FAILURES:
        return None
    answers = ANSWER.findall(rollout["messages"][-1]["content"]) if rollout["stop_reason"] == "completed" else []
    try:
        given = json.loads(answers[0]) if len(answers) == 1 else {}
    except ValueError:
        given = {}
    expected: dict[str, Any] = rollout["expected"]
    right: int = sum(given.get(field) == value for field, value in expected.items())
    return right / len(expected)


def with_python(path: str, folder: Path) -> None:
    groups: dict[str, dict[str, float | None]] = defaultdict(dict)
    with open(path, "rb") as lines:
        for rollout in map(json.loads, lines):
            groups[rollout["group_id"]][rollout["rollout_id"]] = dense(rollout)
    with open(folder / "scores.jsonl", "w") as out:
        for group in groups.values():
            rewards = [reward for reward in group.values() if reward is not None]
            mean = sum(rewards) / max(len(rewards), 1)
            spread = sqrt(sum((reward - mean) ** 2 for reward in rewards) / max(len(rewards) - 1, 1))
            for name, reward in group.items():
                advantage = None if reward is None else (reward - mean) / (spread + 1e-6)
                print(json.dumps({"rollout_id": name, "reward": reward, "advantage": advantage}), file=out)


if __name__ == "__main__":
    {"duckdb": with_duckdb, "python": with_python}[sys.argv[1]](sys.argv[2], Path(sys.argv[3]))
