import csv
import json

with open("orders.csv") as file:
    STATUSES = {row["order_id"]: row["status"] for row in csv.DictReader(file)}


def lookup(order_id: str) -> str:
    """Gives the status of an order."""
    if order_id not in STATUSES:
        # The model is told of any exception, and can try again.
        raise LookupError("not found")
    return json.dumps({"status": STATUSES[order_id]}, separators=(",", ":"))
