"""Loads a qwen4exp GGUF into stock transformers, as float32: the oracle for any small file, quantised or not."""

from __future__ import annotations

import copy
import math
import re
import struct
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import numpy.typing as npt
import torch
from pico_setup import BPE_SIZE, ROPE, make_config, make_tokenizer
from torch import Tensor
from transformers import Qwen3_5Tokenizer, Qwen4ExpConfig, Qwen4ExpForConditionalGeneration, Qwen4ExpTextConfig
from transformers.models.qwen4_exp import modeling_qwen4_exp as stock

Weights = dict[str, Tensor]
Metadata = dict[str, Any]
Q2_0, F8_E4M3 = 42, 43  # unknown to the gguf package
SCALAR_FORMATS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
HC = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}
RENAMED = {
    "ffn_gate_inp": "mlp.gate", "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv", "attn_gate": "linear_attn.in_proj_z", "ssm_out": "linear_attn.out_proj",
    "ssm_alpha": "linear_attn.in_proj_a", "ssm_beta": "linear_attn.in_proj_b", "ssm_norm": "linear_attn.norm",
    "ssm_conv1d": "linear_attn.conv1d", "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm",
    "indexer.q_norm": "self_attn.indexer.q_layernorm", "indexer.k_norm": "self_attn.indexer.k_layernorm",
    "ple_key": "ple.key_proj", "ple_value": "ple.value_proj", "ple_conv1d": "ple.conv1d",
    **{f"ple_norm_{part}": f"ple.norm_{part}" for part in ("key", "query", "conv")},
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"hc_attn_{part}": f"attn_hyper_connection.{name}" for part, name in HC.items()},
    **{f"hc_ffn_{part}": f"mlp_hyper_connection.{name}" for part, name in HC.items()},
}  # fmt: skip
HASH_KEYS = {
    "layer_multipliers": "qwen4exp.ple.layer_multipliers",
    "ngram_heads_offsets": "qwen4exp.ple.head_offsets",
    "ngram_heads_vocab_sizes": "qwen4exp.ple.head_vocab_sizes",
}
VISION_RENAMED = {
    "v.blk.": "blocks.", "attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2", "ln1": "norm1", "ln2": "norm2", "v.post_ln": "merger.norm",
    "mm.0": "merger.linear_fc1", "mm.2": "merger.linear_fc2", "v.position_embd": "pos_embed",
    "v.patch_embd": "patch_embed.proj",
}  # fmt: skip


def block_size(type_id: int) -> tuple[int, int]:
    """Values and bytes in one block."""
    return {Q2_0: (64, 18), F8_E4M3: (1, 1)}.get(type_id) or gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(type_id)]


def dequantise(data: bytes, type_id: int) -> npt.NDArray[np.float32]:
    blocks = np.frombuffer(data, np.uint8).reshape(-1, block_size(type_id)[1])
    if type_id == F8_E4M3:
        return np.array(torch.tensor(blocks).view(torch.float8_e4m3fn).float().numpy(), np.float32).ravel()
    if type_id != Q2_0:
        return np.array(gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType(type_id)), np.float32).ravel()
    codes = (blocks[:, 2:, None] >> np.arange(0, 8, 2) & 3).reshape(-1, 64)
    values = blocks[:, :2].copy().view("<f2").astype(np.float32) * (codes - 1).astype(np.float32)
    return np.array(values, np.float32).ravel()


def read_value(file: BinaryIO, kind: int) -> Any:
    if kind == 8:
        return file.read(read_value(file, 10)).decode()
    if kind == 9:
        element, count = read_value(file, 4), read_value(file, 10)
        return [read_value(file, element) for _ in range(count)]
    layout = struct.Struct("<" + SCALAR_FORMATS[kind])
    return layout.unpack(file.read(layout.size))[0]


