#!/usr/bin/env python3
"""Writes a small model of seeded noise, with sizes and types that pico lacks.

a: the real model's proportions: 12 query heads per KV head, table rows of 160, Q2_0 gate and up.
b: floats only, with odd widths, fused gate and up, and the embedding as the output.
c: the other 23 types in turn, in every role, and the most query and indexer heads.
d: qwen35moe, in the types of its releases, with the MTP layer inside.
e: qwen35, with odd widths, the embedding as the output and the MTP layer inside.
f: MXFP4 and NVFP4, the latter with a scale for each matrix and expert, and an FP8 table with its scale.
g: floats only, with YaRN.

VARIANT-mtp writes an MTP layer for a qwen4exp model, as a file of its own: name it mtp-*.gguf. That of a has 16
experts for every 9 of the model's, as the published one has beside a model pruned to 288.
VARIANT-control writes a control vector.

The same variant always gives the same bytes. tests/golden/random_VARIANT.json holds its logits: after any
change here, run tools/pico/make_random_golden.py and make_qwen35_golden.py.
"""

# Long lists of words read better as text.
# ruff: noqa: SIM905
from __future__ import annotations

import argparse
import itertools
import math
import random
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from gguf_writer import ALIGNMENT, Entry, Keys, header, padding, vocabulary_keys

STREAMS, HEAD, INDEX_HEAD, DELTA_HEAD, TAPS = 4, 256, 128, 128, 4
WORDS = ["th", "the", "in", "an"]
ADDED_TOKENS = """<|endoftext|> <|im_start|> <|im_end|> <tool_call> </tool_call> <tool_response>
    </tool_response> <think> </think>""".split()
END_OF_TEXT = 256 + len(WORDS)
MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071]
HEAD_SIZES = [101, 103, 107, 109, 113, 127]  # consecutive primes, as transformers chooses them
EMBEDDING_RMS = 5.0  # far above what a sublayer adds, so that rounding errors do not grow with depth
INPUT_RMS = 0.5  # of a sublayer's input: a normalised stream times a sigmoid
LOGIT_RMS = 3.0
QWEN35_NORMS = {
    "hc_attn": "attn",
    "hc_ffn": "post_attention",
    "output_hc": "output",
    "nextn.hc_head": "nextn.shared_head",
}
FASTEST_DECAY = -158.0  # the least ssm_a of the real model


class Format(NamedTuple):
    """Any bytes make a valid block once its scale is set."""

    id: int
    values: int
    size: int
    unit_rms: float = 1.0  # of random blocks with scale 1
    scale_at: int = 0
    second: float = 0.0  # if set, this multiple of the scale follows it and centres the codes


FORMATS = {
    "F32": Format(0, 1, 4), "Q2_0": Format(42, 64, 18, 1.225), "IQ2_XXS": Format(16, 256, 66, 55.0),
    "Q4_K": Format(12, 256, 144, 258.0, 0, 7.5), "Q4_0": Format(2, 32, 18, 4.64),
    "IQ3_S": Format(21, 256, 110, 140.1), "Q2_K": Format(10, 256, 84, 13.9, 80, 1.5),
    "Q5_1": Format(7, 32, 24, 9.23, 0, -15.5), "IQ1_S": Format(19, 256, 50, 7.3), "F16": Format(1, 1, 2),
    "Q6_K": Format(14, 256, 210, 1366.0, 208), "IQ2_XS": Format(17, 256, 74, 56.0),
    "IQ4_NL": Format(20, 32, 18, 67.4), "Q3_K": Format(11, 256, 110, 43.3, 108),
    "IQ1_M": Format(29, 256, 56, 7.3), "Q8_0": Format(8, 32, 34, 73.9), "BF16": Format(30, 1, 2),
    "IQ3_XXS": Format(18, 256, 98, 142.7), "Q4_1": Format(3, 32, 20, 4.61, 0, -7.5),
    "Q5_K": Format(13, 256, 176, 527.0, 0, 15.5), "IQ2_S": Format(22, 256, 82, 56.5),
    "Q5_0": Format(6, 32, 22, 9.25), "IQ4_XS": Format(23, 256, 136, 1247.0),
}  # fmt: skip
# These have scales of one byte.
FP_FORMATS = {"MXFP4": Format(39, 32, 17, 5.85), "NVFP4": Format(40, 64, 36, 670.0), "F8_E4M3": Format(43, 1, 1, 85.0)}
ALL_FORMATS = FORMATS | FP_FORMATS
FLOATS = ["F32", "F16", "BF16"]


