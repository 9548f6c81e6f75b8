"""Runs a notebook in a real kernel, and prints the text of each cell's output."""

import json
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

path = Path(sys.argv[1])
notebook = nbformat.read(path, as_version=4)
NotebookClient(notebook, resources={"metadata": {"path": str(path.parent)}}).execute()
cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
texts = [[out.get("text") or out.data["text/plain"] for out in cell.outputs] for cell in cells]
print(json.dumps(["".join(parts) for parts in texts]))
