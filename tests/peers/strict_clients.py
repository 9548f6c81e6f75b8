"""Holds the gateway's answers, whole and streamed, to the types of OpenAI's and Anthropic's own clients.

Each answer is a thought, a text and two calls. It is sent back once, so that the caller can see whether that branches.
"""

from anthropic import Anthropic
from openai import OpenAI

USER = {"role": "user", "content": "red"}
ARGUMENTS = ['{"b":1}', "{}"]


def in_responses(is_streamed):
    client = OpenAI(_strict_response_validation=True)
    asked = {"model": "m", "tools": [{"type": "function", "name": "look", "parameters": {}, "strict": False}]}
    if is_streamed:
        with client.responses.stream(input=[USER], **asked) as stream:
            deltas = [event.delta for event in stream if event.type.endswith(".delta")]
            response = stream.get_final_response()
        assert deltas == ["hm", response.output_text, *ARGUMENTS], deltas
    else:
        response = client.responses.create(input=[USER], **asked)
        assert client.responses.input_tokens.count(input=[USER], **asked).input_tokens == response.usage.input_tokens
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text.strip()) == ("hm", "hello")
    assert [call.arguments for call in calls] == ARGUMENTS
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "clear"} for call in calls]
    client.responses.create(input=[USER, *response.output, *results], **asked)
    assert [model.id for model in client.models.list()] == ["default"]


def in_messages(is_streamed):
    client = Anthropic(_strict_response_validation=True)
    asked = {"model": "m", "max_tokens": 999, "tools": [{"name": "look", "input_schema": {"type": "object"}}]}
    if is_streamed:
        with client.messages.stream(messages=[USER], **asked) as stream:
            message = stream.get_final_message()
    else:
        message = client.messages.create(messages=[USER], **asked)
    thought, text, *calls = message.content
    assert (thought.thinking, text.text.strip(), message.stop_reason) == ("hm", "hello", "tool_use")
    assert [call.input for call in calls] == [{"b": 1}, {}] and message.usage.output_tokens > 0
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "clear"} for call in calls]
    history = [USER, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    client.messages.create(messages=history, **asked)


for speak in [in_responses, in_messages]:
    for is_streamed in [False, True]:
        speak(is_streamed)
