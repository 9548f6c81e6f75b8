"""Runs an installed verifiers environment for rollbook.

The first argument is the settings, as JSON. With `identity FILE` or `tasks FILE` after it, this writes JSON there and
ends. With nothing after it, it listens on $PORT and plays each task that is posted, with the gateway as its model.
It uses none of verifiers' commands, and so uploads nothing.
"""

import asyncio
import contextlib
import hashlib
import importlib.util
import itertools
import json
import math
import os
import random
import shutil
import statistics
import sys
import uuid
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

SETTINGS = json.loads(sys.argv[1])
POLICY = "default"
MAX_TASKS = 1_000_000
# verifiers keeps an HTTP client for each episode until its servers stop.
EPISODES_PER_START = 512


class Refused(Exception):
    """The user must change something."""


def hash_sources() -> list[str]:
    """Hashes the taskset's own code, without importing it."""
    name = SETTINGS["taskset"].rsplit("/", 1)[-1].split("@", 1)[0].replace("-", "_").lower()
    spec = importlib.util.find_spec(name)
    if spec is None:
        return []
    paths = [path for folder in spec.submodule_search_locations or [] for path in sorted(Path(folder).rglob("*.py"))]
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths or [Path(str(spec.origin))]]


def nested_settings(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    from pydantic import BaseModel

    if isinstance(value, BaseModel):
        yield place, value
        for name, inner in value:
            yield from nested_settings(inner, f"{place}.{name}")
    elif isinstance(value, list | dict):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from nested_settings(inner, f"{place}.{key}")


def refuse_remote_parts(config: Any) -> None:
    from verifiers.v1.configs.client import DEFAULT_PRIME_INFERENCE_URL, BaseClientConfig
    from verifiers.v1.runtimes import runtime_is_local

    for place, part in nested_settings(config, "verifiers.config"):
        if place.endswith(".runtime") and not runtime_is_local(part):
            raise Refused(f"{place} is the remote `{part.type}`; use subprocess, docker, podman or apptainer")
        if isinstance(part, BaseClientConfig) and "base_url" not in part.model_fields_set:
            raise Refused(f"{place} would send transcripts to {DEFAULT_PRIME_INFERENCE_URL}; set its `base_url`")


def choose_role(roles: dict[str, Any]) -> str:
    """Finds the role that the policy is trained in."""
    free = [name for name, role in roles.items() if role.model is None and role.client is None]
    chosen: str | None = SETTINGS["role"] or (free[0] if len(free) == 1 else None)
    if chosen is None or chosen not in free:
        raise Refused(f"verifiers.role must name the role to train, among those with no model of their own: {free}")
    return chosen


def configure() -> tuple[Any, str]:
    """Gives the environment's settings, with every role on this machine, and the role to train."""
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.utils.loaders import default_harness_id, harness_class, resolve_env_config

    given = SETTINGS["config"]
    stated = {**given, "taskset": {**given.get("taskset", {}), "id": SETTINGS["taskset"]}}
    roles = agent_config_fields(resolve_env_config(json.loads(json.dumps(stated))))
    trained = choose_role(roles)
    for name, role in roles.items():
        own = stated[name] = dict(given.get(name, {}))
        own.setdefault("runtime", {"type": SETTINGS["runtime"]})
        own["model"] = POLICY if name == trained else role.model or name
        harness = role.harness.id if role.harness else default_harness_id(SETTINGS["taskset"])
        if "harness" not in own and own["runtime"].get("type") == "subprocess" and harness_class(harness).EXECUTES_CODE:
            # verifiers' usual harness would give an exploring policy a shell on this machine.
            if role.harness or harness != "bash":
                raise Refused(
                    f"the harness `{harness}` would run the policy's code on this machine; set verifiers.runtime = "
                    f'"docker", or allow it with verifiers.config.{name}.harness.id = "{harness}"'
                )
            own["harness"] = {"id": "null"}
    config = resolve_env_config(stated)
    refuse_remote_parts(config)
    retries = [config.retries, *(role.retries for role in agent_config_fields(config).values())]
    if any(retry.max_retries or retry.rules for retry in retries):
        raise Refused("verifiers.config has retries, which would put two attempts in one rollout; turn them off")
    if not shutil.which("uv"):
        raise Refused("verifiers starts its harness with uv, which is not installed; run `pip install uv`")
    return config, trained


def load_tasks(config: Any) -> list[Any]:
    from verifiers.v1.utils.loaders import load_taskset

    random.seed(SETTINGS["seed"])
    taskset = load_taskset(config.taskset)
    if not taskset.bounded and SETTINGS["max_tasks"] is None:
        raise Refused("the taskset has no end; set verifiers.max_tasks")
    tasks = list(itertools.islice(taskset, SETTINGS["max_tasks"] or MAX_TASKS + 1))
    if len(tasks) > MAX_TASKS:
        raise Refused(f"the taskset has over {MAX_TASKS} tasks; set verifiers.max_tasks")
    return tasks


def fields_of(task: Any) -> dict[str, Any]:
    return dict(task.data.model_dump(mode="json", exclude_defaults=True, exclude={"idx"}))


def hash_task(task: Any) -> str:
    """Copies of a task hash alike, whatever they are called."""
    fields = {name: value for name, value in fields_of(task).items() if name not in ("id", "name")}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]


