"""The Qwen3.5 family, control vectors and `moraine perplexity`, through the command line."""

from __future__ import annotations

import array
import json
import math
import re
import struct
import sys
import unittest

from harness import CPU, GOLDEN, GREEDY, ROOT, VOCABULARY, ProgramTest, golden

sys.path.insert(0, str(ROOT / "tests" / "tools"))
import random_model  # noqa: E402

REFERENCE = ("--devices", "reference", "--threads", "1")


def floats(data):
    return array.array("f", data)


def stored(entry):
    values = floats((GOLDEN / entry["file"]).read_bytes())
    return values[entry["offset"] : entry["offset"] + math.prod(entry["shape"])]


def distance(first, second):
    return max(abs(a - b) for a, b in zip(first, second, strict=True))


class WithQwen35(ProgramTest):
    def qwen35(self, name):
        variant, path = random_model.VARIANTS[name], self.folder / f"{name}.gguf"
        random_model.write_file(path, random_model.model_keys(variant), random_model.Builder(variant).model())
        return path


class Qwen35(WithQwen35):
    def test_both_answer_and_draft_from_their_own_file(self):
        for name in "de":
            model = self.qwen35(name)
            answer = self.report("run", model, *CPU, *GREEDY, "--max-new", "4", "-p", "Hi")
            self.assertGreater(answer["timings"]["predicted_n"], 0)
            drafting = ("bench", model, *CPU, "--warm-up", "8,1", "--runs", "1", "--tests", "dr2")
            self.expect(0, *drafting)
            self.assertIn("MTP layer", self.expect(1, *drafting, "--mtp", "off")[1])

    def test_advice_on_sampling_is_followed_or_named(self):
        def run(*options, **advice):
            variant, path = random_model.VARIANTS["d"], self.folder / "advised.gguf"
            keys = random_model.model_keys(variant) | {f"general.sampling.{key}": advice[key] for key in advice}
            random_model.write_file(path, keys, random_model.Builder(variant).model())
            out, err = self.expect(0, "run", path, *CPU, "--max-new", 8, "--seed", 1, "--json", "-p", "Hi", *options)
            return json.loads(out)["reasoning_content"], set(re.findall(r"sampling\.(\w+) is not followed", err))

        self.assertEqual(run(temp=("i32", 50), top_k=("i32", -1)), run("--temperature", 50, "--top-k", 0))
        self.assertEqual(run(mirostat=("i32", 0), xtc_probability=("f32", 0), penalty_last_n=("i32", 64))[1], set())
        unused = {"mirostat": ("i32", 2), "xtc_probability": ("f32", 0.5), "sequence": ("str", "top_k;temperature")}
        unused |= {"top_p": ("f32", 3), "top_k": ("str", "many"), "penalty_last_n": ("i32", 64)}
        self.assertEqual(run(penalty_repeat=("f32", 1.1), **unused)[1], set(unused))

    def test_saved_conversations_follow_a_move_but_not_the_smallest_edit(self):
        def reused(model):
            ask = ("--cache-dir", self.folder / "cache", "--max-new", "1", "-p", "abc" * 40)
            return self.report("run", model, *CPU, *GREEDY, *ask)["timings"]["cache_n"]

        model = self.qwen35("e")
        self.assertEqual(reused(model), 0)
        model = model.rename(self.folder / "moved.gguf")
        self.assertGreater(reused(model), 0)
        data = bytearray(model.read_bytes())
        data[len(data) // 2 & ~3] ^= 1
        model.write_bytes(data)
        self.assertEqual(reused(model), 0)


class ControlVectors(WithQwen35):
    def setUp(self):
        super().setUp()
        self.model, self.case = self.qwen35("e"), golden("steered_e.json", "e")
        self.tokens = self.write("tokens", json.dumps(self.case["tokens"][:4]).encode())
        self.keys, self.directions = random_model.control_vector(random_model.VARIANTS["e"])  # of layers 1 and 3
        self.vector = self.vector_of("a:b.gguf", self.directions)

    def vector_of(self, name, directions, **keys):
        random_model.write_file(self.folder / name, self.keys | keys, directions)
        return self.folder / name

    def command(self, *options):
        return ("logits", self.model, *REFERENCE, "--tokens-file", self.tokens, "--out", "-", *options)

    def logits(self, *options):
        return floats(self.expect(0, *self.command(*options))[0])

    def test_scales_add_up_to_what_transformers_gives(self):
        v = self.vector
        config = self.write("c.json", b'{"control_vector_scaled": ["a:b.gguf:-2", "a:b.gguf:-0.5"]}')
        for mode, options in [
            ("add", ["--control-vector-scaled", f"{v}:-2.5"]),
            ("add", ["--control-vector", v, "--control-vector-scaled", f"{v}:-4,{v}:-0.5", "--control-vector", v]),
            ("add", ["--config", config]),
            ("project", ["--control-vector-scaled", f"{v}:0.75", "--cvec-mode", "project", "--cvec-dir", "per-layer"]),
        ]:
            with self.subTest(options=options):
                got = self.logits(*options)
                self.assertLess(distance(got, stored(self.case[mode]["logits"])[: len(got)]), 1e-3)

    def test_a_range_and_a_single_direction_pick_layers(self):
        first, last = self.directions
        copies = [last._replace(name=f"direction.{layer}") for layer in (1, 2, 3)]
        seen = [self.logits(), self.logits("--control-vector", self.vector)]
        for options, directions in [
            (["--control-vector-layer-range", "0", "2"], [first]),
            (["--control-vector-layer-range", "3", "99"], [last]),
            (["--cvec-dir", "single:3"], copies),
        ]:
            got = self.logits("--control-vector", self.vector, *options)
            self.assertEqual(got, self.logits("--control-vector", self.vector_of("same.gguf", directions)))
            self.assertNotIn(got, seen)
            seen.append(got)

    def test_a_hint_for_another_family_is_refused_and_an_unknown_one_named(self):
        def command(hint):
            vector = self.vector_of("hinted.gguf", self.directions, **{"controlvector.model_hint": ("str", hint)})
            return self.command("--control-vector", vector)

        for hint in ["qwen3", "qwen3moe", "gemma3_text", "Llama", "qwen3_5_moe_text", "qwen4_exp"]:
            self.refused(1, f"made for {hint}, not qwen35", *command(hint))
        for hint, named in [("qwen3_5_text", False), ("qwen35", False), ("my-tune", True), ("Qwen3.5-4B", True)]:
            self.assertEqual(f'model_hint is "{hint}"' in self.expect(0, *command(hint))[1], named)

    def test_what_does_not_fit_is_refused(self):
        first = self.directions[0]
        files = {
            "takes direction.1 to direction.3": [first._replace(name="direction.0")],
            "has the tensor direction.4": [first._replace(name="direction.4")],
            "has 100 values in F32, and this model takes 107": [first._replace(dims=[100])],
            "is not finite": [first._replace(data=struct.pack("<f", math.nan) + first.data[4:])],
            "steer none of the layers 1 to 3": [],
        }
        for message, directions in files.items():
            self.refused(1, message, *self.command("--control-vector", self.vector_of("bad.gguf", directions)))
        other = self.vector_of("other.gguf", [first], **{"controlvector.model_hint": ("str", "qwen4exp")})
        own = ("--control-vector", self.vector)
        for status, message, options in [
            (1, "made for qwen4exp, not qwen35", ("--control-vector", other)),
            (1, "not controlvector", ("--control-vector", self.model)),
            (1, "steer none of the layers 2 to 2", (*own, "--control-vector-layer-range", "2", "2")),
            (1, "a direction for layer 2", (*own, "--cvec-dir", "single:2")),
            (2, "a first and a last layer", (*own, "--control-vector-layer-range", "3", "1")),
            (2, "a name and a number", ("--control-vector-scaled", self.vector)),
            (2, "add or project", ("--cvec-mode", "sum")),
        ]:
            self.refused(status, message, *self.command(*options))

    def test_saved_conversations_belong_to_their_vectors(self):
        def reused(*options):
            ask = ("--cache-dir", self.folder / "cache", "--max-new", "1", "-p", "abc" * 400)
            return self.report("run", self.model, *CPU, *GREEDY, *ask, *options)["timings"]["cache_n"]

        own = ("--control-vector", self.vector)
        for options in [(), own, (*own, *own), (*own, "--cvec-mode", "project")]:
            self.assertEqual(reused(*options), 0)
        self.assertGreater(reused(*own), 0)


class Perplexity(ProgramTest):
    def setUp(self):
        super().setUp()
        self.case = golden("logits.json", "short")
        self.tokens = self.case["tokens"]
        self.command = ("perplexity", "--tokens-file", self.write("tokens", json.dumps(self.tokens).encode()))

    def log_softmax(self, values):
        rows = [values[at : at + VOCABULARY] for at in range(0, len(values), VOCABULARY)][:-1]
        return [[value - total for value in row] for row in rows for total in [math.log(sum(map(math.exp, row)))]]

    def perplexity_of(self, rows):
        return math.exp(-sum(row[token] for row, token in zip(rows, self.tokens[1:], strict=True)) / len(rows))

    def test_the_figures_are_those_of_the_logits_of_transformers(self):
        logits = stored(self.case["IQ3_S"]["logits"])
        other = array.array("f", (0.75 * value + math.sin(at) for at, value in enumerate(logits)))  # a worse model's
        own, theirs = self.log_softmax(logits), self.log_softmax(other)
        baseline = self.write("baseline", other.tobytes())
        got = self.report(*self.command, *REFERENCE, "--baseline", baseline)
        divergence = sum(math.exp(p) * (p - q) for rows in zip(theirs, own) for p, q in zip(*rows)) / len(own)
        self.assertEqual(got["tokens"], len(own))
        self.assertAlmostEqual(got["perplexity"] / self.perplexity_of(own), 1, delta=1e-3)
        self.assertAlmostEqual(got["baseline_perplexity"] / self.perplexity_of(theirs), 1, delta=1e-3)
        self.assertAlmostEqual(got["kl_divergence"] / divergence, 1, delta=1e-2)

    def test_a_run_equals_its_own_baseline_in_every_window(self):
        command, logits = (*self.command, *CPU, "--window", "17"), self.folder / "logits"
        self.assertIn("over 64 tokens, in windows of 17", self.output(*command, "--out", logits))
        got = self.report(*command, "--baseline", logits)
        self.assertEqual((got["kl_divergence"], got["same_top"]), (0, 1))
        self.assertGreater(self.report(*command, "--baseline", logits, "--kv", "int8")["kl_divergence"], 0)
        self.refused(1, "write it with --out", "perplexity", *CPU, "-p", "Once upon a time", "--baseline", logits)
        self.refused(1, "at least two tokens", "perplexity", *CPU, "-p", "")


if __name__ == "__main__":
    unittest.main(verbosity=2)
