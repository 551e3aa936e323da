"""Which compiler and targets a build picks for a machine's AMD GPUs, and that tools/check_kernels.py finds faults."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tools"))
from check_kernels import Kernel, find_faults  # noqa: E402

RELEASE_19, RELEASE_22 = "Debian clang version 19.1.7 (3~deb12u1)", "Debian clang version 22.1.8 (1~deb12u1)"
WAITS = "s_wait_alu depctr_sa_sdst(0)\ns_wait_alu depctr_va_vcc(0)"


class Machine:
    """A project of gpu_targets.cmake alone, without NVIDIA's tools, whose kernel lists GPUs of these versions."""

    def __init__(self, case, versions=()):
        self.root = Path(tempfile.mkdtemp())
        case.addCleanup(shutil.rmtree, self.root)
        for node, version in enumerate([0, *versions]):
            self.write(f"nodes/{node}/properties", f"simd_count 4\ngfx_target_version {version}\ndomain 0\n")
        project = f'project(p NONE)\ninclude("{ROOT}/cmake/gpu_targets.cmake")\n'
        self.write("CMakeLists.txt", "cmake_minimum_required(VERSION 3.21)\n" + project)
        (self.root / "bin").mkdir()
        (self.root / "bin/cat").symlink_to(shutil.which("cat"))
        self.environment = {"PATH": str(self.root / "bin")}

    def write(self, name, text):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def clang(self, name, release, assembly=WAITS, links=True):
        cases = f'--version) echo "{release}";; *" -S "*) echo "{assembly}";; *) exit {int(not links)};;'
        (path := self.write(name, f'#!/bin/sh\ncase "$*" in {cases} esac\n')).chmod(0o755)
        return path

    def cmake(self, *arguments):
        command = [shutil.which("cmake"), *arguments]
        done = subprocess.run(command, env=self.environment, cwd=self.root, capture_output=True, text=True)
        self.failed = done.returncode != 0
        return " ".join((done.stdout + done.stderr).split())

    def configure(self, wanted="auto", *options):
        folders = [f"-DMR_AMD_NODES={self.root}/nodes", f"-DMR_ROCM_FOLDER={self.root}/rocm"]
        tools = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}", "-DMR_NVCC="]
        return self.cmake("-S.", "-Bbuild", f"-DMORAINE_GPU_TARGETS={wanted}", *folders, *tools, *options)

    def chosen(self, said):
        return os.path.relpath(re.search(r"compiled by (\S+):", said)[1], self.root)


class Compilers(unittest.TestCase):
    def test_takes_the_newest_that_works(self):
        machine = Machine(self)
        machine.clang("bin/clang++", "Debian clang version 14.0.6")
        self.assertIn("needs clang and lld, 19 or later", machine.configure("gfx1100"))
        machine.clang("bin/clang++-19", RELEASE_19, "")
        machine.clang("bin/clang++-22", RELEASE_22)
        machine.clang("bin/clang++-23", "clang version 23.1.0", links=False)
        machine.clang("bin/clang++-24", "clang version 24.1.0", "")
        machine.clang("rocm/llvm/bin/clang++", "AMD clang version 22.0.0git")
        self.assertEqual(machine.chosen(machine.configure("gfx1100")), "bin/clang++-22")
        machine.clang("rocm/core-10.0/lib/llvm/bin/clang++", "AMD clang version 23.0.0git")
        self.assertEqual(machine.chosen(machine.configure("gfx1100")), "rocm/core-10.0/lib/llvm/bin/clang++")

    def test_the_next_build_takes_a_better_one_unless_one_was_named(self):
        machine = Machine(self)
        old = machine.clang("bin/clang++-19", RELEASE_19, "")
        self.assertEqual(machine.chosen(machine.configure("gfx1100")), "bin/clang++-19")
        machine.clang("bin/clang++-22", RELEASE_22)
        self.assertEqual(machine.chosen(machine.cmake("--build", "build")), "bin/clang++-22")
        self.assertEqual(machine.chosen(machine.configure("gfx1100", f"-DMR_HIP_CLANG={old}")), "bin/clang++-19")
        self.assertEqual(machine.chosen(machine.configure("gfx1100")), "bin/clang++-19")
        self.assertIn("cannot build AMD's kernels", machine.configure("gfx1100", "-DMR_HIP_CLANG=/absent"))
        self.assertEqual(machine.chosen(machine.configure("gfx1100", "-DMR_HIP_CLANG=")), "bin/clang++-22")

    def test_gfx12_needs_both_kinds_of_wait_whatever_the_version(self):
        machine = Machine(self, [120001, 110000])
        both = [WAITS, "s_wait_alu 0xfffe\ns_wait_alu 0xfffd", "s_wait_alu 0xfffc"]
        for assembly in ["", "s_wait_alu 0xfffe", "s_wait_alu depctr_va_vcc(0)", *both]:
            with self.subTest(assembly):
                machine.clang("bin/clang++", RELEASE_19 if assembly in both else RELEASE_22, assembly)
                said = machine.configure("gfx1201")
                self.assertEqual((machine.failed, "install clang-22" in said), (assembly not in both,) * 2)
                said = machine.configure("auto")
                self.assertEqual((machine.failed, "cannot be used" in said), (False, assembly not in both))
                self.assertIn("targets: gfx1201 gfx1100" if assembly in both else "targets: gfx1100", said)

    def test_debians_own_compilers(self):
        for version, refused in [(19, True), (22, False)]:
            with self.subTest(version):
                if not (clang := shutil.which(f"clang++-{version}")) or not shutil.which(f"ld.lld-{version}"):
                    self.skipTest(f"needs clang-{version} and lld-{version}")
                machine = Machine(self)
                said = machine.configure("gfx1201", f"-DMR_HIP_CLANG={clang}")
                self.assertEqual((machine.failed, "hazard waits" in said), (refused, refused))
                self.assertNotIn("Warning", machine.configure("gfx1100"))
                self.assertFalse(machine.failed)

    def test_says_when_ci_has_not_run_the_compiler(self):
        machine = Machine(self)
        tested = [RELEASE_19, RELEASE_22, "clang version 22.1.0 (Fedora 22.1.0-1.fc44)", "clang version 19.1.7"]
        others = ["Ubuntu clang version 20.1.2", "clang version 23.1.0", "AMD clang version 22.1.0"]
        for release in [*tested, *others, "clang version 19.0.0git"]:
            machine.clang("bin/clang++", release)
            self.assertEqual("CI has not run" in machine.configure("gfx1100"), release not in tested, release)
        self.assertNotIn("CI has not run", machine.configure("none"))


