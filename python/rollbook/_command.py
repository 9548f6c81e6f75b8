"""Runs the binary, passes its progress on, and turns its failures into exceptions."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence


class RollbookError(Exception):
    """A command failed. Trying again may help."""


class BadInput(RollbookError):
    """A query, a file or a setting is wrong, and the message says where."""


class Gated(RollbookError):
    """A gate has paused training."""


ERRORS = {2: BadInput, 3: Gated}


def find_binary() -> str:
    """The wheel's own comes first, since a notebook's PATH often lacks it."""
    schemes = [sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user")]
    folders = [sysconfig.get_path("scripts", scheme) for scheme in schemes]
    found = shutil.which("rollbook", path=os.pathsep.join([*folders, os.environ.get("PATH", "")]))
    if found is None:
        raise RollbookError("the `rollbook` binary is not installed beside this Python, nor on the PATH")
    return found


def run(arguments: Sequence[str], stdin: str = "") -> bytes:
    """Gives what the command prints."""
    # Rewards and tools run in `python3`, which must be the one that has the caller's packages.
    variables = {**os.environ, "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])}
    error_lines: list[str] = []
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as printed:
        given.write(stdin.encode())
        given.seek(0)
        command = [find_binary(), *arguments]
        with subprocess.Popen(command, stdin=given, stdout=printed, stderr=subprocess.PIPE, env=variables) as process:
            try:
                for raw in process.stderr or ():
                    line = raw.decode(errors="replace")
                    if line.startswith("error: "):
                        sys.stderr.writelines(error_lines)
                        error_lines = [line]
                    elif error_lines:
                        error_lines.append(line)
                    else:
                        sys.stderr.write(line)
            except BaseException:
                # A store is whole at any moment, so an interrupted call can simply be made again.
                process.kill()
                raise
        if process.returncode != 0:
            cause = "".join(error_lines).removeprefix("error: ").strip()
            raise ERRORS.get(process.returncode, RollbookError)(cause or f"rollbook ended with {process.returncode}")
        sys.stderr.writelines(error_lines)
        printed.seek(0)
        return printed.read()
