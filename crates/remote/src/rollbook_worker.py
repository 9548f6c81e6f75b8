"""The process that runs a user's Python: one JSON line in, one JSON line out.

The first line brings a script and its setup. The script imports this module, and defines `serve(setup)`, which returns
the first reply and the function that answers each later line.
"""

import asyncio
import importlib
import importlib.util
import inspect
import json
import os
import re
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

Reply = dict[str, Any]

LOOP = asyncio.new_event_loop()
SOURCES: dict[str, str] = {}


def read_source(path: str) -> str:
    """The text of a Python file, as it was hashed if it is one of the program's own."""
    hashed = SOURCES.get(os.path.realpath(path))
    return Path(path).read_text(errors="replace") if hashed is None else hashed


def run_hashed_sources(sources: dict[str, str]) -> None:
    """Makes every import of the program's own files, however late, run the text that its version stands for."""
    SOURCES.update({os.path.realpath(path): text for path, text in sources.items()})
    from_disk = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        hashed = SOURCES.get(os.path.realpath(loader.path))
        if hashed is None:
            return from_disk(loader, name)
        return compile(hashed.encode(), loader.path, "exec", dont_inherit=True)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]


def load(path: str, module_name: str) -> ModuleType:
    """Imports a file with its folder on the path, and as a part of its package if it has relative imports."""
    file = Path(os.path.abspath(path))
    sys.path[0] = str(file.parent)
    sys.argv = [path]
    if re.search(r"^from \.", read_source(path), re.MULTILINE):
        root = next(folder for folder in file.parent.parents if not (folder / "__init__.py").exists())
        sys.path.insert(1, str(root))
        return importlib.import_module(".".join(file.relative_to(root).with_suffix("").parts))
    spec = importlib.util.spec_from_file_location(module_name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def find(module: ModuleType, name: str) -> Any:
    """What a module defines under a name, which may have dots."""
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            raise AttributeError(f"it must define `{name}`, and defines: {', '.join(own) or 'no function'}")
        found = getattr(found, part)
    return found


def awaited(result: Any) -> Any:
    return LOOP.run_until_complete(result) if inspect.isawaitable(result) else result


def accepted(function: Any, offered: dict[str, Any]) -> dict[str, Any]:
    """Those of some keyword arguments that a function takes."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_any or name in parameters}


def failure(error: BaseException) -> Reply:
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        frame
        for frame in frames
        if os.path.abspath(frame.filename).startswith(sys.path[0]) and "<" not in frame.filename
    ]
    place = f" ({os.path.basename(own[-1].filename)}, line {own[-1].lineno})" if own else ""
    return {"error": f"{type(error).__name__}: {error}{place}"}


def main() -> None:
    # The user's code may print, or read its input, without disturbing the exchange.
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr

    def send(reply: Reply) -> None:
        print(json.dumps(reply, ensure_ascii=False), file=replies, flush=True)

    first = json.loads(requests.readline())
    if isinstance(first["setup"], dict):
        run_hashed_sources(first["setup"].get("sources", {}))
    sys.modules["rollbook_worker"] = sys.modules[__name__]
    script = sys.modules["rollbook_script"] = ModuleType("rollbook_script")
    exec(first["script"], vars(script))  # noqa: S102
    try:
        reply, answer = script.serve(first["setup"])
    except Exception as error:  # noqa: BLE001 (whatever the user's code raises is reported)
        send(failure(error))
        return
    send(reply)

    for line in requests:
        try:
            reply = answer(json.loads(line))
        except Exception as error:  # noqa: BLE001
            reply = failure(error)
        send(reply)


if __name__ == "__main__":
    main()