@dataclass(frozen=True)
class Variant:
    layers: int
    attention_interval: int
    width: int
    vocabulary: int
    heads: tuple[int, int]  # query, KV
    delta_heads: tuple[int, int]  # key, value
    experts: tuple[int, int]  # all, used; none for a dense FFN, which has the shared width
    expert_widths: tuple[int, int]  # routed, shared
    types: dict[str, list[str]]  # the tensors of a family take these in turn, where the blocks fit
    fused_and_tied: bool = False
    yarn: tuple[int, float] | None = None  # the original context, and the factor
    # The Qwen3.5 family has none of these.
    hc_rank: int = 0
    indexer: tuple[int, int] = (0, 0)  # heads, budget in tokens
    ngram: tuple[int, int, int] = (0, 0, 0)  # layer, heads, row width

    @property
    def is_qwen35(self) -> bool:
        return not self.hc_rank

    @property
    def architecture(self) -> str:
        return "qwen4exp" if not self.is_qwen35 else "qwen35moe" if self.experts[0] else "qwen35"


FAMILIES = ["table", "vocabulary", "projection", "hc", "narrow", "norm", "gate_up", "down", "shared"]
VARIANTS = {
    "a": Variant(
        layers=7, attention_interval=3, width=320, vocabulary=384, hc_rank=96, heads=(24, 2),
        indexer=(4, 32), delta_heads=(2, 4), experts=(48, 10), expert_widths=(128, 192), ngram=(1, 4, 160),
        types={
            "table": ["IQ4_NL"], "vocabulary": ["Q8_0", "Q5_0"], "hc": ["BF16"], "narrow": ["BF16"],
            "projection": ["Q4_0", "Q3_K", "Q2_0", "Q8_0", "IQ4_XS", "IQ4_NL"], "norm": ["F32"],
            "gate_up": ["Q2_0"], "down": ["Q2_0", "IQ4_NL"], "shared": ["Q2_0", "Q5_0", "Q8_0", "Q4_0"],
        },
    ),
    "b": Variant(
        layers=5, attention_interval=2, width=75, vocabulary=301, hc_rank=11, heads=(5, 1),
        indexer=(3, 12), delta_heads=(3, 3), experts=(13, 5), expert_widths=(21, 38), ngram=(2, 6, 13),
        types=dict.fromkeys(FAMILIES, FLOATS), fused_and_tied=True,
    ),
    "c": Variant(
        layers=8, attention_interval=4, width=256, vocabulary=320, hc_rank=256, heads=(16, 1),
        indexer=(8, 20), delta_heads=(1, 2), experts=(6, 2), expert_widths=(256, 512), ngram=(1, 2, 256),
        types={
            **dict.fromkeys(FAMILIES, list(FORMATS)), "table": ["IQ2_S"], "vocabulary": ["IQ1_M", "Q2_K"],
            "down": list(FORMATS)[16:] + ["Q2_0"],
        },
    ),
    "d": Variant(
        layers=4, attention_interval=2, width=256, vocabulary=320, heads=(8, 1), delta_heads=(1, 2),
        experts=(12, 4), expert_widths=(256, 256),
        types={
            "vocabulary": ["Q8_0", "Q6_K"], "narrow": ["F32"], "norm": ["F32"], "projection": ["Q8_0", "Q4_K", "Q6_K"],
            "gate_up": ["Q4_K"] * 4 + ["Q2_0"] * 2, "down": ["Q5_K", "Q6_K", "Q4_K"], "shared": ["Q8_0"],
        },
    ),
    "e": Variant(
        layers=4, attention_interval=2, width=107, vocabulary=301, heads=(6, 2), delta_heads=(1, 3),
        experts=(0, 0), expert_widths=(0, 2101), types=dict.fromkeys(FAMILIES, FLOATS), fused_and_tied=True,
    ),
    "f": Variant(
        layers=4, attention_interval=2, width=192, vocabulary=301, hc_rank=32, heads=(4, 1),
        indexer=(4, 32), delta_heads=(1, 2), experts=(12, 6), expert_widths=(64, 96), ngram=(0, 2, 160),
        types={
            "table": ["F8_E4M3"], "vocabulary": ["MXFP4", "NVFP4"], "hc": ["BF16"], "narrow": ["BF16"],
            "projection": ["NVFP4", "MXFP4", "NVFP4"], "norm": ["F32"], "shared": ["NVFP4", "MXFP4"],
            "gate_up": ["NVFP4", "NVFP4", "MXFP4", "MXFP4", "MXFP4", "NVFP4", "Q2_0", "Q2_0"],
            "down": ["NVFP4", "MXFP4", "MXFP4", "NVFP4"],
        },
    ),
    "g": Variant(
        layers=4, attention_interval=2, width=64, vocabulary=301, hc_rank=16, heads=(2, 1),
        indexer=(4, 12), delta_heads=(1, 1), experts=(6, 2), expert_widths=(32, 32), ngram=(0, 2, 16),
        types=dict.fromkeys(FAMILIES, FLOATS), yarn=(1024, 4.0),
    ),
}  # fmt: skip


