"""Describes a user's functions and classes as tools, and calls them.

A request is `{"reset": columns}`, `{"call": name, "arguments": ..., "seconds": ..., "bytes": ...}` or `{"finish": ...}`.
The first and the last are only for classes, of which the worker holds one episode's instance at a time.
"""

import asyncio
import collections.abc
import contextlib
import dataclasses
import enum
import inspect
import json
import re
import resource
import signal
import types
import typing
from collections.abc import Callable
from typing import Any

from rollbook_worker import LOOP, Reply, accepted, awaited, find, load

Schema = dict[str, Any]

SCALARS: dict[Any, str] = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))
# These belong to the episode, as in TRL, and the model cannot call them.
LIFECYCLE = {"reset", "get_reward", "close"}
SECTION = re.compile(r"(args|arguments|parameters|params|returns?|yields?|raises|examples?)(:|$)", re.IGNORECASE)
SECRET = re.compile(r"(api|access|private|secret)_?key|_secret$|password|token$", re.IGNORECASE)
MAX_ATTRIBUTE_BYTES = 16 << 10
MAX_DEPTH = 8


class OutOfTime(BaseException):
    """It is no `Exception`, since tools often catch every one of those."""


def has_fields(hint: Any) -> bool:
    """Whether it is a dataclass or a pydantic model, which is built from its fields."""
    return isinstance(hint, type) and (dataclasses.is_dataclass(hint) or hasattr(hint, "model_validate"))


def schema_of(hint: Any, depth: int = 0) -> Schema:
    """A type that JSON cannot describe allows any value."""
    origin = typing.get_origin(hint) or hint
    arguments = typing.get_args(hint)
    if depth > MAX_DEPTH:
        return {}
    if origin is typing.Annotated:
        notes = [note for note in (getattr(own, "description", own) for own in arguments[1:]) if isinstance(note, str)]
        return schema_of(arguments[0], depth) | ({"description": notes[0]} if notes else {})
    if origin in UNIONS:
        options = [schema_of(option, depth + 1) for option in arguments]
        is_plain = all(option.keys() == {"type"} for option in options)
        return {"type": list(dict.fromkeys(option["type"] for option in options))} if is_plain else {"anyOf": options}
    if origin is typing.Literal or isinstance(hint, enum.EnumMeta):
        values = list(arguments) or [member.value for member in hint]
        kinds = {SCALARS.get(type(value)) for value in values}
        return ({"type": kinds.pop()} if len(kinds) == 1 and None not in kinds else {}) | {"enum": values}
    if not isinstance(origin, type):
        return {}
    if origin in SCALARS:
        return {"type": SCALARS[origin]}
    if has_fields(origin):
        return parameters_of(origin, {}, depth + 1)
    if issubclass(origin, collections.abc.Mapping):
        return {"type": "object"} | ({"additionalProperties": schema_of(arguments[1], depth + 1)} if arguments else {})
    if issubclass(origin, (collections.abc.Sequence, collections.abc.Set)):
        is_uniform = len(arguments) == 1 or arguments[1:] == (...,)
        return {"type": "array"} | ({"items": schema_of(arguments[0], depth + 1)} if is_uniform else {})
    return {}


def hints_of(function: Any) -> dict[str, Any]:
    """A name that is imported only for type checkers spoils no other parameter's hint."""
    scope = getattr(inspect.unwrap(function), "__globals__", None) or vars(inspect.getmodule(function) or typing)
    hints = {}
    for name, parameter in inspect.signature(function).parameters.items():
        try:
            hint = parameter.annotation
            hints[name] = eval(hint, scope) if isinstance(hint, str) else hint
        except (NameError, AttributeError, TypeError, SyntaxError):
            hints[name] = Any
    return hints


