"""Reads GGUF files that are known to be sound, with the standard library only."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gguf_writer import ALIGNMENT, ARRAY, VALUE_TYPES, Entry, Keys
from random_model import ALL_FORMATS, Tensor

KINDS = {tag: kind for kind, (tag, _) in VALUE_TYPES.items()}
TYPE_NAMES = {layout.id: name for name, layout in ALL_FORMATS.items()}


class Header(NamedTuple):
    keys: Keys
    entries: list[Entry]
    data_start: int


def tensor_bytes(dims: Sequence[int], type_id: int) -> int:
    layout = ALL_FORMATS[TYPE_NAMES[type_id]]
    return math.prod(dims) // layout.values * layout.size


def scalar(file: BinaryIO, kind: str) -> Any:
    if kind == "str":
        return file.read(scalar(file, "u64")).decode()
    code = "<" + VALUE_TYPES[kind][1]
    return struct.unpack(code, file.read(struct.calcsize(code)))[0]


def typed(file: BinaryIO) -> tuple[str, Any]:
    if (tag := scalar(file, "u32")) != ARRAY:
        return KINDS[tag], scalar(file, KINDS[tag])
    kind = KINDS[scalar(file, "u32")]
    return f"{kind}[]", [scalar(file, kind) for _ in range(scalar(file, "u64"))]


def entry(file: BinaryIO) -> Entry:
    name, dims = scalar(file, "str"), [scalar(file, "u64") for _ in range(scalar(file, "u32"))]
    return Entry(name, dims, scalar(file, "u32"), scalar(file, "u64"))


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        tensor_count, key_count = struct.unpack("<8xQQ", file.read(24))
        keys = {scalar(file, "str"): typed(file) for _ in range(key_count)}
        entries = [entry(file) for _ in range(tensor_count)]
        alignment = keys.get("general.alignment", ("u32", ALIGNMENT))[1]
        return Header(keys, entries, file.tell() + -file.tell() % alignment)


def read_file(path: Path) -> tuple[Keys, list[Tensor]]:
    """What random_model.write_file takes."""
    keys, entries, data_start = read_header(path)
    data = path.read_bytes()[data_start:]
    return keys, [
        Tensor(name, dims, type_id, data[offset : offset + tensor_bytes(dims, type_id)])
        for name, dims, type_id, offset in entries
    ]
