#!/usr/bin/env python3
"""Turns what table.py measured into Markdown tables.

bench/report.py RESULTS.json
"""

from __future__ import annotations

import argparse
import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Results = dict[str, Any]
LIMITS = ("all", "24G", "12G")
TESTS = ("tg128", "pp512", "pp4096")

# For each of TESTS, the rate at the least time that an H100 allows, in tokens a second.
#
# The H100 reads VRAM at 3,172 GB/s, multiplies BF16 at 822 TFLOP/s and copies over PCIe at 51 GB/s; its host's CPU and
# the link together read RAM at 107 GB/s. The expert cache is taken to be the limit less the dense weights and 1.5 GiB.
#
# Decode: the bytes read from VRAM at the first rate, plus the missed experts at the last. A token reads 4,256 MB (q2_0)
# or 5,385 MB (iq3_s), of which the routed experts are 664 and 982 MB. Launch latency, about 1.5 us for each dependent
# kernel, is left out.
# Prefill: the slowest of the arithmetic (12.7 GFLOP a token), the reads from VRAM, and one copy of every uncached
# expert that the chunk uses. Dequantising and activations are left out, so no engine comes near it with all experts in
# VRAM. The CPU's share of the misses is left out too, so a short prefill can be faster.
FLOOR = {
    "q2_0 all": (745, 54000, 65000),
    "q2_0 24G": (656, 4100, 17300),
    "q2_0 12G": (395, 1400, 8400),
    "iq3_s 24G": (396, 1300, 7300),
    "iq3_s 12G": (223, 800, 5000),
}

# Targets on an H100. Those of plain decode are release 0.1.0's rates.
DECODE_TARGETS = {"q2_0": (620, 500, 300), "iq3_s": (500, 300, 175)}  # by LIMITS
PLAIN_TARGETS = (281, 253, 185)
FIRST_TOKEN_TARGETS = {"q2_0 all": (30, 60), "q2_0 24G": (45, 110), "q2_0 12G": (85, 220), "iq3_s 24G": (80, 250)}
PREFILL_TARGETS = (
    ("q2_0 all", "q2_0 all", 17000),
    ("q2_0 24G", "q2_0 24G", 13000),
    ("small gpu", "28 multiprocessors", 5000),
)


