"""The crossing's tool, on the official SDK. With a port, it speaks HTTP."""

import os
import sys
import time

from mcp.server import MCPServer

server = MCPServer("crossing")
looks = 0


@server.tool()
def look() -> str:
    """Looks at the road."""
    global looks
    looks += 1
    match os.environ.get("MOOD"):
        case "counts":
            return str(looks)
        case "raises":
            raise ValueError("fog")
        case "dies":
            print("the key was", os.environ["ROAD_KEY"], file=sys.stderr, flush=True)
            os._exit(3)
        case "hangs":
            time.sleep(600)
    return '{"road":"clear"}'


if sys.argv[-1].isdigit():
    server.run("streamable-http", port=int(sys.argv[-1]))
else:
    server.run()
