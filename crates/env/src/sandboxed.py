"""Runs inside the sandbox: lowers its own limits for good, and then runs the agent's text from standard input."""

import math
import os
import resource
import sys
import traceback

language, memory, seconds = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
source = sys.stdin.buffer.read().decode()
for limit, most in [
    (resource.RLIMIT_AS, memory),
    (resource.RLIMIT_CPU, seconds),
    (resource.RLIMIT_NPROC, 64),
    (resource.RLIMIT_CORE, 0),
]:
    resource.setrlimit(limit, (most, most))
# It tells a sandbox that works from one that failed to start.
print(end="\0", flush=True)
os.dup2(1, 2)
sys.stderr = sys.stdout
try:
    if language == "expression":
        print(eval(source.strip(), vars(math).copy()))
    else:
        exec(compile(source, "<code>", "exec"), {"__name__": "__main__"})  # noqa: S102
except Exception as error:  # noqa: BLE001
    print("".join(traceback.format_exception_only(error)), end="")
    sys.exit(1)
