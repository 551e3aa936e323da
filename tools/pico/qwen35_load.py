"""Loads a qwen35moe or qwen35 GGUF into stock transformers, as float32."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from pico_load import Metadata, layer_weights, read_gguf
from torch import Tensor
from transformers import Qwen3_5ForCausalLM, Qwen3_5MoeForCausalLM

SIZES = {
    "hidden_size": "embedding_length", "full_attention_interval": "full_attention_interval",
    "num_attention_heads": "attention.head_count", "num_key_value_heads": "attention.head_count_kv",
    "linear_num_key_heads": "ssm.group_count", "linear_num_value_heads": "ssm.time_step_rank",
    "intermediate_size": "feed_forward_length", "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count", "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}  # fmt: skip


def empty_model(metadata: Metadata) -> Any:
    architecture = metadata["general.architecture"]
    kind = {"qwen35moe": Qwen3_5MoeForCausalLM, "qwen35": Qwen3_5ForCausalLM}[architecture]
    key = {name.removeprefix(f"{architecture}."): value for name, value in metadata.items()}
    config = kind.config_class(
        **{theirs: key[ours] for theirs, ours in SIZES.items() if ours in key},
        num_hidden_layers=key["block_count"] - key.get("nextn_predict_layers", 0),
        vocab_size=len(metadata["tokenizer.ggml.tokens"]),
        rope_parameters={"rope_type": "default", "rope_theta": key["rope.freq_base"], "partial_rotary_factor": 0.25},
    )
    return kind._from_config(config, attn_implementation="eager", experts_implementation="eager").eval()


class Qwen35:
    """The model, and its MTP layer around a stock decoder layer, since transformers has none."""

    def __init__(self, path: Path) -> None:
        metadata, self.tensors = read_gguf(path)
        self.model = empty_model(metadata).requires_grad_(False)
        text, config = self.model.model, self.model.config
        embedding = self.tensors["token_embd.weight"]
        for index, layer in enumerate(text.layers):
            layer.load_state_dict(layer_weights(self.tensors, index, config))
        text.norm.load_state_dict({"weight": self.tensors["output_norm.weight"] - 1})
        text.embed_tokens.load_state_dict({"weight": embedding})
        self.model.lm_head.load_state_dict({"weight": self.tensors.get("output.weight", embedding)})

    @torch.no_grad()
    def drafts(self, tokens: list[int], read: int) -> Tensor:
        """The logits of a chain of drafts after `read` tokens, one step for each of the other tokens."""
        text, config = self.model.model, self.model.config
        layer = type(text.layers[0])(config, config.layer_types.index("full_attention"))
        layer.load_state_dict(layer_weights(self.tensors, config.num_hidden_layers, config))

        def weight(name: str) -> Tensor:
            return self.tensors[f"blk.{config.num_hidden_layers}.nextn.{name}.weight"]

        def norm(values: Tensor, name: str) -> Tensor:
            return torch.rms_norm(values, [config.hidden_size], weight(name), config.rms_norm_eps)

        hidden = text(torch.tensor([tokens[:read]]), use_cache=False).last_hidden_state[0]
        for count in range(read, len(tokens)):
            embedded = text.embed_tokens.weight[tokens[1 : count + 1]]
            joined = torch.cat([norm(embedded, "enorm"), norm(hidden, "hnorm")], -1)[None] @ weight("eh_proj").T
            rope = text.rotary_emb(joined, torch.arange(count).expand(3, 1, count))
            mask = torch.full((1, 1, count, count), torch.finfo(torch.float32).min).triu(1)
            hidden = torch.cat([hidden, norm(layer(joined, rope, mask)[0, -1:], "shared_head_norm")])
        return self.model.lm_head(hidden[read:])
