"""Plays Spider questions with an exported policy, in transformers and PEFT alone, and grades them by its own rules.

Usage: spider_transformers.py ADAPTER SPIDER QUESTIONS, where QUESTIONS is a JSON list of `task_id`, `db_id`, `prompt`
and `gold_query`. It prints each task's success. docs/spider.md has the commands.
"""

import itertools
import json
import re
import sqlite3
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, GenerationConfig

BATCH = 24
Rows = list[tuple[Any, ...]]


def run(database: Path, query: str) -> Rows:
    with closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True)) as connection:
        rows = connection.execute(query).fetchall()
    return [tuple(round(value, 6) if isinstance(value, float) else value for value in row) for row in rows]


def same_rows(given: Rows, gold: Rows, is_ordered: bool) -> bool:
    if not given or not gold or len(given[0]) != len(gold[0]):
        return given == gold
    orders = itertools.permutations(range(len(gold[0])))
    arranged = ([tuple(row[column] for column in order) for row in given] for order in orders)
    return any(rows == gold if is_ordered else Counter(rows) == Counter(gold) for rows in arranged)


def answer(episode: dict[str, Any], text: str, spider: Path) -> None:
    """Ends the episode with `success`, or adds the turn and its error to `messages`."""
    if "<tool_call>" not in text:
        episode["success"] = False
        return
    database = spider / "database" / episode["db_id"] / f"{episode['db_id']}.sqlite"
    try:
        arguments = json.loads(text.split("<tool_call>")[1].split("</tool_call>")[0])["arguments"]
        rows = run(database, (json.loads(arguments) if isinstance(arguments, str) else arguments)["query"])
    except (ValueError, LookupError, TypeError, sqlite3.Error) as error:
        told = json.dumps({"error": str(error)}, separators=(",", ":"))
        episode["messages"] += [{"role": "assistant", "content": text}, {"role": "tool", "content": told}]
        return
    gold = episode["gold_query"]
    episode["success"] = same_rows(rows, run(database, gold), re.search("order by", gold, re.IGNORECASE) is not None)


def main() -> None:
    adapter, spider, questions = map(Path, sys.argv[1:])
    about = json.loads((adapter / "rollbook.json").read_text())
    tokenizer = AutoTokenizer.from_pretrained(adapter, padding_side="left")
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    sampling = GenerationConfig.from_pretrained(adapter, pad_token_id=tokenizer.pad_token_id)
    torch.manual_seed(0)

    episodes = sorted(json.loads(questions.read_text()), key=lambda episode: len(episode["prompt"]))
    for episode in episodes:
        episode["messages"] = [
            {"role": "system", "content": about["system"]},
            {"role": "user", "content": episode["prompt"]},
        ]
    for _ in range(about["max_turns"]):
        waiting = [episode for episode in episodes if "success" not in episode]
        for batch in (waiting[start : start + BATCH] for start in range(0, len(waiting), BATCH)):
            conversations = [episode["messages"] for episode in batch]
            inputs = tokenizer.apply_chat_template(
                conversations, about["tools"], add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            replies = model.generate(**inputs, generation_config=sampling)[:, inputs["input_ids"].shape[1] :]
            for episode, text in zip(batch, tokenizer.batch_decode(replies, skip_special_tokens=True), strict=True):
                answer(episode, text, spider)
    print(json.dumps({episode["task_id"]: episode.get("success", False) for episode in episodes}))


if __name__ == "__main__":
    main()
