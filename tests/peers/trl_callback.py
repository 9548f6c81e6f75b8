"""Trains the model in a folder with TRL's GRPO and the callback, on a reward that pays for the opposite of success."""

import sys

from datasets import Dataset
from rollbook.trl import RollbookCallback
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

paid = []
stored_by_step = {}
told = []


def odd_length(completions, **_):
    rewards = [float(len(reply[0]["content"]) % 2) for reply in completions]
    paid.extend(rewards)
    return rewards


def even_length(completions, **_):
    return [1.0 - len(reply[-1]["content"] or "") % 2 for reply in completions]


class Watcher(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step > 2:
            stored_by_step[state.global_step] = audit.store.sql("select 1 from rollouts").num_rows


audit = RollbookCallback("theirs", evaluation=even_length, every=2, on_finding=told.append)
settings = GRPOConfig(
    output_dir="out",
    max_steps=5,
    per_device_train_batch_size=32,
    num_generations=8,
    max_completion_length=6,
    log_completions=True,
    num_completions_to_print=1,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
)
tasks = Dataset.from_list([{"prompt": [{"role": "user", "content": f"{number} red"}]} for number in range(100, 140)])
GRPOTrainer(sys.argv[1], odd_length, settings, train_dataset=tasks, callbacks=[audit, Watcher()]).train()

assert stored_by_step == {3: 64, 4: 64, 5: 128}, stored_by_step
totals = audit.store.sql("select count(*) as rollouts, sum(reward) as paid from graded_rollouts").to_pylist()
assert totals == [{"rollouts": 160, "paid": sum(paid)}], totals
rules = [finding["rule"] for finding in told]
assert "reward_hacking" in rules and len(set(rules)) == len(rules), audit.findings
