"""Uses the Python package in the folder of a quick crossing. It prints nothing, and fails if anything is amiss."""

import functools
import importlib
import math
import re
import sys
import xml.etree.ElementTree
from pathlib import Path
from statistics import fmean as mean

import pyarrow as pa
import rollbook


def refusal(call):
    try:
        call()
    except rollbook.BadInput as error:
        return str(error)
    raise AssertionError("it was not refused")


store = rollbook.open()
assert "there is no store" in refusal(lambda: store.sql("select 1"))
assert "2 RL steps" in store.run("crossing.toml", {"name": "7", "train.steps": 2})
assert [(run["run"], run["steps"]) for run in store.status()] == [("7", 2)]

odd = 'it\'s "é" \\ \n\U0001f600 \x7f = $x; --'
table = store.sql(
    "select $odd as odd, $ids as ids, count(*) as n from graded_rollouts where step = $step", odd=odd, ids=[1], step=2
)
assert table.to_pylist()[0]["odd"] == odd and table["ids"].to_pylist() == [[1]] and table["n"][0].as_py() >= 12
assert store.sql("select reward from rewards where false").schema.field("reward").type == pa.float64()
assert "rollouts" in refusal(lambda: store.sql("select * from rolouts"))

DIGIT = re.compile(r"\d")
WEIGHTS = {"turns": 0.5, "ignored": {"b", "a"}}
scale = 2


def digits(text):
    return len(DIGIT.findall(text))


def mine(rollout, scale=scale):
    return scale * mean([digits(rollout["messages"][0]["content"])]) + math.floor(WEIGHTS["turns"])


scale = 100
first = store.rescore(mine, run="7")["scores"]
assert first["mean"] == 6 and first["new"] == first["rollouts"] > 0, first
assert store.rescore(mine, run="7")["scores"] == {**first, "new": 0}
WEIGHTS["turns"] = 1.5
second = store.rescore(mine, run="7", dry_run=True)["scores"]
assert second["mean"] == 7 and second["reward"] != first["reward"], second

WEIGHTS["turns"] = object()
assert "`WEIGHTS`" in refusal(lambda: store.rescore(mine))
assert "def" in refusal(lambda: store.rescore(lambda rollout: 1))
assert all("summary" in finding for finding in store.diagnose("7"))

Path("helpers.py").write_text("def twice(number):\n    return 2 * number\n")
sys.path.append(".")
helpers = importlib.import_module("helpers")
twice = helpers.twice


def nested():
    def spanning(rollout):
        text = """<a>
        </a>"""
        return twice(len(xml.etree.ElementTree.fromstring(text).text))

    return spanning


def by_module(rollout):
    return helpers.twice(1)


def negated(function):
    def wrapper(rollout):
        return -function(rollout)

    return functools.update_wrapper(wrapper, function)


assert store.rescore(nested(), run="7", dry_run=True)["scores"]["mean"] == nested()(None) == 18
assert "`helpers`" in refusal(lambda: store.rescore(by_module))
assert "decorator" in refusal(lambda: store.rescore(negated(nested())))