class Tensor(NamedTuple):
    name: str
    dims: Sequence[int]  # fastest first
    type_id: int
    data: bytes


def encode_float(kind: str, value: float) -> bytes:
    return struct.pack("<e" if kind == "F16" else "<f", value)[-FORMATS[kind].size :]


def scatter(data: bytearray, stride: int, at: int, choices: bytes, table: Sequence[bytes]) -> None:
    """Puts table[choices[i]] at offset `at` of record i, one plane of bytes at a time."""
    for index, plane in enumerate(zip(*table, strict=True)):
        data[at + index :: stride] = choices.translate(bytes(plane))


def noise(name: str, kind: str, count: int, rms: float, mean: float) -> bytes:
    """Blocks cannot have a mean, so for them it adds to the RMS."""
    layout, source = ALL_FORMATS[kind], random.Random(name)
    blocks = count // layout.values
    data, choices = bytearray(source.randbytes(blocks * layout.size)), source.randbytes(blocks)
    if kind in FLOATS:
        levels = [mean + rms * math.sqrt(3) * (level - 127.5) / 128 for level in range(256)]
        scatter(data, layout.size, 0, choices, [encode_float(kind, level) for level in levels])
        return bytes(data)
    unit = math.sqrt(rms * rms + mean * mean) / layout.unit_rms
    if kind == "F8_E4M3":  # of unit RMS, like NVFP4: a tensor of its own has the scale
        return bytes(data).replace(b"\x7f", b"\0").replace(b"\xff", b"\x80")
    if kind == "NVFP4":
        for at in range(4):
            data[at :: layout.size] = bytes(0x68 + byte % 23 for byte in source.randbytes(blocks))
        return bytes(data)
    if kind == "MXFP4":
        data[:: layout.size] = bytes(128 + math.floor(math.log2(unit)) + choice % 2 for choice in choices)
        return bytes(data)
    scales = [unit * (0.75 + level / 512) * (-1) ** level for level in range(256)]  # signs cancel any bias
    if kind == "IQ1_M":  # its scale lies in the top nibbles of the last four words
        halves = [int.from_bytes(encode_float("F16", scale), "little") for scale in scales]
        for word in range(4):
            tops = [bytes([(half >> 4 * word & 15) << 4 | source.getrandbits(4)]) for half in halves]
            scatter(data, layout.size, 49 + 2 * word, choices, tops)
        return bytes(data)
    factors = [1.0, layout.second] if layout.second else [1.0]
    fields = [b"".join(encode_float("F16", scale * factor) for factor in factors) for scale in scales]
    scatter(data, layout.size, layout.scale_at, choices, fields)
    return bytes(data)


