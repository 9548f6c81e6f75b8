"""rollbook from Python: `rollbook.open(store)` gives a `Store`, whose methods run the `rollbook` binary."""

from rollbook._command import BadInput, Gated, RollbookError
from rollbook._store import Store, open

__all__ = ["BadInput", "Gated", "RollbookError", "Store", "open"]
