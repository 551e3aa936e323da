#!/usr/bin/env python3
"""Measure unloading and waking on a stand-in, and print a verdict for each claim.

    bench/unload.py STANDIN [--results FILE] [-- OPTIONS OF moraine serve]

It starts a server on loopback, has it read a conversation, and then three times unloads it and continues that
conversation. The claims: an unloaded server holds under 600 MiB of VRAM; the first token comes within 3 s, with the
conversation reused; and an idle server, loaded or not, uses under 1% of a core. VRAM is by nvidia-smi, as the rise of
all the GPU's memory in use, so nothing else may use the GPU meanwhile. It needs Linux.
"""

from __future__ import annotations

import argparse
import http.client
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

VRAM_LIMIT_MIB, WAKING_LIMIT_SECONDS, IDLE_LIMIT = 600, 3.0, 0.01
ROUNDS, NEW_TOKENS = 3, 32


def vram_in_use() -> int | None:
    """In MiB, on all GPUs."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split()))


class Server:
    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process = process
        while "ready after" not in (text := log.read_text()):
            if process.poll() is not None:
                raise SystemExit(f"FAIL the server has ended:\n{text}")
            time.sleep(0.05)
        self.port = int(re.findall(r"listening on http://\S+:(\d+)", text)[0])

    def call(self, path: str, body: dict[str, Any] | None = None) -> tuple[float, Any]:
        """The seconds until the whole reply, and the reply."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        start = time.monotonic()
        connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body))
        reply = connection.getresponse()
        data = json.load(reply)
        connection.close()
        if reply.status != 200:
            raise SystemExit(f"FAIL {path} answers {reply.status}: {data}")
        return time.monotonic() - start, data

    def complete(self, prompt: list[int], tokens: int) -> tuple[float, Any]:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return self.call("/v1/completions", body)

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def idle_share(self, seconds: float) -> float:
        """Of one core."""
        time.sleep(0.5)
        before, start = self.cpu_seconds(), time.monotonic()
        time.sleep(seconds)
        return round((self.cpu_seconds() - before) / (time.monotonic() - start), 5)


def measure(server: Server, args: argparse.Namespace, vram_before: int | None) -> dict[str, Any]:
    def vram() -> int | None:
        used = vram_in_use()
        return None if used is None or vram_before is None else used - vram_before

    status = server.call("/status")[1]
    tokens = random.Random(1)
    prompt = [tokens.randrange(256, 1000) for _ in range(min(args.tokens, status["plan"]["max_context"] // 2))]
    server.complete(prompt, 64)
    results = {
        "model": status["model"]["name"],
        "device": status["device"],
        "context": status["plan"]["max_context"],
        "conversation_tokens": len(prompt),
        "loaded_vram_mib": vram(),
        "idle_loaded": server.idle_share(args.idle),
        "rounds": [],
    }
    for number in range(ROUNDS):
        unloading = server.call("/unload", {})[0]
        if number == 0:
            results["idle_unloaded"] = server.idle_share(args.idle)
        unloaded, memory = vram(), server.call("/status")[1]["memory"]
        prompt += [tokens.randrange(256, 1000) for _ in range(NEW_TOKENS)]
        waking, reply = server.complete(prompt, 1)
        results["rounds"].append(
            {
                "unload_seconds": round(unloading, 3),
                "unloaded_vram_mib": unloaded,
                "unloaded_vram_mib_by_status": memory["vram"]["driver"] >> 20,
                "retained_ram_mib": (memory["ram"]["experts"] + memory["ram"]["conversations"]) >> 20,
                "first_token_seconds": round(waking, 3),
                "reused_tokens": reply["timings"]["cache_n"],
                "prefilled_tokens": reply["timings"]["prompt_n"],
            }
        )
    return results


def judge(results: dict[str, Any]) -> list[tuple[bool | None, str]]:
    """None stands for a claim that could not be checked."""
    rounds = results["rounds"]
    waking = max(r["first_token_seconds"] for r in rounds)
    reused = min(r["reused_tokens"] for r in rounds)
    verdicts: list[tuple[bool | None, str]] = [
        (waking < WAKING_LIMIT_SECONDS, f"waking: at most {waking:.2f} s to the first token"),
        (reused >= 0.9 * results["conversation_tokens"], f"reused: {reused} of {results['conversation_tokens']}"),
    ]
    for state in ("loaded", "unloaded"):
        share = results[f"idle_{state}"]
        verdicts.append((share < IDLE_LIMIT, f"idle and {state}: {share:.2%} of a core"))
    if results["device"]["gpu"] is None or results["loaded_vram_mib"] is None:
        return [*verdicts, (None, "VRAM: it takes a GPU and nvidia-smi")]
    left = max(r["unloaded_vram_mib"] for r in rounds)
    return [*verdicts, (left < VRAM_LIMIT_MIB, f"VRAM: at most {left} MiB of {results['loaded_vram_mib']} stay")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("standin", type=Path)
    parser.add_argument("--program", type=Path, default=Path(__file__).parents[1] / "build" / "moraine")
    parser.add_argument("--vram", default="24G")
    parser.add_argument("--tokens", type=int, default=16384, help="of the conversation; at most half the context")
    parser.add_argument("--idle", type=float, default=6, help="seconds of each measurement of an idle server")
    parser.add_argument("--results", type=Path, help="write the figures here, in JSON")
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:cut])

    options = ["--vram", args.vram, *sys.argv[cut + 1 :]]
    vram_before = vram_in_use()
    with tempfile.TemporaryDirectory() as home, (log := Path(home) / "log").open("wb") as errors:
        command = [args.program, "serve", args.standin, "--host", "127.0.0.1", "--port", "0", "--no-api-key", *options]
        with subprocess.Popen(command, stderr=errors, env=os.environ | {"MORAINE_HOME": home}) as process:
            try:
                results = {"options": options} | measure(Server(process, log), args, vram_before)
            finally:
                process.terminate()
                print(log.read_text(), file=sys.stderr)
    verdicts = judge(results)
    for holds, text in verdicts:
        print({True: "ok  ", False: "FAIL", None: "skip"}[holds], text)
    if args.results:
        args.results.write_text(json.dumps(results, indent=1) + "\n")
    return any(holds is False for holds, _ in verdicts)


if __name__ == "__main__":
    sys.exit(main())
