"""Writes the logits of the models of tests/tools/random_model.py, with stock transformers in float32.

make_random_golden.py
"""

from __future__ import annotations

import itertools
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from make_golden import Floats, logit_entry, trace, write_json
from pico_load import load_model
from transformers import Qwen4ExpForConditionalGeneration as Model

TESTS = Path(__file__).resolve().parents[2] / "tests"
LENGTH, END_AT = 75, 49  # tokens in a prompt, and the place of its end-of-text token
LEAST_GAP = 2e-4  # float32 rounding moves a score by about a hundredth of this


class ClosestChoice(torch.overrides.TorchFunctionMode):
    """Records how near any top-k choice, of experts or of blocks, comes to a tie: relative to the winner."""

    gap = 1.0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, torch.Tensor.topk) and 0 < (count := result.values.shape[-1]) < args[0].shape[-1]:
            best = args[0].topk(count + 1).values
            gaps = (best[..., -2] - best[..., -1]) / best[..., -2].clamp_min(1e-30)
            self.gap = min(self.gap, float(gaps.min()))
        return result


def clear_prompt(model: Model) -> list[int]:
    """Random tokens on which every correct implementation picks the same experts and blocks."""
    config = model.config.text_config
    for seed in itertools.count():
        tokens = random.Random(seed).choices(range(config.vocab_size), k=LENGTH)
        tokens[END_AT] = config.eos_token_id
        with ClosestChoice() as choices:
            trace(model, tokens)
        if choices.gap >= LEAST_GAP:
            break
    return tokens


def write_variant(variant: str, scratch: Path) -> None:
    path, out = scratch / f"random_{variant}.gguf", TESTS / "golden"
    subprocess.run([sys.executable, TESTS / "tools" / "random_model.py", variant, path], check=True)
    model = load_model(path)
    budget = model.config.text_config.indexer_budget
    # The start, the first selections with each length of tail, the end-of-text token, a chunk boundary, the end.
    around = [range(4), range(budget + 2, budget + 8), range(END_AT, END_AT + 3), [63, 64], range(LENGTH - 4, LENGTH)]
    positions = sorted(itertools.chain(*around))
    floats = Floats(out / f"random_{variant}.f32")
    entry = logit_entry(variant, clear_prompt(model), positions, {"exact": model}, floats)
    exact = entry.pop("exact")
    write_json(out / f"random_{variant}.json", [entry | exact])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in "abcfg":
            write_variant(name, Path(folder))
