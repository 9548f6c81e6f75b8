"""An ordinary tool-calling agent. All that it knows of rollbook is the base URL and the key that come with a task."""

import csv
import json
import os
import random
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from openai import OpenAI

with open("orders.csv") as orders, open("tools.json") as tools:
    STATUSES = {row["order_id"]: row["status"] for row in csv.DictReader(orders)}
    TOOLS = json.load(tools)
CLIENT = OpenAI(api_key="given with each task")


def run(task: dict[str, Any]) -> None:
    client = CLIENT.with_options(base_url=task["base_url"], api_key=task["api_key"])
    messages: list[Any] = [{"role": "system", "content": task["system"]}, {"role": "user", "content": task["prompt"]}]
    is_busy = random.Random(task["task_id"]).random() < 0.4
    while True:
        message = client.chat.completions.create(model="default", messages=messages, tools=TOOLS).choices[0].message
        if not message.tool_calls:
            return
        messages.append(message)
        for call in message.tool_calls:
            assert call.type == "function"
            status = STATUSES.get(str(json.loads(call.function.arguments).get("order_id")))
            result = {"status": status} if status and call.function.name == "lookup" else {"error": "not found"}
            if is_busy:
                result, is_busy = {"error": "busy, call again"}, False
            content = json.dumps(result, separators=(",", ":"))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": content})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        status, answer = 200, b""
        try:
            run(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        except Exception as error:  # noqa: BLE001
            status, answer = 500, repr(error).encode()
        self.send_response(status)
        self.end_headers()
        self.wfile.write(answer)


if "PORT" in os.environ:
    ThreadingHTTPServer.request_queue_size = 1024
    ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
else:
    run(json.load(sys.stdin))
