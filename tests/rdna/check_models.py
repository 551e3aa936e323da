"""Whole models as the machine code of each AMD target in the build. It takes minutes for each, so it is left to
tools/check_amd.sh."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import unittest

from radeons import BUILD, MORAINE, ROOT, RUN, for_each_target, succeed

sys.path.insert(0, str(ROOT / "tests" / "graft"))
import graft_files as graft

TOKENS = 96
SMALL = ("--vram", "3G", "--ram", "4G")


def setUpModule():
    folder = tempfile.TemporaryDirectory()
    unittest.addModuleCleanup(folder.cleanup)
    os.environ["XDG_STATE_HOME"] = folder.name  # which keeps each target's self-test


@for_each_target
class Types(unittest.TestCase):
    def test_wide_tiles(self):
        done = succeed(self.target, BUILD / "tests" / "gpu" / "test_kernels", "wide_tiles")
        self.assertIn("PASSED  ] 1 test", done.stderr)


@for_each_target
class Pico(unittest.TestCase):
    def test_logits_answers_and_drafts(self):
        """With half of the experts missing, and with an int8 KV cache."""
        done = succeed(self.target, BUILD / "tests" / "gpu" / "test_full", "pico*")
        self.assertIn("PASSED  ] 2 test", done.stderr)

    def test_a_picture(self):
        picture = ROOT / "tests" / "golden" / "red_circle.png"
        case = next(c for c in json.loads(picture.with_name("images.json").read_text()) if c["image"] == picture.name)
        options = ("--config", "off", "--devices", 0, "--think", "off", "--temperature", 0, "--max-context", 512)
        done = succeed(self.target, MORAINE, "run", *options, "--image", picture, "-p", "What is in this picture?")
        self.assertEqual(done.stdout.strip(), case["reply"].removesuffix("<|im_end|>"))
        self.assertNotIn("self-test", done.stderr)


@functools.cache
def token_ids():
    """Half of a licence, and half of Python source. tools/graft/README.md says how the text bears on the result."""
    licence = " ".join((ROOT / "LICENSES" / "Apache-2.0.txt").read_text().split())
    command = [MORAINE, "tokenize", graft.model("Q4_0"), "--config", "off", "--json"]
    ids = json.loads(subprocess.check_output(command, input=licence.encode()))
    return ids[: TOKENS // 2] + graft.token_ids()[-TOKENS // 2 :]


@functools.cache
def reference():
    return graft.logits(graft.model("Q4_0"), token_ids(), "reference")


@for_each_target
class Graft(unittest.TestCase):
    def setUp(self):
        if self.target not in ("gfx1030", "gfx1100", "gfx1201"):
            self.skipTest("another target of its family runs the graft")
        self.program = [RUN, self.target, MORAINE]

    def check(self, rows):
        got = graft.logits(graft.model("Q4_0"), token_ids(), 0, *SMALL, rows=rows, program=self.program)
        print(graft.summary(reference(), got), end=" ", flush=True)
        self.assertLess(graft.median_kl(reference(), got), 2e-3)

    def test_prefill(self):
        self.check(TOKENS)

    def test_decode(self):
        self.check(8)

    def test_it_starts_the_answer_as_the_cpu_does(self):
        if self.target != "gfx1100":
            self.skipTest("gfx1100 does this")
        expected = graft.answer(graft.model("Q4_0"), "cpu", most=16)
        self.assertEqual(graft.answer(graft.model("Q4_0"), 0, *SMALL, most=16, program=self.program), expected)
        print(ascii(expected), end=" ", flush=True)


if __name__ == "__main__":
    unittest.main(verbosity=2)
