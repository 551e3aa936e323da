"""A JSON file of results, with one measurement on each line."""

import json
from pathlib import Path
from typing import Any

Results = dict[str, Any]


def read(path: Path) -> Results:
    """Empty until something has been added."""
    return json.loads(path.read_text()) if path.exists() else {}


def add(path: Path, name: str, value: object) -> Results:
    """Returns all that the file then holds."""
    results = read(path) | {name: value}
    lines = (f" {json.dumps(key)}: {json.dumps(results[key])}" for key in sorted(results))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return results
