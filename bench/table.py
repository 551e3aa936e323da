#!/usr/bin/env python3
"""Measure Moraine on the full-size stand-ins, and print the tables of docs/performance.md.

    bench/table.py RESULTS.json [PART...]

Each part writes the stand-ins that it needs, adds its figures to RESULTS.json and deletes them again.
With no part it measures whatever the file lacks. It needs NumPy, a build with the bench programs, an
80 GB GPU and 110 GiB of RAM; README.md beside this file describes the workload.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import answers
import report
import speak
import standin

Results = dict[str, Any]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
FRACTIONS = ("0", "0.25", "0.5", "0.75", "1")


class Machine:
    """Runs the programs of one build, and keeps what they measure."""

    def __init__(self, build: Path, folder: Path, path: Path) -> None:
        self.build, self.folder, self.path = build, folder, path
        self.results: Results = json.loads(path.read_text()) if path.exists() else {}

    def keep(self, name: str, value: object) -> None:
        self.results[name] = value
        lines = (f" {json.dumps(key)}: {json.dumps(self.results[key])}" for key in sorted(self.results))
        self.path.write_text("{\n" + ",\n".join(lines) + "\n}\n")

    @contextmanager
    def model(self, release: str, *options: str, speaking: bool = False) -> Iterator[Path]:
        """A stand-in, which stays if it was there before."""
        path = self.folder / "".join(["standin-", release, *options, "-speaking" * speaking])
        ours = not path.exists()
        try:
            if ours:
                command = [sys.executable, standin.__file__, str(path), "--release", release, *options]
                subprocess.run([*command, "--mtp", "--ngram-rows", "1000000"], check=True, stdout=sys.stderr)
                if speaking:
                    speak.rewrite(path)
            yield path
        finally:
            if ours:
                shutil.rmtree(path, ignore_errors=True)

    def output(self, program: str, *arguments: object) -> str:
        command = [str(self.build / program), *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def bench(self, model: Path, tests: str, *options: object, drafts: bool = False) -> Results:
        mtp = () if drafts else ("--mtp", "off")
        run = json.loads(self.output("moraine", "bench", model, "--json", "--tests", tests, *mtp, *options))
        figures = {test["name"]: round(test["tokens_per_second"], 1) for test in run["tests"]}
        for test in run["tests"]:
            if test["name"] == "tg128":
                figures["hit_rate"] = test["hit_rate"]
            if "longest_gap_ms" in test:
                figures["gap_ms"] = round(test["longest_gap_ms"])
        about = {"device": run["device"], "slots": run["experts_in_vram"], "peak_mib": run["peak_vram"] >> 20}
        return figures | about

    def row(self, name: str, model: Path, vram: str, *more: str) -> None:
        limit = () if vram == "all" else ("--vram", vram)
        self.keep(f"{name} {vram}", self.bench(model, ",".join(["pp512", "pp4096", "tg128", *more]), *limit))

    @contextmanager
    def server(self, model: Path, *options: str) -> Iterator[str]:
        """The address of one that is ready."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [str(self.build / "moraine"), "serve", str(model), "--port", str(port), *options]
        with (
            tempfile.TemporaryDirectory() as home,
            subprocess.Popen(command, env=os.environ | {"MORAINE_HOME": home}) as server,
        ):
            try:
                while server.poll() is None and not responds(f"http://127.0.0.1:{port}/health"):
                    time.sleep(0.1)
                yield f"http://127.0.0.1:{port}"
            finally:
                server.terminate()

    def first_token_seconds(self, model: Path) -> float:
        command = [str(self.build / "moraine"), "run", str(model), "--vram", "24G", "--think", "off", "-p", "Hello"]
        with tempfile.TemporaryDirectory() as home:
            start = time.monotonic()
            environment = os.environ | {"MORAINE_HOME": home}
            with subprocess.Popen(
                [*command, "--max-new", "2"], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=environment
            ) as run:
                if not run.stdout or not run.stdout.read(1):
                    raise SystemExit(f"{' '.join(command)} gave no answer")
                seconds = time.monotonic() - start
                run.stdout.read()
        return round(seconds, 1)


def responds(url: str) -> bool:
    try:
        with DIRECT.open(url):
            return True
    except OSError:
        return False


def streamed_rate(url: str, seed: int) -> float:
    """Tokens a second as the client sees them, from the first to the end of the stream."""
    body = {"prompt": f"Count from {seed}.", "max_tokens": 257, "ignore_eos": True, "temperature": 0, "stream": True}
    body |= {"presence_penalty": 0}
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with DIRECT.open(request) as stream:
        events = [(time.perf_counter(), line) for line in stream if line.startswith(b"data: {")]
    steps: int = json.loads(events[-1][1][6:])["timings"]["predicted_n"] - 1
    return steps / (events[-1][0] - events[0][0])


def bytes_per_token(release: str, layers: int) -> int:
    """Of the weights that decoding reads."""
    total = 0
    for tensor in standin.Planner(standin.RELEASES[release], 1, standin.SKEW).trunk(layers):
        size = tensor.bytes_of(tensor.values)
        if tensor.name.endswith("_exps.weight"):
            size = size * standin.FLASH_NEXT.experts_used // standin.FLASH_NEXT.experts
        total += 0 if tensor.name == "token_embd.weight" else size
    return total


