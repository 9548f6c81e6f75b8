"""The crossing as a verifiers taskset. Its setting `faults` breaks the rewards of its tasks in turn."""

import verifiers.v1 as vf

__all__ = ["CrossingTaskset"]


class Road(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def look(self) -> str:
        """Looks at the road."""
        return '{"road":"clear"}'


class CrossingData(vf.TaskData):
    answer: str
    fault: str = ""


class CrossingTask(vf.Task[CrossingData]):
    @vf.reward(weight=0.75)
    async def right(self, trace: vf.Trace) -> float:
        if self.data.fault == "raises":
            raise RuntimeError("the rubric is down")
        if self.data.fault == "nan":
            return float("nan")
        return float(trace.last_reply == f"<final_output>{self.data.answer}</final_output>")

    @vf.reward(weight=0.25)
    async def looked(self, trace: vf.Trace) -> float:
        return float(any(message.role == "tool" for message in trace.messages))

    @vf.metric
    async def turns(self, trace: vf.Trace) -> float:
        return trace.num_turns


class CrossingConfig(vf.TasksetConfig):
    tools: vf.SharedToolsetConfig = vf.SharedToolsetConfig()
    faults: list[str] = [""]  # noqa: RUF012


class CrossingTaskset(vf.Taskset[CrossingTask, CrossingConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Road(config.tools)]

    def load(self):
        for number in range(100, 108):
            light, answer = [("red", "stop"), ("green", "go")][number % 2]
            fault = self.config.faults[number % len(self.config.faults)]
            yield CrossingTask(CrossingData(prompt=f"{number} {light}", answer=answer, fault=fault), self.config.task)


if __name__ == "__main__":
    Road.run()
