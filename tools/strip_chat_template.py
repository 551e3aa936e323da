#!/usr/bin/env python3
"""Copies a GGUF file without its Jinja chat template, which belongs to the model's publisher."""

import argparse
import io
import struct
from pathlib import Path

TEMPLATE_KEY = b"tokenizer.chat_template"
STRING, ARRAY = 8, 9
SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}


def number(file: io.BytesIO, size: int) -> int:
    return int.from_bytes(file.read(size), "little")


def value(file: io.BytesIO, kind: int) -> bytes:
    """The bytes of a scalar or string, or of an array's elements."""
    if kind == ARRAY:
        element = number(file, 4)
        return b"".join(value(file, element) for _ in range(number(file, 8)))
    return file.read(number(file, 8) if kind == STRING else SCALAR_BYTES[kind])


def stripped(data: bytes) -> bytes:
    file = io.BytesIO(data)
    signature, tensor_count, key_count = struct.unpack("<8sQQ", file.read(24))
    alignment, keys = 32, []
    for _ in range(key_count):
        start = file.tell()
        name = value(file, STRING)
        content = value(file, number(file, 4))
        if name == b"general.alignment":
            alignment = int.from_bytes(content, "little")
        if name != TEMPLATE_KEY:
            keys.append(data[start : file.tell()])
    start = file.tell()
    for _ in range(tensor_count):
        value(file, STRING)
        file.read(8 * number(file, 4) + 12)  # dimensions, type and offset
    end = file.tell()
    header = struct.pack("<8sQQ", signature, tensor_count, len(keys)) + b"".join(keys) + data[start:end]
    return header + bytes(-len(header) % alignment) + data[end + -end % alignment :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    arguments = parser.parse_args()
    arguments.target.write_bytes(stripped(arguments.source.read_bytes()))


if __name__ == "__main__":
    main()
