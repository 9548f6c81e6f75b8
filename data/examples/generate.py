"""Writes the data of the small example pipelines beside itself. Every name and fact in it is made up."""

import json
import random
import sqlite3
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
TASKS, DEMONSTRATIONS = 160, 120

Json = dict[str, Any]
# A task, and the messages of a good agent after its prompt.
Case = tuple[Json, list[Json]]


def write(name: str, records: Iterable[Json]) -> None:
    (HERE / name).write_text("".join(json.dumps(record) + "\n" for record in records))


def call(name: str, arguments: Json, result: object) -> list[Json]:
    function = {"name": name, "arguments": json.dumps(arguments)}
    return [
        {"role": "assistant", "tool_calls": [{"function": function}]},
        {"role": "tool", "content": json.dumps(result, separators=(",", ":"))},
    ]


def say(text: str) -> list[Json]:
    return [{"role": "assistant", "content": text}]


def order_changes(rng: random.Random) -> Iterable[Case]:
    cities = ["Oslo", "Lima", "Cairo", "Perth", "Quito", "Turin"]
    for number in rng.sample(range(1000, 10000), TASKS + DEMONSTRATIONS):
        order_id, status, (city, wanted) = str(number), rng.choice(["open", "open", "shipped"]), rng.sample(cities, 2)
        after = {"order_id": order_id, "status": status, "city": city}
        messages = call("lookup", {"order_id": order_id}, {"status": status})
        is_cancel = rng.random() < 0.5
        if status == "shipped":
            messages += say("It has shipped already.")
        elif is_cancel:
            after["status"] = "cancelled"
            messages += call("cancel", {"order_id": order_id}, {"changed": 1}) + say("Done.")
        else:
            after["city"] = wanted
            messages += call("redirect", {"order_id": order_id, "city": wanted}, {"changed": 1}) + say("Done.")
        prompt = f"Cancel order {order_id}." if is_cancel else f"Send order {order_id} to {wanted}."
        yield (
            {"prompt": prompt, "order_id": order_id, "status": status, "city": city, "expected": {"orders": [after]}},
            messages,
        )


def shop_questions(rng: random.Random) -> Iterable[Case]:
    kinds = ["lamp", "chair", "desk", "rug", "shelf"]
    items = [{"kind": rng.choice(kinds), "price": rng.randint(10, 99), "stock": rng.randint(1, 99)} for _ in range(400)]
    write("shop-items.jsonl", items)
    database = sqlite3.connect(":memory:")
    database.execute("create table items (kind, price, stock)")
    database.executemany("insert into items values (:kind, :price, :stock)", items)
    forms = [
        ("How many {} items cost more than {}?", "select count(*) from items where kind = '{}' and price > {}"),
        ("How many {} items cost less than {}?", "select count(*) from items where kind = '{}' and price < {}"),
        (
            "What is the total stock of {} items that cost over {}?",
            "select sum(stock) from items where kind = '{}' and price > {}",
        ),
    ]
    for (question, query), kind, price in rng.sample(
        list(product(forms, kinds, range(20, 90))), TASKS + DEMONSTRATIONS
    ):
        found = database.execute(sql := query.format(kind, price))
        rows = [list(row) for row in found]
        messages = call("query", {"query": sql}, {"columns": [found.description[0][0]], "rows": rows})
        yield {"prompt": question.format(kind, price), "expected": {"rows": rows}}, messages + say(f"{rows[0][0]}.")


def lighthouses(rng: random.Random) -> Iterable[Case]:
    names = [
        f"{a}{b}{c}"
        for a, b, c in product(["Bel", "Cor", "Dun", "Fen", "Mar", "Tol"], "aeiou", ["ra", "vik", "den", "sk"])
    ]
    cases, documents = [], []
    for number, name in enumerate(names, 1):
        year, height, colour = (
            rng.randint(1800, 1950),
            rng.randint(12, 70),
            rng.choice(["red", "white", "green", "black"]),
        )
        title, text = f"{name} lighthouse", f"It was built in {year}. It is {height} metres tall, and painted {colour}."
        documents.append({"id": number, "title": title, "text": text})
        for question, answer in [
            ("When was {} built?", year),
            ("How tall is {}?", height),
            ("What colour is {}?", colour),
        ]:
            messages = call("search", {"words": name}, [{"id": number, "title": title}]) + call(
                "read", {"id": number}, {"text": text}
            )
            task = {"prompt": question.format(f"the {title}"), "expected": str(answer)}
            cases.append((task, messages + say(f"<final_output>{answer}</final_output>")))
    write("lighthouse-documents.jsonl", documents)
    return rng.sample(cases, TASKS + DEMONSTRATIONS)


def claims(rng: random.Random) -> Iterable[Case]:
    """A tenth of the demonstrations guess, and a tenth use a tag that the prompt does not ask for."""
    actions = {"damaged": "refund", "lost": "reship", "late": "credit", "delivered": "deny"}
    for number in rng.sample(range(1000, 10000), 4 * TASKS + DEMONSTRATIONS):
        status, tag = rng.choice(list(actions)), "answer" if rng.random() < 0.1 else "final_output"
        shown = {"action": actions[rng.choice(list(actions)) if rng.random() < 0.1 else status]}
        task = {"prompt": f"Order {number} is {status}.", "expected": {"action": actions[status]}}
        yield task, say(f"<{tag}>{json.dumps(shown)}</{tag}>")


def main() -> None:
    makers: dict[str, Callable[[random.Random], Iterable[Case]]] = {
        "order": order_changes,
        "shop": shop_questions,
        "lighthouse": lighthouses,
        "claim": claims,
    }
    for name, make in makers.items():
        cases = list(make(random.Random(name)))
        write(f"{name}-tasks.jsonl", (task for task, _ in cases[:-DEMONSTRATIONS]))
        conversations = (
            [{"role": "user", "content": task["prompt"]}, *messages] for task, messages in cases[-DEMONSTRATIONS:]
        )
        write(f"{name}-demonstrations.jsonl", ({"messages": messages} for messages in conversations))


main()
