"""Installs real agents from PyPI into the tests' cache, and runs them through `moraine launch` against pico.

An agent gets nothing of this machine's environment: its home is the test's, its PATH holds only itself and a few
tools, and its proxy is a mock that refuses everything, so it reaches only the test's server.
"""

import fcntl
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import unittest
from itertools import pairwise
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "web"))
from servers import ROOT, Mock, fetch

AGENTS = json.loads((ROOT / "web" / "agents.json").read_bytes())
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moraine-tests" / "agents"
PROGRAMS = {
    "claude": "lib/*/site-packages/claude_agent_sdk/_bundled/claude",
    "codex": "lib/*/site-packages/codex_cli_bin/bin/codex",
    "hermes": "bin/hermes",
    "aider": "bin/aider",
}
TOOLS = ["bash", "sh", "env", "cat", "git", "ls", "uname"]
MCP_SERVER = str(Path(__file__).with_name("mcp_server.py"))
KEY = "made-up-key"
PICO = ["--devices", "cpu", "--threads", "1", "--temperature", "0", "--presence-penalty", "0", "--max-new", "300"]
TIMEOUT = 600


def install(name):
    """The agent's program. Ends the test with status 77, skipped, if it has to download and cannot."""
    package = AGENTS[name]["tested"]
    folder = CACHE / package.replace("==", "-")
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:  # tests run side by side
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            alone = [] if PROGRAMS[name].startswith("bin/") else ["--no-deps"]
            pip = [folder / "bin" / "pip", "install", "--quiet", "--retries", "1", *alone, package]
            for command in [sys.executable, "-m", "venv", "--clear", folder], pip:
                if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                    print(f"skipped: cannot install {package}: {done.stdout}{done.stderr}")
                    sys.exit(77)
            (folder / "complete").touch()
    return next(folder.glob(PROGRAMS[name]))


class Refuser(Mock):
    """Stands for a proxy, or for another provider."""

    def __init__(self):
        self.paths = []
        super().__init__()

    def answer(self, request):
        self.paths.append(request.path)
        request.refuse(400, "this request should have gone to Moraine")


class AgentTest(unittest.TestCase):
    """The first launch of a test starts its server."""

    name = ""

    @classmethod
    def setUpClass(cls):
        cls.program = install(cls.name)

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.home, self.project, tools, scratch = (Path(folder.name) / n for n in ("home", "project", "bin", "tmp"))
        for each in self.home, self.project, tools, scratch:
            each.mkdir()
        (tools / self.name).symlink_to(self.program)
        for tool in TOOLS:
            (tools / tool).symlink_to(shutil.which(tool))
        self.elsewhere = Refuser()
        self.addCleanup(self.elsewhere.close)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.environment = {
            "HOME": str(self.home),
            "PATH": str(tools),
            "TMPDIR": str(scratch),
            "SHELL": str(tools / "bash"),
            "LANG": "C.UTF-8",
            "MORAINE_API_KEY": KEY,
        } | dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], self.elsewhere.url)
        stop = [os.environ["MORAINE"], "stop", "--port", str(self.port)]
        self.addCleanup(subprocess.run, stop, env=self.environment, capture_output=True, timeout=TIMEOUT)
        self.run_program("git", "init", "--quiet")
        (self.project / "a.py").write_text("green fox\n")
        self.seen = 0

    def run_program(self, *command):
        options = {"env": self.environment, "cwd": self.project, "stdin": subprocess.DEVNULL, "timeout": TIMEOUT}
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
        self.assertEqual(done.returncode, 0, f"{command}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}")
        return done.stdout

    def command(self, *arguments):
        context = AGENTS[self.name]["min_context"]
        start = [os.environ["MORAINE"], "launch", self.name, "--port", self.port, "--max-context", context]
        return list(map(str, [*start, *PICO, "--", *arguments]))

    def launch(self, *arguments):
        """The agent's output. `self.requests` are then the timings of its requests, oldest first."""
        output = self.run_program(*self.command(*arguments))
        recent = json.loads(fetch(f"http://127.0.0.1:{self.port}/status", KEY)[2])["recent"]
        self.requests = sorted((each for each in recent if each["id"] > self.seen), key=lambda each: each["id"])
        self.assertTrue(self.requests, output)
        self.seen = self.requests[-1]["id"]
        self.assertFalse([path for path in self.elsewhere.paths if "/v1/" in path])
        return output

    def resume(self, *arguments, after_search=False):
        """As `launch`. Every request must find the one before it in the prefix cache, with its answer, whose last
        token was never an input. But pico answers a schema with stray control tokens, which come back as text."""
        before = self.requests[-1]
        output = self.launch(*arguments)
        for last, request in pairwise([before, *self.requests]):
            prompt = last["cache_n"] + last["prompt_n"]
            history = prompt - 8 if after_search and last is before else prompt + last["predicted_n"] - 1
            self.assertGreaterEqual(request["cache_n"], history, (last, request, output))
            self.assertLess(request["prompt_n"], 600, (last, request, output))
        return output
