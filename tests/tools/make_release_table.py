#!/usr/bin/env python3
"""Prints a release's keys and tensor table in the form of models/tables/releases. It reads only the files' headers.

keys      [name, type, value] of the first shard. Of the vocabulary's lists only the length is kept.
layouts   Each distinct list of [name, dims] that a run of tensors has, without the prefix "blk.N.".
shards    Each has its file, size, data_start and `runs`: [prefix, index of the layout, the tensors' types].
          Tensors lie in this order, each at the next multiple of the alignment.
"""

from __future__ import annotations

import argparse
import itertools
import json
import re
from pathlib import Path
from typing import Any

from gguf_reader import TYPE_NAMES, read_header
from gguf_writer import Entry, Keys

# The publishers' own texts, and notes that Moraine does not read.
OMITTED = re.compile(r"tokenizer\.chat_template|general\.(description|tags|repo_url|filler)|quantize\..*")


def kept_keys(keys: Keys) -> list[Any]:
    return [
        [name, kind, len(value) if name.startswith("tokenizer.") and kind.endswith("[]") else value]
        for name, (kind, value) in keys.items()
        if not OMITTED.fullmatch(name)
    ]


def prefix_of(entry: Entry) -> str:
    match = re.match(r"blk\.\d+\.", entry.name)
    return match[0] if match else ""


def runs_of(entries: list[Entry], layouts: list[Any]) -> list[Any]:
    """Adds to `layouts` those that are new."""
    runs = []
    for prefix, group in itertools.groupby(entries, prefix_of):
        run = list(group)
        layout = [[entry.name.removeprefix(prefix), entry.dims] for entry in run]
        if layout not in layouts:
            layouts.append(layout)
        runs.append([prefix, layouts.index(layout), " ".join(TYPE_NAMES[entry.type_id] for entry in run)])
    return runs


def one_a_line(rows: list[Any]) -> str:
    return "[" + ",".join(f"\n  {json.dumps(row, separators=(',', ':'))}" for row in rows) + "]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", type=Path, nargs="+", help="all of them, in order")
    paths = parser.parse_args().shards
    headers = [read_header(path) for path in paths]
    layouts: list[Any] = []
    shards = ",\n".join(
        f' {{"file": {json.dumps(path.name)}, "size": {path.stat().st_size}, "data_start": {header.data_start}, '
        f'"runs": {one_a_line(runs_of(header.entries, layouts))}}}'
        for path, header in zip(paths, headers)
    )
    keys = one_a_line(kept_keys(headers[0].keys))
    print(f'{{"keys": {keys},\n"layouts": {one_a_line(layouts)},\n"shards": [\n{shards}]}}')


if __name__ == "__main__":
    main()
