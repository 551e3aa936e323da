"""Starts the server that $MORAINE names on loopback, and talks to it with the standard library alone."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

CHATS = {case["name"]: case for case in json.loads((Path(__file__).parents[1] / "golden" / "chats.json").read_bytes())}
PICO = ("--devices", "cpu", "--threads", "1", "--spec", "1", "--temperature", "0", "--presence-penalty", "0")
TIMEOUT = 120

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
APIS = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
HELLO = CHATS["hello"]["content"]


def eventually(condition, what):
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def sanitizer():
    """The one that the program is built with: "asan", "tsan" or None."""
    found = re.search(rb"__([at]san)_init", Path(os.environ["MORAINE"]).read_bytes())
    return found and found[1].decode()


def ram_bytes(server, figure="VmHWM"):
    return int(re.search(rf"{figure}:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) << 10


def user(content):
    return {"role": "user", "content": content}


def ask(api, name="hello", **fields):
    """A request for a golden chat that has only text."""
    case = CHATS[name]
    key = {COMPLETIONS: "prompt", RESPONSES: "input"}.get(api, "messages")
    return {key: case["prompt" if api == COMPLETIONS else "messages"], **case["options"], **fields}


def endless(api, **fields):
    return ask(api, ignore_eos=True, **fields)


def events(reply):
    """The data of a stream's events. Decoding is strict, so each is valid UTF-8 by itself."""
    for line in reply:
        if line.startswith(b"data: {"):
            yield json.loads(line[6:].decode())


def text_of(api, data):
    """The answer's text in a whole reply or in one event."""
    if api in (CHAT, COMPLETIONS):
        return "".join(
            c.get("text") or c.get("message", c.get("delta", {})).get("content") or "" for c in data["choices"]
        )
    if api == MESSAGES:
        return "".join(block.get("text", "") for block in data.get("content", [data.get("delta", {})]))
    if data.get("type") == "response.output_text.delta":
        return data["delta"]
    return "".join(item["content"][0]["text"] for item in data.get("output", []) if item["type"] == "message")


class Server:
    def __init__(self, *arguments, port=0, stderr=None, **variables):
        self.folder = tempfile.TemporaryDirectory()
        self.log_path = Path(self.folder.name) / "log"
        self.port = port
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MORAINE_")}
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [os.environ["MORAINE"], "serve", "--port", str(port), *map(str, arguments)],
                env=environment | {"MORAINE_HOME": self.folder.name} | variables,
                stdin=subprocess.DEVNULL,
                stderr=stderr or log,
            )

    def log(self):
        return self.log_path.read_text()

    def health(self):
        assert self.process.poll() is None, self.log()
        if not self.port and (address := re.search(r"listening on http://\S+:(\d+)\n", self.log())):
            self.port = int(address[1])
        with contextlib.suppress(ConnectionRefusedError):
            return self.port and self.call("/health")[0].status

    def wait_until_ready(self):
        eventually(lambda: self.health() == 200, "the server")
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def close(self, status=0):
        """Sanitizers report through the exit status."""
        try:
            self.process.terminate()
            assert self.process.wait(TIMEOUT) == status, self.log()[-8000:]
        finally:
            self.process.kill()
            self.folder.cleanup()

    def send(self, path, body=None, headers=None, method=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def call(self, path, body=None, headers=None, method=None):
        """The reply and its body, parsed if that is JSON or a stream."""
        with contextlib.closing(self.send(path, body, headers, method)) as connection:
            reply = connection.getresponse()
            kind = reply.getheader("Content-Type", "")
            if "event-stream" in kind:
                return reply, list(events(reply))
            text = reply.read().decode()
            return reply, json.loads(text) if "json" in kind and text else text

    def ok(self, path, body=None, headers=None):
        reply, data = self.call(path, body, headers)
        assert reply.status == 200, data
        return data

    def wait_for(self, **counts):
        return eventually(lambda: counts.items() <= (status := self.ok("/status")).items() and status, counts)


class ServerTest(unittest.TestCase):
    """The cases of a class share a server."""

    arguments = ()

    @classmethod
    def setUpClass(cls):
        cls.server = Server(*PICO, *cls.arguments)
        cls.addClassCleanup(cls.server.close)
        cls.server.wait_until_ready()

    def start(self, *arguments, status=0, **options):
        server = Server(*PICO, *arguments, **options)
        self.addCleanup(server.close, status)
        return server

    def hold(self, connection):
        self.addCleanup(connection.close)
        return connection

    def prompt(self, **body):
        return self.server.ok("/apply-template", body)["prompt"]

    def assert_error(self, path, data, pattern):
        self.assertEqual(data.get("type"), "error" if path.startswith(MESSAGES) else None)
        keys = {"type", "message"} if path.startswith(MESSAGES) else {"type", "message", "param", "code"}
        self.assertEqual(set(data["error"]), keys)
        self.assertRegex(data["error"]["message"], pattern)

    def refused(self, status, pattern, path, body=None, headers=None, server=None):
        reply, data = (server or self.server).call(path, body, headers)
        self.assertEqual(reply.status, status, data)
        self.assert_error(path, data, pattern)
        return reply, data["error"]