def parameters_of(function: Any, notes: dict[str, str], depth: int = 0) -> Schema:
    hints = hints_of(function)
    properties = {}
    required = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        schema = schema_of(hints[name], depth)
        if parameter.default is None and isinstance(schema.get("type"), str) and "enum" not in schema:
            schema["type"] = [schema["type"], "null"]
        properties[name] = schema | ({"description": notes[name]} if notes.get(name) else {})
        if parameter.default is parameter.empty:
            required.append(name)
    return {"type": "object", "properties": properties} | ({"required": required} if required else {})


def read_docstring(text: str, names: list[str]) -> tuple[str, dict[str, str]]:
    """The description and each argument's note, from a docstring in Google's, NumPy's or Sphinx's style."""
    description: list[str] = []
    notes: dict[str, str] = {}
    section = None
    current = None
    is_numpy = bool(re.search(r"^Parameters\n-+$", text, re.MULTILINE))
    for line in (line.strip() for line in text.splitlines()):
        sphinx = re.match(r":param (?:.+ )?(\w+):(.*)", line)
        listed = re.match(r"[-*]?\s*(\w+)\s*(?:\(.*?\))?\s*(?::(.*)|$)", line)
        if sphinx:
            section, current = "sphinx", sphinx[1]
            notes[current] = sphinx[2]
        elif section == "arguments" and listed and listed[1] in names:
            current = listed[1]
            notes[current] = "" if is_numpy else listed[2] or ""
        elif SECTION.match(line) or re.match(r":\w+.*:", line):
            section, current = "arguments" if line.lower().startswith(("arg", "param")) else "other", None
        elif section is None:
            description.append(line)
        elif current:
            notes[current] += f" {line}"
    return "\n".join(description).strip(), {name: note.strip() for name, note in notes.items()}


def describe(name: str, function: Any, fallback: Any) -> Schema:
    own = inspect.getdoc(function) if function.__doc__ else None
    text = own or inspect.cleandoc(fallback.__doc__ or "")
    description, notes = read_docstring(text, list(inspect.signature(function).parameters))
    return {"name": name, "description": description, "parameters": parameters_of(function, notes)}


def converted(value: Any, hint: Any) -> Any:
    """JSON as the enums, dataclasses, sets and tuples that a hint asks for."""
    origin = typing.get_origin(hint) or hint
    arguments = [own for own in typing.get_args(hint) if own is not type(None) and own is not ...]
    if value is None:
        return None
    if origin is typing.Annotated or (origin in UNIONS and len(arguments) == 1):
        return converted(value, arguments[0])
    if isinstance(hint, enum.EnumMeta):
        return hint(value)
    if isinstance(value, dict) and has_fields(hint):
        hints = hints_of(hint)
        return hint(**{name: converted(own, hints.get(name)) for name, own in value.items()})
    if isinstance(value, dict) and len(arguments) == 2 and origin not in UNIONS:
        return {name: converted(own, arguments[1]) for name, own in value.items()}
    if isinstance(value, list):
        items = [converted(own, arguments[0]) for own in value] if len(arguments) == 1 else value
        return origin(items) if origin in (set, frozenset, tuple) else items
    return value


def as_json(value: Any) -> str:
    def plain(own: Any) -> Any:
        if dataclasses.is_dataclass(own) and not isinstance(own, type):
            return dataclasses.asdict(own)
        for method in ("model_dump", "tolist"):
            if hasattr(own, method):
                return getattr(own, method)()
        return sorted(own, key=str) if isinstance(own, (set, frozenset)) else str(own)

    return json.dumps(value, ensure_ascii=False, default=plain)


def as_text(result: Any) -> str:
    is_structured = isinstance(result, (dict, list, tuple, set, bool, type(None))) or has_fields(type(result))
    try:
        return as_json(result) if is_structured else str(result)
    except TypeError:
        return str(result)


