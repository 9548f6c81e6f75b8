"""The crossing as OpenEnv environments: `steps` takes actions, and `tools` has tools. A reset can order a fault."""

import os
import random
import time

from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import Field, field_validator


class Move(Action):
    """Drives on."""

    metres: int = Field(ge=0)

    @field_validator("metres")
    @classmethod
    def be_lucky(cls, metres):
        if metres == 13:
            raise ValueError("unlucky")
        return metres


class Road(Observation):
    view: str
    left: int
    metres: str | None = None


class Steps(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    left = 0

    def reset(self, seed=None, fault=None):
        self.fault = fault
        self.left = 10
        if fault == "reset":
            raise RuntimeError("no road today")
        return Road(view=f"road {random.random() if fault == 'chance' else seed}", left=self.left)

    def step(self, action):
        match self.fault:
            case "raises":
                raise RuntimeError("a pothole")
            case "hangs":
                time.sleep(30)
            case "dies":
                os._exit(3)
            case "lingers":
                # The process lives on for a moment, with its sockets closed.
                os.execvp("sleep", ["sleep", "0.5"])
            case "observation":
                return Road(view="clear", left=0, metres=-1)
        self.left -= action.metres
        return Road(view="clear", left=self.left, reward=action.metres / 10, done=self.left <= 0)

    @property
    def state(self):
        return State(episode_id=str(random.random()), step_count=self.left)


class Tools(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        server = FastMCP("crossing")
        self.looks = 0

        @server.tool
        def look() -> str:
            """Looks at the road."""
            self.looks += 1
            return '{"road":"clear"}'

        super().__init__(server)

    def reset(self, seed=None, **_):
        return Observation()

    def _step_impl(self, action, **_):
        raise NotImplementedError

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        observation.reward = float(os.environ.get("REWARD_OF_A_LOOK", "0"))
        return observation

    @property
    def state(self):
        return State(step_count=self.looks)


steps = create_fastapi_app(Steps, Move, Road, max_concurrent_envs=2)
tools = create_fastapi_app(Tools, CallToolAction, CallToolObservation, max_concurrent_envs=8)
