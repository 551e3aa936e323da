#!/usr/bin/env python3
"""Measures whether one client can stall the others.

For each load it starts a server on loopback, with the test model unless further arguments say otherwise. One stream
runs throughout, and a request with one plain tool is sent every 50 ms. It fails if that request's worst time to first
token, or the stream's longest gap, is over 0.3 s longer than without a load. A refusal counts as 60 s. Run it on a
quiet machine. The heavy client of each load:

schemas, abandoned_schemas             60 requests with a 21 KB schema; it waits, or hangs up
slow_masks                             two responses under a schema with 200 alternatives at each token
unfinished_braces, unfinished_uploads  never finishes two bodies of "{", 262 KB in all, or eight of 55 MiB
picture, cancelled_pictures            a 64-megapixel JPEG; it waits, or cancels three times during its decoding
long_texts                             four prompts of 9 MB
idle_connections, silent_connections   keeps 288 connections, after one request each or none
"""

import argparse
import base64
import contextlib
import http.client
import itertools
import json
import os
import platform
import re
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Body = dict[str, Any]

LIMIT_SECONDS = 0.3
TIMEOUT_SECONDS = 60
CHAT = "/v1/chat/completions"
MIB = 1 << 20


def chat(content: Any, **fields: Any) -> Body:
    message = {"role": "user", "content": content}
    return {"messages": [message], "temperature": 0, "reasoning_effort": "none", "max_tokens": 1} | fields


def light_request() -> Body:
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    return chat("Hello!", tools=[{"type": "function", "function": {"name": "weather", "parameters": parameters}}])