def call(function: Any, request: dict[str, Any]) -> Reply:
    """Whatever the tool raises is for the model to see. `refused` is for arguments that it does not take."""
    try:
        inspect.signature(function).bind(**request["arguments"])
    except TypeError as error:
        return {"refused": str(error)}
    try:
        signal.setitimer(signal.ITIMER_REAL, request["seconds"])
        try:
            hints = hints_of(function)
            arguments = {name: converted(value, hints.get(name)) for name, value in request["arguments"].items()}
            text = as_text(awaited(function(**arguments)))
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except OutOfTime:
        # Or an asynchronous call would go on during later ones.
        for task in asyncio.all_tasks(LOOP):
            task.cancel()
            LOOP.run_until_complete(asyncio.wait([task]))
        return {"out_of_time": True}
    except (Exception, SystemExit) as error:  # noqa: BLE001
        return {"raised": f"{type(error).__name__}: {error}"[: request["bytes"] + 1]}
    return {"text": text[: request["bytes"] + 1]}


def state_of(instance: Any) -> dict[str, Any]:
    """The public attributes that are plain data, and what `get_reward` gives."""
    attributes = dict(getattr(instance, "__dict__", {}))
    for name, _ in inspect.getmembers(type(instance), lambda member: isinstance(member, property)):
        # One that has no value in this episode is left out.
        with contextlib.suppress(Exception):
            attributes[name] = getattr(instance, name)
    if hasattr(instance, "get_reward"):
        attributes["reward"] = float(awaited(instance.get_reward()))
    state = {}
    for name, own in attributes.items():
        value = sorted(own, key=str) if isinstance(own, (set, frozenset)) else own
        try:
            is_small = len(json.dumps(value, allow_nan=False)) <= MAX_ATTRIBUTE_BYTES
        except (TypeError, ValueError, RecursionError):
            continue
        if is_small and not name.startswith("_") and not SECRET.search(name):
            state[name] = value
    return state


class Tools:
    """The tools of one function or class."""

    def __init__(self, setup: dict[str, Any]) -> None:
        self.target = find(load(setup["path"], "rollbook_tools"), setup["name"])
        self.is_class = inspect.isclass(self.target)
        self.instance: Any = None
        if not callable(self.target):
            raise TypeError(f"`{setup['name']}` is no function and no class")
        if inspect.isfunction(self.target) and list(inspect.signature(self.target).parameters)[:1] == ["self"]:
            raise TypeError(f"`{setup['name']}` is a method; name its class, and each public method becomes a tool")

    def specs(self) -> list[Schema]:
        """What is called directly has the name `__call__`."""
        if not self.is_class:
            return [describe("__call__", self.target, self.target)]
        functions = [name for name, _ in inspect.getmembers(self.target, inspect.isfunction)]
        public = [name for name in functions if not name.startswith("_") and name not in LIFECYCLE]
        names = ["__call__"] if "__call__" in functions else public
        if not names:
            raise TypeError(f"the class `{self.target.__name__}` has no public method")
        instance = self.target()
        specs = [describe(name, getattr(instance, name), self.target) for name in names]
        close(instance)
        return specs

    def answer(self, request: dict[str, Any]) -> Reply:
        if "describe" in request:
            return {"specs": self.specs()}
        if "reset" in request:
            self.instance = self.target()
            reset = getattr(self.instance, "reset", None)
            observation = awaited(reset(**accepted(reset, request["reset"]))) if reset else None
            return {"observation": observation if isinstance(observation, str) else None}
        if "finish" in request:
            instance, self.instance = self.instance, None
            state = state_of(instance)
            close(instance)
            return {"state": state}
        return call(getattr(self.instance, request["call"]) if self.is_class else self.target, request)


def close(instance: Any) -> None:
    if hasattr(instance, "close"):
        awaited(instance.close())


def serve(setup: dict[str, Any]) -> tuple[Reply, Callable[[Any], Reply]]:
    def ring(*_: Any) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, ring)
    _, most = resource.getrlimit(resource.RLIMIT_DATA)
    if most == resource.RLIM_INFINITY or setup["memory"] < most:
        resource.setrlimit(resource.RLIMIT_DATA, (setup["memory"], most))
    tools = Tools(setup)
    return {"is_class": tools.is_class}, tools.answer
