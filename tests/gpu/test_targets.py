"""Which targets a build picks for a machine's AMD GPUs, and that tools/check_kernels.py finds faults."""

import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tools"))
from check_kernels import Kernel, find_faults  # noqa: E402


def resolve(versions, wanted="auto", override=""):
    """What CMake says on a machine without NVIDIA's tools, whose kernel lists GPUs of these versions."""
    with tempfile.TemporaryDirectory() as folder:
        for node, version in enumerate([0, *versions]):
            Path(folder, str(node)).mkdir()
            Path(folder, str(node), "properties").write_text(f"simd_count 4\ngfx_target_version {version}\ndomain 0\n")
        script = Path(folder, "script.cmake")
        script.write_text(f'cmake_minimum_required(VERSION 3.21)\ninclude("{ROOT}/cmake/gpu_targets.cmake")\n')
        settings = [f"-DMORAINE_GPU_TARGETS={wanted}", f"-DMR_AMD_NODES={folder}", "-DMR_HIP_CLANG=clang", "-DMR_NVCC="]
        done = subprocess.run(
            ["cmake", *settings, "-P", script],
            env={**os.environ, "HSA_OVERRIDE_GFX_VERSION": override},
            capture_output=True,
            text=True,
        )
        return " ".join((done.stdout + done.stderr).split())


class Targets(unittest.TestCase):
    def test_auto_builds_for_the_cards_present(self):
        self.assertEqual(resolve([120001, 100300, 120001]), "-- GPU targets: gfx1201 gfx1030")

    def test_an_integrated_gpu_counts_only_alone(self):
        self.assertEqual(resolve([100306, 100102]), "-- GPU targets: gfx1012")
        self.assertEqual(resolve([90006, 110501]), "-- GPU targets: gfx1151")

    def test_follows_the_runtimes_override(self):
        self.assertEqual(resolve([100302], override="10.3.0"), "-- GPU targets: gfx1030")

    def test_refuses_a_chip_without_kernels(self):
        self.assertIn("Unknown GPU target 'gfx1010'", resolve([], "gfx1010"))

    def test_the_build_the_driver_and_the_manual_agree(self):
        files = ["cmake/gpu_targets.cmake", "src/backend/gpu/driver_hip.c", "docs/hardware.md"]
        build, driver, manual = [(ROOT / name).read_text() for name in files]
        for kind in "CARDS", "INTEGRATED":
            chips = re.search(rf"set\(MR_AMD_{kind} (.*?)\)", build, re.DOTALL)[1].split()
            self.assertEqual(chips, re.findall(r"gfx\d+", re.search(rf"{kind}\[\] = {{(.*?)}}", driver, re.DOTALL)[1]))
            for chip in chips:
                self.assertIn(chip, manual)


class Faults(unittest.TestCase):
    def test_names_each_kind(self):
        kernels = [Kernel("gemm_wide", "v_wmma_f32_16x16x16_f16", 4), Kernel("project_one", "v_mul_lo_u32", 0)]
        faults = find_faults("gfx1100", kernels)
        self.assertIn("gemm_wide uses 4 bytes of scratch", faults)
        self.assertIn("project_one lacks dot (v_dot4_i32_iu8)", faults)
        self.assertIn("no kernel is named combine", faults)
        self.assertEqual([fault for fault in faults if fault.startswith("gemm_wide lacks")], [])


if __name__ == "__main__":
    unittest.main()