def describe_tasks(tasks: list[Any]) -> dict[str, Any]:
    """Gives each task's row. rollbook tells tasks apart by their prompts, which a game's tasks lack or share."""
    prompts = [task.data.prompt_text for task in tasks]
    distinct = len(set(prompts))
    are_alike = distinct * 10 <= len(prompts) or distinct == 1
    records = []
    for index, (task, prompt) in enumerate(zip(tasks, prompts, strict=True)):
        digest = hash_task(task)
        if are_alike or not prompt.strip():
            prompt = f"{prompt}\n\n(task {digest})".strip()
        own = {"task_id": f"task-{index:06}", "prompt": prompt, "verifiers_index": index, "verifiers_hash": digest}
        records.append({**fields_of(task), **own})
    warning = (
        f"warning: {len(tasks)} tasks have only {distinct} different prompts, so they are told apart by their other "
        "fields, and a held-out one may repeat one that is trained on"
    )
    return {"records": records, "notes": [warning] if are_alike else []}


class Servers:
    """One start of an environment's servers, which stop once their last episode is over."""

    def __init__(self, config: Any) -> None:
        from verifiers.v1.utils.loaders import load_environment

        self.env = load_environment(config)
        self.episodes_to_admit = EPISODES_PER_START
        self.episodes_to_end = EPISODES_PER_START
        self.are_up = asyncio.Event()
        self.are_idle = asyncio.Event()
        self.task = asyncio.create_task(self.serve())

    async def serve(self) -> None:
        try:
            async with self.env.serving():
                self.are_up.set()
                await self.are_idle.wait()
        finally:
            self.are_up.set()

    def have_room(self) -> bool:
        return self.episodes_to_admit > 0 and not self.task.done()

    @contextlib.asynccontextmanager
    async def episode(self) -> AsyncIterator[Any]:
        self.episodes_to_admit -= 1
        try:
            await self.are_up.wait()
            if self.task.done():
                self.task.result()
            yield self.env
        finally:
            self.episodes_to_end -= 1
            if self.episodes_to_end == 0:
                self.are_idle.set()


def describe(error: Any) -> str:
    return f"{error.type}: {error.message[-250:]}"


