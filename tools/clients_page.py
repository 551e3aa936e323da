#!/usr/bin/env python3
"""Prints docs/clients.md with its table of agents renewed from web/agents.json."""

import json
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
HEAD = "| Agent | Least context | Tested with | Notes |\n|---|---|---|---|\n"


def row(name: str, agent: dict[str, Any]) -> str:
    tested = f"`{agent['tested']}`" if "tested" in agent else "**Not run**"
    return f"| {agent['title']}: `{name}` | {agent['min_context']:,} | {tested} | {agent['about']} |\n"


def main() -> None:
    agents = json.loads((ROOT / "web" / "agents.json").read_bytes())
    before, _, rest = (ROOT / "docs" / "clients.md").read_text("utf-8").partition(HEAD)
    rows = "".join(row(name, agent) for name, agent in agents.items())
    print(before + HEAD + rows + re.sub(r"\A(\|.*\n)*", "", rest), end="")


if __name__ == "__main__":
    main()
