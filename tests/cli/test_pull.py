"""Downloads from a mock hub that drops connections, ignores ranges, redirects, limits and lies."""

import hashlib
import os
import random
import resource
import shutil
import signal
import subprocess
import threading
import time
import unittest

from harness import TIMEOUT
from published import REVISION, HubTest, address_of

PIECE = 1 << 18
BIG, TABLE, DRAFT = (random.Random(size).randbytes(size) for size in [10 * PIECE + 777, 2 * PIECE, 1])
FILES = {"Q2/big.gguf": BIG, "Q2/table.gguf": TABLE, "MTP/mtp-draft.gguf": DRAFT}
TOTAL = sum(map(len, FILES.values()))


class PullTest(HubTest):
    def setUp(self):
        super().setUp()
        self.publish("one", FILES)
        self.big = self.models_dir / "one" / "big.gguf"

    def pull(self, *arguments):
        """Succeeds with all files right, and returns the messages."""
        out, err = self.expect(0, "pull", "one", *arguments)
        self.assertEqual(out.decode(), f"{self.big}\n")
        self.assert_holds("one", FILES)
        return err

    def fails(self, message, *arguments, **options):
        self.refused(1, message, "pull", "one", *arguments, **options)
        self.assertFalse(self.big.exists())

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.02)

    def recorded(self):
        progress = self.big.with_name("big.gguf.progress")
        return sum(map(int, progress.read_text().splitlines()[1:])) if progress.exists() else 0

    def start_stalled(self):
        """Starts a pull whose eight connections each get 1000 bytes and then wait for `self.resume`."""
        self.resume = threading.Event()
        self.addCleanup(self.resume.set)

        def stall(request):
            request.serve(cut=None if self.resume.is_set() else 1000)
            self.resume.wait()

        self.hub.behave = stall
        process = self.start("pull", "one")
        self.wait_until(lambda: self.hub.sent == 8000)
        return process


