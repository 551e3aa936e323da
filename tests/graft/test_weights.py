"""The CPU's paths on real trained weights, whose activations have outliers that random models lack."""

import functools
import json
import unittest

import graft_files as files
from graft_files import np

AVX2 = {"MORAINE_NO_AVX512": "1"}


@functools.cache
def quantized_reference():
    return files.logits(files.model("Q4_0"), files.token_ids(), "reference")


def cpu_kernels(environment):
    plan = files.moraine("plan", files.model("Q4_0"), "--devices", "cpu", "--json", environment=environment)
    return json.loads(plan)["cpu_kernels"]


class Weights(unittest.TestCase):
    def test_the_reference_path_meets_transformers(self):
        golden = np.load(files.GOLDEN)
        got = files.pooled(files.logits(files.model("BF16"), files.token_ids(), "reference"), golden["top"])
        self.assertEqual(len(got), 384)
        self.check(golden["log_probabilities"], got, 1e-5)

    def check(self, expected, got, limit):
        print(files.summary(expected, got), end=" ", flush=True)
        self.assertLess(files.median_kl(expected, got), limit)

    def check_kernels(self, name, environment):
        if cpu_kernels(environment) != name:
            self.skipTest(f"this processor lacks {name}")
        path, ids = files.model("Q4_0"), files.token_ids()
        self.check(quantized_reference(), files.logits(path, ids, "cpu", environment=environment), 2e-3)
        decoded = files.logits(path, ids[:96], "cpu", rows=1, environment=environment)
        self.check(quantized_reference()[:96], decoded, 2e-3)

    def test_avx2_meets_the_reference(self):
        self.check_kernels("AVX2", AVX2)

    def test_avx512_meets_the_reference(self):
        self.check_kernels("AVX-512 VNNI", {})

    def test_writes_a_function_that_works(self):
        answer = files.answer(files.model("Q4_0"), "cpu")
        primes = [n for n in range(2, 1000) if all(n % d for d in range(2, n))]
        self.assertEqual(files.primes_below(1000, answer), primes, answer)


if __name__ == "__main__":
    for experts in "BF16", "Q4_0":
        files.model(experts)
    unittest.main(verbosity=2)