def report_of(episode: Any, role: str) -> dict[str, Any]:
    """Gives what the gateway is told of an episode, and raises if the environment is broken."""
    failed = [trace for trace in episode.traces if not trace.ok and trace.last_error]
    errors = [trace.last_error for trace in failed] + episode.errors
    # The gateway knows whether it was a budget that refused the call.
    if failed and failed[0].agent.name == role and (errors[0].type, errors[0].status_code) == ("ProviderError", 400):
        return {"status": "failed", "error": describe(errors[0])}
    if not episode.ok:
        raise Refused(describe(errors[0]) if errors else "the episode failed")
    # verifiers would score what was left unfinished, although its clock ran while the sampler served others.
    for trace in episode.traces:
        if trace.is_timeout:
            raise Refused(f"it met a time limit of its own: {trace.stop_condition}")
    traces = episode.by_agent.get(role, [])
    if not traces or not all(trace.rewards for trace in traces):
        raise Refused(f"the role `{role}` was given no reward")
    parts: dict[str, list[float]] = {}
    for trace in traces:
        for name, reward in trace.rewards.items():
            if reward is None or not math.isfinite(reward.value):
                raise Refused(f"the reward `{name}` is {reward and reward.score}")
        for name, value in (trace.metrics | {name: reward.score for name, reward in trace.rewards.items()}).items():
            if value is not None and math.isfinite(value):
                parts.setdefault(name, []).append(value)
    metrics = {name: statistics.fmean(values) for name, values in parts.items()}
    return {"reward": statistics.fmean(trace.reward for trace in traces), "metrics": metrics}


async def serve(config: Any, role: str, tasks: list[Any]) -> None:
    import verifiers.v1 as vf
    from aiohttp import ClientSession, web

    started = [Servers(config)]

    async def play(assignment: dict[str, Any]) -> None:
        index = assignment["input"]["verifiers_index"]
        if index >= len(tasks) or hash_task(tasks[index]) != assignment["input"]["verifiers_hash"]:
            raise Refused(f"the taskset's task {index} is not what it was when the run was prepared")
        if not started[-1].have_room():
            started[:] = [servers for servers in started if not servers.task.done()] + [Servers(config)]
        # verifiers takes a key only from a variable, and hides those that are named so from its children.
        variable = f"ROLLBOOK_API_KEY_{uuid.uuid4().hex}"
        os.environ[variable] = assignment["api_key"]
        try:
            client = vf.EvalClientConfig(base_url=assignment["base_url"], api_key_var=variable)
            async with started[-1].episode() as env:
                episode = await env.run_episode(tasks[index], vf.ModelContext(model=POLICY, client=client))
        finally:
            del os.environ[variable]
        url = f"{assignment['base_url']}/complete-rollout"
        headers = {"authorization": f"Bearer {assignment['api_key']}"}
        async with ClientSession() as http, http.post(url, json=report_of(episode, role), headers=headers) as answer:
            if not answer.ok:
                raise Refused(await answer.text())

    async def handle(request: Any) -> Any:
        try:
            await play(await request.json())
        except Exception as error:  # noqa: BLE001
            return web.Response(status=500, text=explain(error))
        return web.Response()

    app = web.Application(client_max_size=1 << 30)
    app.router.add_post("/rollout", handle)
    # rollbook hangs up at an episode's deadline, which must end its processes.
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", int(os.environ["PORT"]), backlog=4096).start()
    await asyncio.Event().wait()


def explain(error: Exception) -> str:
    if isinstance(error, Refused):
        return str(error)
    if type(error).__name__ == "ValidationError" and hasattr(error, "errors"):
        return "; ".join(f"{'.'.join(map(str, part['loc']))}: {part['msg']}" for part in error.errors())
    return f"{type(error).__name__}: {error}"


def main() -> None:
    # Tool servers start in folders of their own, and must find a taskset that lies beside the pipeline.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
    os.environ["PATH"] = os.pathsep.join([os.environ["PATH"], os.path.dirname(sys.executable)])
    if sys.argv[2:3] == ["identity"]:
        Path(sys.argv[3]).write_text(json.dumps(hash_sources()))
        return
    config, role = configure()
    tasks = load_tasks(config)
    if sys.argv[2:3] == ["tasks"]:
        Path(sys.argv[3]).write_text(json.dumps(describe_tasks(tasks)))
        return
    asyncio.run(serve(config, role, tasks))


try:
    main()
except Exception as error:  # noqa: BLE001
    sys.exit(explain(error))