class Ordinary(PullTest):
    def test_fetches_each_byte_once_and_names_the_licence(self):
        self.assertIn("Test Licence 1.0", self.pull())
        self.assertEqual(self.hub.sent, TOTAL)
        self.assertEqual({path for path, _ in self.hub.requests}, set(map(address_of, FILES)))
        self.assertFalse(any(headers["Authorization"] for _, headers in self.hub.requests))
        self.assertIn("Test Licence 1.0", self.big.with_name("NOTICE").read_text())
        subprocess.run(["sha256sum", "--check", "--strict", "--quiet", "SHA256SUMS"], cwd=self.big.parent, check=True)
        self.pull()
        self.assertEqual(self.hub.sent, TOTAL)

    def test_uses_as_many_connections_as_asked(self):
        barrier = threading.Barrier(3, timeout=TIMEOUT)

        def meet(request):
            if "big" in request.path:
                ports.add(request.client_address[1])
            if request.number < 3:
                barrier.wait()
            request.serve()

        ports = set()
        self.hub.behave = meet
        self.pull("--connections", 3)
        self.assertEqual(len(ports), 3)

    def test_goes_through_a_proxy(self):
        proxy = self.mock_hub()
        proxy.files = self.hub.files
        self.environment["http_proxy"] = proxy.url
        self.pull()
        self.assertEqual((self.hub.requests, proxy.sent), ([], TOTAL))
        self.assertTrue(proxy.requests[0][0].startswith(self.hub.url))

    def test_the_stored_token_is_sent(self):
        def sent(*arguments, **variables):
            self.environment |= {name: str(value) for name, value in variables.items()}
            self.hub.requests.clear()
            self.pull(*arguments)
            shutil.rmtree(self.models_dir)
            return {headers["Authorization"] for _, headers in self.hub.requests}

        (self.folder / "user/.cache/huggingface").mkdir(parents=True)
        self.write("user/.cache/huggingface/token", b"usual\n")
        self.assertEqual(sent(), {"Bearer usual"})
        self.assertEqual(sent(HF_HOME=self.write("token", b"home\r\n").parent), {"Bearer home"})
        self.assertEqual(sent(HF_TOKEN_PATH=self.write("other", b"path")), {"Bearer path"})
        self.assertEqual(sent(HF_HUB_DISABLE_IMPLICIT_TOKEN=1), {None})
        self.assertEqual(sent(HF_TOKEN="variable"), {"Bearer variable"})
        self.assertEqual(sent("-hft", "flag"), {"Bearer flag"})

    def test_the_rate_limit_is_waited_for(self):
        self.hub.behave = lambda request: request.answer(429, b"", {"RateLimit": '"resolvers";r=0;t=200'})
        process = self.start("pull", self.releases[0]["name"])
        line = next(line for line in process.stderr if b"trying again" in line)
        self.assertRegex(line, b"rate limit is reached.* in 201 s")
        process.kill()
        until = time.monotonic() + 1
        limit = {"RateLimit": '"resolvers"; r=0; t=1'}
        self.hub.behave = lambda request: (
            request.answer(429, b"", limit) if time.monotonic() < until else request.serve()
        )
        self.pull("--retries", 1)

    def test_a_refused_signed_address_is_resolved_again(self):
        storage = self.mock_hub()
        storage.files = self.hub.files
        self.hub.behave = lambda request: request.answer(
            302, b"", {"Location": f"{storage.url}{request.path}?n={request.number}"}
        )
        storage.behave = lambda request: request.answer(403, b"Expired")
        self.assertIn("403 to a signed address", self.expect(1, "pull", self.releases[0]["name"], "--retries", 1)[1])
        expired = f"?n={len(self.hub.requests)}"
        storage.behave = lambda request: request.answer(403) if request.path.endswith(expired) else request.serve()
        self.pull()

    def test_the_hubs_error_code_names_the_cause(self):
        for status, code, cause in [
            (404, "RevisionNotFound", "no longer has that revision"),
            (403, "GatedRepo", "gated"),
        ]:
            self.hub.behave = lambda request, status=status, code=code: request.answer(
                status, b"", {"X-Error-Code": code}
            )
            self.refused(1, cause, "pull", self.releases[0]["name"])

    def test_the_token_follows_no_redirect_to_another_server(self):
        self.environment |= {"HF_TOKEN": " hf_secret\n", "HF_ENDPOINT": self.hub.url + "/"}
        for host in ["127.0.0.1", "127.0.0.2"]:
            storage = self.mock_hub(host=host)
            storage.files = self.hub.files

            def redirect(request, storage=storage):
                renamed = request.path.startswith("/renamed")
                target = storage.url + request.path.removeprefix("/renamed") if renamed else "/renamed" + request.path
                request.answer(302, b"Found", {"Location": target, "Content-Range": "bytes 5-6/7"})

            self.hub.behave = redirect
            self.assertNotIn("hf_secret", self.pull())
            self.assertEqual({headers["Authorization"] for _, headers in self.hub.requests}, {"Bearer hf_secret"})
            self.assertEqual((storage.sent, [h for _, h in storage.requests if "secret" in str(h)]), (TOTAL, []))
            shutil.rmtree(self.models_dir)

    @unittest.skipUnless(shutil.which("openssl"), "needs the openssl program")
    def test_https_needs_a_trusted_certificate(self):
        secure, certificate = self.secure_hub()
        self.fails("certificate.*SSL_CERT_FILE", "--retries", 0, "--connections", 1)
        self.assertEqual(secure.requests, [])
        self.environment["SSL_CERT_FILE"] = str(certificate)
        self.pull()


