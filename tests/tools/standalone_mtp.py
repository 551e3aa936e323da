#!/usr/bin/env python3
"""Writes pico's MTP layer in its other published form: with its own embedding and head, and sparse attention."""

from __future__ import annotations

import argparse
from pathlib import Path

from gguf_reader import read_file
from random_model import write_file

RATIOS = "qwen4exp.attention.compress_ratios"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pico", type=Path, help="the folder models/pico")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    keys, layer = read_file(arguments.pico / "mtp-pico-shared-Q4_K_M.gguf")
    model = read_file(arguments.pico / "pico-IQ3_S-00001-of-00002.gguf")[1]
    del keys["qwen4exp.nextn_shared_target_tensors"]
    keys[RATIOS] = ("i32[]", [*keys[RATIOS][1][:-1], 4])
    copies = [tensor for tensor in model if tensor.name in ("token_embd.weight", "output.weight")]
    write_file(arguments.output, keys, [*copies, *layer])


if __name__ == "__main__":
    main()
