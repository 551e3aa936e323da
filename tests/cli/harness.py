"""Runs the program that $MORAINE names, with a temporary folder for a home and a mock for the model hub."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

from mock_hub import MockHub

ROOT = Path(__file__).resolve().parents[2]
GOLDEN = ROOT / "tests" / "golden"
SHARDS = sorted((ROOT / "models" / "pico").glob("pico-IQ3_S-*.gguf"))
RELEASES = ROOT / "models" / "tables" / "releases"
VOCABULARY = 1280
TIMEOUT = 120

CPU = ("--devices", "cpu", "--threads", "1")
GREEDY = ("--temperature", "0", "--presence-penalty", "0")

# What would lead the program to this machine's settings, tokens, caches or proxies.
OUTSIDE_SETTINGS = re.compile(r"(HF_|HUGGING|XDG_|MORAINE_|LLAMA_|CURL_|SSL_CERT_).*|.*_proxy", re.IGNORECASE)


def golden(file: str, name: str) -> dict[str, Any]:
    return next(case for case in json.loads((GOLDEN / file).read_text("utf-8")) if case["name"] == name)


class ProgramTest(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.hub = self.mock_hub()
        self.environment = {
            name: value for name, value in os.environ.items() if not OUTSIDE_SETTINGS.fullmatch(name)
        } | {
            "HOME": str(self.folder / "user"),
            "MORAINE_HOME": str(self.folder / "home"),
            "HF_ENDPOINT": self.hub.url,
            "TERM": "xterm",
            "LC_ALL": "C",
        }
        self.program = os.environ["MORAINE"]

    def mock_hub(self, **options: Any) -> MockHub:
        hub = MockHub(**options)
        self.addCleanup(hub.close)
        return hub

    def check_confinement(self) -> None:
        """Whatever a test has changed, a download can reach only its mocks and its folder."""
        proxies = [name for name in self.environment if name.lower().endswith("_proxy")]
        for name in ["HF_ENDPOINT", *proxies]:
            address = re.sub(r"^https?://|/$", "", self.environment.get(name, ""))
            self.assertIn(address, MockHub.addresses, f"{name} must name a mock of this test")
        self.assertTrue(Path(self.environment["HOME"]).is_relative_to(self.folder), "HOME must be the test's own")

    def start(self, *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
        """All three streams are pipes unless `options` say otherwise."""
        self.check_confinement()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [self.program, *map(str, arguments)]
        process = subprocess.Popen(command, env=self.environment, **(streams | options))
        self.addCleanup(process.__exit__, None, None, None)
        self.addCleanup(process.kill)
        return process

    def expect(self, status: int, *arguments: object, feed: bytes = b"", **options: Any) -> tuple[bytes, str]:
        """Runs to the end, checks the exit status, and returns standard output and error."""
        process = self.start(*arguments, **options)
        out, err = process.communicate(feed, TIMEOUT)
        self.assertEqual(process.returncode, status, err)
        self.assertNotRegex(err, rb"Sanitizer|runtime error")  # which exit with 1 too
        return out, err.decode()

    def output(self, *arguments: object, feed: bytes = b"") -> str:
        return self.expect(0, *arguments, feed=feed)[0].decode()

    def report(self, *arguments: object) -> Any:
        return json.loads(self.output(*arguments, "--json"))

    def refused(self, status: int, message: str, *arguments: object, **options: Any) -> None:
        """The run fails with a message that matches the pattern `message`, and prints no answer."""
        out, err = self.expect(status, *arguments, **options)
        self.assertRegex(err, f"(?m)^moraine: .*{message}")
        self.assertFalse(out)

    def write(self, name: str, data: bytes) -> Path:
        path = self.folder / name
        path.write_bytes(data)
        return path

    def edited_model(self, old: bytes, new: bytes) -> Path:
        """A copy of the test model with the first `old` overwritten."""
        self.assertEqual(len(old), len(new))
        self.assertIn(old, SHARDS[0].read_bytes())
        self.write(SHARDS[1].name, SHARDS[1].read_bytes())
        return self.write(SHARDS[0].name, SHARDS[0].read_bytes().replace(old, new, 1))

    def sparse_model(self, release: str) -> Path:
        """Files of a release's real size that take no room, made from its table in RELEASES."""
        tool = ROOT / "tests" / "tools" / "sparse_model.py"
        command = [sys.executable, "-B", tool, RELEASES / f"{release}.json", self.folder / release]
        return Path(subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip())