class Interruptions(PullTest):
    def test_a_kill(self):
        process = self.start_stalled()
        self.wait_until(lambda: self.recorded() == 8000)
        self.assertRegex(process.stderr.readline() + process.stderr.readline(), b"Test Licence")
        self.assertRegex(process.stderr.readline(), rb"Downloading, [\d.]+ KiB/s, (.* left|stalled): 0%")
        process.kill()
        process.wait()
        self.assertFalse(self.big.exists())
        self.assertEqual(self.listed("one")["state"], "incomplete")
        self.resume.set()
        self.pull()
        self.assertEqual(self.hub.sent, TOTAL)

    def test_ctrl_c(self):
        process = self.start_stalled()
        self.wait_until(lambda: self.big.with_name("big.gguf.partial").stat().st_size > 7 * PIECE)
        process.send_signal(signal.SIGINT)
        self.assertIn(b"interrupted", process.communicate(timeout=TIMEOUT)[1])
        kept = self.recorded()
        self.assertEqual((process.returncode, kept >= 1000), (1, True))
        self.resume.set()
        self.pull()
        self.assertEqual(self.hub.sent, 8000 + TOTAL - kept)

    def test_dropped_connections(self):
        self.hub.behave = lambda request: request.serve(cut=100_000 if request.number < 20 else None)
        self.pull("--retries", 1)  # a failure that brought bytes does not count
        self.assertEqual(self.hub.sent, TOTAL)

    def test_ranges_that_end_early(self):
        def shorten(request):
            first = int(request.headers["Range"][6:].split("-")[0])
            request.headers.replace_header("Range", f"bytes={first}-{first + PIECE // 2 - 1}")
            request.serve()

        self.hub.behave = shorten
        self.pull("--retries", 0)

    def test_a_server_that_ignores_ranges_and_drops_the_first_answers(self):
        self.hub.behave = lambda request: request.serve(ranges=False, cut=PIECE + 5 if request.number < 9 else None)
        self.assertIn("ignores ranges", self.pull())

    def test_a_server_that_ignores_ranges_is_not_asked_for_each_piece(self):
        self.hub.behave = lambda request: request.serve(ranges=False)
        self.pull("--connections", 2)
        self.assertLessEqual(len(self.hub.requests), 2 + 2 + 1)

    def test_a_server_that_starts_to_ignore_ranges(self):
        self.hub.behave = lambda request: request.serve(
            ranges=request.number < 5, cut=5000 if request.number < 3 else None
        )
        self.pull()

    def test_too_many_requests(self):
        def limit(request):
            times.append(time.monotonic())
            return request.serve() if request.number else request.answer(429, b"Slow down", {"Retry-After": "1"})

        times = []
        self.hub.behave = limit
        self.assertIn("429, too many requests; trying again in 1 s", self.pull("--connections", 1))
        self.assertGreaterEqual(times[1] - times[0], 1)

    def test_a_server_that_fails_for_good(self):
        self.hub.behave = lambda request: request.serve() if request.number < 4 else request.answer(503, b"Busy")
        self.fails("answers 503.*continues from here", "--retries", 2, "--connections", 1)
        self.assertEqual((len(self.hub.requests), self.recorded()), (4 + 3, 4 * PIECE))

    def test_a_disk_that_fills(self):
        limit = 3 * PIECE + 100

        def set_limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

        self.fails(r"cannot write .*big\.gguf\.partial.*make room", "--connections", 1, preexec_fn=set_limit)
        self.hub.sent = 0
        self.pull()
        self.assertEqual(self.hub.sent, TOTAL - limit)

    def test_a_disk_that_is_too_small(self):
        self.publish("one", FILES, size=1 << 46)
        self.fails(r"needs 65536\.25 GiB more.* has [\d.]+ GiB free.*--models-dir")
        self.assertEqual((self.hub.requests, self.models_dir.exists()), ([], False))

    def test_two_pulls_at_once(self):
        self.publish("two", {"own.gguf": b"own", "Q2/big.gguf": BIG})
        first = self.start_stalled()
        others = [self.start("pull", name) for name in ["one", "two"]]
        for process in others:
            self.assertIn(b"waiting for another pull", [process.stderr.readline() for _ in range(3)][-1])
        self.resume.set()
        self.assertEqual([process.wait(TIMEOUT) for process in [first, *others]], [0, 0, 0])
        self.assert_holds("one", FILES)
        self.assert_holds("two", {"own.gguf": b"own", "big.gguf": BIG})
        self.assertEqual(self.hub.sent, TOTAL + 3)


class Remains(PullTest):
    """What an earlier pull left, in version 1 of the formats."""

    def leave(self, data, pieces, sha256=None):
        self.big.parent.mkdir(parents=True, exist_ok=True)
        self.big.with_name("big.gguf.partial").write_bytes(data)
        heading = f"moraine-progress 1 {sha256 or hashlib.sha256(BIG).hexdigest()} 262144\n"
        self.big.with_name("big.gguf.progress").write_text(heading + "".join(f"{piece}\n" for piece in pieces))

    def test_only_what_is_recorded_is_kept(self):
        self.leave(BIG[: PIECE + 10] + bytes(2 * PIECE), [PIECE, 10, 0])
        self.pull()
        self.assertEqual(self.hub.sent, TOTAL - PIECE - 10)

    def test_a_file_that_only_lacks_its_name(self):
        self.leave(BIG, [PIECE] * 10 + [777])
        self.pull()
        self.assertEqual(self.hub.sent, TOTAL - len(BIG))

    def test_records_that_cannot_be_right(self):
        cases = [(b"", [PIECE], None), (bytes(len(BIG)), [PIECE + 1, -1, "x", 1 << 70], None)]
        for case in [*cases, (bytes(PIECE), [PIECE], "0" * 64), (bytes(len(BIG) + 1), [PIECE], None)]:
            self.leave(*case)
            self.pull()
            shutil.rmtree(self.models_dir)

    def test_damaged_bytes_never_get_the_name(self):
        self.leave(bytes(PIECE), [PIECE])
        self.fails("another SHA-256")
        self.pull()

    def test_the_list_of_checked_files(self):
        self.big.parent.mkdir(parents=True)
        lines = ["# moraine-release 1"]
        for path, data in FILES.items():
            self.big.with_name(os.path.basename(path)).write_bytes(data)
            lines.append(f"{hashlib.sha256(data).hexdigest()}  {os.path.basename(path)}")
        self.assertEqual(self.listed("one")["state"], "incomplete")
        self.big.with_name("SHA256SUMS").write_text("\n".join(lines) + "\n")
        self.assertEqual(self.listed("one")["state"], "downloaded")