class Builder:
    """Makes a variant's tensors, each scaled so that its output has a chosen RMS."""

    def __init__(self, variant: Variant) -> None:
        self.variant, self.width = variant, variant.width
        self.wide = variant.width * (1 if variant.is_qwen35 else STREAMS)
        families = variant.types | {"small": FLOATS}
        self.types: dict[str, Iterator[str]] = {name: itertools.cycle(t) for name, t in families.items()}
        self.prefix = ""
        self.tensors: list[Tensor] = []

    def add(self, family: str, name: str, *dims: int, rms: float, mean: float = 0.0) -> None:
        kind = next(kind for kind in self.types[family] if dims[0] % ALL_FORMATS[kind].values == 0)
        data = noise(self.prefix + name, kind, math.prod(dims), rms, mean)
        if name == "ssm_a":
            data = encode_float(kind, FASTEST_DECAY) + data[FORMATS[kind].size :]
        self.tensors.append(Tensor(self.prefix + name, dims, ALL_FORMATS[kind].id, data))
        if kind in ("NVFP4", "F8_E4M3"):
            role, count = self.prefix + name.removesuffix("weight"), math.prod(dims[2:])
            unit = rms / FP_FORMATS[kind].unit_rms
            for field in ["scale", "input_scale"] if kind == "NVFP4" else ["scale"]:
                self.tensors.append(Tensor(role + field, [count], 0, noise(role + field, "F32", count, unit / 8, unit)))

    def matrix(self, family: str, role: str, *dims: int, gain: float) -> None:
        self.add(family, f"{role}.weight", *dims, rms=gain / math.sqrt(dims[0]))

    def reader(self, family: str, role: str, *outputs: int, rms: float = 1.0) -> None:
        """A projection of a sublayer's input."""
        self.matrix(family, role, self.width, *outputs, gain=rms / INPUT_RMS)

    def norm(self, role: str, size: int, mean: float = 1.0) -> None:
        self.add("norm", f"{role}.weight", size, rms=0.1 * mean, mean=mean)

    def hc(self, role: str, gain: float = 1.0, injects: bool = True) -> None:
        if self.variant.is_qwen35:
            self.norm(f"{QWEN35_NORMS[role]}_norm", self.width, mean=gain * INPUT_RMS)
            return
        self.norm(f"{role}_norm", self.wide, mean=gain)
        self.matrix("hc", f"{role}_down", self.wide, self.variant.hc_rank, gain=STREAMS)
        self.matrix("hc", f"{role}_up", self.variant.hc_rank, self.wide, gain=1.5)
        if injects:
            self.matrix("narrow", f"{role}_inject", self.wide, STREAMS, gain=STREAMS)

    def output_hc(self, role: str) -> None:
        tied_gain = LOGIT_RMS / INPUT_RMS / EMBEDDING_RMS / math.sqrt(self.width)
        self.hc(role, gain=tied_gain if self.variant.fused_and_tied else 1.0, injects=False)

    def attention(self) -> None:
        heads, kv_heads = self.variant.heads
        self.reader("projection", "attn_q", 2 * heads * HEAD)
        self.reader("projection", "attn_k", kv_heads * HEAD)
        self.reader("projection", "attn_v", kv_heads * HEAD)
        self.norm("attn_q_norm", HEAD, mean=2.5)  # sharp, or the values average out
        self.norm("attn_k_norm", HEAD)
        self.matrix("projection", "attn_output", heads * HEAD, self.width, gain=1.0)
        if self.variant.is_qwen35:
            return
        self.reader("narrow", "indexer.q_proj", self.variant.indexer[0] * INDEX_HEAD)
        self.reader("narrow", "indexer.k_proj", INDEX_HEAD)
        self.norm("indexer.q_norm", INDEX_HEAD)
        self.norm("indexer.k_norm", INDEX_HEAD)

    def delta(self) -> None:
        key_heads, heads = self.variant.delta_heads
        inner, channels = heads * DELTA_HEAD, (2 * key_heads + heads) * DELTA_HEAD
        self.reader("projection", "attn_qkv", channels)
        self.reader("projection", "attn_gate", inner)
        self.add("small", "ssm_conv1d.weight", TAPS, channels, rms=0.1)
        self.add("small", "ssm_a", heads, rms=0.5, mean=-1.0)
        self.add("small", "ssm_dt.bias", heads, rms=1.0, mean=-3.0)
        self.reader("narrow", "ssm_alpha", heads)
        self.reader("narrow", "ssm_beta", heads)
        self.norm("ssm_norm", DELTA_HEAD)
        self.matrix("projection", "ssm_out", inner, self.width, gain=0.3)

    def ngram(self) -> None:
        joined = math.prod(self.variant.ngram[1:])
        self.matrix("projection", "ple_key", joined, self.wide, gain=1.0)
        self.matrix("projection", "ple_value", joined, self.width, gain=0.8 * EMBEDDING_RMS)
        for role in ("key", "query", "conv"):
            self.norm(f"ple_norm_{role}", self.wide)
        self.add("small", "ple_conv1d.weight", TAPS, self.wide, rms=0.15)

    def experts(self) -> None:
        count, (routed, shared) = self.variant.experts[0], self.variant.expert_widths
        if not count:
            self.reader("shared", "ffn_gate", shared)
            self.reader("shared", "ffn_up", shared)
            self.matrix("shared", "ffn_down", shared, self.width, gain=1.0)
            return
        self.reader("narrow", "ffn_gate_inp", count)
        if self.variant.fused_and_tied:
            self.reader("gate_up", "ffn_gate_up_exps", 2 * routed, count)
        else:
            self.reader("gate_up", "ffn_gate_exps", routed, count)
            self.reader("gate_up", "ffn_up_exps", routed, count)
        self.matrix("down", "ffn_down_exps", routed, self.width, count, gain=1.0)
        self.reader("narrow", "ffn_gate_inp_shexp")
        self.reader("shared", "ffn_gate_shexp", shared)
        self.reader("shared", "ffn_up_shexp", shared)
        self.matrix("shared", "ffn_down_shexp", shared, self.width, gain=0.3)

    def model(self) -> list[Tensor]:
        variant = self.variant
        ngram_layer, ngram_heads, ngram_width = variant.ngram
        rows = sum(HEAD_SIZES[:ngram_heads])
        if rows:
            self.add("table", "per_layer_token_embd.weight", ngram_width, rows + -rows % 128, rms=1.0)
        self.add("vocabulary", "token_embd.weight", self.width, variant.vocabulary, rms=EMBEDDING_RMS)
        self.output_hc("output_hc")
        if not variant.fused_and_tied:
            self.reader("vocabulary", "output", variant.vocabulary, rms=LOGIT_RMS)
        for layer in range(variant.layers):
            self.prefix = f"blk.{layer}."
            if rows and layer == ngram_layer:
                self.ngram()
            self.hc("hc_attn")
            if attends(variant, layer):
                self.attention()
            else:
                self.delta()
            self.hc("hc_ffn")
            self.experts()
        return self.mtp_layer() if variant.is_qwen35 else self.tensors

    def mtp_layer(self) -> list[Tensor]:
        self.prefix = f"blk.{self.variant.layers}."
        self.norm("nextn.enorm", self.width)
        self.norm("nextn.hnorm", self.wide)
        self.matrix("projection", "nextn.eh_proj", 2 * self.width, self.width, gain=EMBEDDING_RMS)
        self.output_hc("nextn.hc_head")
        self.hc("hc_attn")
        self.attention()
        self.hc("hc_ffn")
        self.experts()
        return self.tensors


