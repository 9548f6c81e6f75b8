"""Times one step of TRL's GRPO on Spider questions, with the tool and the budgets of pipelines/spider.toml.

Usage: trl_spider.py SPIDER QUESTIONS DTYPE, where QUESTIONS is a JSON list of `system`, `prompt`, `db_id` and `gold_query`.
It prints one JSON object. TRL has the settings that peers.py gives it, and saves nothing.
"""

import json
import sqlite3
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tomllib
import torch
from datasets import Dataset
from peers import with_lora
from spider_transformers import run, same_rows
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

PIPELINE = tomllib.loads((Path(__file__).parent.parent / "pipelines" / "spider.toml").read_text())
BUDGETS = PIPELINE["rollout"]
ENDED = "the query ran"
# TRL ships no way to read Granite's replies.
REPLIES = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|start_of_role|>assistant<|end_of_role|>",
    "fields": {
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<|end_of_text|>", "content": "text"},
    },
}


class Database:
    def reset(self, database: str, gold_query: str, **_: Any) -> None:
        self.path = Path(database)
        self.gold_query = gold_query
        self.is_right = False

    def query(self, query: str) -> str:
        """Runs a SQLite query.

        Args:
            query: The query.
        """
        try:
            rows = run(self.path, query)
        except sqlite3.Error as error:
            return json.dumps({"error": str(error)}, separators=(",", ":"))
        self.is_right = same_rows(rows, run(self.path, self.gold_query), "order by" in self.gold_query.lower())
        return ENDED

    def get_reward(self) -> float:
        return float(self.is_right)


class Trainer(GRPOTrainer):  # type: ignore[misc]
    """A query that runs ends its episode. TRL has no such setting, and would pay for one more turn."""

    turns = 0
    sampled_tokens = 0

    def _generate_single_turn(self, prompt_ids: list[list[int]], *others: Any, **named: Any) -> Any:
        tokenizer = self.processing_class
        replies = [[tokenizer.eos_token_id] for _ in prompt_ids]
        going_on = [row for row, ids in enumerate(prompt_ids) if ENDED not in tokenizer.decode(ids[-24:])]
        if going_on:
            sampled, *_ = super()._generate_single_turn([prompt_ids[row] for row in going_on], *others, **named)
            for row, ids in zip(going_on, sampled, strict=True):
                replies[row] = ids
                self.turns += 1
                self.sampled_tokens += len(ids)
        return replies, None, None


def main() -> None:
    spider, questions, dtype = sys.argv[1:]
    rows = [
        {
            "prompt": [{"role": "system", "content": row["system"]}, {"role": "user", "content": row["prompt"]}],
            "database": f"{spider}/database/{row['db_id']}/{row['db_id']}.sqlite",
            "gold_query": row["gold_query"],
        }
        for row in json.loads(Path(questions).read_text())
    ]
    times: list[float] = []

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_step_end = on_step_begin

    torch.manual_seed(0)
    name = PIPELINE["model"]["name"]
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.response_template = REPLIES
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            output_dir=folder,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            beta=0.0,
            num_generations=BUDGETS["group_size"],
            per_device_train_batch_size=BUDGETS["group_size"],
            gradient_accumulation_steps=len(rows),
            max_completion_length=BUDGETS["max_tokens_per_episode"],
            max_tool_calling_iterations=BUDGETS["max_turns"] - 1,
            generation_kwargs={"max_new_tokens": BUDGETS["max_tokens_per_turn"]},
            max_steps=1,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
        )
        trainer = Trainer(
            model=with_lora(AutoModelForCausalLM.from_pretrained(name, dtype=dtype)),
            processing_class=tokenizer,
            environment_factory=Database,
            args=settings,
            train_dataset=Dataset.from_list(rows),
            callbacks=[Clock()],
        )
        trainer.train()
    print(
        json.dumps({"seconds": times[1] - times[0], "turns": trainer.turns, "sampled_tokens": trainer.sampled_tokens})
    )


if __name__ == "__main__":
    main()
