"""Encodes GGUF headers, with the standard library only."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# A key's type, such as "u32" or "str[]", and its value.
Keys = dict[str, tuple[str, Any]]

ALIGNMENT = 32
ARRAY = 9
VALUE_TYPES = {
    "u8": (0, "B"), "i8": (1, "b"), "u16": (2, "H"), "i16": (3, "h"), "u32": (4, "I"), "i32": (5, "i"),
    "f32": (6, "f"), "bool": (7, "?"), "str": (8, ""), "u64": (10, "Q"), "i64": (11, "q"), "f64": (12, "d"),
}  # fmt: skip
NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5


class Entry(NamedTuple):
    """A row of the tensor table."""

    name: str
    dims: Sequence[int]  # fastest first
    type_id: int
    offset: int


def padding(size: int, alignment: int = ALIGNMENT) -> bytes:
    return bytes(-size % alignment)


def text(value: str) -> bytes:
    data = value.encode()
    return struct.pack("<Q", len(data)) + data


def typed(kind: str, value: Any) -> bytes:
    tag, code = VALUE_TYPES[kind.removesuffix("[]")]
    if kind.endswith("[]"):
        prefix, values = struct.pack("<IIQ", ARRAY, tag, len(value)), value
    else:
        prefix, values = struct.pack("<I", tag), [value]
    return prefix + (struct.pack(f"<{len(values)}{code}", *values) if code else b"".join(map(text, values)))


def header(keys: Mapping[str, tuple[str, Any]], entries: Sequence[Entry]) -> bytes:
    """Without the padding that follows it."""
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(entries), len(keys))]
    parts += [text(name) + typed(*value) for name, value in keys.items()]
    for name, dims, type_id, offset in entries:
        parts += [text(name), struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, type_id, offset)]
    return b"".join(parts)


def vocabulary_keys(words: Sequence[str], added: Sequence[str], size: int) -> Keys:
    """A byte-level BPE vocabulary: the 256 bytes, `words`, the `added` tokens and padding up to `size`.

    Each word is one merge: a token listed before it, and one more letter.
    """
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [*map(chr, visible), *map(chr, range(256, 512 - len(visible))), *words]
    kinds = [NORMAL] * len(tokens) + [CONTROL if token.startswith("<|") else USER_DEFINED for token in added]
    unused = [f"[PAD{index}]" for index in range(len(kinds), size)]
    return {
        "tokenizer.ggml.tokens": ("str[]", [*tokens, *added, *unused]),
        "tokenizer.ggml.token_type": ("i32[]", kinds + [UNUSED] * len(unused)),
        "tokenizer.ggml.merges": ("str[]", [f"{word[:-1]} {word[-1]}" for word in words]),
    }
