"""Prints the rows of each query, as DuckDB gives them with no extension."""

import json
import sys
from pathlib import Path

import duckdb

database = duckdb.connect(config={"autoinstall_known_extensions": False})
print(json.dumps([database.sql(query).fetchall() for query in json.loads(Path(sys.argv[1]).read_text())]))
