"""Help, wrong usage, bad files and broken output: each has its exit status and its message."""

import os
import re
import struct
import unittest

from harness import CPU, ROOT, SHARDS, ProgramTest

COMMANDS = ["run", "serve", "launch", "status", "stop", "list", "pull", "rm", "plan"]
COMMANDS += ["logits", "tokenize", "perplexity", "bench", "doctor"]


class Help(ProgramTest):
    def test_the_overview_lists_every_command(self):
        self.assertEqual(re.findall(r"(?m)^  (\w+) ", self.output("--help")), COMMANDS)
        self.assertRegex(self.output("--version"), r"^moraine \d+\.\d+\.\d+\nGPU targets: \w[\w ,]*\n$")
        out, err = self.expect(2)
        self.assertEqual((out, err), (b"", self.output("--help")))

    def test_the_reference_has_the_same_options(self):
        helps = "".join(self.output(command, "--help") for command in COMMANDS)
        documented = re.findall(r"(?m)^\| `(?:-\w, )?(--[\w-]+)", (ROOT / "docs" / "cli.md").read_text("utf-8"))
        self.assertEqual(set(re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", helps)) - {"--help"}, set(documented))


class WrongUsage(ProgramTest):
    def test_exits_with_2(self):
        cases = {
            "fly": "unknown command 'fly'",
            "run --fast": "unknown option '--fast'$",
            "sevre": "unknown command 'sevre'; did you mean 'serve'",
            "--port 80": "a command, such as run or serve, must come before '--port'",
            "--generate ksh": "--generate takes man, bash",
            "run --temprature=1": "unknown option '--temprature'; did you mean '--temperature'",
            "run --maxnew 1": "did you mean '--max-new'",
            "run --context 1": "did you mean '--max-context'",
            "run --last": "--last belongs to another command: logits",
            "pull": "pull needs a name",
            "list q2_0": "'q2_0' is one argument too many",
            "run -p": "--prompt needs a value",
            "run --json=yes": "--json takes no value",
            "run one two": "'two' is one argument too many",
            "run -p a --prompt-file b": "only one of",
            "run --think maybe": "--think takes on or off, not 'maybe'",
            "run --reasoning-effort max": "low, medium or xhigh",
            "run --temperature -1": "--temperature takes a number from 0",
            "run --temperature nan": "--temperature takes",
            "run --top-p=1.5": "--top-p takes a number from 0 to 1, not '1.5'",
            "run --top-k 2.5": "--top-k takes a whole number",
            "run --max-new 0": "--max-new takes a whole number from 1",
            "run --seed -2": "--seed takes",
            "run --seed 18446744073709551616": "--seed takes",
            "plan --vram 12": "--vram takes a size in M or G",
            "plan --vram 12Gbit": "--vram takes",
            "plan --batch 1k": "--batch takes a whole number from 1 to 8",
            "plan --max-context 2097152k": "--max-context takes",
            "plan --max-context 1kk": "--max-context takes",
            "models/a.gguf": "a command, such as run or serve, must come before 'models/a.gguf'",
            "plan --vram 0G": "--vram takes",
            "plan --ram 1e3G": "--ram takes",
            "plan --max-context 4294967297": "--max-context takes",
            "plan --devices tpu": "--devices takes auto, cpu, reference",
            "logits --out x": "needs --tokens-file and --out",
            "tokenize --json --pieces": "only one of",
            "bench --tests pp0": "not 'pp0'",
            "bench --tests tg8,pp8x2": "not 'pp8x2'",
            "bench --tests tg8@": "not 'tg8@'",
            "bench --tests tg8,": "not ''",
            "bench --warm-up 64": "--warm-up takes two counts",
        }
        for line, message in cases.items():
            with self.subTest(line):
                self.refused(2, message, *line.split())


class BadInput(ProgramTest):
    def test_a_prompt_in_the_models_place(self):
        self.refused(1, "put -p before it", "run", "Who are you?")

    def refused_model(self, path, message):
        for command in [("run", "-p", "Hello!"), ("plan",)]:
            self.refused(1, message, *command, path, *CPU)

    def test_a_missing_file(self):
        self.refused_model(self.folder / "absent.gguf", r"absent\.gguf")

    def test_a_foreign_file(self):
        self.refused_model(self.write("picture.gguf", b"\x89PNG" + bytes(100)), r"picture\.gguf.*GGUF")

    def test_a_missing_shard(self):
        self.refused_model(self.write(SHARDS[0].name, SHARDS[0].read_bytes()), SHARDS[1].name)

    def test_a_truncated_file(self):
        self.write(SHARDS[1].name, SHARDS[1].read_bytes())
        for size in [0, 20, 5000, SHARDS[0].stat().st_size - 1000]:
            self.refused_model(self.write(SHARDS[0].name, SHARDS[0].read_bytes()[:size]), SHARDS[0].name)

    def test_a_header_that_claims_too_much(self):
        self.refused_model(self.write("huge.gguf", b"GGUF" + struct.pack("<IQQ", 3, 2**60, 2**60)), r"huge\.gguf")

    def test_an_unknown_architecture(self):
        self.refused_model(self.edited_model(b"qwen4exp", b"mamba999"), "mamba999")

    def test_an_unknown_tensor_type(self):
        entry = b"token_embd.weight" + struct.pack("<IQQ", 2, 256, 1280)
        kind = SHARDS[0].read_bytes().partition(entry)[2][:4]
        self.refused_model(self.edited_model(entry + kind, entry + struct.pack("<I", 99)), r"token_embd\.weight.*99")

    def test_an_inconsistent_tensor(self):
        entry = b"token_embd.weight" + struct.pack("<IQ", 2, 256)
        model = self.edited_model(entry + struct.pack("<Q", 1280), entry + struct.pack("<Q", 1000))
        self.refused_model(model, r"token_embd\.weight.*\d+.*\d+")

    def test_a_file_cannot_reach_the_terminal_through_a_message(self):
        _, err = self.expect(1, "plan", self.edited_model(b"qwen35", b"\x1b[2J\xc2\x9b"), *CPU)
        self.assertIn("\u241b[2J\ufffd", err)

    def test_a_prompt_beyond_the_context(self):
        run = ("run", *CPU, "--think", "off", "--max-context", 64)
        self.refused(1, r"112 tokens.* 64: .*--max-context", *run, "-p", "7" * 100)
        self.refused(1, r"112 tokens.* 64: .*--max-context", *run, feed=b"7" * 100)

    def test_a_missing_prompt_file(self):
        self.refused(1, "cannot open .*absent", "run", *CPU, "--prompt-file", self.folder / "absent")


class BrokenOutput(ProgramTest):
    LINES = (
        ("--help",),
        ("run", *CPU, "-p", "Hello!"),
        ("run", *CPU, "-p", "Hello!", "--json"),
        ("plan", *CPU),
        ("list", "--devices", "cpu"),
        ("tokenize", "-p", "Hello!"),
        ("logits", *CPU, "--tokens-file", "-", "--out", "-"),
        ("bench", *CPU, "--tests", "tg1", "--warm-up", "0,0"),
    )

    def check(self, message, **options):
        for line in self.LINES:
            with self.subTest(line):
                self.refused(1, message, *line, feed=b"1 2", **options)

    def test_a_full_disk(self):
        with open("/dev/full", "wb") as full:
            self.check("standard output: No space left", stdout=full)

    def test_a_pipe_without_a_reader(self):
        reader, writer = os.pipe()
        os.close(reader)
        self.addCleanup(os.close, writer)
        self.check("standard output: Broken pipe", stdout=writer)

    def test_a_closed_descriptor(self):
        self.check("standard output is closed", preexec_fn=lambda: os.close(1))


if __name__ == "__main__":
    unittest.main(verbosity=2)