def schema_request() -> Body:
    """21 KB of patterns, each of which becomes an automaton."""
    properties = {f"p{i}": {"type": "string", "pattern": f"^[ab]*a[ab]{{8}}{i}$"} for i in range(350)}
    schema = {"type": "object", "properties": properties}
    return chat("Hello!", response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def ambiguous_request(tokens: int) -> Body:
    """A string that fits 200 alternatives at once, in new states at each character: every mask is slow."""
    choices = [{"type": "string", "pattern": f"^[a-z ]{{{300 + i}}}$"} for i in range(200)]
    wanted = {"type": "json_schema", "json_schema": {"schema": {"anyOf": choices}}}
    return chat("Hello!", response_format=wanted, max_tokens=tokens)


def grey_jpeg(side: int, name: str) -> bytes:
    """A baseline file in three full components, whose every block takes two bits. `name` makes it a new one."""

    def segment(marker: int, data: bytes) -> bytes:
        return struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data

    one_code = b"\1" + bytes(16)
    parts = (
        segment(0xFE, name.encode()),
        segment(0xDB, b"\0" + b"\1" * 64),
        segment(0xC0, struct.pack(">BHHB", 8, side, side, 3) + b"\1\x11\0\2\x11\0\3\x11\0"),
        segment(0xC4, b"\0" + one_code + b"\x10" + one_code),
        segment(0xDA, b"\3\1\0\2\0\3\0\0\x3f\0"),
    )
    return b"\xff\xd8" + b"".join(parts) + bytes(((side + 7) // 8) ** 2 * 3 // 4 + 1) + b"\xff\xd9"


def picture_request(name: str, side: int = 8000) -> Body:
    url = "data:image/jpeg;base64," + base64.b64encode(grey_jpeg(side, name)).decode()
    return chat([{"type": "image_url", "image_url": {"url": url}}])


def text_request() -> Body:
    """Seconds of tokenizing, for far more tokens than a context has."""
    return chat("The quick brown fox jumps over the lazy dog. " * 200_000)


class Clients(contextlib.ExitStack):
    """Connections to a server on loopback, which all hang up at the end."""

    def __init__(self, port: int) -> None:
        super().__init__()
        self.port = port

    def send(self, path: str, body: Body | bytes | None = None, unsent: int = 0) -> http.client.HTTPConnection:
        """Announces `unsent` bytes more than it sends."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        self.callback(connection.close)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {} if data is None else {"Content-Length": str(len(data) + unsent)}
        connection.request("GET" if data is None else "POST", path, data, headers)
        return connection

    def connect(self) -> socket.socket:
        return self.enter_context(socket.create_connection(("127.0.0.1", self.port), TIMEOUT_SECONDS))


# ---- The loads. Each returns once it is under way. ----


def nothing(clients: Clients) -> None:
    pass


def schemas(clients: Clients) -> None:
    body = json.dumps(schema_request()).encode()
    for _ in range(60):
        clients.send(CHAT, body)


def abandoned_schemas(clients: Clients) -> None:
    schemas(clients)
    clients.close()


def slow_masks(clients: Clients) -> None:
    for _ in range(2):
        clients.send(CHAT, ambiguous_request(1000))


def unfinished_braces(clients: Clients) -> None:
    for size in (196_500, 65_500):
        clients.send(CHAT, b"{" * size, unsent=1)


def unfinished_uploads(clients: Clients) -> None:
    body = bytes(55 * MIB)  # filling it would hold up the threads that measure
    for _ in range(8):
        clients.send(CHAT, body, unsent=1)


def picture(clients: Clients) -> None:
    clients.send(CHAT, picture_request("awaited"))


def cancelled_pictures(clients: Clients) -> None:
    body = picture_request("cancelled")
    for _ in range(3):
        reply = clients.send(CHAT, body | {"stream": True}).getresponse()
        time.sleep(0.1)  # it has been checked and queued, and is now being decoded for the encoder
        reply.close()
        clients.close()


def long_texts(clients: Clients) -> None:
    body = json.dumps(text_request()).encode()
    for _ in range(4):
        clients.send(CHAT, body)


def idle_connections(clients: Clients) -> None:
    for _ in range(288):
        clients.send("/health").getresponse().read()


def silent_connections(clients: Clients) -> None:
    for _ in range(288):
        clients.connect()


LOADS: dict[str, Callable[[Clients], None]] = {
    load.__name__: load
    for load in (
        schemas,
        abandoned_schemas,
        slow_masks,
        unfinished_braces,
        unfinished_uploads,
        picture,
        cancelled_pictures,
        long_texts,
        idle_connections,
        silent_connections,
    )
}


# ---- Measuring ----


@contextlib.contextmanager
def serve(command: list[str]) -> Iterator[int]:
    """Yields the port."""
    with tempfile.TemporaryDirectory() as home:
        log = Path(home) / "log"
        with log.open("wb") as errors:
            process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", "0"], env=os.environ | {"MORAINE_HOME": home}, stderr=errors
            )
        try:
            while not (found := re.search(r"listening on \S+:(\d+)\n.*ready after", log.read_text(), re.DOTALL)):
                if process.poll() is not None:
                    sys.exit(f"the server has ended:\n{log.read_text()}")
                time.sleep(0.05)
            yield int(found[1])
        finally:
            process.kill()
            process.wait()


def first_token_seconds(port: int) -> float:
    """A request that fails counts as one that timed out."""
    start = time.monotonic()
    with Clients(port) as clients, contextlib.suppress(OSError, http.client.HTTPException):
        reply = clients.send(CHAT, light_request()).getresponse()
        if reply.status == 200 and reply.read():
            return time.monotonic() - start
    return TIMEOUT_SECONDS


def longest_pause(reply: http.client.HTTPResponse, over: threading.Event) -> float:
    times = [time.monotonic()]
    for line in reply:
        if line.startswith(b"data:"):
            times.append(time.monotonic())
            if over.is_set():
                return max(after - before for before, after in itertools.pairwise(times))
    sys.exit("the stream ended too soon: give the server a longer context, or lower --seconds")


def measure(command: list[str], load: Callable[[Clients], None], seconds: float) -> dict[str, float]:
    with serve(command) as port, Clients(port) as own, Clients(port) as heavy, ThreadPoolExecutor() as threads:
        first_token_seconds(port)  # later ones find its prompt in the cache
        endless = {"prompt": "1, 2, 3,", "temperature": 1, "seed": 1, "ignore_eos": True, "max_tokens": 10**6}
        over = threading.Event()
        pause = threads.submit(
            longest_pause, own.send("/v1/completions", endless | {"stream": True}).getresponse(), over
        )
        loading = threads.submit(load, heavy)
        waits, until = [], time.monotonic() + seconds
        while not loading.done() or time.monotonic() < until:
            until = until if loading.done() else time.monotonic() + seconds
            waits.append(first_token_seconds(port))
            time.sleep(0.05)
        over.set()
        with contextlib.suppress(ConnectionError):  # a server may turn the heavy client away
            loading.result()
        return {"median_first_token": statistics.median(waits), "first_token": max(waits), "pause": pause.result()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further arguments go to `moraine serve`.")
    parser.add_argument("--moraine", default="build/moraine", help="the program")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS), metavar="LOAD")
    parser.add_argument("--seconds", type=float, default=3, help="of measuring, once a load is under way")
    parser.add_argument("--results", type=Path, help="a JSON file to write")
    options, arguments = parser.parse_known_args()
    command = [options.moraine, "serve", *arguments]

    results: dict[str, dict[str, float]] = {}
    stalls = []
    print("| Load | First token, median | First token, worst | Longest pause | |\n|---|---|---|---|---|")
    for name in ("nothing", *options.loads):
        figures = results[name] = measure(command, LOADS.get(name, nothing), options.seconds)
        if any(figures[key] > results["nothing"][key] + LIMIT_SECONDS for key in ("first_token", "pause")):
            stalls.append(name)
        cells = " | ".join(f"{value * 1e3:.0f} ms" for value in figures.values())
        print(f"| `{name}` | {cells} | {'stalls' if name in stalls else 'ok'} |", flush=True)
    if options.results:
        machine = {"system": platform.system(), "processors": os.cpu_count()}
        document = machine | {"arguments": arguments, "limit": LIMIT_SECONDS, "seconds": results, "stalls": stalls}
        options.results.write_text(json.dumps(document, indent=2) + "\n")
    return 1 if stalls else 0


if __name__ == "__main__":
    sys.exit(main())