def table(heads: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    head = list(heads)
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return "\n".join(["| " + " | ".join(head) + " |", "|" + "---|" * len(head), *lines]) if lines else ""


def cache_cells(row: Results) -> list[str]:
    return [f"{row['slots']:,}", f"{row['hit_rate']:.1%}", f"{row['peak_mib']:,}"]


def answer_rows(results: Results) -> list[list[str]]:
    rows = []
    for release, vram in itertools.product(("q2_0", "iq3_s"), LIMITS):
        if row := results.get(f"answers {release} {vram}"):
            waits = [f"{row[key]:.0f}" for key in ("short_first_token_ms", "first_token_ms")]
            rows.append([f"{release}, {vram}", f"**{row['decode']:.0f}**", f"{row['tokens_a_pass']:.2f}", *waits])
    return rows


def target_rows(results: Results) -> list[list[str]]:
    rows = []

    def figure(name: str, key: str) -> float:
        """0 if it was not measured."""
        return float(results.get(name, {}).get(key, 0))

    def ratio(value: float, base: float) -> float:
        return value / base if base else 0

    def check(what: str, value: float, target: float, form: str = ",.0f", *, at_most: bool = False) -> None:
        bound = f"{'≤' if at_most else '≥'} {target:{form}}"
        met = value <= target if at_most else value >= target
        rows.append([what, f"{value:{form}}", bound, "yes" if met else "no"] if value else [what, "", bound, "not run"])

    for release, targets in DECODE_TARGETS.items():
        for vram, target in zip(LIMITS, targets, strict=True):
            check(f"Speculative decode, {release} {vram}", figure(f"answers {release} {vram}", "decode"), target)
    check("GB of VRAM read for a token", figure("bytes", "gb_a_token"), 1.9, ".2f", at_most=True)
    check("tg32x4 on 28 multiprocessors", figure("small gpu", "tg32x4"), 430)
    kept = ratio(figure("avx2", "decode"), figure("answers q2_0 24G", "decode"))
    check("Rate kept with 6 threads and AVX2, 24G", kept, 0.9, ".1%")
    check("Four clients together, 24G", 4 * figure("four clients", "decode"), 700)
    for vram, target in zip(LIMITS, PLAIN_TARGETS, strict=True):
        check(f"Plain decode, q2_0 {vram}", figure(f"q2_0 {vram}", "tg128"), target)
    kept = ratio(figure("drafts wrong", "spec256"), figure("drafts wrong", "gen256"))
    check("Rate kept with drafts that are never right", kept, 0.97, ".1%")
    check("Decode with every draft right", figure("drafts right", "spec768"), 1100)
    for name, waits in FIRST_TOKEN_TARGETS.items():
        for count, key, target in zip((64, 512), ("short_first_token_ms", "first_token_ms"), waits, strict=True):
            wait = figure(f"answers {name}", key)
            check(f"First token of {count}, {name}, ms", wait, target, at_most=True)
            later = ratio(figure(f"answers {name}", f"remembered_{key}"), wait)
            check("The same after 32,768 remembered, times as long", later, 1.3, ".2f", at_most=True)
    for name, what, target in PREFILL_TARGETS:
        check(f"pp4096 without MTP, {what}", figure(name, "pp4096"), target)
        check(f"pp4096 with MTP, {what}", figure(f"mtp prefill {name.removeprefix('q2_0 ')}", "pp4096"), target)
    return rows


def agent_rows(results: Results) -> list[list[str]]:
    rows = []

    def compare(what: str, value: float, base: float, base_name: str) -> None:
        rows.append([what, f"{value:,.0f}", f"{value / base:.1%} of {base_name} ({base:,.0f})"])

    if row := results.get("agents"):
        compare("Four concurrent requests", row["gen128x4"], row["gen256"], "one request")
        compare("Decoding with an MTP layer that is never right", row["spec256"], row["gen256"], "no drafts")

        cost = 3 * row["tg128"] / row["dr64x3"]
        rows.append(["Three drafts", f"{row['dr64x3']:,.0f}", f"{cost:.1%} of the time of a one-row pass"])
    if row := results.get("long"):
        compare("Prefill of 32,768 while three requests decode", row["mix32kx3"], row["pp32768"], "pp32768")
        rows.append(["The longest wait for a token meanwhile", "", f"{row['gap_ms']} ms"])
        compare("Prefill of 260,000", row["pp260000"], row["pp32768"], "pp32768")
        compare("Decoding after it", row["tg512@260000"], row["tg512"], "a short context")
        rows.append(["Peak VRAM meanwhile", "", f"{row['peak_mib']:,} MiB"])
    if "serving" in results and "q2_0 all" in results:
        compare(
            "Streamed by the server, no VRAM limit", results["serving"], results["q2_0 all"]["gen256"], "the engine"
        )
    return rows


def tables(results: Results) -> str:
    """Every target, and the other tables that `results` has figures for."""
    cache_heads = ("Experts in VRAM", "Hit rate", "Peak MiB")
    main, long, skew, split, cpu = [], [], [], [], []
    for name in filter(results.__contains__, FLOOR):
        row = results.get(name.replace("q2_0", "depth"), {}) | results[name]
        cells = [f"**{row[test]:,.0f}** ({row[test] / floor:.0%})" for test, floor in zip(TESTS, FLOOR[name])]
        main.append([*name.split(), *cells, *cache_cells(row)])
        if "pp32768" in row:
            deep, wide = row["tg128@32k"], row["pp32768"]
            four = f"{4 * row['tg128'] / row['tg32x4']:.2f}" if "tg32x4" in row else ""
            shares = [f"{deep:,.0f} ({deep / row['tg128']:.0%})", f"{wide:,.0f} ({wide / row['pp4096']:.0%})"]
            long.append([*name.split(), *shares, four])
    for name in filter(results.__contains__, ("skew 24G", "skew 12G")):
        skew.append([name.split()[1], *(f"{results[name][test]:,.0f}" for test in TESTS), *cache_cells(results[name])])
    for name in filter(results.__contains__, ("split 8", "split 2")):
        tuned, *pinned = results[name].values()
        split.append([name.split()[1], *pinned, f"**{tuned}** ({tuned / max(pinned):.1%})"])
    for release in ("q2_0", "iq3_s") if "cpu" in results else ():
        row, bandwidth = results["cpu"][release], results["cpu"]["bandwidth"]
        rate = row["tg32"] * row["bytes"] / 1e9
        cpu.append([release, row["tg32"], f"{rate:.1f}", f"{rate / bandwidth:.0%} of {bandwidth}"])

    parts = [
        "RAM reads {ram_gb_s} GB/s, and PCIe {pcie_gb_s}.".format(**results["host"]) if "host" in results else "",
        table(("Figure", "Measured", "Target", "Met"), target_rows(results)),
        table(("Model, VRAM", "Decode", "Tokens a pass", "First token of 64, ms", "Of 512"), answer_rows(results)),
        f"Four clients get {results['four clients']['decode']:.0f} each." if "four clients" in results else "",
        table(("Stand-in", "VRAM", *TESTS, *cache_heads), main),
        table(("Stand-in", "VRAM", "tg128@32k", "pp32768", "A pass of 4 rows over one of 1"), long),
        table(("Work", "Tokens a second", "Compared"), agent_rows(results)),
        table(("VRAM", *TESTS, *cache_heads), skew),
        table(("Threads", "0", "0.25", "0.5", "0.75", "1", "Self-tuned (of the best)"), split),
        table(("Stand-in", "tg32", "GB/s of weights", "Share of the RAM's GB/s"), cpu),
        f"First token after {results['first token']} s." if "first token" in results else "",
    ]
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    print(tables(json.loads(parser.parse_args().results.read_text())))
