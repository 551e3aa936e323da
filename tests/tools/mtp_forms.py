#!/usr/bin/env python3
"""Writes a random model and its MTP layer in every form that is published, and in some that are refused."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Mapping
from pathlib import Path

from gguf_writer import Keys
from joined_tensors import separate_and_joined
from random_model import FORMATS, VARIANTS, Builder, Tensor, Variant, model_keys, mtp_keys, write_file

I64 = 27


def renamed(tensors: list[Tensor], names: Mapping[str, str]) -> list[Tensor]:
    for old, new in names.items():
        tensors = [tensor._replace(name=tensor.name.replace(old, new)) for tensor in tensors]
    return tensors


def zeros(name: str, cols: int, rows: int) -> Tensor:
    return Tensor(name, (cols, rows), FORMATS["F32"].id, bytes(4 * cols * rows))


def forms(variant: Variant) -> dict[str, tuple[Keys, list[Tensor]]]:
    keys, model = mtp_keys(variant), Builder(variant).model()
    layer, joined = separate_and_joined(Builder(variant).mtp_layer(), itertools.cycle(FORMATS))
    block, ratios = f"blk.{variant.layers}.", "qwen4exp.attention.compress_ratios"
    hc, norm = f"{block}nextn.hc_head_", f"{block}nextn.shared_head_norm"
    embedding = zeros("token_embd.weight", variant.width, variant.vocabulary)
    no_hc = [tensor for tensor in layer if hc not in tensor.name]
    return {
        "model": (model_keys(variant), model),
        "model-with-layer": (keys, model + layer),
        "model-without-its-hc": (keys, model + no_hc),
        "shared": (keys, layer),
        "joined": (keys, joined),
        "self-contained": (keys, [*layer, embedding, embedding._replace(name="output.weight")]),
        "short-ratios": (keys | {ratios: model_keys(variant)[ratios]}, layer),
        "sparse": (keys | {ratios: ("i32[]", [*keys[ratios][1][:-1], 4])}, layer),
        "no-indexer": (keys, [tensor for tensor in layer if "indexer" not in tensor.name]),
        "old-hc": (keys, renamed(layer, {hc: "output_hc_"})),
        "old-norm": (keys, renamed(layer, {f"{hc}norm": norm})),
        "old-hc-and-norm": (keys, renamed(layer, {f"{hc}norm": norm, hc: "output_hc_"})),
        "strata": (keys | {"general.architecture": ("str", "qwen4exp-mtp")}, layer),
        "qwen35": (keys | {"general.architecture": ("str", "qwen35moe")}, layer),
        "fewer-experts": (keys | {"qwen4exp.expert_count": ("u32", 12)}, layer),
        "other-vocabulary": (keys, [*layer, zeros("token_embd.weight", variant.width, 7)]),
        "short-head": (keys, [*layer, zeros("output.weight", variant.width, 7)]),
        "mapped-head": (keys, [*layer, Tensor("d2t", (7,), I64, bytes(56))]),
        "no-hc": (keys, no_hc),
        "other-base": (keys | {"qwen4exp.rope.freq_base": ("f32", 1e6)}, layer),
        "other-tokens": (keys | {"tokenizer.ggml.tokens": ("str[]", ["a", "b"])}, layer),
        "other-gating": (keys | {"qwen4exp.expert_gating_func": ("u32", 2)}, layer),
        "second-layer": (keys, [*layer, zeros(f"blk.{variant.layers + 1}.attn_q.weight", 7, 1)]),
        "stray": (keys, [*layer, zeros("output.bias", 1, 1)]),
        "bias": (keys, [*layer, zeros(f"{block}attn_q.bias", 7, 1)]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variant", choices=VARIANTS)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    for name, (keys, tensors) in forms(VARIANTS[arguments.variant]).items():
        write_file(arguments.folder / f"{name}.gguf", keys, tensors)


if __name__ == "__main__":
    main()
