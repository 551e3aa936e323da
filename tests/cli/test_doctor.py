"""`moraine doctor`: on this machine without its GPUs, and on a simulated GPU with faults."""

import json
import os
import resource
import unittest
from pathlib import Path

from harness import SHARDS, ProgramTest

SIMULATED = Path(os.environ["MORAINE"]).parent / "tests" / "selftest" / "moraine_faulty"


class Doctor(ProgramTest):
    def test_the_findings_are_this_machines(self):
        def limit():
            resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))

        out, _ = self.expect(0, "doctor", "--devices", "cpu", preexec_fn=limit)
        text = out.decode()
        self.assertIn(os.uname().release, text)
        self.assertRegex(text, r"(?m)^RAM +[\d.]+ GiB")
        self.assertRegex(text, r"(?m)^Limits .*open files 200$")
        self.assertRegex(text, r"(?m)^Warning: a process may open only 200 files.*ulimit -Hn")
        self.assertNotIn(str(self.folder), text)
        self.assertEqual([path for path in self.folder.rglob("*") if path.is_file()], [])

    def test_a_release_need_not_be_downloaded(self):
        self.expect(0, "doctor", "q2_0", "--devices", "cpu")
        self.assertIn("not downloaded", self.expect(1, "doctor", "q2_0", "--calibrate", "--devices", "cpu")[1])
        self.assertIn("q2_0", self.expect(1, "doctor", "q2_O", "--devices", "cpu")[1])

    def test_a_calibration_is_saved(self):
        line = ("doctor", "--calibrate", SHARDS[0], "--devices", "cpu", "--threads", "1", "--max-new", "8")
        report = self.report(*line)
        self.assertEqual(report["ram_installed_bytes"], os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        self.assertGreater(report["calibration"]["drafts"], 0)
        self.assertEqual(len(list((self.folder / "home" / "drafts").iterdir())), 1)

        self.environment["MORAINE_HOME"] = str(self.write("file", b""))
        out, err = self.expect(1, *line)
        self.assertIn("the calibration is not saved", err)
        self.assertRegex(out.decode(), "(?m)^CPU ")
        self.refused(2, "--calibrate needs a MODEL", "doctor", "--calibrate")

    def test_a_wrong_kernel_is_shown_and_remembered(self):
        self.program = SIMULATED
        self.environment["IDLE"] = "hc_up_one"
        text = self.output("doctor")
        self.assertRegex(text, r"(?m)^GPU 0 +Simulated GPU")
        self.assertRegex(text, r"(?m)^  Self-test  passed with fallbacks")
        self.assertRegex(text, r"(?m)^    decode: hyper-connection, BF16 +0.05 +\S+ FAIL +0.0\d+ ok *$")
        self.assertRegex(text, r"(?m)^    GPU-CPU handshake +0.00 +0.0000 ok *$")
        self.assertRegex(text, r"(?m)^Warning: GPU 0 fails part of the self-test.*portable kernels for decode")

        out, err = self.expect(0, "run", "--think", "off", "--temperature", "0", "--max-new", "2", "-p", "Hi")
        self.assertIn("portable kernels for decode", err)
        self.assertNotIn("testing the GPU", err)
        self.assertTrue(out.strip())

    def test_a_gpu_that_fails_is_an_error(self):
        self.program = SIMULATED
        self.environment["CRASHING"] = "pack"
        out, _ = self.expect(1, "doctor", "--json")
        report = json.loads(out)
        self.assertIn("fault in kernel pack", report["gpus"][0]["self_test"]["failure"])
        (error,) = [problem for problem in report["problems"] if problem["serious"]]
        self.assertRegex(error["message"], "^GPU 0 cannot be used: the Simulated GPU fails.*--devices cpu")


if __name__ == "__main__":
    unittest.main(verbosity=2)
