import csv
import json

from mcp.server import MCPServer

server = MCPServer("desk")
with open("orders.csv") as file:
    statuses = {row["order_id"]: row["status"] for row in csv.DictReader(file)}


@server.tool()
def lookup(order_id: str) -> str:
    """Gives the status of an order."""
    answer = {"status": statuses[order_id]} if order_id in statuses else {"error": "not found"}
    return json.dumps(answer, separators=(",", ":"))


server.run()
