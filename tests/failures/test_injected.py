"""Fails one call after another, or kills the program there. Each trial must end in the right result or a message
that names the cause, and leave what was stored usable. injector.h describes the injection.

A few trials are drawn for each case, with the seed $FAILURE_SEED. FAILURE_TRIALS=all makes them all, which takes
minutes, and FAILURE_ONLY=PATTERN keeps those whose description matches.
"""

import base64
import collections
import contextlib
import dataclasses
import http.client
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
import unittest
import unittest.mock
from pathlib import Path

sys.path.extend(str(Path(__file__).resolve().parents[1] / folder) for folder in ("cli", "server", "tools"))
from harness import CPU, GOLDEN, GREEDY, SHARDS
from published import HubTest
from random_model import VARIANTS, Builder, model_keys, mtp_keys, write_file
from running import CHAT, CHATS, COMPLETIONS, HELLO, MESSAGES, PICO, RESPONSES, Server, ask, events, text_of, user

TRIALS, SEED = os.environ.get("FAILURE_TRIALS", "2"), os.environ.get("FAILURE_SEED", "1")
ONLY = os.environ.get("FAILURE_ONLY", "")
PATIENCE = 60
GREETING = CHATS["hello"]["messages"][0]["content"]
PLAIN = (*GREEDY, "--think", "off", "--max-context", 512, "--json")
CIRCLE = json.loads((GOLDEN / "images.json").read_bytes())[0]

CAUSES = {
    "memory": r"RAM|memory|thread|Too many open files",
    "library": r"RAM|memory",
    "disk": r"No space left|Input/output error|Too many open files|No locks available|memory",
    "gpu": r"GPU|VRAM|RAM",
}
ACTIONS = {"memory": ("once", "lasting"), "library": ("once",), "disk": ("once", "lasting"), "gpu": ("once", "lasting")}
WRITES = {
    "mkdir",
    "mkostemp",
    "write",
    "pwrite",
    "fsync",
    "fdatasync",
    "rename",
    "link",
    "unlink",
    "ftruncate",
    "flock",
}

Trial = collections.namedtuple("Trial", "kind name site nth action addresses")
UNDISTURBED = Trial("", "", "", 0, "", "")
TALLY = collections.Counter()


def tearDownModule():
    """Timing decides whether some calls are made again, but most trials must have met theirs."""
    assert 2 * TALLY["struck"] >= TALLY["made"], TALLY


def trials_of(record, kinds):
    """The first and the last call from each site; for a kill, every call that writes."""
    calls = [line.split(" ", 3) for line in record.splitlines()]
    counts = collections.Counter(site for _, _, site, _ in calls)
    for kind, name, site, addresses in sorted({call[2]: call for call in calls}.values()):
        chosen = []
        if kind in kinds:
            chosen += [(1, action) for action in ACTIONS[kind]]
            chosen += [(counts[site], "once")] if counts[site] > 1 else []
            chosen += [(1, "short")] if name in ("write", "pwrite", "pread") else []
        if "kill" in kinds and name in WRITES:
            chosen += [(nth + 1, "kill") for nth in range(min(counts[site], 16))]
        yield from (Trial(kind, name, site, nth, action, addresses) for nth, action in chosen)


