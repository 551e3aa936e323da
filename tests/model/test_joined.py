"""A file with joined tensors gives the logits and the memory plan of one with separate tensors."""

import array
import itertools
import math
import sys
import unittest
from pathlib import Path

sys.path.extend(str(Path(__file__).resolve().parents[1] / folder) for folder in ("cli", "tools"))
from harness import ProgramTest
from joined_tensors import separate_and_joined
from random_model import FORMATS, VARIANTS, Builder, model_keys, mtp_keys, write_file


class Joined(ProgramTest):
    def both_layouts(self, name):
        """Variant c has a joined tensor in each type."""
        variant, kinds, paths = VARIANTS[name], itertools.cycle(FORMATS), []
        models = separate_and_joined(Builder(variant).model(), kinds)
        drafts = separate_and_joined([] if variant.is_qwen35 else Builder(variant).mtp_layer(), kinds)
        for layout, model, draft in zip(("separate", "joined"), models, drafts, strict=True):
            folder = self.folder / name / layout
            folder.mkdir(parents=True)
            paths.append(folder / "model.gguf")
            write_file(paths[-1], model_keys(variant), model)
            if draft:
                write_file(folder / "mtp-model.gguf", mtp_keys(variant), draft)
        return paths

    def assert_same_logits(self, paths, tokens, *options):
        ids = self.write("tokens", " ".join(str(7 * i) for i in range(tokens)).encode())
        command = ("--threads", 1, "--max-context", 256, "--tokens-file", ids, "--out", "-", *options)
        separate, joined = (self.expect(0, "logits", path, *command)[0] for path in paths)
        self.assertTrue(separate and all(map(math.isfinite, array.array("f", separate))))
        self.assertTrue(separate == joined)

    def test_on_the_cpu(self):
        for name in "bcde":
            paths = self.both_layouts(name)
            for options in [("reference",), ("cpu",), ("cpu", "--rows", 2)]:
                with self.subTest(variant=name, options=options):
                    self.assert_same_logits(paths, 12, "--devices", *options)
            with self.subTest(variant=name):
                pc = ("--assume-vram", "8G", "--assume-ram", "32G")
                separate, joined = (self.report("plan", path, *pc) for path in paths)
                self.assertIn("joined", joined.pop("model")["draft_path"])
                self.assertIn("separate", separate.pop("model")["draft_path"])
                self.assertEqual(separate, joined)

    def test_on_the_simulated_gpu(self):
        """Eleven rows are a prefill pass of nine, and a decode pass of two."""
        self.program = str(Path(self.program).parent / "tests" / "picture" / "moraine_simulated")
        for name in "cde":
            with self.subTest(variant=name):
                self.assert_same_logits(self.both_layouts(name), 11, "--devices", 0, "--rows", 9)


if __name__ == "__main__":
    unittest.main(verbosity=2)
