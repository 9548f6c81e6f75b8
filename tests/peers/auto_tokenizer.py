"""Gives a text's ids by transformers' choice of tokenizer for a folder, and by that folder's tokenizer.json alone."""

import json
import sys
from pathlib import Path

from tokenizers import Tokenizer
from transformers import AutoTokenizer

question = json.loads(Path(sys.argv[1]).read_text())
folder, text = Path(question["folder"]), question["text"]
chosen = AutoTokenizer.from_pretrained(folder).encode(text, add_special_tokens=False)
plain = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, add_special_tokens=False).ids
print(json.dumps({"chosen": chosen, "plain": plain}))
