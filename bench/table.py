#!/usr/bin/env python3
"""Measure Moraine on the full-size stand-ins, and print the tables of docs/performance.md.

    bench/table.py RESULTS.json [PART...]

Each part adds its figures to RESULTS.json. A PART may be a pattern, as "answers_q2_0_*", or "targets" for
all that have one; with none it measures whatever the file lacks. A stand-in is written once for all its
parts, and deleted before the next, since RAM holds only one beside a server. It needs NumPy, a build
with the bench programs, an 80 GB GPU and 110 GiB of RAM; README.md beside this file describes the workload.
"""

from __future__ import annotations

import argparse
import fnmatch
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
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import answers
import report
import results_file
import speak
import standin

Results = results_file.Results
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
REMEMBERED = 32768
FRACTIONS = ("0", "0.25", "0.5", "0.75", "1")


class Machine:
    """Runs the programs of one build, and keeps what they measure."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.build: Path = args.build
        self.program: Path = args.program or args.build / "moraine"
        self.path: Path = args.results
        self.given: dict[str, Path] = {name: path for name in ("q2_0", "iq3_s") if (path := getattr(args, name))}
        self.results = results_file.read(self.path)
        self.scratch = Path(tempfile.mkdtemp(prefix="moraine-bench-", dir=args.folder))
        self.written: Path | None = None

    def close(self) -> None:
        shutil.rmtree(self.scratch)

    def keep(self, name: str, value: object) -> None:
        self.results = results_file.add(self.path, name, value)

    def model(self, release: str, *options: str, speaking: bool = False) -> Path:
        """A stand-in, until the next is asked for. One that the user gave is never changed."""
        if not options and (path := self.given.get(release)):
            if speaking and not speaks(path):
                raise SystemExit(f"{path} does not speak: run speak.py on it")
            return path
        path = self.scratch / "".join([release, *options])
        if self.written != path or speaks(path) > speaking:
            if self.written:
                shutil.rmtree(self.written)
            self.written = path
            command = [sys.executable, standin.__file__, str(path), "--release", release, *options]
            subprocess.run([*command, "--mtp", "--ngram-rows", "1000000"], check=True, stdout=sys.stderr)
        if speaking and not speaks(path):
            speak.rewrite(path)
        return path

    def bench(self, model: Path, tests: str, *options: object, drafts: bool = False) -> Results:
        mtp = () if drafts else ("--mtp", "off")
        run = json.loads(output(self.program, "bench", model, "--json", "--tests", tests, *mtp, *options))
        figures = {test["name"]: round(test["tokens_per_second"], 1) for test in run["tests"]}
        for test in run["tests"]:
            if test["name"] == "tg128":
                figures["hit_rate"] = test["hit_rate"]
            if test["name"].startswith("spec"):
                figures["tokens_a_pass"] = round(test["tokens_per_second"] * test["ms_per_pass"] / 1000, 2)
                figures["gb_a_token"] = round(test.get("vram_bytes_per_token", 0) / 1e9, 3)
            if "longest_gap_ms" in test:
                figures["gap_ms"] = round(test["longest_gap_ms"])
        about = {"device": run["device"], "slots": run["experts_in_vram"], "peak_mib": run["peak_vram"] >> 20}
        return figures | about | {"speaking": speaks(model)}

    def row(self, name: str, model: Path, vram: str, *more: str) -> None:
        tests = ",".join(["pp512", "pp4096", "tg128", *more])
        self.keep(f"{name} {vram}", self.bench(model, tests, *limit(vram)))

    def environment(self, **variables: str) -> dict[str, str]:
        """With a home that keeps the self-test's result, but nothing that an earlier run has learnt."""
        home = self.scratch / "home"
        for learnt in [*home.rglob("profiles"), *home.rglob("drafts")]:
            shutil.rmtree(learnt)
        return os.environ | {"MORAINE_HOME": str(home)} | variables

    @contextmanager
    def server(self, model: Path, *options: str, **variables: str) -> Iterator[str]:
        """The address of one that is ready."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [str(self.program), "serve", str(model), "--port", str(port), *options]
        with subprocess.Popen(command, env=self.environment(**variables)) as server:
            try:
                while server.poll() is None and not responds(f"http://127.0.0.1:{port}/health"):
                    time.sleep(0.05)
                yield f"http://127.0.0.1:{port}"
            finally:
                server.terminate()

    def first_token_seconds(self, model: Path) -> float:
        command = [str(self.program), "run", str(model), "--vram", "24G", "--think", "off", "-p", "Hello"]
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


def output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def speaks(model: Path) -> bool:
    return (model / "text.json").exists()


def limit(vram: str) -> tuple[str, ...]:
    return () if vram == "all" else ("--vram", vram)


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


def measure_host(machine: Machine) -> None:
    """The bandwidths that bound the misses, which differ between hosts."""
    command = [str(machine.program), "doctor", "--json"]
    found = json.loads(subprocess.run(command, env=machine.environment(), check=True, stdout=subprocess.PIPE).stdout)
    links = (gpu["link_bytes_per_second"] for gpu in found["gpus"])
    rates = {"ram": found["ram_bytes_per_second"], "pcie": next(links, None)}
    if not all(rates.values()):
        raise SystemExit("doctor could not measure RAM and PCIe: run it, and see what it says")
    machine.keep("host", {f"{name}_gb_s": round(rate / 1e9, 1) for name, rate in rates.items()})


def measure_answers(release: str, vram: str, machine: Machine) -> None:
    """Speculative decoding and first tokens at the client, with default settings."""
    model, name = machine.model(release, speaking=True), f"{release} {vram}"
    with machine.server(model, *limit(vram)) as url:

        def measure(**work: int) -> dict[str, float]:
            return answers.measure(model / "text.json", url, answers.Workload(**work))

        figures = measure()
        figures["short_first_token_ms"] = measure(prompt=64, write=8, requests=6, first_topic=5)["first_token_ms"]
        if name == "q2_0 24G":
            machine.keep("four clients", measure(requests=3, clients=4, first_topic=11, skip=256))
        if name in report.FIRST_TOKEN_TARGETS:
            short = measure(prompt=64, write=8, skip=1, remembered=REMEMBERED)
            long = measure(write=8, skip=1, remembered=REMEMBERED + 1024)
            figures["remembered_short_first_token_ms"] = short["first_token_ms"]
            figures["remembered_first_token_ms"] = long["first_token_ms"]
    machine.keep(f"answers {name}", figures)


def measure_avx2(machine: Machine) -> None:
    model = machine.model("q2_0", speaking=True)
    with machine.server(model, "--vram", "24G", "--threads", "6", MORAINE_NO_AVX512="1") as url:
        machine.keep("avx2", answers.measure(model / "text.json", url, answers.Workload()))


def measure_bytes(machine: Machine) -> None:
    """Any prompt leads into the text, so `spec` drafts as an answer does."""
    model = machine.model("q2_0", speaking=True)
    machine.keep("bytes", machine.bench(model, "spec512", "--warm-up", "0,16", drafts=True))


def measure_drafts(kind: str, machine: Machine) -> None:
    model, layer = machine.model("q2_0", speaking=True), machine.scratch / "mtp-standin.gguf"
    speak.copy_draft_layer(model, layer, right=kind == "right")
    tests = "spec768" if kind == "right" else "gen256,spec256"
    machine.keep(f"drafts {kind}", machine.bench(model, tests, "--mtp", layer, "--warm-up", "0,16", drafts=True))
    layer.unlink()


def measure_row(release: str, vram: str, machine: Machine) -> None:
    machine.row(release, machine.model(release), vram, *(("tg32x4", "gen256") if vram == "all" else ()))


def measure_small_gpu(machine: Machine) -> None:
    options = ("--multiprocessors", 28, "--warm-up", "512,8")
    machine.keep("small gpu", machine.bench(machine.model("q2_0"), "tg32x4,pp4096", *options))


def measure_mtp_prefill(machine: Machine) -> None:
    """Prefill as users run it: it also writes the MTP layer's KV cache, and that layer takes VRAM from the experts."""
    for name, options in (("all", ()), ("24G", limit("24G")), ("small gpu", ("--multiprocessors", 28))):
        machine.keep(f"mtp prefill {name}", machine.bench(machine.model("q2_0"), "pp4096", *options, drafts=True))