def read_gguf(path: Path, as_bf16: bool = False) -> tuple[Metadata, Weights]:
    """The metadata and the dequantised tensors of a file, or of a split set given its first shard.

    `as_bf16` rounds all but the F32 tensors to BF16, as tests/support/pico_bf16.c does.
    """
    with path.open("rb") as file:
        _, _, tensor_count, key_count = struct.unpack("<4sIQQ", file.read(24))
        metadata = {read_value(file, 8): read_value(file, read_value(file, 4)) for _ in range(key_count)}
        entries = []
        for _ in range(tensor_count):
            name = read_value(file, 8)
            shape = [read_value(file, 10) for _ in range(read_value(file, 4))][::-1]
            entries.append((name, shape, read_value(file, 4), read_value(file, 10)))
        start = file.tell() + -file.tell() % metadata.get("general.alignment", 32)
        tensors = {}
        for name, shape, type_id, offset in entries:
            values, size = block_size(type_id)
            file.seek(start + offset)
            data = file.read(math.prod(shape) // values * size)
            tensors[name] = torch.from_numpy(dequantise(data, type_id)).view(shape)
            if as_bf16 and type_id != gguf.GGMLQuantizationType.F32:
                tensors[name] = tensors[name].bfloat16().float()
    for name in [name for name in tensors if name.endswith((".scale", ".input_scale"))]:
        role, _, field = name.rpartition(".")
        scale, weight = tensors.pop(name), tensors[f"{role}.weight"]
        if field == "scale":  # one for the matrix, or for each expert
            weight *= scale.view(-1, *[1] * (weight.dim() - 1))
    if metadata.get("split.no") == 0:
        for shard in range(2, metadata["split.count"] + 1):
            tensors |= read_gguf(path.with_name(path.name.replace("-00001-of-", f"-{shard:05}-of-")), as_bf16)[1]
    return metadata, tensors


def config_from(metadata: Metadata) -> Qwen4ExpConfig:
    key = {name.removeprefix("qwen4exp."): value for name, value in metadata.items()}
    same = {
        "hidden_size": "embedding_length", "num_hidden_layers": "block_count",
        "full_attention_interval": "full_attention_interval", "num_attention_heads": "attention.head_count",
        "num_key_value_heads": "attention.head_count_kv", "indexer_n_heads": "attention.indexer.head_count",
        "indexer_budget": "attention.indexer.top_k", "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank", "num_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count", "moe_intermediate_size": "expert_feed_forward_length",
        "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
        "hc_lowrank": "hyper_connection.low_rank", "heads_per_ngram": "ple.heads_per_ngram",
        "eos_token_id": "ple.eos_token_id",
    }  # fmt: skip
    rope = dict(ROPE)
    if key.get("rope.scaling.type") == "yarn":
        original = key["rope.scaling.original_context_length"]
        rope |= {
            "rope_type": "yarn",
            "factor": key["rope.scaling.factor"],
            "original_max_position_embeddings": original,
        }
    return make_config(
        **{ours: key[theirs] for ours, theirs in same.items()},
        rope_parameters=rope,
        vocab_size=len(metadata["tokenizer.ggml.tokens"]),
        ple_layer_ids=[layer + 1 for layer in key["ple.layers"]],
        ple_embed_dim=len(key["ple.head_vocab_sizes"]) * key["embedding_length_per_layer_input"],
        ngram_vocab_size_base=key["ple.head_vocab_sizes"][0],
    )


def checkpoint_value(name: str, value: Tensor) -> Tensor:
    """Undoes the converter's changes that need no knowledge of the heads."""
    if "norm" in name and "ssm_norm" not in name:
        return value.flatten() - 1
    if "conv1d" in name:
        return value[:, None]
    return value.view(1, -1) if "gate_inp_shexp" in name else value


def layer_weights(tensors: Weights, layer: int, config: Qwen4ExpTextConfig) -> Weights:
    """The state dict of one decoder layer, also of the Qwen3.5 family, without the n-gram table."""
    prefix = f"blk.{layer}."
    own = {name[len(prefix) :].removesuffix(".weight"): t for name, t in tensors.items() if name.startswith(prefix)}
    if "ffn_gate_exps" in own:
        own["ffn_gate_up_exps"] = torch.cat([own["ffn_gate_exps"], own["ffn_up_exps"]], 1)
    state = {
        f"mlp.experts.{part}_proj": own[name] for part in ("gate_up", "down") if (name := f"ffn_{part}_exps") in own
    }
    if "ssm_a" in own:
        # File head h is checkpoint head group * (h mod key heads) + h / key heads.
        heads = torch.arange(config.linear_num_value_heads).view(-1, config.linear_num_key_heads).T.flatten()
        channels = (heads[:, None] * 128 + torch.arange(128)).flatten()
        key_channels = 2 * 128 * config.linear_num_key_heads
        joined = torch.cat([torch.arange(key_channels), key_channels + channels])
        orders = {
            "attn_qkv": joined,
            "ssm_conv1d": joined,
            "attn_gate": channels,
            "ssm_alpha": heads,
            "ssm_beta": heads,
        }
        own |= {name: own[name][order] for name, order in orders.items()} | {"ssm_out": own["ssm_out"][:, channels]}
        state |= {"linear_attn.A_log": (-own["ssm_a"][heads]).log(), "linear_attn.dt_bias": own["ssm_dt.bias"][heads]}
    elif "indexer.q_proj" in own:
        state["self_attn.indexer.index_qk_proj.weight"] = torch.cat([own["indexer.q_proj"], own["indexer.k_proj"]])
    return state | {f"{RENAMED[name]}.weight": checkpoint_value(name, t) for name, t in own.items() if name in RENAMED}


def hc_weights(tensors: Weights, prefix: str) -> Weights:
    parts = ("norm", "down", "up")
    return {f"{HC[part]}.weight": checkpoint_value(part, tensors[f"{prefix}{part}.weight"]) for part in parts}


def load_model(path: Path, mmproj: Path | None = None, as_bf16: bool = False) -> Qwen4ExpForConditionalGeneration:
    """Without `mmproj` the vision tower stays random."""
    metadata, tensors = read_gguf(path, as_bf16)
    config = config_from(metadata)
    model = Qwen4ExpForConditionalGeneration._from_config(config, attn_implementation="eager").eval()
    model.set_experts_implementation("eager")
    text = model.model.language_model
    for index, layer in enumerate(text.layers):
        state = layer_weights(tensors, index, config.text_config)
        if layer.ple is not None:
            state["ple.ple_embedding.ngram_embedding.weight"] = tensors["per_layer_token_embd.weight"]
            state |= {f"ple.ple_embedding.{name}": torch.tensor(metadata[key]) for name, key in HASH_KEYS.items()}
        layer.load_state_dict(state)
    text.hyper_connection_mixer.load_state_dict(hc_weights(tensors, "output_hc_"))
    text.embed_tokens.load_state_dict({"weight": tensors["token_embd.weight"]})
    model.lm_head.load_state_dict({"weight": tensors.get("output.weight", tensors["token_embd.weight"])})
    if mmproj:
        tower = read_gguf(mmproj)[1]
        kernel = "v.patch_embd.weight"
        tower[kernel] = torch.stack([tower[kernel], tower.pop(kernel + ".1")], 2)
        pattern = re.compile("|".join(map(re.escape, VISION_RENAMED)))
        model.model.visual.load_state_dict(
            {pattern.sub(lambda m: VISION_RENAMED[m[0]], n): t for n, t in tower.items()}
        )
    return model.requires_grad_(False)


def load_tokenizer(path: Path, template: str) -> Qwen3_5Tokenizer:
    """For files with pico's vocabulary."""
    metadata = read_gguf(path)[0]
    vocab = {text: index for index, text in enumerate(metadata["tokenizer.ggml.tokens"][:BPE_SIZE])}
    merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
    return make_tokenizer(vocab, merges, template)


class MtpLayer:
    """The MTP layer, around a stock decoder layer. It uses the embedding and head of `model`.

    If `sparse`, its indexer selects the blocks that it attends to; otherwise it attends to all.
    """

    def __init__(self, path: Path, model: Qwen4ExpForConditionalGeneration, sparse: bool = False) -> None:
        tensors = read_gguf(path)[1]
        config = copy.deepcopy(model.config.text_config)
        index = config.num_hidden_layers
        self.layer = stock.Qwen4ExpTextDecoderLayer(config, config.layer_types.index("qwen_sparse_attention"))
        self.layer.load_state_dict(layer_weights(tensors, index, config))
        if not sparse:
            self.layer.self_attn.indexer.forward = lambda hidden, rope, mask, cache: torch.zeros_like(mask)
        self.hc = stock.Qwen4ExpTextGatedResidual(config, use_combine=False)
        self.hc.load_state_dict(hc_weights(tensors, f"blk.{index}.nextn.hc_head_"))
        self.enorm, self.hnorm, self.eh_proj = (
            tensors[f"blk.{index}.nextn.{n}.weight"] for n in ("enorm", "hnorm", "eh_proj")
        )
        self.model = model

    @torch.no_grad()
    def forward(self, streams: Tensor, following: list[int], per_stream: bool = False) -> tuple[Tensor, Tensor]:
        """Position i takes streams[i] and following[i]. Returns every position's logits and streams."""
        text, count, width = self.model.model.language_model, len(following), len(self.enorm)
        token = torch.rms_norm(text.embed_tokens.weight[following], [width], self.enorm, 1e-6)
        groups = streams.view(count, -1, width if per_stream else len(self.hnorm))
        hidden = (torch.rms_norm(groups, groups.shape[-1:], None, 1e-6).flatten(1) * self.hnorm).view(count, -1, width)
        joined = (torch.cat([token[:, None].expand_as(hidden), hidden], -1) @ self.eh_proj.T).view(1, count, -1)
        rope = text.rotary_emb(joined, torch.arange(count).expand(3, 1, count))
        mask = torch.full((1, 1, count, count), torch.finfo(torch.float32).min).triu(1)
        result = self.layer(joined, rope, mask)[0]
        return self.model.lm_head(self.hc(result)), result

    def draft(
        self, streams: Tensor, following: list[int], steps: int, per_stream: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The logits and the streams of each greedy draft step."""
        rows, states = [], []
        for _ in range(steps):
            logits, result = self.forward(streams, following, per_stream)
            rows.append(logits[-1])
            states.append(result[-1])
            streams, following = torch.cat([streams, result[-1:]]), [*following, int(logits[-1].argmax())]
        return torch.stack(rows), torch.stack(states)