@unittest.skipUnless(shutil.which("nvcc"), "needs nvcc")
class NewerGlibc(unittest.TestCase):
    def test_nvcc_reads_a_math_h_with_the_functions_of_c23(self):
        """The header declares them as glibc 2.42 does, only with _GNU_SOURCE."""
        machine = Machine(self)
        added = "".join(f'extern "C" double {name}(double) noexcept(true);\n' for name in ["cospi", "rsqrt"])
        machine.write("glibc/bits/mathcalls.h", f"#include_next <bits/mathcalls.h>\n#ifdef __USE_GNU\n{added}#endif\n")
        flags = re.search(r"set\(MR_NVCC_HOST_FLAGS (.*)\)", (ROOT / "cmake/gpu_targets.cmake").read_text())[1].split()
        source = ROOT / "src/backend/gpu/kernels/rowwise.cu"
        command = ["nvcc", "-allow-unsupported-compiler", "-std=c++17", f"-I{ROOT}/src", "-ptx", "-arch=compute_80"]
        subprocess.run([*command, *flags, f"-I{machine.root}/glibc", source], cwd=machine.root, check=True)
        self.assertIn(".entry", (machine.root / "rowwise.ptx").read_text())
        self.assertIn("${MR_NVCC_HOST_FLAGS}", (ROOT / "cmake/kernels.cmake").read_text())


class Targets(unittest.TestCase):
    def resolve(self, versions, wanted="auto", override=""):
        machine = Machine(self, versions)
        machine.clang("bin/clang++", RELEASE_22)
        machine.environment["HSA_OVERRIDE_GFX_VERSION"] = override
        said = machine.configure(wanted)
        return said if machine.failed else re.search("GPU targets: (.*?) --", said)[1]

    def test_auto_builds_for_the_gpus_present(self):
        self.assertEqual(self.resolve([120001, 100300, 120001]), "gfx1201 gfx1030")

    def test_an_integrated_gpu_counts_only_alone(self):
        self.assertEqual(self.resolve([100306, 100102]), "gfx1012")
        self.assertEqual(self.resolve([90006, 110501]), "gfx1151")

    def test_follows_the_runtimes_override(self):
        self.assertEqual(self.resolve([100302], override="10.3.0"), "gfx1030")

    def test_refuses_a_chip_without_kernels(self):
        self.assertIn("Unknown GPU target 'gfx1010'", self.resolve([], "gfx1010"))

    def test_the_build_the_driver_and_the_manual_agree(self):
        files = ["cmake/gpu_targets.cmake", "src/device/driver_hip.c", "docs/hardware.md"]
        build, driver, manual = [(ROOT / name).read_text() for name in files]
        for kind in "DISCRETE", "INTEGRATED":
            chips = re.search(rf"set\(MR_AMD_{kind} (.*?)\)", build, re.DOTALL)[1].split()
            self.assertEqual(chips, re.findall(r"gfx\d+", re.search(rf"{kind}\[\] = {{(.*?)}}", driver, re.DOTALL)[1]))
            for chip in chips:
                self.assertIn(chip, manual)


class Faults(unittest.TestCase):
    def test_names_each_kind(self):
        kernels = [Kernel("gemm_wide", "v_wmma_f32_16x16x16_f16", 4), Kernel("matvec_one", "v_mul_lo_u32", 0)]
        faults = find_faults("gfx1100", kernels)
        self.assertIn("gemm_wide uses 4 bytes of scratch", faults)
        self.assertIn("matvec_one lacks dot (v_dot4_i32_iu8)", faults)
        self.assertIn("no kernel is named moe_combine", faults)
        self.assertEqual([fault for fault in faults if fault.startswith("gemm_wide lacks")], [])


if __name__ == "__main__":
    unittest.main()
