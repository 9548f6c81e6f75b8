"""Calls a user's reward function in the form that its signature has: rollbook's, TRL's or verl's.

A request is one rollout, or for a function that takes a batch, a group of them. A reply has a verdict for each.
"""

import inspect
import math
import numbers
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from rollbook_worker import Reply, accepted, awaited, find, load, read_source

Rollout = dict[str, Any]
Function = Callable[..., Any]

# A parameter of such a name gets the expected answer, if the tasks have no such column.
ANSWER_NAMES = {"answer", "expected", "gold", "ground_truth", "label", "reference", "solution", "target"}
# What a function raises if it expects text and gets messages, or the reverse.
WRONG_SHAPE = (TypeError, AttributeError, IndexError)


def number(value: Any) -> Any:
    """JSON has no NaN or infinity, so those go as text."""
    if value is None:
        return None
    if isinstance(value, (str, bytes)):
        raise TypeError(f"a reward must be a number, and {value[:40]!r} is text")
    return float(value) if math.isfinite(value) else "not finite"


def verdict(reward: Any, components: dict[str, Any], reason: Any = None) -> Reply:
    is_per_turn = isinstance(reward, (list, tuple))
    return {
        "rewards": [number(part) for part in (reward if is_per_turn else [reward])],
        "is_per_turn": is_per_turn,
        "components": {str(name): number(value) for name, value in components.items()},
        "reason": None if reason is None else str(reason),
    }


def only_numbers(fields: dict[str, Any]) -> dict[str, Any]:
    """The other trainers log values of any kind beside a reward. NumPy's booleans are no `Real`."""
    return {
        name: value
        for name, value in fields.items()
        if isinstance(value, numbers.Real) or type(value).__name__ in ("bool", "bool_")
    }


def required(function: Function) -> list[str]:
    return [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]


def call_ours(function: Function, rollout: Rollout, params: dict[str, Any]) -> list[Reply]:
    result = awaited(function(rollout, **params))
    fields = dict(result) if isinstance(result, dict) else {"reward": result}
    if "reward" not in fields:
        raise KeyError("a dictionary must have the key 'reward'")
    reward = fields.pop("reward")
    reason = fields.pop("reason", None)
    return [verdict(reward, fields, reason)]


def verl_arguments(rollout: Rollout) -> dict[str, Any]:
    extra_info = rollout["row"].get("extra_info", {})
    return {
        "data_source": rollout["row"].get("data_source"),
        "solution_str": rollout["completion_text"],
        "ground_truth": rollout["answer"],
        # verl counts the prompt, and each later message of either side.
        "extra_info": {"num_turns": len(rollout["completion"]) + 1} | extra_info
        if isinstance(extra_info, dict)
        else extra_info,
    }


def verl_verdict(result: Any) -> Reply:
    if not isinstance(result, dict):
        return verdict(result, {})
    if "score" not in result:
        raise KeyError("a dictionary must have the key 'score'")
    return verdict(result["score"], only_numbers({name: value for name, value in result.items() if name != "score"}))


def call_verl(function: Function, rollout: Rollout, params: dict[str, Any]) -> list[Reply]:
    return [verl_verdict(awaited(function(**accepted(function, verl_arguments(rollout)) | params)))]


def one_for_each(results: Any, group: list[Rollout]) -> list[Any]:
    if not hasattr(results, "__len__") or len(results) != len(group):
        raise ValueError(f"it must return a list of {len(group)} rewards, one for each completion")
    return list(results)


def call_verl_batch(function: Function, group: list[Rollout], params: dict[str, Any]) -> list[Reply]:
    each = [verl_arguments(rollout) for rollout in group]
    offered = {f"{name}s": [own[name] for own in each] for name in each[0]}
    return [
        verl_verdict(result)
        for result in one_for_each(awaited(function(**accepted(function, offered) | params)), group)
    ]