def attends(variant: Variant, layer: int) -> bool:
    return (layer + 1) % variant.attention_interval == 0


def model_keys(variant: Variant) -> Keys:
    ngram_layer, ngram_heads, ngram_width = variant.ngram
    sizes = {
        "block_count": variant.layers, "context_length": 262144, "embedding_length": variant.width,
        "full_attention_interval": variant.attention_interval, "attention.head_count": variant.heads[0],
        "attention.head_count_kv": variant.heads[1], "attention.key_length": HEAD,
        "attention.value_length": HEAD, "attention.indexer.head_count": variant.indexer[0],
        "attention.indexer.key_length": INDEX_HEAD, "attention.indexer.top_k": variant.indexer[1],
        "rope.dimension_count": 64, "expert_count": variant.experts[0],
        "expert_used_count": variant.experts[1], "expert_feed_forward_length": variant.expert_widths[0],
        "expert_shared_feed_forward_length": variant.expert_widths[1], "ssm.conv_kernel": TAPS,
        "ssm.state_size": DELTA_HEAD, "ssm.group_count": variant.delta_heads[0],
        "ssm.time_step_rank": variant.delta_heads[1], "ssm.inner_size": variant.delta_heads[1] * DELTA_HEAD,
        "hyper_connection.count": STREAMS, "hyper_connection.low_rank": variant.hc_rank,
        "embedding_length_per_layer_input": ngram_width, "ple.ngram_size": 3, "ple.conv_kernel": TAPS,
        "ple.heads_per_ngram": ngram_heads // 2, "ple.eos_token_id": END_OF_TEXT,
    }  # fmt: skip
    own: Keys = {
        **{name: ("u32", size) for name, size in sizes.items()},
        "attention.layer_norm_rms_epsilon": ("f32", 1e-6),
        "attention.compress_ratios": ("i32[]", [4 * attends(variant, i) for i in range(variant.layers)]),
        "rope.dimension_sections": ("i32[]", [11, 11, 10, 0]),
        "rope.freq_base": ("f32", 1e7),
        "ple.layers": ("i32[]", [ngram_layer]),
        "ple.layer_multipliers": ("u64[]", MULTIPLIERS),
        "ple.head_offsets": ("u64[]", [sum(HEAD_SIZES[:head]) for head in range(ngram_heads)]),
        "ple.head_vocab_sizes": ("u64[]", HEAD_SIZES[:ngram_heads]),
    }
    if variant.yarn:
        own |= {
            "rope.scaling.type": ("str", "yarn"),
            "rope.scaling.original_context_length": ("u32", variant.yarn[0]),
            "rope.scaling.factor": ("f32", variant.yarn[1]),
            "context_length": ("u32", variant.yarn[0]),
        }
    if variant.is_qwen35:
        absent = ("hyper_connection.", "ple.", "embedding_length_per", "attention.indexer.", "attention.compress")
        own = {name: value for name, value in own.items() if not name.startswith(absent)}
        own |= {"block_count": ("u32", variant.layers + 1), "nextn_predict_layers": ("u32", 1)}
    if not variant.experts[0]:
        own = {name: value for name, value in own.items() if not name.startswith("expert_")}
        own["feed_forward_length"] = ("u32", variant.expert_widths[1])
    return {
        "general.architecture": ("str", variant.architecture),
        "general.name": ("str", "Random test model"),
        **{f"{variant.architecture}.{name}": value for name, value in own.items()},
        "tokenizer.ggml.model": ("str", "gpt2"),
        "tokenizer.ggml.pre": ("str", "qwen35"),
        "tokenizer.ggml.eos_token_id": ("u32", END_OF_TEXT + ADDED_TOKENS.index("<|im_end|>")),
        **vocabulary_keys(WORDS, ADDED_TOKENS, variant.vocabulary),
    }


