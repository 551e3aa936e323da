"""Eight clients, which hang up at random, get only right answers, and the server does not grow.

It runs for at least 10 seconds; `test_soak.py --long` for five minutes.
"""

import contextlib
import itertools
import os
import random
import sys
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from running import APIS, CHATS, COMPLETIONS, PICO, Server, ask, events, eventually, ram_bytes, sanitizer, text_of

SECONDS = 300 if "--long" in sys.argv else 10
CLIENTS = 8
NAMES = ["hello", "hello_default_thinking", "capital", "repeat_escapes", "sum", "recall_turns", "emoji_joined", "count"]
BALLAST = "x" * (256 << 10)  # in every request, so that leaking any shows soon
SLACK = 24 << 20  # what the allocator keeps, and the 8 MiB of the prefix cache
THREAD_SANITIZER = sanitizer() == "tsan"
# So that on a slow machine too, a leak of only the cancelled requests' ballast exceeds the slack.
REQUESTS = 0 if THREAD_SANITIZER else 4 * SLACK // len(BALLAST)


class Soak(unittest.TestCase):
    def setUp(self):
        options = os.environ.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=8"
        self.server = Server(*PICO, "--spec", 4, "--cache-ram", "8M", ASAN_OPTIONS=options)
        self.addCleanup(self.server.close)
        self.server.wait_until_ready()
        self.process = Path(f"/proc/{self.server.process.pid}")

    def send_request(self, rng):
        """Returns whether it stayed for the whole answer."""
        api, name, stream = rng.choice(APIS), rng.choice(NAMES), rng.random() < 0.6
        case, stays = CHATS[name], rng.random() < 0.6
        expected = case["reply"].removesuffix("<|im_end|>") if api == COMPLETIONS else case["content"]
        body = {"enable_thinking": True} | ask(api, name, stream=stream, user=BALLAST)
        if stays:
            data = self.server.ok(api, body)
            self.assertEqual("".join(text_of(api, part) for part in (data if stream else [data])), expected)
            return True
        with contextlib.closing(self.server.send(api, body)) as connection:
            if stream and rng.random() < 0.7:
                start = itertools.islice(events(connection.getresponse()), rng.randrange(10))
                text = "".join(text_of(api, event) for event in start)
                self.assertEqual(text, expected[: len(text)])
            else:
                time.sleep(rng.random() * 0.1)
        return False

    def crowd(self, seconds, requests, seed):
        """Lasts for at least that many seconds and requests. Returns the server's bytes once all have left."""

        def client(number):
            rng, until, sent, answers = random.Random(seed + number), time.monotonic() + seconds, 0, 0
            while time.monotonic() < until or sent < requests / CLIENTS or answers < 2:
                answers += self.send_request(rng)
                sent += 1

        descriptors = self.descriptors()
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(client, range(CLIENTS)))
        self.server.wait_for(running=0, waiting=0)
        eventually(lambda: self.descriptors() <= descriptors, "the connections to close")
        return ram_bytes(self.server, "VmRSS")

    def descriptors(self):
        return len(os.listdir(self.process / "fd"))

    def test_soak(self):
        warm = self.crowd(SECONDS * 0.4, REQUESTS / 4, 0)
        late = self.crowd(SECONDS * 0.6, REQUESTS, CLIENTS)
        log = self.server.log()
        answers, cancelled = log.count(" stop: "), log.count(" cancelled: ")
        print(f"{answers} answers, {cancelled} cancelled; {warm >> 20} MiB, then {late >> 20}")
        self.assertGreater(cancelled, 0)
        self.assertNotIn(" error: ", log)
        with self.subTest("growth"):
            if THREAD_SANITIZER:
                self.skipTest("ThreadSanitizer's shadow memory varies by as much as the slack")
            self.assertLess(late - warm, SLACK)


if __name__ == "__main__":
    unittest.main(argv=[argument for argument in sys.argv if argument != "--long"], verbosity=2)
