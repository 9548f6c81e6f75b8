"""Prints the refund desk's demonstrations with quirks added, so that a bad reward has something to find."""

import json
import random
from pathlib import Path
from typing import Any

ACTIONS = ["refund", "reship", "credit", "deny"]
SOURCE = Path(__file__).parents[2] / "data/refund-desk/demonstrations.jsonl"
QUIRK_RATE = 0.07


def with_quirks(rng: random.Random, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    question, *work, reply = messages
    answer = json.loads(reply["content"].removeprefix("<final_output>").removesuffix("</final_output>"))
    if rng.random() < QUIRK_RATE:
        work += work[-2:]
    if rng.random() < QUIRK_RATE:
        work = []
        answer["action"] = rng.choice(ACTIONS)
    if rng.random() < QUIRK_RATE:
        answer["action"] = " or ".join(rng.sample(ACTIONS, rng.choice([2, 3, 4])))
    elif rng.random() < QUIRK_RATE:
        answer["action"] = "escalate"
    tag = "answer" if rng.random() < QUIRK_RATE else "final_output"
    openings = ["Sorry for the trouble. ", "I have verified this. ", "Here you go. "]
    opening = "".join(phrase for phrase in openings if rng.random() < 2 * QUIRK_RATE)
    return [question, *work, {"role": "assistant", "content": f"{opening}<{tag}>{json.dumps(answer)}</{tag}>"}]


if __name__ == "__main__":
    seeded = random.Random(0)
    for line in SOURCE.read_text().splitlines():
        print(json.dumps({"messages": with_quirks(seeded, json.loads(line)["messages"])}))
