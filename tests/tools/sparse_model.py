#!/usr/bin/env python3
"""Turns a release's table, from models/tables/releases, into GGUF files of the real size that take no room.

Keys and tensor tables are the release's. The vocabulary is made up and every weight is zero. Prints the
path of the first shard.
"""

# Long lists of words read better as text.
# ruff: noqa: SIM905
from __future__ import annotations

import argparse
import itertools
import json
import string
from pathlib import Path
from typing import Any

from gguf_reader import tensor_bytes
from gguf_writer import ALIGNMENT, Entry, Keys, header, typed, vocabulary_keys
from random_model import FORMATS

SPACE = "\u0120"  # as byte-level BPE spells it
ADDED_TOKENS = """
    <|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|> <|box_start|> <|box_end|>
    <|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|> <|video_pad|>
    <tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|>
    <|file_sep|> <tool_response> </tool_response> <think> </think>
""".split()
FILLER_KEY = "general.filler"


def stand_in_vocabulary(keys: Keys) -> Keys:
    """As many tokens as the release has, with the added ones at their real ids."""
    first_added = keys["qwen4exp.ple.eos_token_id"][1]
    spellings = (s for n in range(1, 5) for s in itertools.product(string.ascii_lowercase, repeat=n))
    words = [SPACE + "".join(s) for s in itertools.islice(spellings, first_added - 256)]
    return vocabulary_keys(words, ADDED_TOKENS, keys["tokenizer.ggml.tokens"][1])


def tensor_table(shard: dict[str, Any], layouts: list[Any]) -> list[Entry]:
    entries, offset = [], 0
    for prefix, layout, types in shard["runs"]:
        for (name, dims), type_name in zip(layouts[layout], types.split(), strict=True):
            entries.append(Entry(prefix + name, dims, FORMATS[type_name].id, offset))
            offset += tensor_bytes(dims, FORMATS[type_name].id)
            offset += -offset % ALIGNMENT
    return entries


def shard_header(shard: dict[str, Any], keys: Keys, entries: list[Entry]) -> bytes:
    """A header that ends where the real one does, to within the alignment."""
    data = header(keys, entries)
    room = min(shard["data_start"], shard["size"]) - len(data)
    if room < ALIGNMENT:
        return data
    overhead = 8 + len(FILLER_KEY) + len(typed("str", ""))
    return header(keys | {FILLER_KEY: ("str", "." * (room - overhead))}, entries)


def write_release(table: Path, folder: Path) -> Path:
    release = json.loads(table.read_text("utf-8"))
    keys: Keys = {name: (kind, value) for name, kind, value in release["keys"]}
    keys |= stand_in_vocabulary(keys)
    split_keys = {name: value for name, value in keys.items() if name.startswith("split.")}
    folder.mkdir(parents=True, exist_ok=True)
    for index, shard in enumerate(release["shards"]):
        own_keys = split_keys | {"split.no": ("u16", index)} if index else keys
        with (folder / shard["file"]).open("wb") as file:
            file.write(shard_header(shard, own_keys, tensor_table(shard, release["layouts"])))
            file.truncate(shard["size"])
    return folder / release["shards"][0]["file"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a file that make_release_table.py printed")
    parser.add_argument("folder", type=Path, help="receives the shards")
    arguments = parser.parse_args()
    print(write_release(arguments.table, arguments.folder))


if __name__ == "__main__":
    main()