class InjectionTest(HubTest):
    tried = set()  # a sweep does not repeat in one case what it did in another

    def setUp(self):
        super().setUp()
        self.program = str(Path(self.program).parent / "tests" / "failures" / "moraine_failing")
        self.home, self.record = self.folder / "home", self.folder / "record"

    def describe(self, trials):
        """Each with the functions that lead to its call."""
        addresses = sorted({address for trial in trials for address in trial.addresses.split()})
        command = ["addr2line", "-fe", self.program]
        found = subprocess.run(command, input="\n".join(addresses), capture_output=True, text=True, check=True)
        names = dict(zip(addresses, found.stdout.splitlines()[::2], strict=True))
        return {t: " ".join([*map(str, t[:5]), "in", *map(names.get, t.addresses.split())]) for t in trials}

    def sweep(self, kinds, attempt, within=""):
        """Calls `attempt` with each trial whose description matches `within`, on the home folder as it is now."""
        saved = self.folder / "saved"
        shutil.copytree(self.home, saved, dirs_exist_ok=True)

        def perform(trial):
            shutil.rmtree(self.home)
            shutil.copytree(saved, self.home)
            self.record.write_bytes(b"")
            failure = {"FAILURE": f"{trial.kind} {trial.site} {trial.nth} {trial.action}"} if trial.nth else {}
            self.injection = {"FAILURE_LOG": str(self.record), **failure}
            attempt(trial)
            return self.record.read_text()

        descriptions = self.describe(list(trials_of(perform(UNDISTURBED), kinds)))
        trials = [trial for trial, text in descriptions.items() if re.search(within, text)]
        self.assertTrue(trials)
        trials = [t for t in trials if re.search(ONLY, descriptions[t]) and (t.action == "kill" or t not in self.tried)]
        if TRIALS == "all":
            self.tried.update(trials)
        else:
            trials = random.Random(SEED).sample(trials, min(int(TRIALS), len(trials)))
        struck = 0
        for trial in trials:
            with self.subTest(descriptions[trial]):
                perform(trial)
            struck += bool(self.record.read_text())
        TALLY.update(made=len(trials), struck=struck)
        print(f"{struck} of {len(trials)} trials met their call", file=sys.stderr, end=" ")

    def disturbed(self, trial, *arguments):
        """The output, or None after a kill or a clear error."""
        with unittest.mock.patch.dict(self.environment, self.injection):
            self.check_confinement()
            command = [self.program, *map(str, arguments)]
            options = {"env": self.environment, "stdin": subprocess.DEVNULL, "timeout": PATIENCE}
            done = subprocess.run(command, capture_output=True, text=True, **options)
        self.assertNotRegex(done.stderr, "Sanitizer|runtime error")
        if done.returncode == 0:
            return done.stdout
        self.assert_ended_well(trial, done.returncode, done.stderr)
        return None

    def assert_ended_well(self, trial, status, messages):
        if trial.action == "kill":
            self.assertEqual(status, -signal.SIGKILL, messages)
        else:
            self.assertTrue(trial.action in ("once", "lasting") and status in (1, 2), f"{status}: {messages}")
            self.assertRegex(messages, f"(?m)^moraine: .*({CAUSES[trial.kind]})")

    def answers(self, trial, expected, *arguments):
        if (out := self.disturbed(trial, "run", *PLAIN, *arguments)) is not None:
            self.assertEqual(json.loads(out)["content"], expected)

    def stored(self):
        return {path for path in self.home.rglob("*") if path.is_file() and "instances" not in path.parts}


class Run(InjectionTest):
    def test_loading_and_answering(self):
        arguments = (SHARDS[0], *CPU, "--threads", 2, "--max-new", 4, "-p", GREETING)
        expected = self.report("run", *PLAIN, *arguments)["content"]
        self.assertTrue(expected and HELLO.startswith(expected))
        self.sweep(("memory", "disk"), lambda trial: self.answers(trial, expected, *arguments))

    def test_what_is_stored(self):
        """An old conversation, and one that is read back and continued."""
        cache = (*CPU, "--cache-dir", self.home / "cache", "--max-new", 3)
        old, new = ("-p", "What is the capital of France?"), ("--system", "Be brief.", "-p", GREETING)
        expected = {prompt: self.report("run", *PLAIN, *cache, *prompt)["content"] for prompt in (new, old)}
        shutil.rmtree(self.home / "cache")
        self.report("run", *PLAIN, *cache, *old)
        before = self.stored()

        for prompt in (old, new):

            def attempt(trial, prompt=prompt):
                self.answers(trial, expected[prompt], *cache, *prompt)
                unreadable = trial.name == "pread" and trial.action != "short"  # which is taken for damage
                self.assertTrue(unreadable or before <= self.stored(), before - self.stored())
                if trial.name in WRITES:
                    out, err = self.expect(0, "run", *PLAIN, *cache, *prompt)
                    self.assertEqual(json.loads(out)["content"], expected[prompt])
                    self.assertNotIn("moraine:", err)
                    self.assertFalse(list(self.home.glob("cache/*/*/*.*")))  # half-written files

            self.sweep(("memory", "disk", "kill"), attempt)

    def test_the_record_of_a_self_test(self):
        self.environment["BROKEN_GPU"] = "1"
        arguments = ("--threads", 1, "--max-new", 1, "-p", GREETING)
        expected = self.report("run", *PLAIN, *CPU, *arguments)["content"]

        def attempt(trial):
            self.answers(trial, expected, *arguments)
            self.assertIn("fails the self-test", self.expect(0, "run", *PLAIN, *arguments)[1])
            self.assertTrue(list(self.home.glob("selftests/" + "?" * 16)))

        self.sweep(("kill",), attempt)

    def test_logits(self):
        out, tokens = self.home / "logits", self.write("tokens", b"1 2 3")
        arguments = ("logits", *CPU, "--tokens-file", tokens, "--out", out)
        self.output(*arguments)
        expected = out.read_bytes()

        def attempt(trial):
            self.disturbed(trial, *arguments)
            self.assertTrue(out.read_bytes() == expected)

        self.sweep(("memory", "disk", "kill"), attempt)


