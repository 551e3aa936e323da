"""The self-test and the kernels' primitives, as the machine code of each AMD target in the build."""

import os
import tempfile
import unittest
from pathlib import Path

from radeons import BUILD, for_each_target, read_counts, succeed

# Their tiles need more than the 64 KiB of LDS that a workgroup can have.
NEVER_LAUNCHED = {"gemm_wide", "portable_gemm_wide"}
PREFILL_GEMMS = ["hc_gemm_down", "hc_gemm_up"] + [
    name + width for name in ("mmq", "expert_gemm", "q2_0_expert_gemm") for width in ("", "_thin")
]


@for_each_target
class SelfTest(unittest.TestCase):
    def kernels_of(self, *options):
        """Runs the self-test, which must pass with a margin and no further fallback."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "counts.csv")
            program = BUILD / "tests" / "selftest" / "test_card"
            done = succeed(self.target, program, *options, env=os.environ | {"MORAINE_RDNA_COUNTS": str(path)})
            self.assertIn("PASSED  ] 1 test", done.stderr)
            return read_counts(path)

    def test_every_fast_kernel_passes(self):
        kernels = self.kernels_of("--fast")
        idle = {name for name, counts in kernels.items() if not counts["launches"]}
        self.assertEqual(idle, {name for name in kernels if name.startswith("portable_")} | NEVER_LAUNCHED)
        self.assertGreater(kernels["moe_route"]["cross_lane"], 0)
        for name in "hc_gemm_down", "hc_gemm_up", "q2_0_expert_gemm", "q2_0_expert_gemm_thin":
            self.assertEqual(kernels[name]["under_four_waves"], 0, name)
        for name in PREFILL_GEMMS:  # a loop that waits for each load has about one a batch
            self.assertGreater(kernels[name]["loads"], 2 * kernels[name]["load_batches"], name)

    def test_the_portable_kernels_pass_alone(self):
        kernels = self.kernels_of("--portable")
        idle = {name for name, counts in kernels.items() if not counts["launches"]}
        self.assertEqual({name for name in idle if name.startswith("portable_")} - NEVER_LAUNCHED, set())
        self.assertEqual([name for name, counts in kernels.items() if counts["cross_lane"] + counts["wmma"]], [])

    def test_the_primitives_match_c(self):
        done = succeed(self.target, BUILD / "tests" / "gpu" / "test_port")
        self.assertNotIn("SKIPPED", done.stdout + done.stderr)


if __name__ == "__main__":
    unittest.main(verbosity=2)
