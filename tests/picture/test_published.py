"""Encoders with the shapes and types of the published files, whose weights are zeros that take no room."""

import math
import sys
import unittest
from pathlib import Path

sys.path.extend(str(Path(__file__).resolve().parents[1] / folder) for folder in ("cli", "tools"))
from gguf_writer import Entry, header, padding
from harness import CPU, ProgramTest
from random_model import FORMATS

WIDTH, HIDDEN, LAYERS, PICO_WIDTH = 1152, 4304, 27, 256
PUBLISHED = {("BF16", 2560): 907_543_008, ("F16", 2560): 904_004_000, ("F16", 2048): 899_283_584}


def tensors(kind, out_width):
    matrices = {"mm.0": (4 * WIDTH, 4 * WIDTH), "mm.2": (4 * WIDTH, out_width)}
    norms = ["v.post_ln"]
    for layer in (f"v.blk.{index}" for index in range(LAYERS)):
        norms += [f"{layer}.ln1", f"{layer}.ln2"]
        matrices |= {f"{layer}.attn_qkv": (WIDTH, 3 * WIDTH), f"{layer}.attn_out": (WIDTH, WIDTH)}
        matrices |= {f"{layer}.ffn_up": (WIDTH, HIDDEN), f"{layer}.ffn_down": (HIDDEN, WIDTH)}
    for name, dims in matrices.items():
        yield f"{name}.weight", dims, "F16" if dims[0] % FORMATS[kind].values else kind
        yield f"{name}.bias", dims[1:], "F32"
    yield from ((f"{name}.{part}", [WIDTH], "F32") for name in norms for part in ("weight", "bias"))
    for frame in ("weight", "weight.1"):
        yield f"v.patch_embd.{frame}", [16, 16, 3, WIDTH], "F16" if kind == "F16" else "F32"
    yield "v.patch_embd.bias", [WIDTH], "F32"
    yield "v.position_embd.weight", [WIDTH, 48 * 48], "F32"


class Published(ProgramTest):
    def encoder(self, kind, out_width):
        sizes = {
            "block_count": LAYERS, "embedding_length": WIDTH, "feed_forward_length": HIDDEN, "attention.head_count": 16,
            "projection_dim": out_width, "patch_size": 16, "spatial_merge_size": 2, "image_size": 768,
        }  # fmt: skip
        keys = {f"clip.vision.{name}": ("u32", size) for name, size in sizes.items()} | {
            "general.architecture": ("str", "clip"),
            "clip.projector_type": ("str", "qwen3vl_merger"),
            "clip.vision.image_mean": ("f32[]", [0.5] * 3),
            "clip.vision.image_std": ("f32[]", [0.5] * 3),
            "clip.vision.attention.layer_norm_epsilon": ("f32", 1e-6),
        }
        entries, end = [], 0
        for name, dims, own in tensors(kind, out_width):
            entries.append(Entry(name, dims, FORMATS[own].id, end))
            end += math.prod(dims) // FORMATS[own].values * FORMATS[own].size
        start, path = header(keys, entries), self.folder / f"mmproj-{kind}-{out_width}.gguf"
        with path.open("wb") as file:
            file.write(start)
            file.truncate(len(start) + len(padding(len(start))) + end)
        return path

    def test_the_shapes_add_up_to_the_published_sizes(self):
        for form, size in PUBLISHED.items():
            self.assertIn(size - self.encoder(*form).stat().st_size, range(2048))  # keys that only describe

    def test_each_type_opens(self):
        for kind in ("BF16", "F16", "Q8_0"):
            path = self.encoder(kind, PICO_WIDTH)
            self.assertEqual(self.report("plan", *CPU, "--mmproj", path)["model"]["vision_path"], str(path))

    def test_pictures_push_no_expert_to_the_disk(self):
        draft = self.sparse_model("unsloth-mtp-shared-q4_k_m")
        for release, vram, ram in [("gsq-rco-coder-iq1_m", "8G", "32G"), ("gsq-rco-q2_0", "12G", "48G")]:
            options = ("--mtp", draft, "--assume-vram", vram, "--assume-ram", ram)
            model = self.sparse_model(release)
            plan = self.report("plan", model, *options, "--mmproj", self.encoder("BF16", 2560))
            self.assertEqual(plan["experts"]["disk"], 0)
            self.assertIn(plan["vision_loan"], range(1, plan["prompt_loan"] + 1))


if __name__ == "__main__":
    unittest.main(verbosity=2)
