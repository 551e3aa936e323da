"""An MTP layer or an encoder that was only found is used if it is shown to belong, and is named either way."""

import dataclasses
import re
import struct
import sys
import tempfile
import unittest
from pathlib import Path

sys.path.extend(str(Path(__file__).resolve().parents[1] / folder) for folder in ("cli", "tools"))
from gguf_writer import text, typed
from harness import CPU, GREEDY, SHARDS, ProgramTest
from random_model import VARIANTS, Builder, model_keys, mtp_keys, write_file

ENCODER = SHARDS[0].with_name("mmproj-pico-BF16.gguf")
DRAFT = SHARDS[0].with_name("mtp-pico-shared-Q4_K_M.gguf")
BASE, TUNE, OTHER = "Qwen3.8-Flash-Next", "Swift-Qwen3.8-Flash-Next", "SomeOtherModel"
HASH = "de4b8e4d43b917e7706784d8bb445c9af86a3540"
ISTA = (f"IQ3_S/{BASE}-GSQ-RCO-IQ3_S", f"{BASE} GSQ-RCO")
UNSLOTH = (f"UD-Q4_K_XL/{BASE}-UD-Q4_K_XL", "Qwen3.8 Flash Next")
SWIFT = (f"{TUNE}-GSQ-RCO-Q2_0", TUNE)
PICO = ("IQ3_S/pico-IQ3_S", "pico")


def named(path, name):
    """The file with another general.name. Spaces keep its tensors aligned."""
    key = text("general.name")
    return path.read_bytes().replace(key + typed("str", "pico"), key + typed("str", name.ljust(68)), 1)


