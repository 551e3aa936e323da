#!/usr/bin/env python3
"""Check the memory plan and the low-RAM modes on a stand-in, and print a verdict for each claim.

    bench/memory.py PART STANDIN

peaks     In every mode, with a context of 32,768 tokens full, RAM and VRAM peak within the plan, and at most 5% or
          512 MiB below it. RAM is sampled from the process's mappings, and the prefix cache is off.
resident  At --vram 24G --ram 20G, no expert is read from the file up to the full default context, and decode keeps
          90% of its rate.
disk      At --ram 8G the experts are read with direct I/O, or in the control group that --cgroup names. Reports the
          rates and the bytes read. The whole stand-in must lie on a disk.
table     Decode with the n-gram table's rows on the disk is within 10% of the same tokens with the rows cached, and
          the system counted those reads. The table's shard must lie on a disk: see standin.py --table-directory.

The default sizes suit q2_0 on an 80 GB GPU with 64 GiB of RAM to spare. It needs Linux.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MIB = 1 << 20
STEPS, RUNS = 128, 3
ROWS_A_TOKEN = 16
MAPPING = re.compile(r"[0-9a-f]+-[0-9a-f]+ \S+ \S+ \S+ \d+ *(.*)")
UNDROPPABLE = re.compile(r"|\[(heap|stack|anon).*|/dev/(zero|nvidia|kfd|dri).*|/memfd:.*|/SYSV.*|anon_inode:.*")


@dataclass
class Run:
    report: dict[str, Any]
    peak_ram: int  # by the process's mappings; 0 if the system does not tell
    peak_fall: int  # of the RAM that the whole system has available
    disk_bytes: int  # that the system counted as read from disks

    def test(self, prefix: str) -> dict[str, Any]:
        return next(test for test in self.report["tests"] if test["name"].startswith(prefix))

    def rate(self, prefix: str) -> float:
        return float(self.test(prefix)["tokens_per_second"])


def read_text(path: str) -> str:
    try:
        return Path(path).read_text("utf-8", "replace")
    except OSError:
        return ""


def held_ram(pid: int) -> int:
    """Anonymous, shared and pinned memory. Of a mapped file, only what the process has written to."""
    total, field = 0, ""
    for line in read_text(f"/proc/{pid}/smaps").splitlines():
        if mapping := MAPPING.fullmatch(line):
            field = "Rss:" if UNDROPPABLE.fullmatch(mapping[1]) else "Anonymous:"
        elif line.startswith(field):
            total += int(line.split()[1]) * 1024
    return total


def available_ram() -> int:
    found = re.search(r"MemAvailable: *(\d+)", read_text("/proc/meminfo"))
    return int(found[1]) * 1024 if found else 0


def is_ram_disk(path: Path) -> bool:
    mounts = [line.split()[1:3] for line in read_text("/proc/mounts").splitlines()]
    above = [(len(folder), kind) for folder, kind in mounts if path.resolve().is_relative_to(folder)]
    return bool(above) and max(above)[1] in ("tmpfs", "ramfs")


def has_direct_io(path: Path) -> bool:
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        return False
    return True


def drop_from_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def mib(size: float) -> str:
    return f"{size / MIB:,.0f} MiB"


class Bench:
    def __init__(self, args: argparse.Namespace, home: str) -> None:
        self.args, self.failures = args, 0
        self.environment = os.environ | {"MORAINE_HOME": home}
        self.shards: list[Path] = sorted(args.standin.glob("*-of-*.gguf"))
        if not self.shards:
            raise SystemExit(f"{args.standin} holds no stand-in: see bench/standin.py")
        self.capped = ["--vram", args.vram]

    def verdict(self, holds: bool, text: str) -> None:
        self.failures += not holds
        print("ok  " if holds else "FAIL", text, flush=True)

    def command(self, name: str, options: list[str]) -> list[str]:
        shared = ["--json", "--mtp", "off", "--devices", self.args.devices]
        return [str(self.args.program), name, str(self.shards[0]), *shared, *options]

    def plan(self, *options: str) -> dict[str, Any]:
        command = self.command("plan", list(options))
        return dict(json.loads(subprocess.check_output(command, env=self.environment)))

    def run(self, tests: str, *options: str, watched: bool = False) -> Run:
        """Watching its RAM may slow it."""
        command = self.command("bench", ["--tests", tests, *options])
        if self.args.cgroup:
            command = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(self.args.cgroup), *command]
        before, peak, fall = available_ram(), 0, 0
        with tempfile.TemporaryFile() as out, subprocess.Popen(command, stdout=out, env=self.environment) as child:
            while not (ended := os.wait4(child.pid, os.WNOHANG if watched else 0))[0]:
                peak, fall = max(peak, held_ram(child.pid)), max(fall, before - available_ram())
                time.sleep(0.1)
            child.returncode = os.waitstatus_to_exitcode(ended[1])
            if child.returncode:
                raise SystemExit(f"FAIL {' '.join(command)} ended with {child.returncode}")
            out.seek(0)
            return Run(json.load(out), peak, fall, ended[2].ru_inblock * 512)

    def compare(self, name: str, peak: int, planned: int, limit: int) -> None:
        slack = max(planned // 20, 512 * MIB)
        text = f"{name}: peak {mib(peak)}, plan {mib(planned)}, limit {mib(limit)}"
        self.verdict(0 < peak <= planned <= limit and planned - peak <= slack, text)

    def peaks(self) -> None:
        """The benchmark has no prefix cache, so the plans are made without that share."""
        modes = {
            "vram": [],
            "ram": self.capped,
            "resident": [*self.capped, "--ram", self.args.resident_ram],
            "disk": [*self.capped, "--ram", self.args.disk_ram],
            "mapped": [*self.capped, "--mmap-experts"],
        }
        context = self.args.context
        for mode in self.args.modes.split(","):
            options = [*modes[mode], "--max-context", str(context), "--cache", "off", "--batch", "1"]
            plan = self.plan(*options)
            run = self.run(f"tg32@{context - 32}", *options, "--runs", "1", "--warm-up", "0,0", watched=True)
            self.verdict(plan["mode"] == run.report["mode"] == mode, f"{mode}: the mode is {run.report['mode']}")
            method = "smaps" if run.peak_ram else "the fall in MemAvailable"
            self.compare(f"{mode} RAM by {method}", run.peak_ram or run.peak_fall, plan["ram_bytes"], plan["ram_limit"])
            print(f"     MemAvailable fell by {mib(run.peak_fall)}; {run.report['expert_file_reads']} file reads")
            if plan["device"]:
                self.compare(f"{mode} VRAM", run.report["peak_vram"], plan["vram_bytes"], plan["vram_limit"])

    def resident(self) -> None:
        options = [*self.capped, "--ram", self.args.resident_ram]
        plan = self.plan(*options)
        sizes = ["--max-context", str(plan["max_context"]), "--prefill", str(plan["prefill"])]
        print(f"     the default plan: mode {plan['mode']}, context {plan['max_context']}, prefill {plan['prefill']}")
        tests = f"pp4096,tg{STEPS}"
        ample = self.run(tests, *self.capped, *sizes)
        low = self.run(f"{tests},tg8@{plan['max_context'] - 8 * RUNS}", *options, *sizes)
        reads = low.report["expert_file_reads"]
        self.verdict(plan["mode"] == "resident" and reads == 0, f"{reads} experts read up to the full context")
        share = low.rate("tg") / ample.rate("tg")
        self.verdict(share >= 0.9, f"decode {low.rate('tg'):.1f} against {ample.rate('tg'):.1f} tokens/s: {share:.1%}")
        print(f"     pp4096 {low.rate('pp'):.0f} against {ample.rate('pp'):.0f} tokens/s")

    def disk(self) -> None:
        weights = self.shards[0]
        on_disk = not is_ram_disk(weights)
        if on_disk:
            drop_from_cache(weights)
        run = self.run(f"pp4096,tg{STEPS}", *self.capped, "--ram", self.args.disk_ram, "--max-context", "8192")
        direct = on_disk and has_direct_io(weights)
        method = "direct I/O" if direct else "a memory cgroup" if on_disk and self.args.cgroup else ""
        self.verdict(run.report["mode"] == "disk", f"the mode is {run.report['mode']}")
        self.verdict(bool(method), f"read with {method}" if method else "the files may be in RAM: no disk figure")
        for name, tokens in [("pp4096", 4096), (f"tg{STEPS}", STEPS)]:
            read = run.test(name)["expert_file_bytes"] / RUNS / tokens
            print(f"     {name}: {run.rate(name):.1f} tokens/s, reading {read / MIB:.2f} MiB of experts a token")
        counted = mib(run.disk_bytes) if run.disk_bytes else "nothing, as a sandbox may"
        print(f"     the engine read {mib(run.report['expert_file_bytes'])} after loading in")
        print(f"     {run.report['load_seconds']:.1f} s; with loading, the system counted {counted}")

    def table(self) -> None:
        """Both runs take the same tokens, so the second finds in RAM every row that the first has read."""
        table = self.shards[-1]
        self.verdict(not is_ram_disk(table), f"the table has {table.stat().st_size / 1e9:.1f} GB at {table.resolve()}")
        drop_from_cache(table)
        options = [*self.capped, "--warm-up", "1024,256"]
        cold, warm = (self.run(f"pp4096,tg{STEPS}", *options) for _ in range(2))
        rows = ROWS_A_TOKEN * (1024 + 256 + RUNS * (4096 + STEPS))
        text = f"the system read {mib(cold.disk_bytes)} for {rows} rows, and then {mib(warm.disk_bytes)}"
        self.verdict(cold.disk_bytes >= rows * 2048 > warm.disk_bytes, f"{text}: were they cold, and then cached?")
        cost = 1 - cold.rate("tg") / warm.rate("tg")
        self.verdict(
            cost < 0.1, f"decode {cold.rate('tg'):.1f} against {warm.rate('tg'):.1f} tokens/s: {cost:.1%} less"
        )
        print(f"     pp4096 {cold.rate('pp'):.0f} against {warm.rate('pp'):.0f} tokens/s")


PARTS: dict[str, Callable[[Bench], None]] = {
    "peaks": Bench.peaks,
    "resident": Bench.resident,
    "disk": Bench.disk,
    "table": Bench.table,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("part", choices=PARTS)
    add("standin", type=Path, help="a folder that bench/standin.py has written")
    add("--program", type=Path, default=Path(__file__).resolve().parents[1] / "build" / "moraine")
    add("--devices", default="0")
    add("--vram", default="24G")
    add("--resident-ram", default="20G")
    add("--disk-ram", default="8G")
    add("--context", type=int, default=32768, help="that `peaks` fills")
    add("--modes", default="vram,ram,resident,disk,mapped", help="that `peaks` checks")
    add("--cgroup", type=Path, help="the folder of a control group with a memory limit, for the runs to join")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        bench = Bench(args, home)
        PARTS[args.part](bench)
    print(f"{args.part}: {'FAILED' if bench.failures else 'passed'}")
    sys.exit(1 if bench.failures else 0)


if __name__ == "__main__":
    main()
