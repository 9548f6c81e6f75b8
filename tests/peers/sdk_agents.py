"""The crossing's agent in each SDK, as that SDK's quick start would have it. The first argument chooses one.

None knows of rollbook. Each reads its task from standard input, and finds the model by its SDK's own variables.
"""

import asyncio
import json
import os
import sys
from pathlib import Path


def stay_on_loopback(event, arguments):
    """Stops any look-up or connection beyond this machine, such as a trace, and leaves word of it."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        Path("left-loopback").write_text(f"{sys.argv[1]}: {host}")
        raise OSError("only loopback is allowed")


def look() -> str:
    """Looks at the road."""
    return '{"road":"clear"}'


def agents_sdk(task):
    from agents import Agent, Runner, function_tool

    Runner.run_sync(Agent(name="Driver", tools=[function_tool(look)]), task["prompt"])


def agents_sdk_streamed_by_id(task):
    from agents import Agent, Runner, function_tool

    async def run():
        agent = Agent(name="Driver", tools=[function_tool(look)])
        result = Runner.run_streamed(agent, task["prompt"], auto_previous_response_id=True)
        async for _ in result.stream_events():
            pass

    asyncio.run(run())


def agents_sdk_with_schema(task):
    from agents import Agent, Runner, function_tool
    from pydantic import BaseModel

    class Move(BaseModel):
        go: bool

    Runner.run_sync(Agent(name="Driver", tools=[function_tool(look)], output_type=Move), task["prompt"])


def pydantic_ai(task):
    from pydantic_ai import Agent

    Agent("openai:gpt-5.2", tools=[look]).run_sync(task["prompt"])


def langgraph(task):
    from langchain.agents import create_agent

    create_agent("openai:gpt-5.2", tools=[look]).invoke({"messages": [{"role": "user", "content": task["prompt"]}]})


def strands(task):
    from strands import Agent, tool
    from strands.models.openai import OpenAIModel

    Agent(model=OpenAIModel(model_id="gpt-4o"), tools=[tool(look)])(task["prompt"])


def anthropic(task, stream=False):
    from anthropic import Anthropic, beta_tool

    client = Anthropic()
    asked = {"model": "claude-sonnet-4-5", "messages": [{"role": "user", "content": task["prompt"]}]}
    tool = beta_tool(look)
    count = client.messages.count_tokens(tools=[tool.to_dict()], **asked).input_tokens
    turns = client.beta.messages.tool_runner(max_tokens=1024, tools=[tool], stream=stream, **asked)
    messages = [turn.get_final_message() if stream else turn for turn in turns]
    assert messages[0].usage.input_tokens == count


def anthropic_streamed(task):
    anthropic(task, stream=True)


def sagemaker(task):
    from sagemaker.core.token_generator import generate_token
    from sagemaker.train.rft import sagemaker_rft_handler
    from sagemaker.train.rft.adapters.strands import wrap_model
    from strands import Agent, tool
    from strands.models.openai import OpenAIModel

    client = {"api_key": generate_token(region="us-west-2"), "base_url": os.environ["RFT_RUNTIME_ENDPOINT"] + "/v1"}
    agent = Agent(model=wrap_model(OpenAIModel(client_args=client, model_id="default")), tools=[tool(look)])

    @sagemaker_rft_handler
    async def handle(payload):
        await agent.invoke_async(payload["prompt"])
        return {"reward": int(payload["rollout_id"][-1]) / 4}

    asyncio.run(handle(task))


sys.addaudithook(stay_on_loopback)
globals()[sys.argv[1]](json.load(sys.stdin))
