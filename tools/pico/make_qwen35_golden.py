"""Writes the logits of the random Qwen3.5 models, and of random models under control vectors, in float32.

make_qwen35_golden.py
"""

from __future__ import annotations

import contextlib
import itertools
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from make_golden import Floats, write_json
from make_random_golden import LEAST_GAP, TESTS, ClosestChoice
from pico_load import Weights, load_model, read_gguf
from qwen35_load import Qwen35
from torch import Tensor

LENGTH, STEPS = 75, 3  # tokens in a prompt, and drafts after it
POSITIONS = [0, 1, 2, 3, 31, 32, 63, 64, 73, 74]
ADDED_SCALE, PROJECTED_SCALE = -2.5, 0.75  # as in tests/support/runner.c


def written(variant: str, scratch: Path) -> Path:
    path = scratch / f"{variant}.gguf"
    subprocess.run([sys.executable, TESTS / "tools" / "random_model.py", variant, path], check=True)
    return path


def logits(model: Any, tokens: list[int]) -> Tensor:
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, POSITIONS]


def on_clear_prompt(vocabulary: int, length: int, run: Callable[[list[int]], Weights]) -> tuple[list[int], Weights]:
    """Random tokens on which every correct implementation picks the same experts and blocks, and the results."""
    for seed in itertools.count():
        tokens = random.Random(seed).choices(range(vocabulary), k=length)
        with ClosestChoice() as choices:
            results = run(tokens)
        if choices.gap >= LEAST_GAP:
            break
    return tokens, results


@contextlib.contextmanager
def steered(model: Any, directions: Weights, project: bool) -> Iterator[None]:
    def steer(direction: Tensor, output: Tensor) -> Tensor:
        streams, length = output.unflatten(-1, (-1, len(direction))), direction.norm()
        unit = direction / length
        return (streams - length * (streams @ unit)[..., None] * unit if project else streams + direction).flatten(-2)

    with contextlib.ExitStack() as hooks:
        for name, direction in directions.items():
            layer = model.get_decoder().layers[int(name.removeprefix("direction."))]
            scaled = direction * (PROJECTED_SCALE if project else ADDED_SCALE)
            hooks.enter_context(layer.register_forward_hook(lambda _, args, out, scaled=scaled: steer(scaled, out)))
        yield


def write_qwen35(variant: str, qwen35: Qwen35) -> None:
    tokens, results = on_clear_prompt(
        qwen35.model.config.vocab_size,
        LENGTH + STEPS,
        lambda tokens: {"logits": logits(qwen35.model, tokens[:LENGTH]), "drafts": qwen35.drafts(tokens, LENGTH)},
    )
    floats = Floats(TESTS / "golden" / f"random_{variant}.f32")
    entry = {"name": variant, "tokens": tokens[:LENGTH], "positions": POSITIONS, "draft_inputs": tokens[LENGTH:]}
    write_json(floats.path.with_suffix(".json"), [entry | {name: floats.add(rows) for name, rows in results.items()}])


def write_steered(variant: str, model: Any, scratch: Path) -> None:
    directions = read_gguf(written(f"{variant}-control", scratch))[1]

    def run(tokens: list[int]) -> Weights:
        results = {}
        for mode in ("add", "project"):
            with steered(model, directions, mode == "project"):
                results[mode] = logits(model, tokens)
        return results

    tokens, results = on_clear_prompt(model.lm_head.out_features, LENGTH, run)
    for mode, rows in results.items():
        change = (rows - logits(model, tokens)).abs().amax(1).median()
        assert change > 0.5, f"{mode} moves the median row by only {change}, which rounded paths could miss"
    floats = Floats(TESTS / "golden" / f"steered_{variant}.f32")
    entry = {"name": variant, "tokens": tokens, "positions": POSITIONS}
    modes = {mode: {"logits": floats.add(rows)} for mode, rows in results.items()}
    write_json(floats.path.with_suffix(".json"), [entry | modes])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        models = {name: Qwen35(written(name, Path(folder))) for name in "de"}
        for name, loaded in models.items():
            write_qwen35(name, loaded)
        write_steered("b", load_model(written("b", Path(folder))), Path(folder))
        write_steered("e", models["e"].model, Path(folder))
