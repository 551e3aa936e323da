#!/usr/bin/env python3
"""Writes src/format/codebooks/*.inc from the `gguf` package.

The codebooks are constants of the file format and cannot be derived. They are the work of the ggml
authors (MIT licence).
"""

from pathlib import Path

import gguf.quants
import numpy as np

FOLDER = Path(__file__).resolve().parents[1] / "src" / "format" / "codebooks"
TYPES = {
    "iq1": "IQ1_S",
    "iq2_xxs": "IQ2_XXS",
    "iq2_xs": "IQ2_XS",
    "iq2_s": "IQ2_S",
    "iq3_xxs": "IQ3_XXS",
    "iq3_s": "IQ3_S",
}
BYTES_PER_LINE = 32


def source(type_name: str) -> str:
    """One hexadecimal literal for each entry: signed bytes, the first value lowest."""
    quant = getattr(gguf.quants, type_name)
    quant.init_grid()
    grid = quant.grid[0, 0].astype(np.int8)
    literals = [f"0x{entry.tobytes()[::-1].hex()}," for entry in grid]
    step = BYTES_PER_LINE // grid.shape[1]
    lines = [" ".join(literals[first : first + step]) for first in range(0, len(literals), step)]
    credit = f"/* The {type_name} codebook, by the ggml authors (MIT). Written by tools/write_codebooks.py. */"
    return "\n".join([credit, *lines, ""])


def main() -> None:
    for name, type_name in TYPES.items():
        (FOLDER / f"{name}.inc").write_text(source(type_name))


if __name__ == "__main__":
    main()