def trl_columns(function: Function, group: list[Rollout]) -> dict[str, list[Any]]:
    names = {name for rollout in group for name in [*rollout["columns"], *rollout["row"]]} - {"prompt", "completion"}
    columns = {name: [rollout["row"].get(name) for rollout in group] for name in names}
    for name in required(function):
        if name not in columns and name.removesuffix("s") in ANSWER_NAMES and group[0]["answer"] is not None:
            columns[name] = [rollout["answer"] for rollout in group]
    return columns


def reads_messages(function: Function) -> bool:
    """Whether the file that defines it looks up a message's `content`."""
    function = inspect.unwrap(getattr(function, "func", function))
    path = getattr(inspect.getmodule(function), "__file__", None)
    return path is not None and re.search(r"""(\[|get\()["']content["']""", read_source(path)) is not None


def call_trl(function: Function, group: list[Rollout], params: dict[str, Any]) -> list[Reply]:
    logged: list[dict[str, Any]] = [{} for _ in group]

    def log_extra(name: str, values: list[Any]) -> None:
        for own, value in zip(logged, values):  # noqa: B905
            own[name] = value

    offered: dict[str, Any] = {
        **trl_columns(function, group),
        "completion_ids": [rollout["completion_ids"] for rollout in group],
        "trainer_state": SimpleNamespace(global_step=group[0]["steps_done"]),
        "log_extra": log_extra,
        "log_metric": lambda name, value: log_extra(name, [value] * len(group)),
    }
    if any(rollout["state"] for rollout in group):
        offered["environments"] = [SimpleNamespace(**rollout["state"]) for rollout in group]
    as_messages = {
        "prompts": [rollout["prompt"] for rollout in group],
        "completions": [rollout["completion"] for rollout in group],
    }
    as_text = {
        "prompts": ["\n".join(message["content"] for message in rollout["prompt"]) for rollout in group],
        "completions": [rollout["completion_text"] for rollout in group],
    }
    if missing := [name for name in required(function) if name not in {*offered, *as_text, *params}]:
        columns = ", ".join(sorted({*group[0]["columns"], *group[0]["row"]}))
        raise TypeError(f"it takes `{missing[0]}`, which is not among the tasks' columns: {columns}")

    def call(shape: dict[str, Any]) -> Any:
        return awaited(function(**accepted(function, offered | shape) | params))

    # TRL passes whichever its prompts are. But a training script often turns its file's text into messages.
    is_text = not isinstance(group[0]["row"].get("prompt"), list) and not reads_messages(function)
    usual, other = (as_text, as_messages) if is_text else (as_messages, as_text)
    try:
        results = call(usual)
    except WRONG_SHAPE as error:
        try:
            results = call(other)
        except WRONG_SHAPE:
            raise error from None
    return [verdict(result, only_numbers(own)) for result, own in zip(one_for_each(results, group), logged)]  # noqa: B905


def form_of(function: Function, params: dict[str, Any]) -> str:
    """rollbook's form has one argument of any name, so only the first and those with no default can tell of another."""
    parameters = inspect.signature(function).parameters
    telling = {*list(parameters)[:1], *required(function)} - set(params)
    takes_only_keywords = all(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    if telling & {"completions", "prompts", "completion_ids", "environments"} or (parameters and takes_only_keywords):
        return "trl"
    if "solution_strs" in telling:
        return "verl_batch"
    return "verl" if telling & {"solution_str", "data_source"} else "rollbook"


def serve(setup: dict[str, Any]) -> tuple[Reply, Callable[[Any], Reply]]:
    module = load(setup["path"], "rollbook_reward")
    name = setup["function"]
    if name == "reward" and not hasattr(module, name) and hasattr(module, "compute_score"):
        name = "compute_score"
    function = find(module, name)
    params = setup["params"]
    form = form_of(function, params)
    if form == "rollbook":
        inspect.signature(function).bind({}, **params)
    else:
        inspect.signature(function).bind_partial(**params)
    calls: dict[str, Function] = {
        "rollbook": call_ours,
        "trl": call_trl,
        "verl": call_verl,
        "verl_batch": call_verl_batch,
    }
    return {"form": form}, lambda request: {"verdicts": calls[form](function, request, params)}