class Gpu(InjectionTest):
    """On the simulated GPU, with the smallest model that has every kind of layer."""

    def setUp(self):
        super().setUp()
        sizes = {
            "layers": 2,
            "attention_interval": 2,
            "width": 64,
            "hc_rank": 32,
            "heads": (1, 1),
            "indexer": (1, 32),
        }
        sizes |= {"delta_heads": (1, 1), "experts": (16, 2), "expert_widths": (64, 64), "ngram": (0, 2, 32)}
        variant, model = dataclasses.replace(VARIANTS["a"], **sizes), self.folder / "least.gguf"
        write_file(model, model_keys(variant), Builder(variant).model())
        self.variant = variant
        self.common = (model, "--devices", 0, "--threads", 1, "--prefill", 16)

    def check_mode(self, mode, *arguments, count=2, kinds=("memory", "disk", "gpu")):
        self.assertEqual(self.report("plan", *self.common, "--max-context", 512, *arguments)["mode"], mode)
        tokens = self.write("tokens", b"1 2 3 4 5 6 7 8 9 10")
        arguments = (*self.common, *arguments, "--pcie-frac", 0.5, "--max-new", count, "--tokens-file", tokens)
        expected = self.report("run", *PLAIN, *arguments)
        before = self.stored()

        def attempt(trial):
            if (out := self.disturbed(trial, "run", *PLAIN, *arguments)) is not None:
                self.assertEqual(json.loads(out)["content"], expected["content"])
            self.assertLessEqual(before, self.stored())
            if trial.name in WRITES:
                self.assertNotRegex(self.expect(0, "run", *PLAIN, *arguments)[1], "damaged|starting without|not saved")

        self.sweep(kinds, attempt)

    def test_all_in_vram(self):
        self.check_mode("vram", kinds=("memory", "disk", "gpu", "kill"))

    def test_the_rest_in_ram(self):
        self.check_mode("ram", "--expert-cache", 16)

    def test_resident(self):
        self.check_mode("resident", "--expert-cache", 16, "--resident-experts")

    def test_speculative_decoding_and_the_prefix_cache(self):
        write_file(self.folder / "mtp-least.gguf", mtp_keys(self.variant), Builder(self.variant).mtp_layer())
        self.check_mode("vram", "--cache-dir", self.home / "cache", count=4, kinds=("memory", "gpu"))

    def test_an_image(self):
        """With the test model, whose passes are too slow to repeat what the other cases do."""
        arguments = ("--devices", 0, "--threads", 1, "--mtp", "off", "--max-new", 1, "--image-min-tokens", 4)
        arguments += ("--image-max-tokens", 4, "--image", GOLDEN / CIRCLE["image"], "-p", "?")
        expected = self.report("run", *PLAIN, *arguments)["content"]
        self.sweep(("memory", "gpu"), lambda trial: self.answers(trial, expected, *arguments), "encod|job_pictures")

    def test_mapped(self):
        self.check_mode("mapped", "--expert-cache", 16, "--mmap-experts")

    def test_from_the_disk(self):
        plan = self.report("plan", *self.common, "--max-context", 512, "--expert-cache", 16)
        ram = plan["ram_work"] + plan["ram_experts"] // 4
        self.check_mode("disk", "--expert-cache", 16, "--cache", "off", "--ram", f"{ram / 2**20:.3f}M")


class Pull(InjectionTest):
    def test_a_download(self):
        files = {"a.gguf": random.Random(1).randbytes(600_000), "b.gguf": b"b" * 999}
        self.publish("twin", {"b.gguf": files["b.gguf"]})
        self.publish("one", files)
        self.output("pull", "twin")
        self.hub.behave = lambda request: request.serve(cut=None if request.number % 8 else 70_000)
        before = self.stored()

        def attempt(trial):
            self.disturbed(trial, "pull", "one", "--retries", 1)
            for name, data in files.items():
                path = self.models_dir / "one" / name
                self.assertTrue(not path.exists() or path.read_bytes() == data)
            self.output("pull", "one")
            self.assertEqual({name: (self.models_dir / "one" / name).read_bytes() for name in files}, files)
            self.assertLessEqual(before, self.stored())

        self.sweep(("memory", "disk", "kill"), attempt)


def calls_of(reply):
    return [(c["function"]["name"], c["function"]["arguments"]) for c in reply["choices"][0]["message"]["tool_calls"]]


