"""The crossing's agent, on the official client. It streams on every other task, and reports its own reward."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from openai import OpenAI

TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}}]


def ask(client, messages, is_streamed):
    if not is_streamed:
        return client.chat.completions.create(model="default", messages=messages, tools=TOOLS).choices[0].message
    options = {"include_usage": True}
    with client.chat.completions.stream(
        model="default", messages=messages, tools=TOOLS, stream_options=options
    ) as stream:
        stream.until_done()
        assert stream.current_completion_snapshot.usage.completion_tokens > 0
        return stream.current_completion_snapshot.choices[0].message


def run(client, task):
    number = int(task["task_id"])
    messages, is_busy, is_streamed = (
        [{"role": "user", "content": task["prompt"]}],
        number % 3 == 0,
        number // 2 % 2 == 0,
    )
    while (message := ask(client, messages, is_streamed)).tool_calls:
        messages.append(message)
        for call in message.tool_calls:
            result = '{"error":"busy, call again"}' if is_busy else '{"road":"clear"}'
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            is_busy = False
    wanted = "stop" if task["input"]["light"] == "red" else "go"
    report = {
        "reward": message.content == f"<final_output>{wanted}</final_output>",
        "metrics": {"streamed": is_streamed},
    }
    client.post("/complete-rollout", body=report, cast_to=object)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        task, status = json.loads(self.rfile.read(int(self.headers["content-length"]))), 200
        try:
            run(SHARED.with_options(base_url=task["base_url"], api_key=task["api_key"]), task)
        except Exception:  # noqa: BLE001
            status = 500
        self.send_response(status)
        self.end_headers()


if "PORT" in os.environ:
    SHARED = OpenAI(api_key="none")
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
else:
    run(OpenAI(), json.load(sys.stdin))