class Nearby(ProgramTest):
    def lay_out(self, model, files):
        """`model` is a path without its ending, and a general.name. `files` maps paths to general.names."""
        self.root = Path(tempfile.mkdtemp(dir=self.folder))
        stem, name = model
        contents = {f"{stem}-0000{n + 1}-of-00002.gguf": named(shard, name) for n, shard in enumerate(SHARDS)}
        for path, name in files.items():
            contents[path] = named(ENCODER if "mmproj" in path else DRAFT, name) if name is not None else b""
        for path, data in contents.items():
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            (self.root / path).write_bytes(data)
        return self.root / next(iter(contents))

    def assert_uses(self, model, *expected, options=(), **run):
        plan = ("plan", model, *CPU, *options)
        err = self.expect(0, *plan, **run)[1]
        report = self.expect(0, *plan, "--json", **run)[0].decode()
        used = re.findall(r'"(?:draft|vision)_path": ?"[^"]*/([^"/]+)"', report)
        self.assertEqual(sorted(used), sorted(Path(path).name for path in expected), err)
        for name in [] if options else used:
            self.assertRegex(err, f"using the (MTP layer|vision encoder) .*{re.escape(name)}")
        return err

    def test_published_layouts(self):
        layouts = [
            (ISTA, {f"mmproj-{BASE}-BF16.gguf": BASE}),
            (ISTA, {f"mmproj-{BASE}-BF16.gguf": "Work Dir", f"mtp-{BASE}-Q4_0.gguf": HASH}),
            (UNSLOTH, {"mmproj-F16.gguf": BASE, f"MTP/mtp-{BASE}-shared-Q4_K_M.gguf": "Ckpt_Q38"}),
            (UNSLOTH, {"mmproj-F16.gguf": "Ckpt_Q38"}),
            (SWIFT, {f"mmproj-{TUNE}-BF16.gguf": TUNE, f"mtp-{BASE}-shared-Q4_K_M.gguf": "Ckpt_Q38"}),
            (("Qwen3.6-35B-A3B-Q8_0", "Qwen3.6-35B-A3B"), {"mmproj-F16.gguf": HASH}),
            (("Tune.i1-Q4_K_M", "Tune"), {"Tune.mmproj-f16.gguf": "Tune", f"mtp-{BASE}-Q8_0.gguf": "Ckpt_Q38"}),
        ]
        for model, files in layouts:
            with self.subTest(model=model, files=files):
                self.assertNotIn("passed over", self.assert_uses(self.lay_out(model, files), *files))

    def test_other_files_of_the_same_model_leave_its_folder_its_own(self):
        files = {"mmproj-F16.gguf": HASH, "pico-Q8_0.gguf": None, "pico.imatrix.gguf": None}
        self.assert_uses(self.lay_out(("pico-IQ3_S", "pico"), files), "mmproj-F16.gguf")

    def test_files_are_told_apart_by_their_headers(self):
        model = self.lay_out(PICO, {"IQ3_S/pico-MTP-Q4_K_M.gguf": "pico", "IQ3_S/mmproj.gguf": "pico"})
        (model.parent / "mmproj.gguf").rename(model.parent / "pico-vision-BF16.gguf")
        write_file(model.parent / "calibration.gguf", {"general.type": ("str", "imatrix")}, [])
        write_file(model.parent / "calm.gguf", {"general.architecture": ("str", "controlvector")}, [])
        for given in (model, model.parent):
            self.assert_uses(given, "pico-MTP-Q4_K_M.gguf", "pico-vision-BF16.gguf")
        for name in ("imatrix-pico", "mtp-pico", "pico-without-mmproj"):
            with self.subTest(name):
                self.assert_uses(self.lay_out((name, "pico"), {}).parent)

    def test_a_pruned_model_drafts_with_the_whole_mtp_layer(self):
        pruned, whole = (dataclasses.replace(VARIANTS["g"], experts=(count, 2)) for count in (9, 16))
        model = self.folder / "Q8_0" / "random-Q8_0.gguf"
        model.parent.mkdir()
        write_file(model, model_keys(pruned), Builder(pruned).model())
        write_file(self.folder / "mtp-random.gguf", mtp_keys(whole), Builder(whole).mtp_layer())
        self.assert_uses(model, "mtp-random.gguf")
        ask = ("run", model, *CPU, *GREEDY, "--max-new", "8", "-p", "Hello")
        self.assertGreater(self.report(*ask, "--spec", "3")["timings"]["draft_n"], 0)

    def test_a_model_in_the_current_folder(self):
        model = self.lay_out(UNSLOTH, {"mmproj-F16.gguf": HASH})
        self.assert_uses(model.name, "mmproj-F16.gguf", cwd=model.parent)

    def test_files_that_are_not_shown_to_belong(self):
        flat, neighbour = ("pico-IQ3_S", "pico"), {f"{OTHER}-Q4_0.gguf": None}
        layouts = [
            (PICO, f"mmproj-{OTHER}-F16.gguf", OTHER, {}),
            (PICO, f"mmproj-{OTHER}-F16.gguf", "pico", {}),
            (PICO, f"IQ3_S/mmproj-{OTHER}-F16.gguf", OTHER, {}),
            (PICO, "mmproj-F16.gguf", OTHER, {}),
            (PICO, "IQ3_S/mmproj-F16.gguf", OTHER, {}),
            (PICO, "mmproj-pico-tuned-F16.gguf", "pico tuned", {}),
            (PICO, "mmproj-pi-F16.gguf", "", {}),
            (PICO, "mmproj-F16.gguf", HASH, neighbour),
            (("pico/pico-IQ3_S", "pico"), "mmproj-F16.gguf", HASH, {}),
            (flat, "mmproj-F16.gguf", HASH, neighbour),
            (flat, f"mmproj-{OTHER}-F16.gguf", "pico", neighbour),
            (ISTA, f"mmproj-{TUNE}-BF16.gguf", TUNE, {}),
            (SWIFT, f"mmproj-{BASE}-BF16.gguf", BASE, {f"{BASE}-Q2_0.gguf": None}),
            (PICO, f"MTP/mtp-{OTHER}-Q4_0.gguf", OTHER, {}),
            (flat, f"mtp-{OTHER}-Q4_0.gguf", OTHER, {}),
            (flat, "mtp-Q4_0.gguf", HASH, neighbour),
        ]
        for model, path, name, others in layouts:
            with self.subTest(model=model, path=path, name=name):
                first, option = self.lay_out(model, {path: name} | others), "--mmproj" if "mmproj" in path else "--mtp"
                self.assertRegex(self.assert_uses(first), f"passed over .*{re.escape(path)}: .*{option}")
                self.assert_uses(first, path, options=(option, self.root / path))

    def test_each_model_of_a_shared_folder_takes_its_own(self):
        encoders = {f"mmproj-{BASE}-BF16.gguf": BASE, f"mmproj-{TUNE}-BF16.gguf": TUNE}
        draft = f"mtp-{BASE}-Q4_0.gguf"
        for model, own in zip([(f"{BASE}-Q2_0", BASE), SWIFT], encoders, strict=True):
            files = encoders | {draft: BASE, f"{OTHER}-Q4_0.gguf": None}
            self.assert_uses(self.lay_out(model, files), own, draft)

    def test_what_was_pulled_together_belongs_together(self):
        files = {f"mmproj-{OTHER}-F16.gguf": OTHER, f"mtp-{OTHER}-Q4_0.gguf": OTHER}
        model = self.lay_out(("my-tune", "My Tune"), files)
        sums = "".join(f"{'0' * 64}  {name}\n" for name in [model.name, *files])
        (self.root / "SHA256SUMS").write_text(sums)
        self.assert_uses(model)
        (self.root / "SHA256SUMS").write_text("# moraine-release 1\n" + sums)
        self.assert_uses(model, *files)

    def test_a_file_of_other_sizes_is_named_unless_its_name_says_so(self):
        model = self.lay_out(PICO, {})
        width = b"projection_dim" + struct.pack("<II", 4, 256)
        for name in ("mmproj-F16.gguf", f"mmproj-{OTHER}-F16.gguf"):
            (self.root / name).write_bytes(ENCODER.read_bytes().replace(width, width[:-4] + struct.pack("<I", 512)))
        err = self.assert_uses(model)
        self.assertRegex(err, "passed over: .*mmproj-F16.gguf .*projection_dim is 512")
        self.assertNotIn(OTHER, err)


if __name__ == "__main__":
    unittest.main(verbosity=2)