class WrongAnswers(PullTest):
    def test_other_bytes(self):
        self.hub.files[address_of("Q2/big.gguf")] = BIG[:-1] + bytes([BIG[-1] ^ 1])
        self.fails(r"big\.gguf came with another SHA-256")
        self.assertEqual(list(self.big.parent.glob("big*")), [])

    def test_another_size(self):
        for data, ranges in [(BIG + b"x", True), (BIG + b"x", False), (b"<html>Log in</html>", False), (b"x", True)]:
            self.hub.behave = lambda request, ranges=ranges: request.serve(ranges)
            self.hub.files[address_of("Q2/big.gguf")] = data
            self.fails(f"does not have the catalog's {len(BIG)} bytes")

    def test_another_range(self):
        self.hub.behave = lambda request: request.answer(206, BIG[5:9], {"Content-Range": f"bytes 5-8/{len(BIG)}"})
        self.fails("another part")

    def test_refusals_are_not_retried(self):
        for status, remedy in [
            (401, "set HF_TOKEN"),
            (403, "set HF_TOKEN"),
            (404, "HF_ENDPOINT"),
            (302, "HF_ENDPOINT"),
        ]:
            self.hub.requests.clear()
            self.hub.behave = lambda request, status=status: request.answer(status, b"No")
            self.fails(f"answers {status} for Q2/big.gguf of tester/models .*{remedy}", "--connections", 1)
            self.assertEqual(len(self.hub.requests), 1)

    def test_a_bad_environment(self):
        self.environment["HF_TOKEN"] = "two\r\nlines"
        self.fails("HF_TOKEN must be one word")
        self.environment |= {"HF_TOKEN": "", "HF_ENDPOINT": self.hub.address}
        self.fails("HF_ENDPOINT must start with https://")
        self.assertEqual(self.hub.requests, [])


class Copies(PullTest):
    def test_a_shared_file_is_stored_once_and_outlives_its_first_release(self):
        self.publish("two", {"other/name.gguf": BIG})
        self.output("pull", "two")
        self.assertEqual(self.listed("one")["missing_bytes"], TOTAL - len(BIG))
        self.pull()
        self.assertEqual((self.hub.sent, self.big.stat().st_nlink), (TOTAL, 2))
        shutil.rmtree(self.models_dir / "two")
        self.assert_holds("one", FILES)

    def test_the_hugging_face_cache_is_used_if_it_is_intact(self):
        cache = self.folder / "user" / ".cache" / "huggingface" / "hub" / "models--tester--models"
        cached = {
            cache / "blobs" / hashlib.sha256(BIG).hexdigest(): BIG,
            cache / "blobs" / hashlib.sha256(TABLE).hexdigest(): bytes(len(TABLE)),
            cache / "snapshots" / REVISION / "MTP" / "mtp-draft.gguf": DRAFT,
        }
        for path, data in cached.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        self.assertRegex(self.pull(), "not using .*blobs.*SHA-256")
        self.assertEqual(self.hub.sent, len(TABLE))
        self.assertTrue(all(path.read_bytes() == data for path, data in cached.items()))

    def test_a_file_put_there_by_hand_is_checked_and_kept(self):
        self.big.parent.mkdir(parents=True)
        self.big.write_bytes(BIG)
        self.pull()
        self.assertEqual(self.hub.sent, TOTAL - len(BIG))

    def test_verify_replaces_a_damaged_file(self):
        self.pull()
        self.big.write_bytes(bytes(len(BIG)))
        self.pull("--verify")
        self.assertEqual(self.hub.sent, TOTAL + len(BIG))

    def test_a_file_that_was_published_again(self):
        self.publish("one", FILES | {"Q2/big.gguf": BIG[::-1]})
        self.output("pull", "one")
        self.publish("one", FILES)
        self.pull()


if __name__ == "__main__":
    unittest.main(verbosity=2)