def measure_depth(machine: Machine) -> None:
    for vram in ("all", "24G"):
        machine.keep(f"depth {vram}", machine.bench(machine.model("q2_0"), "pp32768,tg128@32k", *limit(vram)))


def measure_start(machine: Machine) -> None:
    machine.keep("first token", machine.first_token_seconds(machine.model("q2_0")))


def measure_serving(machine: Machine) -> None:
    """With all experts in VRAM, where a pass is shortest and its time steadiest."""
    with machine.server(machine.model("q2_0"), "--mtp", "off", "--spec", "1") as url:
        rates = [streamed_rate(url, seed) for seed in range(4)]
    machine.keep("serving", round(statistics.median(rates[1:]), 1))


def measure_agents(machine: Machine) -> None:
    tests = "tg128,dr64x3,spec256,gen256,gen128x4"
    machine.keep("agents", machine.bench(machine.model("q2_0"), tests, "--vram", "24G", drafts=True))


def measure_long(machine: Machine) -> None:
    tests = "tg512,pp32768,mix32kx3,pp260000,tg512@260000"
    machine.keep("long", machine.bench(machine.model("q2_0"), tests, "--vram", "24G", "--runs", 1, drafts=True))


def measure_split(machine: Machine) -> None:
    model = machine.model("iq3_s")
    for threads in (8, 2):
        options = ("--vram", "12G", "--threads", threads, "--warm-up", "4096,128")
        pins = {"tuned": ()} | {fraction: ("--pcie-frac", fraction) for fraction in FRACTIONS}
        rates = {name: machine.bench(model, "tg64", *options, *pin)["tg64"] for name, pin in pins.items()}
        machine.keep(f"split {threads}", rates)


