"""A refund desk, as a verifiers taskset. Nothing in it knows of rollbook."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

import verifiers.v1 as vf

__all__ = ["DeskTaskset"]

ACTIONS = {"damaged": "refund", "lost": "reship", "late": "credit", "delivered": "deny"}
RULES = (
    "You run the refund desk. Look up the order. If it is damaged: refund. If lost: reship. If late: credit. "
    "If delivered: deny. Then answer with that one word."
)


def status_of(order_id: str) -> str:
    return random.Random(order_id).choice(list(ACTIONS))


class Orders(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "orders"

    @vf.tool
    def lookup(self, order_id: str) -> str:
        """Gives the status of an order."""
        return status_of(order_id)


class DeskData(vf.TaskData):
    action: str


class DeskTask(vf.Task[DeskData]):
    @vf.reward(weight=0.7)
    async def right_action(self, trace: vf.Trace[DeskData]) -> float:
        reply = (trace.last_reply or "").lower()
        return float([action for action in ACTIONS.values() if action in reply] == [self.data.action])

    @vf.reward(weight=0.3)
    async def looked_up(self, trace: vf.Trace[DeskData]) -> float:
        return float(any(message.role == "tool" for message in trace.messages))


class DeskConfig(vf.TasksetConfig):
    tools: vf.SharedToolsetConfig = vf.SharedToolsetConfig()


class DeskTaskset(vf.Taskset[DeskTask, DeskConfig]):
    INFINITE = True

    @classmethod
    def toolsets(cls, config: DeskConfig) -> list[vf.Toolset[Any]]:
        return [Orders(config.tools)]

    def load(self) -> Iterator[DeskTask]:
        for order_id in map(str, itertools.count(1000)):
            prompt = f"What should we do about order {order_id}?"
            data = DeskData(system_prompt=RULES, prompt=prompt, action=ACTIONS[status_of(order_id)])  # type: ignore[call-arg]
            yield DeskTask(data, self.config.task)


# verifiers runs this file again, as the tool's server.
if __name__ == "__main__":
    Orders.run()
