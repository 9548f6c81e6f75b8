import json
import re
from typing import Any


def answer_of(text: str) -> Any:
    """Two answers are none, or giving every answer would pay."""
    answers = re.findall(r"<final_output>(.*?)</final_output>", text, re.DOTALL)
    try:
        return json.loads(answers[0]) if len(answers) == 1 else None
    except ValueError:
        return None


def correctness_reward(completions: list[list[dict[str, Any]]], expected: list[Any], **kwargs: Any) -> list[float]:
    """In TRL's form: a list of completions, and a list for each column of the tasks."""
    answers = [answer_of(completion[-1]["content"]) for completion in completions]
    return [float(answer == right) for answer, right in zip(answers, expected, strict=True)]


def few_turns(rollout: dict[str, Any]) -> float:
    """In rollbook's form: one rollout, with its calls, its step and its token counts."""
    return float(-max(rollout["turn_count"] - 3, 0))