def measure_skew(machine: Machine) -> None:
    for vram in ("24G", "12G"):
        machine.row("skew", machine.model("q2_0", "--skew", "1.1"), vram)


def measure_cpu(machine: Machine) -> None:
    lines = output(machine.build / "bench/cpu_kernels", 8).splitlines()
    # The best that any loop reads: the plain one, or a kernel with all threads.
    rates = [float(lines[0].split(",")[1].split()[0])]
    rates += [float(line.split()[2]) for line in lines if re.match(r"(F32|F16|BF16) ", line)]
    figures: Results = {"bandwidth": max(rates)}
    for release in ("q2_0", "iq3_s"):
        model = machine.model(release, "--layers", "8")
        rate = machine.bench(model, "tg32", "--devices", "cpu", "--threads", 8, "--warm-up", "64,32")["tg32"]
        figures[release] = {"tg32": rate, "bytes": bytes_per_token(release, 8)}
    machine.keep("cpu", figures)


@dataclass(frozen=True)
class Part:
    measure: Callable[[Machine], None]
    last: str  # of the figures that it keeps
    has_target: bool = False


def answer_parts(release: str) -> dict[str, Part]:
    return {
        f"answers_{release}_{vram}": Part(partial(measure_answers, release, vram), f"answers {release} {vram}", True)
        for vram in report.LIMITS
    }


def row_parts(release: str, *limits: str) -> dict[str, Part]:
    return {
        f"plain_{release}_{vram}": Part(partial(measure_row, release, vram), f"{release} {vram}", release == "q2_0")
        for vram in limits
    }


# In the order in which they run: by stand-in, and before it speaks.
PARTS = {
    "host": Part(measure_host, "host", True),
    **row_parts("q2_0", *report.LIMITS),
    "small_gpu": Part(measure_small_gpu, "small gpu", True),
    "mtp_prefill": Part(measure_mtp_prefill, "mtp prefill small gpu", True),
    "depth": Part(measure_depth, "depth 24G"),
    "start": Part(measure_start, "first token"),
    "serving": Part(measure_serving, "serving"),
    "agents": Part(measure_agents, "agents"),
    "long": Part(measure_long, "long"),
    **answer_parts("q2_0"),
    "avx2": Part(measure_avx2, "avx2", True),
    "bytes": Part(measure_bytes, "bytes", True),
    "drafts_right": Part(partial(measure_drafts, "right"), "drafts right", True),
    "drafts_wrong": Part(partial(measure_drafts, "wrong"), "drafts wrong", True),
    **row_parts("iq3_s", "24G", "12G"),
    "split": Part(measure_split, "split 2"),
    **answer_parts("iq3_s"),
    "skew": Part(measure_skew, "skew 12G"),
    "cpu": Part(measure_cpu, "cpu"),
}


def matches(name: str, pattern: str) -> bool:
    return PARTS[name].has_target if pattern == "targets" else fnmatch.fnmatch(name, pattern)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--build", type=Path, default=Path(__file__).parent.parent / "build")
    parser.add_argument("--program", type=Path, help="instead of the build's moraine")
    parser.add_argument("--folder", type=Path, default=Path("/dev/shm"), help="for the stand-ins")
    for release in ("q2_0", "iq3_s"):
        parser.add_argument(f"--{release}", type=Path, metavar="FOLDER", help="an existing stand-in, for all parts")
    args = parser.parse_intermixed_args()
    if unknown := [pattern for pattern in args.parts if not any(matches(name, pattern) for name in PARTS)]:
        parser.error(f"{unknown[0]} is none of targets, {', '.join(PARTS)}")

    failed = []
    with closing(Machine(args)) as machine:
        for name, part in PARTS.items():
            if any(matches(name, p) for p in args.parts) if args.parts else part.last not in machine.results:
                start = time.monotonic()
                try:
                    part.measure(machine)
                except (OSError, subprocess.CalledProcessError, SystemExit) as error:
                    failed.append(f"{name}: {error}")
                print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
        print(report.tables(machine.results))
    if failed:
        raise SystemExit("\n".join([*failed, f"Those parts failed; {args.results} has the others."]))


if __name__ == "__main__":
    main()
