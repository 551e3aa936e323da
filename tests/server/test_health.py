"""/health fails whenever requests cannot succeed, and a signal ends the process whatever it waits for."""

import ctypes
import fcntl
import math
import os
import shutil
import signal
import struct
import tempfile
import time
import unittest
from pathlib import Path

from running import CHAT, PICO, TIMEOUT, Server, ask, endless, eventually, user
from test_operation import fill

MODELS = Path(__file__).resolve().parents[2] / "models" / "pico"
CLOSING_SECONDS = 10
SLACK_SECONDS = 5  # for a busy machine
PTRACE_SEIZE, PTRACE_INTERRUPT, PTRACE_DETACH, WAIT_ALL = 0x4206, 0x4207, 17, 0x40000000


def ptrace(request, thread):
    return ctypes.CDLL(None).ptrace(*map(ctypes.c_long, (request, thread, 0, 0))) == 0


def has_ended(server):
    """Without reaping it."""
    return Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"


def ticks_of(thread):
    try:
        return int((thread / "stat").read_text().rpartition(")")[2].split()[11])
    except OSError:  # a connection's, which has ended
        return 0


class Health(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def start(self, *arguments, **options):
        server = Server(*PICO, *arguments, **options)
        self.addCleanup(server.folder.cleanup)
        self.addCleanup(server.process.wait)
        self.addCleanup(server.process.kill)
        return server

    def assert_ends(self, server, status):
        self.assertEqual(server.process.wait(CLOSING_SECONDS + SLACK_SECONDS), status, server.log())

    def assert_reports(self, server, state):
        self.assertEqual(server.call("/health")[1]["status"], state)
        self.assertEqual(server.ok("/status")["state"], state)
        for path in ("/metrics", "/metrics/prometheus"):
            self.assertIn("\nmoraine_ready 0\n", server.ok(path))

    def lock(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        fcntl.flock(self.enterContext(path.open("a")), fcntl.LOCK_EX)

    def copy_model(self):
        return [Path(shutil.copy(shard, self.folder)) for shard in sorted(MODELS.glob("*-of-*.gguf"))]

    def test_an_idle_server_ends_when_its_model_is_truncated(self):
        shards = self.copy_model()
        server = self.start("--model", shards[0]).wait_until_ready()
        os.truncate(shards[-1], 4096)
        self.assert_ends(server, 1)
        self.assertRegex(server.log(), f"requests cannot succeed: .*{shards[-1].name}")

    def test_a_server_whose_every_request_fails_finds_that_out_and_ends(self):
        shards = self.copy_model()
        data = bytearray(shards[0].read_bytes())
        half = len(data) // 8 * 4
        data[half:] = struct.pack("f", math.nan) * ((len(data) - half) // 4)
        shards[0].write_bytes(data)
        server = self.start("--model", shards[0]).wait_until_ready()
        self.assertEqual(server.call(CHAT, ask(CHAT))[0].status, 500)
        eventually(lambda: server.health() == 503, "the failure")
        self.assert_reports(server, "failed")
        self.assert_ends(server, 1)
        self.assertIn("the engine keeps failing", server.log())

    def freeze_engine(self, server):
        """Stops the engine's thread in the middle of an answer, as a driver that never returns would."""
        self.addCleanup(server.send(CHAT, endless(CHAT)).close)
        eventually(lambda: any(task["predicted_n"] > 1000 for task in server.ok("/status")["active"]), "an answer")
        busiest = int(max(Path(f"/proc/{server.process.pid}/task").iterdir(), key=ticks_of).name)
        if not ptrace(PTRACE_SEIZE, busiest):
            self.skipTest("this system does not let a test stop its child's thread")
        self.addCleanup(lambda: ptrace(PTRACE_DETACH, busiest))
        ptrace(PTRACE_INTERRUPT, busiest)
        os.waitpid(busiest, WAIT_ALL)
        return busiest

    def test_a_pass_that_never_returns_fails_health_and_does_not_outlast_signals(self):
        # `recovering` freezes last, so that it is watched well before it stalls, however slow the others' answers are.
        hurried, patient, recovering = servers = [self.start().wait_until_ready() for _ in range(3)]
        threads = list(map(self.freeze_engine, servers))
        start = time.monotonic()
        patient.process.terminate()
        hurried.process.send_signal(signal.SIGINT)
        eventually(lambda: has_ended(hurried), "the end")
        os.waitpid(threads[0], WAIT_ALL)
        self.assertLess(time.monotonic() - start, CLOSING_SECONDS + SLACK_SECONDS)
        self.assert_ends(hurried, 1)
        self.assertIn("ending by force", hurried.log())

        eventually(lambda: recovering.health() == 503, "the failure")
        self.assert_reports(recovering, "stalled")
        eventually(lambda: "the engine has made no progress for 3" in recovering.log(), "the log's line")
        ptrace(PTRACE_DETACH, threads[2])
        recovering.wait_until_ready()
        recovering.process.kill()

        eventually(lambda: has_ended(patient), "the end")
        os.waitpid(threads[1], WAIT_ALL)
        self.assertTrue(60 < time.monotonic() - start < 60 + CLOSING_SECONDS + SLACK_SECONDS)
        self.assert_ends(patient, 1)

    def test_sigterm_while_another_process_holds_the_caches_lock(self):
        server = self.start("--cache-dir", self.folder).wait_until_ready()
        self.lock(eventually(lambda: next(self.folder.glob("*/lock"), None), "the lock's file"))
        for number in range(6):
            server.ok(CHAT, ask(CHAT, messages=[user(f"{number} and more. " * 100)], max_tokens=2))
        server.process.terminate()
        self.assert_ends(server, 0)

    def test_sigterm_while_loading_waits_for_another_instance(self):
        first = self.start(MORAINE_HOME=str(self.folder)).wait_until_ready()
        self.lock(next(self.folder.rglob("gate.lock")))
        first.process.kill()
        server = self.start(MORAINE_HOME=str(self.folder))
        eventually(lambda: server.health() == 503, "the port")
        server.process.terminate()
        self.assert_ends(server, 0)

    def test_sigterm_while_standard_error_is_blocked(self):
        def start(pipe):
            self.addCleanup(os.close, pipe[0])
            self.addCleanup(os.close, pipe[1])
            return self.start(stderr=pipe[1])

        early, late = os.pipe(), os.pipe()
        fill(early[1])
        loading, serving = start(early), start(late)
        log, deadline = b"", time.monotonic() + TIMEOUT
        while b"ready after" not in log and time.monotonic() < deadline:
            log += os.read(late[0], 4096)
        fill(late[1])
        eventually(lambda: len(os.listdir(f"/proc/{loading.process.pid}/task")) > 3, "its port to open")
        loading.process.terminate()
        serving.process.terminate()
        self.assert_ends(loading, 1)
        self.assert_ends(serving, 0)


if __name__ == "__main__":
    unittest.main()