class Serve(InjectionTest):
    def check(self, path, body, gist=None, kinds=("memory", "library")):
        """After one failure the same request must succeed."""
        expected = []

        def call(server, trial):
            try:
                with contextlib.closing(server.send(path, body)) as connection:
                    reply = connection.getresponse()
                    text = reply.read()
            except (ConnectionError, http.client.HTTPException):
                self.assertEqual(trial.kind, "memory")  # there was none even for the error
                return
            data = list(events(text.splitlines())) or [json.loads(text)]
            last = data[-1].get("response", data[-1])
            if reply.status == 400:  # an encoder that was merely found is left out
                self.assertIn("mmproj file that it could load", last["error"]["message"])
                self.assertRegex(server.log(), f"going on without images: .*({CAUSES['memory']})")
                return
            if last.get("error"):
                self.assertIn(reply.status, (200, 503), data)
                self.assertRegex(last["error"]["message"], CAUSES.get(trial.kind, "^$"))
                return
            expected.append(gist(last) if gist else "".join(text_of(path, event) for event in data))
            self.assertTrue(expected[0])
            self.assertEqual(expected[-1], expected[0])

        def has_loaded(server, trial):
            """The log's line may be what failed. Only then is the server asked, which is a call that could fail."""
            address = re.search(r"listening on http://\S+:(\d+)\n", log := server.log())
            server.port = address and int(address[1])
            if not address or "ready after" in log or not (trial.nth and self.record.stat().st_size):
                return address and "ready after" in log
            with contextlib.suppress(ConnectionError, http.client.HTTPException):
                return server.call("/health")[0].status == 200 or trial.action == "lasting"
            return trial.action == "lasting"

        def attempt(trial):
            with unittest.mock.patch.dict(os.environ, MORAINE=self.program):
                server = Server(*PICO, "--max-context", 1024, "--image-min-tokens", 4, **self.injection)
            try:
                deadline = time.monotonic() + PATIENCE
                while server.process.poll() is None and not has_loaded(server, trial):
                    self.assertLess(time.monotonic(), deadline)
                    time.sleep(0.002)
                if server.process.poll() is not None:
                    self.assert_ended_well(trial, server.process.returncode, server.log())
                    return
                call(server, trial)
                if trial.action == "once":  # timings differ in length, so a buffer may first grow only now
                    call(server, UNDISTURBED if self.record.stat().st_size else trial)
                server.process.terminate()
                if status := server.process.wait(PATIENCE):
                    self.assertEqual(trial.action, "lasting", server.log())  # it had not loaded after all
                    self.assert_ended_well(trial, status, server.log())
            finally:
                server.process.kill()
                server.process.wait()
                server.folder.cleanup()

        self.sweep(kinds, attempt)

    def test_a_stream(self):
        self.check(CHAT, ask(CHAT, stream=True, max_tokens=4, stop=["xyz"], logprobs=True))

    def test_a_completion(self):
        self.check(COMPLETIONS, ask(COMPLETIONS, max_tokens=3))

    def test_a_history_with_calls(self):
        call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"a": [1, 2.5, "b"]}'}
        history = [user("Hi"), call, {"type": "function_call_output", "call_id": "1", "output": "x" * 99}]
        tools = [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "g"}]}]
        self.check(f"{RESPONSES}/input_tokens", {"input": history, "tools": tools}, lambda data: data["input_tokens"])

    def test_a_schema(self):
        properties = {"name": {"type": "string", "pattern": "^[A-Z][a-z]+$"}, "age": {"$ref": "#/$defs/age"}}
        schema = {"properties": properties, "required": ["name", "age"], "$defs": {"age": {"enum": [31, 32]}}}
        self.check(
            RESPONSES, ask(RESPONSES, "json", stream=True, text={"format": {"type": "json_schema", "schema": schema}})
        )

    def test_a_tool_call(self):
        case = CHATS["tool_call"]
        self.check(CHAT, ask(CHAT, "tool_call", tools=case["tools"], tool_choice="required"), calls_of)

    def test_an_image(self):
        source = {"type": "base64", "data": base64.b64encode((GOLDEN / CIRCLE["image"]).read_bytes()).decode()}
        content = [{"type": "image", "source": source}, CIRCLE["messages"][0]["content"][1]]
        self.check(MESSAGES, {"messages": [user(content)], "stream": True, "max_tokens": 5})


class ShrinkingModel(InjectionTest):
    def test_the_message_names_the_cause(self):
        """A disk that fails under a mapped file sends the same signal."""
        model, _ = [self.write(shard.name, shard.read_bytes()) for shard in SHARDS]
        process = self.start("run", model, *CPU, *PLAIN)
        process.stdin.write(f"{GREETING}\n".encode())
        process.stdin.flush()
        self.assertEqual(json.loads(process.stdout.readline())["content"], HELLO)
        os.truncate(model, model.stat().st_size // 2)
        with contextlib.suppress(BrokenPipeError):
            _, err = process.communicate(b"And now?\n", PATIENCE)
        self.assertEqual(process.returncode, 1)
        self.assertRegex(err, b"(?m)^moraine: .*shrunk")


if __name__ == "__main__":
    unittest.main(verbosity=2)