def mtp_keys(variant: Variant) -> Keys:
    keys = model_keys(variant)
    ratios = "qwen4exp.attention.compress_ratios"
    return keys | {
        "qwen4exp.block_count": ("u32", variant.layers + 1),
        "qwen4exp.nextn_predict_layers": ("u32", 1),
        ratios: ("i32[]", [*keys[ratios][1], 0]),
    }


def control_vector(variant: Variant) -> tuple[Keys, list[Tensor]]:
    """Directions of about unit length for all layers but 0, which cannot have one, and 2."""
    names = [f"direction.{layer}" for layer in range(1, variant.layers) if layer != 2]
    keys: Keys = {
        "general.architecture": ("str", "controlvector"),
        "controlvector.model_hint": ("str", variant.architecture),
        "controlvector.layer_count": ("i32", len(names)),
    }
    width = variant.width
    return keys, [Tensor(name, [width], FORMATS["F32"].id, noise(name, "F32", width, width**-0.5, 0)) for name in names]


def write_file(path: Path, keys: Keys, tensors: Sequence[Tensor]) -> None:
    """A file without tensors ends with its header, as in some releases."""
    alignment = keys.get("general.alignment", ("u32", ALIGNMENT))[1]
    slots = [tensor.data + padding(len(tensor.data), alignment) for tensor in tensors]
    offsets = itertools.accumulate(map(len, slots), initial=0)
    start = header(keys, [Entry(tensor.name, tensor.dims, tensor.type_id, next(offsets)) for tensor in tensors])
    path.write_bytes(b"".join([start, padding(len(start), alignment) if tensors else b"", *slots]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    mtp_names = [f"{name}-mtp" for name, variant in VARIANTS.items() if not variant.is_qwen35]
    parser.add_argument("variant", choices=[*VARIANTS, *mtp_names, *(f"{name}-control" for name in VARIANTS)])
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    variant = VARIANTS[arguments.variant.partition("-")[0]]
    if arguments.variant.endswith("-mtp"):
        if arguments.variant == "a-mtp":
            variant = replace(variant, experts=(variant.experts[0] * 16 // 9, variant.experts[1]))
        write_file(arguments.output, mtp_keys(variant), Builder(variant).mtp_layer())
    elif arguments.variant.endswith("-control"):
        write_file(arguments.output, *control_vector(variant))
    else:
        write_file(arguments.output, model_keys(variant), Builder(variant).model())


if __name__ == "__main__":
    main()
