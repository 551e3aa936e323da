"""YaRN from options or keys: its context, its logits and its saved conversations."""

import array
import dataclasses
import sys
import unittest
from pathlib import Path

sys.path.extend(str(Path(__file__).resolve().parents[1] / folder) for folder in ("cli", "tools"))
import random_model
from harness import CPU, GREEDY, ProgramTest

VARIANT = dataclasses.replace(random_model.VARIANTS["g"], yarn=None)
TENSORS = random_model.Builder(VARIANT).model()
YARN = ("--rope-scaling", "yarn", "--rope-scale")


class Yarn(ProgramTest):
    def model(self, context=262144, **scaling):
        kinds = {str: "str", int: "u32", float: "f32", bool: "bool"}
        keys = {f"qwen4exp.rope.scaling.{name}": (kinds[type(value)], value) for name, value in scaling.items()}
        keys["qwen4exp.context_length"] = ("u32", context)
        random_model.write_file(self.folder / "model.gguf", random_model.model_keys(VARIANT) | keys, TENSORS)
        return self.folder / "model.gguf"

    def logits(self, model, *options):
        tokens, out = self.folder / "tokens", self.folder / "logits"
        tokens.write_text(" ".join(str(7 * i) for i in range(40)))
        self.expect(0, "logits", model, *CPU, "--tokens-file", tokens, "--out", out, *options)
        return array.array("f", out.read_bytes())

    def assert_context(self, tokens, model, *options):
        plan = ("plan", model, "--assume-vram", "24G", "--assume-ram", "64G", *options, "--max-context")
        self.expect(0, *plan, tokens)
        self.assertRegex(self.expect(1, *plan, tokens + 1)[1], f"beyond the model's {tokens}: .*--rope-scaling")

    def test_the_context_is_the_original_one_times_the_factor(self):
        self.assert_context(524288, self.model(), *YARN, 2)
        self.assert_context(1048576, self.model(), *YARN, 4)
        self.assert_context(1048576, self.model(), *YARN, 8)
        self.assert_context(3000, self.model(), *YARN, 1.5, "--yarn-orig-ctx", 2000)
        self.assert_context(524288, self.model(type="yarn", factor=2.0))
        for context in (262144, 1048576):
            model = self.model(context, type="yarn", factor=4.0, original_context_length=262144)
            self.assert_context(1048576, model)
            self.assert_context(524288, model, "--rope-scale", 2)
            self.assert_context(262144, model, "--rope-scaling", "none")

    def test_options_give_the_logits_of_keys(self):
        """Those of the keys are compared with transformers', as the golden random_g."""
        keys = {"type": "yarn", "factor": 4.0, "original_context_length": 1024}
        plain, scaled = self.logits(self.model()), self.logits(self.model(**keys))
        self.assertGreater(max(abs(a - b) for a, b in zip(plain, scaled, strict=True)), 0.1)
        self.assertTrue(self.logits(self.model(), *YARN, 4, "--yarn-orig-ctx", 1024) == scaled)
        self.assertTrue(self.logits(self.model(1024), *YARN, 4) == scaled)
        self.assertTrue(self.logits(self.model(), *YARN, 1) == plain)
        self.assertTrue(self.logits(self.model(**keys), "--rope-scaling", "none") == plain)
        defaults = {"yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0, "yarn_ext_factor": 1.0, "yarn_truncate": True}
        self.assertTrue(self.logits(self.model(**keys, **defaults)) == scaled)
        others = {"yarn_beta_fast": 8.0, "yarn_beta_slow": 4.0, "yarn_attn_factor": 1.0, "yarn_truncate": False}
        for name, value in others.items():
            self.assertTrue(self.logits(self.model(**keys | {name: value})) != scaled, name)

    def test_other_scalings_are_refused(self):
        self.refused(2, "none or yarn", "plan", self.model(), *CPU, "--rope-scaling", "linear")
        self.assertIn("add --rope-scaling yarn", self.expect(1, "plan", self.model(), *CPU, "--rope-scale", 2)[1])
        self.assertIn("add --rope-scale", self.expect(1, "plan", self.model(), *CPU, "--rope-scaling", "yarn")[1])
        for name, value in {"factor": 0.5, "yarn_ext_factor": 0.5, "yarn_log_multiplier": 0.1}.items():
            model = self.model(**{"type": "yarn", "factor": 2.0, name: value})
            self.assertIn(f"rope.scaling.{name}", self.expect(1, "plan", model, *CPU)[1])
        self.assertIn("rope.scaling.factor is missing", self.expect(1, "plan", self.model(type="yarn"), *CPU)[1])

    def test_saved_conversations_belong_to_their_scaling(self):
        model = self.model()

        def reused(*options):
            ask = ("--cache-dir", self.folder / "cache", "--max-new", "1", "-p", "abc" * 400)
            return self.report("run", model, *CPU, *GREEDY, *ask, *options)["timings"]["cache_n"]

        for options in [(), (*YARN, 2), (*YARN, 4), (*YARN, 4, "--yarn-orig-ctx", 4096)]:
            self.assertEqual(reused(*options), 0)
        for options in [("--rope-scaling", "none"), (*YARN, 2)]:
            self.assertGreater(reused(*options), 0)


if __name__ == "__main__":
    unittest.main(verbosity=2)
