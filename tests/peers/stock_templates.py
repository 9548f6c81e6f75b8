"""Prints published chat templates, from TRL's copies, and how transformers renders conversations with them."""

import json
import sys
from datetime import date
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

from transformers.utils import chat_template_utils

# rollbook tells every template the same date.
chat_template_utils.datetime = SimpleNamespace(now=lambda: date(2025, 1, 1))

answers = []
for case in json.loads(Path(sys.argv[1]).read_text()):
    template = (
        case["template"] or distribution("trl").locate_file(f"trl/chat_templates/{case['name']}.jinja").read_text()
    )
    texts, _ = chat_template_utils.render_jinja_template(
        [case["messages"]], case["tools"], chat_template=template, add_generation_prompt=True, **case["options"]
    )
    answers.append({"template": template, "text": texts[0]})
print(json.dumps(answers))