def measure_answers(release: str, machine: Machine) -> None:
    """Speculative decoding at the client, with default settings."""
    with machine.model(release, speaking=True) as model:
        text = model / "text.json"
        if release == "q2_0":
            with machine.server(model, "--vram", "24G") as url:
                machine.keep("four clients", answers.measure(text, url, answers.Workload(requests=3, clients=4)))
        for vram in report.LIMITS:
            with machine.server(model, *(() if vram == "all" else ("--vram", vram))) as url:
                long = answers.measure(text, url, answers.Workload())
                short = answers.measure(text, url, answers.Workload(prompt=64, write=8, requests=6, first_topic=5))
            machine.keep(f"answers {release} {vram}", long | {"short_first_token_ms": short["first_token_ms"]})


def measure_q2_0(machine: Machine) -> None:
    with machine.model("q2_0") as model:
        machine.row("q2_0", model, "all", "tg32x4", "gen256", "pp32768", "tg128@32k")
        machine.row("q2_0", model, "24G", "pp32768", "tg128@32k")
        machine.row("q2_0", model, "12G")
        machine.keep("first token", machine.first_token_seconds(model))


def measure_serving(machine: Machine) -> None:
    """With all experts in VRAM, where a pass is shortest and its time steadiest."""
    with machine.model("q2_0") as model, machine.server(model, "--mtp", "off", "--spec", "1") as url:
        rates = [streamed_rate(url, seed) for seed in range(4)]
    machine.keep("serving", round(statistics.median(rates[1:]), 1))


def measure_agents(machine: Machine) -> None:
    with machine.model("q2_0") as model:
        tests = "tg128,dr64x3,spec256,gen256,gen128x4"
        machine.keep("agents", machine.bench(model, tests, "--vram", "24G", drafts=True))


def measure_long(machine: Machine) -> None:
    with machine.model("q2_0") as model:
        tests = "tg512,pp32768,mix32kx3,pp260000,tg512@260000"
        machine.keep("long", machine.bench(model, tests, "--vram", "24G", "--runs", 1, drafts=True))


def measure_iq3_s(machine: Machine) -> None:
    with machine.model("iq3_s") as model:
        machine.row("iq3_s", model, "24G")
        machine.row("iq3_s", model, "12G")


def measure_split(machine: Machine) -> None:
    with machine.model("iq3_s") as model:
        for threads in (8, 2):
            options = ("--vram", "12G", "--threads", threads, "--warm-up", "4096,128")
            pins = {"tuned": ()} | {fraction: ("--pcie-frac", fraction) for fraction in FRACTIONS}
            rates = {name: machine.bench(model, "tg64", *options, *pin)["tg64"] for name, pin in pins.items()}
            machine.keep(f"split {threads}", rates)


def measure_skew(machine: Machine) -> None:
    with machine.model("q2_0", "--skew", "1.1") as model:
        machine.row("skew", model, "24G")
        machine.row("skew", model, "12G")


def measure_cpu(machine: Machine) -> None:
    lines = machine.output("bench/cpu_kernels", 8).splitlines()
    # The best that any loop reads: the plain one, or a kernel with all threads.
    rates = [float(lines[0].split(",")[1].split()[0])]
    rates += [float(line.split()[2]) for line in lines if re.match(r"(F32|F16|BF16) ", line)]
    figures: Results = {"bandwidth": max(rates)}
    for release in ("q2_0", "iq3_s"):
        with machine.model(release, "--layers", "8") as model:
            rate = machine.bench(model, "tg32", "--devices", "cpu", "--threads", 8, "--warm-up", "64,32")["tg32"]
        figures[release] = {"tg32": rate, "bytes": bytes_per_token(release, 8)}
    machine.keep("cpu", figures)


# Each part, and the last figure that it keeps.
PARTS: dict[str, tuple[Callable[[Machine], None], str]] = {
    "answers_q2_0": (partial(measure_answers, "q2_0"), "answers q2_0 12G"),
    "answers_iq3_s": (partial(measure_answers, "iq3_s"), "answers iq3_s 12G"),
    "q2_0": (measure_q2_0, "first token"),
    "serving": (measure_serving, "serving"),
    "agents": (measure_agents, "agents"),
    "long": (measure_long, "long"),
    "iq3_s": (measure_iq3_s, "iq3_s 12G"),
    "split": (measure_split, "split 2"),
    "skew": (measure_skew, "skew 12G"),
    "cpu": (measure_cpu, "cpu"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--build", type=Path, default=Path(__file__).parent.parent / "build")
    parser.add_argument("--folder", type=Path, default=Path("/dev/shm"), help="for the stand-ins")
    args = parser.parse_intermixed_args()
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"{unknown[0]} is none of {', '.join(PARTS)}")

    machine = Machine(args.build, args.folder, args.results)
    try:
        for part in args.parts or [part for part, (_, last) in PARTS.items() if last not in machine.results]:
            PARTS[part][0](machine)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"{error}\nBuild with ./test.sh first; {args.results} has what was measured.") from error
    print(report.tables(machine.results))


if __name__ == "__main__":
    main()
