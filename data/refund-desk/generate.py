"""Writes the refund desk's orders, tasks and demonstrations beside this file.

The demonstrations are those of a deliberately sloppy agent, so that RL has something to teach. It
always keeps to the format, but it gives up on half of the busy errors, and picks its action at random
in half of the cases where it knows the order's status.
"""

import csv
import json
import random
from pathlib import Path
from typing import Any

ACTIONS = {"damaged": "refund", "lost": "reship", "late": "credit", "delivered": "deny"}
REQUESTS = ["Please check order {}.", "I need help with order {}.", "What about order {}?"]
TASKS = 1200
DEMONSTRATIONS = 640
BUSY_RATE = 0.4  # As in pipelines/refund-desk.toml.
SLOPPINESS = 0.5

Json = dict[str, Any]


def lookup(order_id: str, result: Json) -> list[Json]:
    """One call of the tool, and its result as the environment writes it."""
    call = {"function": {"name": "lookup", "arguments": {"order_id": order_id}}}
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": json.dumps(result, separators=(",", ":"))},
    ]


def demonstration(rng: random.Random, order_id: str, status: str) -> Json:
    messages: list[Json] = [{"role": "user", "content": rng.choice(REQUESTS).format(order_id)}]
    gave_up = False
    if rng.random() < BUSY_RATE:
        messages += lookup(order_id, {"error": "busy, call again"})
        gave_up = rng.random() < SLOPPINESS
    if not gave_up:
        messages += lookup(order_id, {"status": status})
    guesses = gave_up or rng.random() < SLOPPINESS
    action = rng.choice(list(ACTIONS.values())) if guesses else ACTIONS[status]
    answer = json.dumps({"order_id": order_id, "action": action})
    messages.append({"role": "assistant", "content": f"<final_output>{answer}</final_output>"})
    return {"messages": messages}


def task(rng: random.Random, order_id: str, status: str) -> Json:
    return {
        "task_id": f"order-{order_id}",
        "family": status,
        "prompt": rng.choice(REQUESTS).format(order_id),
        "expected": {"order_id": order_id, "action": ACTIONS[status]},
    }


def write_jsonl(path: Path, records: list[Json]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def main() -> None:
    folder = Path(__file__).parent
    rng = random.Random(0)
    numbers = rng.sample(range(1000, 10000), TASKS + DEMONSTRATIONS)
    orders = [(str(number), rng.choice(list(ACTIONS))) for number in numbers]
    with (folder / "orders.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("order_id", "status"), *sorted(orders)])
    # No order is both a task and a demonstration.
    write_jsonl(folder / "tasks.jsonl", [task(rng, *order) for order in orders[:TASKS]])
    write_jsonl(folder / "demonstrations.jsonl", [demonstration(rng, *order) for order in orders[TASKS:]])


if __name__ == "__main__":
    main()
