"""`moraine plan` for several GPUs, on the headers of a real release."""

import unittest

from harness import ProgramTest

RELEASE = "unsloth-ud-q4_k_xl"
PC = ("--assume-vram", "unified,32G", "--assume-ram", "124G")


class UnifiedBesideADiscreteGpu(ProgramTest):
    def test_each_gpu_is_shown_and_their_memory_is_counted_once(self):
        model = self.sparse_model(RELEASE)
        plan = self.report("plan", model, *PC, "--devices", "0,1")
        first, last = plan["cards"]
        self.assertEqual((first["unified"], last["unified"], plan["experts"]["disk"]), (True, False, 0))
        self.assertEqual((last["first_layer"], first["layers"] + last["layers"]), (first["layers"], 48))
        self.assertLessEqual(plan["ram_bytes"] + first["vram_bytes"], (124 - 6) << 30)
        self.assertLessEqual(last["vram_bytes"], 32 << 30)
        self.assertRegex(self.output("plan", model, *PC, "--devices", "0,1"), r"(?s)GPU 0, layers? 0.*GPU 1, layers")

    def test_auto_leaves_out_the_integrated_gpu_and_says_so(self):
        out, err = self.expect(0, "plan", self.sparse_model(RELEASE), *PC)
        self.assertRegex(out.decode(), r"(?m)^GPU +an assumed GPU of 32 GiB$")
        self.assertIn("leaving out GPU 0 (an assumed integrated GPU)", err)


if __name__ == "__main__":
    unittest.main(verbosity=2)
