#!/usr/bin/env python3
"""Count the instructions that a Radeon's kernels execute, in the interpreter of tests/rdna.

prefill  512 tokens through four iq3_s layers of 64 experts, scaled to the model's 48 layers. A cycle is one
         vector instruction of a wave, and a matrix instruction takes as many as its target needs. The waves
         are the fewest that a SIMD holds in any of a kernel's launches. A batch is a wave's loads from one
         moment with none in flight to the next.
decode   one token, and the vector instructions of a lane for each byte of each type of expert.

These are counts, not speeds: they leave out memory, latency and dual issue. Needs NumPy, and a build with the
target, as `tools/run_amd.sh TARGET --version` makes in build-amd. Prefill takes a few minutes.
"""

from __future__ import annotations

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import results_file
import standin

Counts = dict[str, Counter[str]]
Figures = dict[str, dict[str, float]]  # by kernel

LAYERS, TOKENS, LANES, MOST_WAVES = 4, 512, 32, 16
# The types of gate and up, and of down, in the layers of each of decode's models. IQ4_XS and IQ4_NL share the
# general kernel for gate and up, so no model has both.
EXPERT_TYPES = (("2ijx", "2222"), ("stun", "nnnn"), ("mmmm", "mmmm"))
OUTSIDE_LAYERS = ("pack", "matvec_", "logit_maxima", "top_logits")  # loading, and the head
# Of an f16 WMMA. An int8 one takes as long on gfx11, and half as long on gfx12.
WMMA_CYCLES = {"gfx10": 0, "gfx11": 32, "gfx12": 16}


def write_model(folder: Path, experts: int, types: dict[str, str]) -> None:
    whole = standin.RELEASES["iq3_s"]
    release = replace(whole, types=whole.types | types, model=replace(whole.model, experts=experts))
    folder.mkdir()
    args = standin.parse_arguments([str(folder), "--layers", str(LAYERS), "--ngram-rows", "1000"])
    standin.write_flash_next(args, release, standin.tokenizer_metadata(standin.PLAIN_TEMPLATE))


def run(args: argparse.Namespace, folder: Path, words: list[str]) -> Counts:
    """The instructions of each kernel, by unit, in one run of the program."""
    results = folder / f"{words[0]}.csv"
    command = [args.build / "rdna" / "run", args.target, args.program or args.build / "moraine", *words]
    environment = os.environ | {"MORAINE_HOME": str(folder), "MORAINE_RDNA_COUNTS": str(results)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode or "self-test" in done.stderr:
        sys.exit(done.stdout + done.stderr)
    counts: Counts = defaultdict(Counter)
    with results.open() as file:
        for row in csv.DictReader(file):
            kernel, waves = row.pop("kernel"), row.pop("waves")
            row[f"launches with {waves} waves"] = row["launches"]
            counts[kernel].update({unit: int(value) for unit, value in row.items()})
    return counts


def count(args: argparse.Namespace, test: str, experts: int, types: dict[str, str]) -> Counts:
    """Those of a benchmark, less the self-test with which it starts."""
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        write_model(model, experts, types)
        options = f"--tests {test} --devices 0 --vram 6G --max-context 1024 --warm-up 0,0 --runs 1".split()
        self_test = run(args, Path(scratch), ["doctor"])
        counts = run(args, Path(scratch), ["bench", str(model), *options])
        return {kernel: units - self_test[kernel] for kernel, units in counts.items()}


def vector_instructions(units: Counter[str]) -> int:
    return units["valu"] + units["transcendental"] + units["cross_lane"]


def fewest_waves(units: Counter[str]) -> int:
    return min((waves for waves in range(MOST_WAVES + 1) if units[f"launches with {waves} waves"]), default=0)


def prefill(args: argparse.Namespace) -> Figures:
    rows, counts = [], count(args, f"pp{TOKENS}", 64, {})
    for kernel, units in counts.items():
        halved = args.target.startswith("gfx12") and kernel.startswith("q2_0_")
        vector = vector_instructions(units)
        cycles = vector + units["wmma"] * (WMMA_CYCLES[args.target[:5]] // (2 if halved else 1))
        if not kernel.startswith(OUTSIDE_LAYERS):
            rows.append((cycles, units["wmma"], vector, kernel))
    scale = standin.FLASH_NEXT.layers / LAYERS / TOKENS / 1e6
    total = (sum(row[0] for row in rows), sum(row[1] for row in rows), sum(row[2] for row in rows), "all")
    print(f"{'millions a token':24}{'cycles':>9}{'WMMA':>9}{'vector':>9}{'waves':>7}{'loads a batch':>15}")
    figures: Figures = {}
    for cycles, wmma, vector, kernel in [*sorted(rows, reverse=True)[:12], total]:
        figures[kernel] = {"million_cycles": round(cycles * scale, 2)}
        if kernel in counts:
            figures[kernel]["waves"] = fewest_waves(counts[kernel])
            figures[kernel]["loads_a_batch"] = round(counts[kernel]["loads"] / counts[kernel]["load_batches"], 1)
        waves, batch = (figures[kernel].get(name, "") for name in ("waves", "loads_a_batch"))
        print(f"{kernel:24}{cycles * scale:9.2f}{wmma * scale:9.3f}{vector * scale:9.2f}{waves:>7}{batch:>15}")
    return figures


def decode(args: argparse.Namespace) -> Figures:
    model = standin.FLASH_NEXT
    figures: Figures = defaultdict(dict)
    print(f"{'vector instructions':21}{'kernel':32}{'a weight':>9}{'a byte':>9}")
    for gates, downs in EXPERT_TYPES:
        types = {"ffn_gate_exps": gates, "ffn_up_exps": gates, "ffn_down_exps": downs, "output": "2", "token_embd": "2"}
        counts = count(args, "tg1", 16, types)
        picks = counts["moe_combine"]["launches"] // LAYERS * model.experts_used  # in a layer
        for part, matrices, codes in (("gate_up", 2, gates), ("down", 1, downs)):
            for name, layers in Counter(standin.TYPE_CODES[code] for code in codes).items():
                kernel, block = f"expert_matvec_{part}_{name}", standin.FORMATS[name]
                if not counts.get(kernel):
                    kernel = f"expert_matvec_{part}_any"
                weights = picks * layers * matrices * model.hidden_size * model.ffn_width
                each = vector_instructions(counts[kernel]) * LANES / weights
                per_byte = each * block.block_values / block.block_bytes
                figures[kernel][name] = round(per_byte, 2)
                print(f"{name:21}{kernel:32}{each:9.2f}{per_byte:9.2f}")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("prefill", "decode"))
    parser.add_argument("target", help="such as gfx1100")
    parser.add_argument("--build", type=Path, default=Path("build-amd"), help="has the interpreter (build-amd)")
    parser.add_argument("--program", type=Path, help="another moraine than the build's")
    parser.add_argument("--results", type=Path, help="a JSON file to add the cycles, or the instructions a byte, to")
    args = parser.parse_args()
    if args.target[:5] not in WMMA_CYCLES:
        parser.error("the target must be one of gfx10, gfx11 or gfx12, such as gfx1100")
    if not (args.build / "rdna" / "run").exists():
        parser.error(f"{args.build} has no interpreter: run tools/run_amd.sh {args.target} --version")
    figures = (prefill if args.what == "prefill" else decode)(args)
    if args.results:
        results_file.add(args.results, f"{args.what} {args.target}", figures)


if __name__ == "__main__":
    main()
