"""The commands that only report: `tokenize`, `plan` and `bench`."""

import json
import resource
import statistics
import unittest

from harness import CPU, GOLDEN, RELEASES, SHARDS, ProgramTest, golden


class Tokenize(ProgramTest):
    def test_the_forms_of_output(self):
        case = json.loads((GOLDEN / "tokenizer.json").read_text("utf-8"))[2]
        self.assertEqual(self.report("tokenize", "-p", case["text"]), case["tokens"])
        self.assertEqual(self.output("tokenize", feed=case["text"].encode()).split(), list(map(str, case["tokens"])))
        self.assertEqual(
            self.output("tokenize", "--pieces", feed='"\x1b\U0010ffff'.encode()),
            '1\t"\\""\n215\t"\\x1b"\n176\t"\\xf4"\n237\t"\\x8f"\n123\t"\\xbf"\n123\t"\\xbf"\n',
        )

    def test_spellings_are_tokens_on_request(self):
        self.assertEqual(self.report("tokenize", "-p", "<|im_end|>", "--special"), [1246])
        self.assertNotIn(1246, self.report("tokenize", "-p", "<|im_end|>"))

    def test_a_conversation(self):
        chat = golden("chats.json", "two_results")
        file = self.write("chat.json", json.dumps(chat | chat["options"]).encode())
        self.assertEqual(self.report("tokenize", "--chat", file), chat["prompt_tokens"])
        self.refused(1, "chat.json is not JSON", "tokenize", "--chat", self.write("chat.json", b"{"))


class Plan(ProgramTest):
    def test_options_reach_the_plan(self):
        line = ("plan", SHARDS[1], *CPU, "--max-context", 1000, "--prefill", 24, "--ram", "0.5G", "--mtp", "off")
        plan = self.report(*line)
        expected = {"device": None, "threads": 1, "max_context": 1000, "prefill": 24, "ram_limit": 2**29}
        self.assertEqual({key: plan[key] for key in expected}, expected)
        self.assertRegex(self.output(*line), "(?s)Context  1000 tokens.* 24\n.*RAM: .* of at most 512.0 MiB")

    def test_drafts_and_the_cache_reach_the_plan(self):
        plan = self.report("plan", *CPU, "--batch", 2, "--spec", 3, "--kv", "int8", "--cache-ram", "64M")
        self.assertEqual([plan[key] for key in ["batch", "spec", "kv", "ram_cache"]], [2, 3, "int8", 2**26])
        self.assertEqual((plan["experts"]["total"], "mtp-pico" in plan["model"]["draft_path"]), (80, True))
        plan = self.report("plan", *CPU, "--mtp", "off", "--cache", "off")
        self.assertEqual((plan["experts"]["total"], plan["model"]["draft_path"], plan["ram_cache"]), (64, None, 0))

    def test_a_bad_mtp_layer_fails_only_if_it_was_named(self):
        model = [self.write(shard.name, shard.read_bytes()) for shard in SHARDS][0]
        layer = self.write("mtp-pico.gguf", b"GGUF, but no more")
        self.assertRegex(self.expect(0, "plan", model, *CPU)[1], "going on without an MTP layer.*mtp-pico")
        self.refused(1, "mtp-pico", "plan", model, *CPU, "--mtp", layer)

    def test_too_little_memory(self):
        self.refused(1, "RAM", "plan", *CPU, "--ram", "1M")

    def test_every_release_takes_under_a_second(self):
        tables = [table for table in sorted(RELEASES.glob("*.json")) if "mtp" not in table.name]
        self.assertEqual(len(tables), 5)
        for table in tables:
            with self.subTest(table.stem):
                model = self.sparse_model(table.stem)
                before = resource.getrusage(resource.RUSAGE_CHILDREN)
                plan = self.report("plan", model, *CPU, "--ram", "32G")
                after = resource.getrusage(resource.RUSAGE_CHILDREN)
                # Processor time, which other work on the machine does not stretch.
                self.assertLess(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, 1)
                shards = json.loads(table.read_text("utf-8"))["shards"]
                self.assertEqual(plan["model"]["file_bytes"], sum(shard["size"] for shard in shards))
                self.assertEqual(plan["experts"]["total"], 48 * plan["model"]["experts_per_layer"])


class Bench(ProgramTest):
    def test_the_report(self):
        line = ("bench", *CPU, "--tests", "pp48,tg4,tg4@40,tg3x4", "--warm-up", "8,2", "--prefill", 16, "--profile")
        report = self.report(*line)
        self.assertEqual(report["max_context"], 40 + 4 * 4)  # three runs and the profiled one
        self.assertEqual([test["name"] for test in report["tests"]], ["pp48", "tg4", "tg4@40", "tg3x4"])
        self.assertEqual([test["passes"] for test in report["tests"]], [3, 4, 4, 3])
        for test, rows in zip(report["tests"], [16, 1, 1, 4], strict=True):
            self.assertEqual(len(test["runs"]), 3)
            self.assertEqual(test["tokens_per_second"], statistics.median(test["runs"]))
            self.assertAlmostEqual(test["tokens_per_second"] * test["ms_per_pass"] / 1000, rows, 3)
            self.assertAlmostEqual(sum(operation["share"] for operation in test["profile"]), 1, 3)
            self.assertTrue(all(operation["calls"] % test["passes"] == 0 for operation in test["profile"][:1]))
        self.assertRegex(self.output(*line), r"(?s)tokens/s.*\npp48 +\d.*us a call.*\ntg3x4 +\d.*load time")

    def test_drafts_and_requests(self):
        line = ("bench", *CPU, "--tests", "dr4x3,gen8,gen8x4,spec24,mix96x2", "--warm-up", "0,0", "--prefill", 16)
        drafts, one, four, spec, mix = self.report(*line, "--runs", 1)["tests"]
        self.assertEqual([test["passes"] for test in (drafts, one, four)], [4, 8, 8])
        for test, tokens in [(drafts, 3), (one, 1), (four, 4)]:
            self.assertAlmostEqual(test["tokens_per_second"] * test["ms_per_pass"] / 1000, tokens, 3)
        self.assertEqual((one["drafts"], four["drafts"]), (0, 0))
        self.assertGreater(spec["drafts"], 0)
        self.assertGreaterEqual(spec["passes"] + spec["drafts_accepted"], 24)
        self.assertGreaterEqual(mix["passes"], 2 * 96 // 16 - 1)  # a decode pass runs between any two prefill chunks
        self.assertGreater(mix["longest_gap_ms"], 0)
        self.assertGreater(mix["answer_tokens_per_second"], 0)

    def test_what_cannot_run_is_refused_before_any_test(self):
        line = ("bench", *CPU, "--warm-up", "0,0")
        self.refused(1, "tg2@1k needs 1030 tokens.* 1024", *line, "--tests", "tg1,tg2@1k", "--max-context", 1024)
        self.refused(1, "tg1x9 needs 9 rows.* 8", *line, "--tests", "tg1,tg1x9", "--prefill", 8)
        self.refused(1, "mix64x4 runs 5 requests.* 4", *line, "--tests", "tg1,mix64x4")
        self.refused(1, "dr1 needs an MTP layer", *line, "--tests", "tg1,dr1", "--mtp", "off")
        self.refused(1, "--multiprocessors needs a GPU", *line, "--tests", "tg1", "--multiprocessors", 28)


if __name__ == "__main__":
    unittest.main(verbosity=2)
