"""A store, and what can be done with it."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollbook import _command
from rollbook._functions import reference

Location = str | os.PathLike[str]
Reward = Location | Callable[..., Any]


def open(store: Location | None = None) -> "Store":
    """Names the store in a folder or at a URL: by default ROLLBOOK_STORE, or else `rollbook-store`.

    Nothing is read yet. Importing or running a pipeline creates the store.
    """
    location = os.fspath(store or os.environ.get("ROLLBOOK_STORE") or "rollbook-store")
    return Store(location if "://" in location else os.path.abspath(os.path.expanduser(location)))


def as_toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_toml(str(key))} = {as_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    if isinstance(value, str | os.PathLike):
        return json.dumps(os.fspath(value), ensure_ascii=False).replace("\x7f", "\\u007f")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return str(value)
    raise _command.BadInput(f"{value!r} is no text, number, boolean, list or dictionary")


def assignments(flag: str, values: Mapping[str, Any] | None) -> list[str]:
    return [f"--{flag}={name}={as_toml(value)}" for name, value in (values or {}).items()]


def flags(options: Mapping[str, Any]) -> list[str]:
    """Writes each option that is set as the flag of that name. A list repeats its flag."""
    words = []
    for name, given in options.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is not None and value is not False:
                words.append("--" + name.rstrip("_").replace("_", "-") + ("" if value is True else f"={value}"))
    return words


@dataclass(frozen=True)
class Store:
    """Each method runs the command of its name. Its `options` are that command's flags, as in `dry_run=True`."""

    location: str

    def _run(self, command: str, *arguments: str, stdin: str = "") -> bytes:
        return _command.run([command, f"--store={self.location}", *arguments], stdin)

    def _json(self, command: str, *arguments: str) -> list[dict[str, Any]]:
        return list(json.loads(self._run(command, "--format=json", *arguments)))

    def sql(self, query: str, /, **params: Any) -> pa.Table:
        """Runs a query over the tables and views. Each of `params` is the value of `$name` in it."""
        printed = self._run("sql", "--format=parquet", *assignments("param", params), stdin=query)
        return pq.ParquetFile(pa.BufferReader(printed)).read()

    def status(self, run: str | None = None) -> list[dict[str, Any]]:
        """Says where each run stands, or only `run`."""
        return self._json("status", *flags({"run": run}))

    def import_logs(self, paths: Location | Sequence[Location], run: str, **options: Any) -> str:
        """Adds what is new in other tools' logs to `run`, and says how much that was."""
        listed = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
        return self._run("import", *flags({"run": run, **options}), "--", *listed).decode().strip()

    def rescore(
        self,
        reward: Reward | None = None,
        *,
        evaluation: Reward | None = None,
        params: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Scores stored rollouts with a function, a file or a shipped reward, and reports what it would have taught."""
        with tempfile.TemporaryDirectory() as scratch:
            for name, choice in [("reward", reward), ("evaluation", evaluation)]:
                folder = Path(scratch, name)
                folder.mkdir()
                options[name] = reference(choice, folder) if callable(choice) else choice
            return self._json("rescore", *flags(options), *assignments("param", params))[0]

    def diagnose(self, run: str, **options: Any) -> list[dict[str, Any]]:
        """Audits a run's reward, and gives the findings, the gravest first."""
        return self._json("diagnose", *flags({"run": run, **options}))

    def run(self, pipeline: Location, set: Mapping[str, Any] | None = None, **options: Any) -> str:
        """Runs a pipeline file in this store, or resumes it, and gives its summary. `set` overrides keys of the file."""
        return self._run("run", *flags(options), *assignments("set", set), "--", os.fspath(pipeline)).decode().strip()
