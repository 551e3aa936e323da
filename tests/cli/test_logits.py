"""`moraine logits`: the values, the forms of its input, and what a failure leaves behind."""

import array
import json
import resource
import signal
import unittest
from codecs import BOM_UTF8

from harness import CPU, GOLDEN, TIMEOUT, VOCABULARY, ProgramTest, golden

ROW = 4 * VOCABULARY


class Logits(ProgramTest):
    def setUp(self):
        super().setUp()
        self.out = self.write("out.f32", b"earlier")
        self.line = ("logits", "--tokens-file", "-", "--out", self.out)

    def logits(self, ids, *options):
        self.assertEqual(self.output(*self.line, "--devices", "reference", *options, feed=ids), "")
        return self.out.read_bytes()

    def assert_untouched(self):
        self.assertEqual([path.name for path in self.folder.glob("out*")], ["out.f32"])
        self.assertEqual(self.out.read_bytes(), b"earlier")

    def test_every_row_count_meets_the_golden(self):
        case = golden("logits.json", "five")
        self.assertEqual(case["positions"], list(range(5)))
        stored = case["IQ3_S"]["logits"]
        expected = (GOLDEN / stored["file"]).read_bytes()[4 * stored["offset"] :][: 5 * ROW]
        for options in [(), ("--rows", 1), ("--rows", 2), ("--rows", 64), ("--rows", 2, "--last")]:
            with self.subTest(options):
                actual = array.array("f", self.logits(json.dumps(case["tokens"]).encode(), *options))
                wanted = array.array("f", expected[-ROW:] if "--last" in options else expected)
                self.assertTrue(all(abs(a - b) < 1e-3 for a, b in zip(actual, wanted, strict=True)))

    def test_ids_in_any_form(self):
        expected = self.logits(b"0 20 1279")
        self.assertEqual(len(expected), 3 * ROW)
        for ids in [b"0,20,1279\n", b"\t0,\r\n 20\n1279,", b" [0, 20,\n1279 ]\n", BOM_UTF8 + b"[0,20,1279]\r\n"]:
            self.assertEqual(self.logits(ids), expected)
        file = self.write("ids.txt", b"0 20 1279")
        self.assertEqual(
            self.expect(0, "logits", "--devices=reference", "--tokens-file", file, "--out", "-")[0], expected
        )

    def test_bad_ids(self):
        cases = {
            b"": "holds no token ids",
            b"[]": "holds no token ids",
            b"[": "does not end with",
            b"[1, 2": "does not end with",
            b"1 1280": "item 2 is '1280', not a token id from 0 to 1279",
            "1 2".encode("utf-16"): "UTF-16: save it as UTF-8",
            b"-1": "item 1 is '-1'",
            b"1 2.5": "item 2 is '2.5'",
            b"1\x002": "item 1",
            b"18446744073709551617": "item 1",
        }
        for ids, message in cases.items():
            with self.subTest(ids):
                self.refused(1, message, *self.line, *CPU, feed=ids)
        self.refused(1, "9 tokens.* 8", *self.line, *CPU, "--max-context", 8, feed=b"1 " * 9)
        self.assert_untouched()

    def test_a_refusal_after_loading_leaves_no_file(self):
        self.refused(1, "--prefill", *self.line, *CPU, "--prefill", 2, "--rows", 3, feed=b"1 2 3")
        self.assert_untouched()

    def test_a_failed_write_leaves_no_file(self):
        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (2 * ROW, 2 * ROW))

        self.refused(1, "out.f32: File too large", *self.line, *CPU, feed=b"1 2 3 4", preexec_fn=limit)
        self.assert_untouched()
        self.refused(1, "absent/out.f32: No such", *self.line, *CPU, "--out", self.folder / "absent/out.f32", feed=b"1")

    def test_ctrl_c_leaves_no_file(self):
        process = self.start(*self.line, "--devices", "reference", "--rows", 1)
        process.stdin.write(b"1 " * 16000)
        process.stdin.close()
        self.assertTrue(any(line.startswith(b"computing logits") for line in process.stderr))
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.wait(TIMEOUT), 1)
        self.assert_untouched()


if __name__ == "__main__":
    unittest.main(verbosity=2)
