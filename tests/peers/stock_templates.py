"""Prints published chat templates, from TRL's copies, and how transformers renders conversations with them."""

import json
import sys
from datetime import date
from importlib.metadata import distribution
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

answers = []
for case in json.loads(Path(sys.argv[1]).read_text()):
    template = (
        case["template"] or distribution("trl").locate_file(f"trl/chat_templates/{case['name']}.jinja").read_text()
    )
    # rollbook tells every template the same date.
    options = case["options"] | {"strftime_now": date(2025, 1, 1).strftime}
    texts, _ = render_jinja_template(
        [case["messages"]], case["tools"], chat_template=template, add_generation_prompt=True, **options
    )
    answers.append({"template": template, "text": texts[0]})
print(json.dumps(answers))
