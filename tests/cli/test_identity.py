"""Which weights a saved conversation belongs to, and what Moraine 0.1.0 saved.

The files in saved-by-0.1.0 were written by that release. The conversation is the first checkpoint of
`moraine run d.gguf -p abcabcabc` with that config.json, where d.gguf is the random model d with an mtime of 1.
The profile and the draft statistics are those of the built-in model on the simulated GPU.
dense-entries has such an entry, without its blobs, of the random model b with compress_ratios of zero.
rounding.tar.xz has a cache for each of Rounding.BACK_ENDS, with one entry, from Rounding.line.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import struct
import sys
import tarfile
import time
import unittest
from dataclasses import replace
from pathlib import Path

from harness import CPU, GOLDEN, GREEDY, ROOT, SHARDS, TIMEOUT, ProgramTest

sys.path.insert(0, str(ROOT / "tests" / "tools"))
import random_model  # noqa: E402

SAVED = Path(__file__).parent / "saved-by-0.1.0"
TERSE = (*CPU, *GREEDY, "--think", "off", "--max-new", 2)
PICO_DRAFT, PICO_ENCODER = (next(SHARDS[0].parent.glob(f"{kind}-*.gguf")) for kind in ["mtp", "mmproj"])


def with_one_bit_flipped(data):
    return data[:-1001] + bytes([data[-1001] ^ 1]) + data[-1000:]


def unpack(name, folder):
    with tarfile.open(SAVED / name) as archive:
        for member in archive:
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())


def write_model(path, variant, edit):
    tensors = [edit(tensor) for tensor in random_model.Builder(variant).model()]
    random_model.write_file(path, random_model.model_keys(variant), tensors)
    os.utime(path, (1, 1))
    return path


def with_rows_moved(name, first, count):
    """An edit that gives `count` rows of a matrix, from `first` on, the values of the next rows."""

    def edit(tensor):
        if tensor.name != name:
            return tensor
        row = len(tensor.data) // tensor.dims[-1]
        start, end = first * row, (first + count) * row
        return tensor._replace(data=tensor.data[:start] + tensor.data[start + row : end + row] + tensor.data[end:])

    return edit


class WithCache(ProgramTest):
    def setUp(self):
        super().setUp()
        self.home = Path(self.environment["MORAINE_HOME"])
        self.cache = self.home / "cache"
        self.disk_cache = self.cache / "conversations-1"

    def stored(self, name, data):
        """A file as the Nix store keeps it: all have one mtime."""
        (self.folder / name).parent.mkdir(exist_ok=True)
        os.utime(self.write(name, data), (1, 1))
        return self.folder / name

    def pico(self, folder, edit=bytes):
        self.stored(f"{folder}/{SHARDS[1].name}", SHARDS[1].read_bytes())
        return self.stored(f"{folder}/{SHARDS[0].name}", edit(SHARDS[0].read_bytes()))

    def reused(self, *options):
        line = ("run", *TERSE, "--cache-dir", self.cache, "-p", "What is in this picture?", *options)
        return self.report(*line)["timings"]["cache_n"]

    def entries(self):
        return {path.name for path in (self.disk_cache / "entries").iterdir()}


class Identity(WithCache):
    def test_one_bit_parts_two_models_and_a_copy_is_the_same(self):
        self.assertEqual(self.reused(self.pico("a")), 0)
        self.assertEqual(self.reused(self.pico("b", with_one_bit_flipped)), 0)
        copy = self.pico("c")
        os.utime(copy)
        self.assertGreater(self.reused(copy), 0)

    def test_a_recorded_hash_does_not_outlive_an_edit_that_keeps_the_mtime(self):
        self.assertEqual(self.reused(self.pico("a")), 0)
        self.assertGreater(self.reused(self.folder / "a"), 0)
        self.assertEqual(self.reused(self.pico("a", with_one_bit_flipped)), 0)

    def test_the_mtp_layer_counts(self):
        model, draft = self.pico("a"), PICO_DRAFT.read_bytes()
        for data, known in [(draft, False), (with_one_bit_flipped(draft), False), (draft, True)]:
            self.assertEqual(self.reused(model, "--mtp", self.stored("draft.gguf", data)) > 0, known)

    def test_the_encoder_counts_where_there_are_images(self):
        encoder, picture = PICO_ENCODER.read_bytes(), ("--image", GOLDEN / "red_circle.png")
        for data, known in [(encoder, False), (with_one_bit_flipped(encoder), False), (encoder, True)]:
            self.assertEqual(self.reused(*picture, "--mmproj", self.stored("encoder.gguf", data)) > 0, known)
        self.assertEqual(self.reused(), 0)
        chat = ("run", *TERSE, "--cache-dir", self.cache, "--json")  # which opens the encoder
        self.assertGreater(json.loads(self.output(*chat, feed=b"What is in this picture?"))["timings"]["cache_n"], 0)

    def padded(self, folder, size):
        model = self.pico(folder)
        os.truncate(model, size)
        return model

    def hashed(self, path):
        """How many of the file's bytes its record covers."""
        status = path.stat()
        record = self.disk_cache / "hashes" / f"{status.st_dev:x}-{status.st_ino:x}"
        return struct.unpack_from("<Q", record.read_bytes(), 48)[0] if record.exists() else 0

    def chat_until(self, model, condition):
        process = self.start("run", model, *TERSE, "--cache-dir", self.cache, "--json")
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.05)
        process.communicate(b"Hello!\n", TIMEOUT)

    def test_a_large_model_starts_and_resumes_before_it_is_hashed(self):
        model = self.padded("a", 1 << 40)
        self.assertEqual(self.reused(model), 0)
        self.assertGreater(self.reused(model), 0)
        self.assertLess(self.hashed(model), 1 << 40)

    def test_the_next_process_carries_on_a_hash_that_was_not_finished(self):
        model = self.padded("a", 1 << 40)
        self.chat_until(model, lambda: self.hashed(model) > 0)
        for _ in range(2):
            before = self.hashed(model)
            self.reused(model)  # which is too short to get as far from the start
            self.assertGreater(self.hashed(model), before)

    def test_it_is_hashed_once_in_the_background_and_a_copy_then_finds_its_conversations(self):
        def chat_until_hashed(model):
            shards = list(model.parent.iterdir())
            self.chat_until(model, lambda: all(self.hashed(path) == path.stat().st_size for path in shards))

        first, second = self.padded("a", 500 << 20), self.padded("b", 500 << 20)
        self.assertEqual(self.reused(first), 0)
        chat_until_hashed(first)
        chat_until_hashed(second)
        records = {path: path.stat().st_ino for path in self.disk_cache.glob("hashes/*")}
        self.assertGreater(self.reused(second), 0)
        self.assertEqual({path: path.stat().st_ino for path in records}, records)

    def test_a_chat_ends_when_its_model_is_overwritten(self):
        model = self.pico("a")
        process = self.start("run", model, *TERSE, "--json")
        process.stdin.write(b"Hello!\n")
        process.stdin.flush()
        self.assertEqual(json.loads(process.stdout.readline())["content"], "Hello!")
        self.pico("a", with_one_bit_flipped)
        out, err = process.communicate(b"Hello!\n", TIMEOUT)
        self.assertEqual((process.returncode, out), (1, b""))
        self.assertIn(f"{model} has changed", err.decode())

    def test_a_lock_that_another_process_keeps_does_not_hold_up_the_end(self):
        self.reused()
        before = self.entries()
        with (self.disk_cache / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            start = time.monotonic()
            _, err = self.expect(0, "run", *TERSE, "--cache-dir", self.cache, feed=b"One\n/clear\nTwo\n/clear\nSix\n")
        self.assertLess(time.monotonic() - start, 20)
        self.assertIn("another process keeps it", err)
        self.assertEqual(self.entries(), before)


class Release(WithCache):
    def setUp(self):
        super().setUp()
        shutil.copytree(SAVED, self.home)
        unpack("conversation.tar.xz", self.home)

    def model(self, name, edit=lambda tensor: tensor):
        return write_model(self.folder / name, random_model.VARIANTS["d"], edit)

    def answer(self, model, *options):
        reply = json.loads(self.output("run", model, "-p", "abcabcabc", *options))
        return reply["content"], reply["timings"]["cache_n"], reply["timings"]["prompt_n"]

    def test_its_config_and_conversation_open_whole(self):
        model, old = self.model("d.gguf"), self.entries()
        cold = self.answer(model, "--cache-dir", self.folder / "empty")
        self.assertEqual(cold[1:], (0, 52))
        self.assertEqual(self.answer(model), (cold[0], 46, 6))
        self.assertFalse(old & self.entries())
        os.utime(model)  # from now on the bytes count
        self.assertEqual(self.answer(model), (cold[0], 46, 6))

    def test_a_model_that_it_took_for_the_same_does_not_get_the_conversation(self):
        edit = with_rows_moved("blk.0.ssm_out.weight", 0, 1)
        out, err = self.expect(0, "run", self.model("other.gguf", edit), "-p", "abcabcabc")
        self.assertIn("taking over saved conversations", err)  # so its old identity is the same
        self.assertEqual(json.loads(out)["timings"]["cache_n"], 0)
        self.assertNotIn("taking over", self.expect(0, "run", self.folder / "other.gguf", "-p", "abcabcabc")[1])
        self.assertEqual(self.answer(self.model("d.gguf"))[1], 46)

    def test_what_it_computed_with_the_wrong_attention_is_not_even_tried(self):
        variant, path = random_model.VARIANTS["b"], self.folder / "b.gguf"
        zeros = {"qwen4exp.attention.compress_ratios": ("i32[]", [0] * variant.layers)}
        random_model.write_file(path, random_model.model_keys(variant) | zeros, random_model.Builder(variant).model())
        os.utime(path, (1, 1))
        shutil.copytree(SAVED / "dense-entries", self.disk_cache / "entries", dirs_exist_ok=True)
        err = self.expect(0, "run", path, "-p", "abcabcabc")[1]
        self.assertIn("compress_ratios gives no ratio", err)
        self.assertNotIn("taking over", err)

    def test_its_profile_and_draft_statistics_are_carried_on(self):
        def evidence(home):
            self.environment["MORAINE_HOME"] = str(home)
            gpu = ("--devices", 0, "--expert-cache", 8, "--max-context", 256, "--prefill", 16, "--threads", 1)
            _, err = self.expect(0, "run", "--config", "off", *gpu, *GREEDY, "--max-new", 2, "-p", "Hi")
            self.assertNotRegex(err, "starting without|not saved")
            for folder in ["profiles", "drafts"]:
                self.assertEqual(os.listdir(home / folder), os.listdir(SAVED / folder))
            (profile,) = (home / "profiles").iterdir()
            return struct.unpack_from("<f", profile.read_bytes(), 24)[0]

        self.program = str(Path(self.program).parent / "tests" / "picture" / "moraine_simulated")
        self.assertGreater(evidence(self.home), evidence(self.folder / "fresh"))


class Rounding(WithCache):
    """Conversations of a model with hyper-connections, on back ends that no longer round as 0.1.0 did."""

    VARIANT = replace(
        random_model.VARIANTS["a"], layers=4, attention_interval=2, width=64, hc_rank=32, heads=(2, 2),
        delta_heads=(1, 1), experts=(8, 2), expert_widths=(64, 64), ngram=(1, 2, 32),
    )  # fmt: skip
    GPU = ("--devices", 0, "--expert-cache", 32, "--prefill", 32)
    BACK_ENDS = {"cpu": CPU, "cpu-int8": (*CPU, "--kv", "int8"), "gpu": GPU, "gpu-int8": (*GPU, "--kv", "int8")}
    SAVED_TOKENS = 26

    def setUp(self):
        super().setUp()
        self.environment["MORAINE_NO_AVX512"] = "1"  # the instruction set is part of the saved format
        self.program = str(Path(self.program).parent / "tests" / "picture" / "moraine_simulated")

    def line(self, back_end, edit):
        model = write_model(self.folder / "model.gguf", self.VARIANT, edit)
        options = ("--max-context", 256, "--threads", 1, "--think", "off", "--max-new", 1, "--json")
        cache = ("--cache-dir", self.cache / back_end)
        return ("run", model, *self.BACK_ENDS[back_end], *options, *cache, "-p", "abcabcab")

    def taken_over(self, back_end, edit=lambda tensor: tensor):
        shutil.rmtree(self.cache, ignore_errors=True)
        unpack("rounding.tar.xz", self.cache)
        out, err = self.expect(0, *self.line(back_end, edit))
        self.assertIn("taking over saved conversations", err)  # so its old identity is the same
        return json.loads(out)["timings"]["cache_n"]

    def test_the_same_weights_get_them(self):
        for back_end in self.BACK_ENDS:
            with self.subTest(back_end):
                self.assertEqual(self.taken_over(back_end), self.SAVED_TOKENS)

    def test_other_keys_or_values_in_the_last_head_do_not(self):
        for back_end in self.BACK_ENDS:
            for matrix in ["blk.3.attn_k.weight", "blk.3.attn_v.weight"]:
                with self.subTest(back_end, matrix=matrix):
                    self.assertEqual(self.taken_over(back_end, with_rows_moved(matrix, 503, 8)), 0)

    def test_on_the_cpu_one_row_of_an_earlier_layer_counts(self):
        self.assertEqual(self.taken_over("cpu", with_rows_moved("blk.0.ssm_out.weight", 0, 1)), 0)


if __name__ == "__main__":
    unittest.main(verbosity=2)
