"""Joins matrices that read the same input, as llama.cpp's converter does: the first part's rows come first."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from random_model import FORMATS, Tensor, noise

# The last is not the converter's, but llama.cpp's loader takes it in an attention layer.
JOINS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}


def separate_and_joined(tensors: Sequence[Tensor], kinds: Iterator[str]) -> tuple[list[Tensor], list[Tensor]]:
    """The same weights in both layouts. The parts of each joined tensor are made anew, in the next type."""
    rest = {tensor.name: tensor for tensor in tensors}
    separate, joined = [], []
    for block in sorted({name.split(".")[1] for name in rest if name.startswith("blk.")}):
        for whole, roles in JOINS.items():
            names = [f"blk.{block}.{role}.weight" for role in roles]
            if names[0] not in rest:
                continue
            shapes = {name: rest.pop(name).dims for name in names}
            cols = shapes[names[0]][0]
            kind = next(kind for kind in kinds if cols % FORMATS[kind].values == 0)
            parts = [
                Tensor(name, dims, FORMATS[kind].id, noise(name, kind, math.prod(dims), 2 / math.sqrt(cols), 0))
                for name, dims in shapes.items()
            ]
            rows, data = sum(part.dims[1] for part in parts), b"".join(part.data for part in parts)
            separate += parts
            joined.append(Tensor(f"blk.{block}.{whole}.weight", (cols, rows), FORMATS[kind].id, data))
    return [*rest.values(), *separate], [*rest.values(), *joined]
