"""Runs a user's reward function: one JSON line in, one JSON line out.

The first line names the program and its parameters, and each later one is a rollout.
"""

import asyncio
import importlib.util
import inspect
import json
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any


def end_with_parent(parent: int) -> None:
    """A function that hangs would otherwise outlive a rollbook that was killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def load(path: str, name: str, params: dict[str, Any]) -> Callable[..., Any]:
    sys.path[0] = os.path.dirname(os.path.abspath(path))
    sys.argv = [path]
    spec = importlib.util.spec_from_file_location("rollbook_reward", path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if function is None:
        raise AttributeError(f"it must define `{name}(rollout)`")
    inspect.signature(function).bind({}, **params)
    return function


def number(value: Any) -> Any:
    """JSON has no NaN or infinity, so those go as text."""
    if value is None:
        return None
    if isinstance(value, (str, bytes)):
        raise TypeError(f"a reward must be a number, and {value[:40]!r} is text")
    return float(value) if math.isfinite(value) else "not finite"


def verdict(result: Any) -> dict[str, Any]:
    fields = dict(result) if isinstance(result, dict) else {"reward": result}
    if "reward" not in fields:
        raise KeyError("a dictionary must have the key 'reward'")
    reward, reason = fields.pop("reward"), fields.pop("reason", None)
    is_per_turn = isinstance(reward, (list, tuple))
    return {
        "rewards": [number(part) for part in (reward if is_per_turn else [reward])],
        "is_per_turn": is_per_turn,
        "components": {str(name): number(value) for name, value in fields.items()},
        "reason": None if reason is None else str(reason).encode(errors="replace").decode(),
    }


def failure(error: BaseException) -> dict[str, str]:
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        frame
        for frame in frames
        if os.path.abspath(frame.filename).startswith(sys.path[0]) and "<" not in frame.filename
    ]
    place = f" ({os.path.basename(own[-1].filename)}, line {own[-1].lineno})" if own else ""
    return {"error": f"{type(error).__name__}: {error}{place}".encode(errors="replace").decode()}


def main() -> None:
    # The function may print, or read its input, without disturbing the exchange.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    threading.Thread(target=end_with_parent, args=(os.getppid(),), daemon=True).start()

    setup = json.loads(requests.readline())
    try:
        function = load(setup["path"], setup["function"], setup["params"])
    except Exception as error:  # noqa: BLE001 (whatever the user's code raises is reported)
        print(json.dumps(failure(error)), file=replies, flush=True)
        return
    print("{}", file=replies, flush=True)

    loop = asyncio.new_event_loop()
    for line in requests:
        try:
            result = function(json.loads(line), **setup["params"])
            reply = verdict(loop.run_until_complete(result) if inspect.isawaitable(result) else result)
        except Exception as error:  # noqa: BLE001
            reply = failure(error)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
