#!/usr/bin/env python3
"""Turns the JSON dump of a release's headers into GGUF files of the real size that take no room.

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

from gguf_writer import ALIGNMENT, Entry, Keys, header, typed, vocabulary_keys

SPACE = "\u0120"  # as byte-level BPE spells it
ADDED_TOKENS = """
    <|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|> <|box_start|> <|box_end|>
    <|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|> <|video_pad|>
    <tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|>
    <|file_sep|> <tool_response> </tool_response> <think> </think>
""".split()
FILLER_KEY = "general.filler"


def stand_in_vocabulary(keys: Keys) -> Keys:
    """As many tokens as the dump counts, with the added ones at their real ids."""
    first_added = keys["qwen4exp.ple.eos_token_id"][1]
    spellings = (s for n in range(1, 5) for s in itertools.product(string.ascii_lowercase, repeat=n))
    words = [SPACE + "".join(s) for s in itertools.islice(spellings, first_added - 256)]
    return vocabulary_keys(words, ADDED_TOKENS, keys["tokenizer.ggml.tokens"][1]["count"])


def shard_header(shard: dict[str, Any]) -> bytes:
    """A header that ends where the real one does, to within the alignment."""
    keys: Keys = {name: (kind, value) for name, kind, value in shard["metadata"]}
    entries = [Entry(name, dims, type_id, offset) for name, dims, _, type_id, offset in shard["tensors"]]
    if "tokenizer.ggml.tokens" in keys:
        keys |= stand_in_vocabulary(keys)
    data = header(keys, entries)
    room = min(shard["data_start"], shard["size"]) - len(data)
    if room < ALIGNMENT:
        return data
    overhead = 8 + len(FILLER_KEY) + len(typed("str", ""))
    return header(keys | {FILLER_KEY: ("str", "." * (room - overhead))}, entries)


def write_release(dump: Path, folder: Path) -> Path:
    shards = json.loads(dump.read_text("utf-8"))["shards"]
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / Path(shard["file"]).name for shard in shards]
    for shard, path in zip(shards, paths, strict=True):
        with path.open("wb") as file:
            file.write(shard_header(shard))
            file.truncate(shard["size"])
    return paths[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("header", type=Path, help="the JSON dump")
    parser.add_argument("folder", type=Path, help="receives the shards")
    arguments = parser.parse_args()
    print(write_release(arguments.header, arguments.folder))


if __name__ == "__main__":
    main()
