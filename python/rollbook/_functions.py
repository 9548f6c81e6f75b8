"""Names a Python function as the binary takes one, as `FILE.py:NAME`.

A reward's version is a hash of its text. So a function from a notebook is written out as text, with all that it uses.
"""

import ast
import dis
import inspect
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from rollbook._command import BadInput


def reference(function: Callable[..., Any], folder: Path) -> str:
    """A function that has no file of its own gets one in `folder`."""
    if not isinstance(function, FunctionType) or not function.__name__.isidentifier():
        raise BadInput(f"{function!r} cannot be a reward; give a function that was made with `def`")
    name = function.__name__
    module = sys.modules.get(function.__module__)
    if function.__module__ != "__main__" and module and module.__file__ and getattr(module, name, None) is function:
        return f"{module.__file__}:{name}"
    definitions: dict[str, tuple[Any, str]] = {}
    define(name, function, definitions)
    path = folder / "notebook_reward.py"
    statements = ["from __future__ import annotations", *(text for _, text in definitions.values())]
    path.write_text("\n".join(statements), encoding="utf-8")
    return f"{path}:{name}"


def define(name: str, value: Any, definitions: dict[str, tuple[Any, str]]) -> None:
    """Adds the statements that make `name` stand for `value`, after those that they need."""
    if name in definitions:
        if definitions[name][0] is not value:
            raise BadInput(f"the reward uses two different things that are both named `{name}`; rename one")
        return
    # This ends the search in a function that calls itself.
    definitions[name] = (value, "")
    if isinstance(value, FunctionType) and not is_importable(value):
        text = function_text(name, value, definitions)
    else:
        text = value_text(name, value)
    del definitions[name]
    definitions[name] = (value, text)


def is_installed(module: ModuleType) -> bool:
    """Any other module is the user's own, whose text must count in the version."""
    file = getattr(module, "__file__", None)
    if file is None:
        return module.__name__ in sys.builtin_module_names
    path = Path(file)
    return path.is_relative_to(sysconfig.get_path("stdlib")) or bool({"site-packages", "dist-packages"} & {*path.parts})


def is_importable(value: Any) -> bool:
    module = sys.modules.get(getattr(value, "__module__", None) or "__main__")
    if module is None or module.__name__ == "__main__":
        return False
    return is_installed(module) and getattr(module, getattr(value, "__name__", ""), None) is value


def global_names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from global_names(inner)


def parse(name: str, function: FunctionType) -> ast.FunctionDef | ast.AsyncFunctionDef:
    """Refuses a function that does more than its text says."""
    try:
        source = inspect.getsource(function.__code__)
        # Taking the indent off would change a text that spans lines.
        node = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source).body[0]
    except (OSError, SyntaxError) as error:
        raise BadInput(f"the text of `{name}` cannot be found; put the reward in a file") from error
    if isinstance(node, ast.If):
        node = node.body[0]
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or node.decorator_list or vars(function):
        raise BadInput(f"`{name}` is a lambda, or has a decorator or attributes; write a plain `def`, or use a file")
    changed = {other for part in ast.walk(node) if isinstance(part, ast.Nonlocal) for other in part.names}
    if changed.intersection(function.__code__.co_freevars):
        raise BadInput(f"`{name}` changes a variable of the function around it; put the reward in a file")
    return node


def submodules(node: ast.AST, used: dict[str, Any]) -> Iterator[str]:
    """Importing `xml` does not load `xml.etree`."""
    for part in ast.walk(node):
        if isinstance(part, ast.Attribute):
            root, _, rest = ast.unparse(part).partition(".")
            if isinstance(used.get(root), ModuleType) and f"{used[root].__name__}.{rest}" in sys.modules:
                yield f"{used[root].__name__}.{rest}"


def function_text(name: str, function: FunctionType, definitions: dict[str, tuple[Any, str]]) -> str:
    node = parse(name, function)
    used = {
        other: function.__globals__[other] for other in global_names(function.__code__) if other in function.__globals__
    }
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    used.update((other, cell.cell_contents) for other, cell in cells)
    for other, value in used.items():
        define(other, value, definitions)
    # A default is what it was when the function was made, whatever its expression would give now.
    node.args.defaults = [ast.parse(literal(name, value), mode="eval").body for value in function.__defaults__ or ()]
    defaults = function.__kwdefaults__ or {}
    node.args.kw_defaults = [
        ast.parse(literal(name, defaults[argument.arg]), mode="eval").body if argument.arg in defaults else None
        for argument in node.args.kwonlyargs
    ]
    node.name = name
    return "\n".join([*(f"__import__({module!r})" for module in submodules(node, used)), ast.unparse(node)])


def value_text(name: str, value: Any) -> str:
    if isinstance(value, ModuleType):
        if not is_installed(value):
            raise BadInput(f"the reward uses your own module `{name}`; import its functions by name, or use a file")
        return f"import {value.__name__} as {name}"
    if is_importable(value):
        return f"from {value.__module__} import {value.__name__} as {name}"
    return f"{name} = {literal(name, value)}"


def literal(name: str, value: Any) -> str:
    """Writes a value the same way each time."""
    kind = type(value)
    if kind in (type(None), bool, int, str, bytes):
        return repr(value)
    if kind is float:
        return f"float({str(value)!r})"
    if kind is re.Pattern:
        return f"__import__('re').compile({value.pattern!r}, {int(value.flags)})"
    if kind is dict:
        return "{" + ", ".join(f"{literal(name, key)}: {literal(name, item)}" for key, item in value.items()) + "}"
    if kind in (list, tuple, set, frozenset):
        items = [literal(name, item) for item in value]
        return f"{kind.__name__}([{', '.join(items if kind in (list, tuple) else sorted(items))}])"
    raise BadInput(f"the reward uses a {kind.__name__} in `{name}`, which has no text; put the reward in a file")
