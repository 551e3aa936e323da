"""The interpreter itself: its arithmetic against the host's, and each mistake that it must find."""

import ctypes
import itertools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import unittest
from array import array
from pathlib import Path

from radeons import COMPILE, RUN, for_each_target, read_counts

HERE = Path(__file__).parent
RESULTS = 96  # of expressions.hip, for each row
POISON = 0xFFA5FFA5
EDGES = [
    0,
    1,
    31,
    0x8000,
    0x7C00FC00,
    0x3F800000,
    0x40200000,
    0x7F800000,
    0x7FFFFFFF,
    0x80000000,
    0xCF000000,
    2**32 - 1,
]

KERNEL = """
#include "backend/gpu/kernels/common.h"
struct Arguments {{ const uint32_t *in; uint32_t *out; }};
MR_KERNEL(probe, 64, 1, Arguments) {{
    const auto *in = (const __attribute__((address_space(1))) uint32_t *)a.in;
    auto *lds = reinterpret_cast<uint32_t *>(shared_memory());
    const int i = thread_id();
    uint32_t x = in[i];
    {body}
    a.out[i] = x;
}}
"""


class Kernels(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def compile(self, source, command=COMPILE):
        image = self.folder / "image"
        subprocess.run([*command, "-w", f"--offload-arch={self.target}", "-o", image, source], check=True)
        return image

    def launch(self, image, kernel, words, workgroups, threads, output_words):
        command = [
            RUN,
            self.target,
            sys.executable,
            HERE / "launch.py",
            image,
            kernel,
            workgroups,
            threads,
            output_words,
        ]
        environment = os.environ | {"MORAINE_RDNA_COUNTS": str(self.folder / "counts.csv")}
        feed = array("I", words).tobytes()
        return subprocess.run(list(map(str, command)), input=feed, capture_output=True, env=environment)

    def probe(self, body, workgroups=1, command=COMPILE):
        """Runs `body` on the words 0 to 63."""
        source = self.folder / "probe.cu"
        source.write_text(KERNEL.format(body=body))
        return self.launch(self.compile(source, command), "probe", range(64), workgroups, 64, 256)

    def output(self, done):
        self.assertEqual(done.returncode, 0, done.stderr)
        return list(array("I", done.stdout))

    def assert_stops(self, done, complaint):
        self.assertEqual(done.returncode, 70, done.stderr)
        self.assertRegex(done.stderr.decode(), f"kernel probe.*{complaint}")


@for_each_target
class Interpreter(Kernels):
    def test_arithmetic_matches_the_host(self):
        dice = random.Random(1)
        rows = list(itertools.product(EDGES, repeat=3))
        rows += [[dice.getrandbits(dice.choice([6, 16, 32, 32])) for _ in range(3)] for _ in range(1024)]
        rows += [array("I", array("f", [dice.uniform(-99, 99) for _ in range(3)]).tobytes()) for _ in range(1024)]
        words = array("I", itertools.chain(*rows))
        source, library = HERE / "expressions.hip", self.folder / "host.so"
        subprocess.run(["c++", "-x", "c++", "-ffp-contract=off", "-shared", "-fPIC", "-o", library, source], check=True)
        expected = (ctypes.c_uint32 * (RESULTS * len(rows)))()
        ctypes.CDLL(library).on_host(words.tobytes(), expected, len(rows))

        image = self.compile(source)
        for kernel, workgroups, threads in ("per_lane", len(rows) // 32, 32), ("per_wave", len(rows), 1):
            got = self.output(self.launch(image, kernel, words, workgroups, threads, len(expected)))
            wrong = {
                at % RESULTS: f"{list(map(hex, rows[at // RESULTS]))} gives {ours:#x}, not {theirs:#x}"
                for at, (ours, theirs) in enumerate(zip(got, expected, strict=True))
                if ours != theirs
            }
            self.assertEqual(wrong, {}, kernel)
        counts = read_counts(self.folder / "counts.csv")
        self.assertGreater(counts["per_lane"]["valu"], 2 * counts["per_lane"]["salu"])
        self.assertGreater(counts["per_wave"]["salu"], 100 * len(rows))

    def test_reading_an_inactive_lane(self):
        for exchange in "shuffle_xor(x, 16)", "shuffle_xor(x, 8)", "shuffle(x, i + 20)":
            with self.subTest(exchange):
                self.assert_stops(self.probe(f"if (i < 8) x = {exchange};"), "reads an inactive lane")
        multiply = "Tile t = {}; mma_f16(t, load_a((uint16_t *)lds, 0), load_b((uint16_t *)lds, 0));"
        self.assert_stops(self.probe(f"if (i < 8) {{ {multiply} x = t.v[0]; }}"), "reads an inactive lane")

    def test_addresses_out_of_bounds(self):
        self.assertEqual(self.output(self.probe("lds[i] = x; sync_threads(); x = lds[63 - i];"))[:2], [63, 62])
        self.assert_stops(self.probe("lds[i + 1] = x;"), "reaches byte 260 of an LDS of 256")
        self.assert_stops(self.probe("x = in[i + 1];"), "outside every allocation that it may read")
        self.assert_stops(self.probe("x = in[64];"), "s_load.*outside every allocation that it may read")
        self.assert_stops(self.probe("a.out[i + 193] = x;"), "outside every allocation that it may write")

    def test_a_register_is_used_before_its_wait(self):
        gfx10, gfx12 = self.target.startswith("gfx10"), self.target.startswith("gfx12")
        load = f"global_load_{'dword' if gfx10 else 'b32'}"
        for left, register in itertools.product([0, 1, 2], [0, 1]):
            wait = f"s_wait_loadcnt {left}" if gfx12 else f"s_waitcnt vmcnt({left})"
            code = rf"{load} v2{0}, %1, off\n{load} v2{1}, %1, off\n{wait}\nv_mov_b32 %0, v2{register}"
            done = self.probe(f'asm volatile("{code}" : "=v"(x) : "v"(in + i) : "v20", "v21");')
            if left + register < 2:
                self.assertEqual(self.output(done)[:64], list(range(64)))
            else:
                self.assert_stops(done, f"uses a register before the wait for `{load} v2{register}")
        read = f"ds_{'read' if gfx10 else 'load'}_b32"
        self.assert_stops(
            self.probe(f'asm volatile("{read} %0, %1\\nv_not_b32 %0, %0" : "=v"(x) : "v"(0));'), "before the wait"
        )

    def test_loads_in_flight_together_count_as_one_batch(self):
        load = f"global_load_{'dword' if self.target.startswith('gfx10') else 'b32'}"
        wait = (
            r"s_wait_loadcnt 0\nglobal_inv scope:SCOPE_SE" if self.target.startswith("gfx12") else "s_waitcnt vmcnt(0)"
        )
        for batches in [3], [2, 1], [1, 1, 1]:
            code = "".join("".join(rf"{load} v2{i}, %1, off\n" for i in range(n)) + rf"{wait}\n" for n in batches)
            (self.folder / "counts.csv").unlink(missing_ok=True)
            self.output(self.probe(f'asm volatile("{code}" : "=v"(x) : "v"(in + i) : "v20", "v21", "v22");'))
            counts = read_counts(self.folder / "counts.csv")["probe"]
            self.assertEqual((counts["loads"], counts["load_batches"]), (2 * 3, 2 * len(batches)))  # of two waves

    def test_registers_and_lds_start_poisoned(self):
        self.assertEqual(self.output(self.probe("x = lds[i];"))[:64], [POISON] * 64)
        done = self.probe('asm volatile("v_mov_b32 %0, v30" : "=v"(x) : : "v30");')
        self.assertEqual(self.output(done)[:64], [POISON] * 64)

    def test_a_missing_barrier_shows_in_some_workgroup(self):
        body = "lds[i] = x; sync_warp(); a.out[64 + 64 * block_x() + i] = lds[i ^ 32];"
        words = self.output(self.probe(body, workgroups=2))
        self.assertEqual({(words[at], words[at + 32]) for at in (64, 128)}, {(POISON, 0), (32, POISON)})

    def test_what_is_not_known_is_named(self):
        self.assert_stops(self.probe('asm volatile("v_sin_f32 %0, %0" : "+v"(x));'), "the opcode v_sin_f32")
        self.assert_stops(self.probe('asm volatile("v_add_f32 %0, %0, %0 mul:2" : "+v"(x));'), "the modifier mul")


class Compilers(Kernels):
    """What the build's flags are for."""

    target = "gfx1100"

    @unittest.skipUnless(shutil.which("clang++-19") and shutil.which("ld.lld-19"), "needs clang 19")
    def test_clang_19_sinks_a_permute_unless_it_is_told_not_to(self):
        body = "const float sum = warp_reduce_sum<2, 16>((float)x); if (i >= 8) return; x = sum;"
        command = ["clang++-19", *COMPILE[1:]]
        self.assertEqual(self.output(self.probe(body, command=command))[:8], [16 + 2 * i for i in range(8)])
        command[command.index("-disable-machine-sink")] += "=false"
        self.assert_stops(self.probe(body, command=command), "v_permlanex16.*reads an inactive lane")


if __name__ == "__main__":
    unittest.main(verbosity=2)
