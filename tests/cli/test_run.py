"""`moraine run` with one prompt, and as a chat through a pipe."""

import json
import signal
import struct
import time
import unittest
from codecs import BOM_UTF8

from harness import CPU, GREEDY, SHARDS, TIMEOUT, ProgramTest, golden

RUN = ("run", *CPU)
TERSE = (*RUN, *GREEDY, "--think", "off")
NOISE = (*RUN, "-p", "Hello!", "--think", "off", "--temperature", 100, "--top-k", 0, "--top-p", 1, "--max-new", 100)


class OnePrompt(ProgramTest):
    def test_golden_answers(self):
        cases = {
            "hello_default_thinking": (),
            "sum_think_low": ("--reasoning-effort", "low"),
            "recall_system": ("--think", "off", "--system", "Be brief. The code for door is 7305."),
            "emoji_joined": ("--think=off",),
        }
        for name, options in cases.items():
            with self.subTest(name):
                chat = golden("chats.json", name)
                line = (*RUN, *GREEDY, *options, "-p", chat["messages"][-1]["content"])
                out, err = self.expect(0, *line)
                self.assertEqual(out.decode(), chat["content"] + "\n")
                self.assertIn(f"\n{chat['reasoning'] or ''}", err)
                self.assertNotRegex(err, "[\r\x1b]|warning")
                report = self.report(*line)
                self.assertEqual(report["content"], chat["content"])
                self.assertEqual(report["reasoning_content"], chat["reasoning"] or "")
                self.assertEqual(report["finish_reason"], "stop")
                self.assertEqual(report["timings"]["prompt_n"], len(chat["prompt_tokens"]))
                self.assertEqual(report["timings"]["predicted_n"], len(chat["reply_tokens"]))

    def test_drafts_are_reported_and_change_nothing(self):
        line = (*TERSE, "-p", "Count from 1 to 30.")
        drafted, plain = self.report(*line), self.report(*line, "--spec", 1)
        self.assertEqual(drafted["content"], plain["content"])
        self.assertEqual(plain["timings"]["draft_n"], 0)
        self.assertIn(drafted["timings"]["draft_n_accepted"], range(1, drafted["timings"]["draft_n"] + 1))

    def test_a_conversation_survives_the_program(self):
        line = (*TERSE, "-p", "What is 17 + 25?", "--cache-dir", self.folder / "cache")
        cold, warm = self.report(*line), self.report(*line)
        self.assertEqual(warm["content"], cold["content"])
        self.assertEqual(cold["timings"]["cache_n"], 0)
        self.assertLessEqual(warm["timings"]["prompt_n"], 8)

    def test_a_prompt_from_a_file(self):
        self.assertEqual(self.output(*TERSE, "--prompt-file", "-", feed=b"What is 17 + 25?\n"), "17 + 25 = 42\n")

    def test_a_byte_order_mark_is_not_part_of_the_prompt(self):
        chat = golden("chats.json", "hello")
        text = chat["messages"][-1]["content"] + "\r\n"
        for source in [("--prompt-file", "-"), ()]:
            report = json.loads(self.output(*TERSE, *source, "--json", feed=BOM_UTF8 + text.encode()))
            self.assertEqual(report["timings"]["prompt_n"], len(chat["prompt_tokens"]))
            self.refused(1, "UTF-16", *TERSE, *source, feed=text.encode("utf-16"))

    def test_limits_end_the_answer(self):
        count = (*TERSE, "-p", "Count from 1 to 120.")
        report = self.report(*count, "--max-new", 4)
        self.assertEqual((report["finish_reason"], report["timings"]["predicted_n"]), ("length", 4))
        self.assertEqual(self.report(*count, "--max-context", 48)["finish_reason"], "context")

    def test_a_seed_repeats_its_answer(self):
        first, second = self.report(*NOISE), self.report(*NOISE)
        self.assertNotEqual(first["seed"], second["seed"])
        self.assertEqual(self.report(*NOISE, "--seed", first["seed"])["content"], first["content"])
        self.assertNotEqual(self.output(*NOISE, "--seed", 1), self.output(*NOISE, "--seed", 2))

    def test_every_sampling_option_takes_effect(self):
        hello = golden("chats.json", "hello")["content"] + "\n"
        for option in [("--top-k", 1), ("--top-p", 0), ("--min-p", 1)]:
            self.assertEqual(self.output(*NOISE, "--presence-penalty", 0, *option), hello)
        noise = (*NOISE, "--seed", 1, "--temperature", 1, "--presence-penalty", 0, "-p", "Tell me a long story.")
        plain = self.output(*noise)
        for option in ["--presence-penalty", "--frequency-penalty", "--repetition-penalty"]:
            self.assertNotEqual(self.output(*noise, option, 2), plain, option)

    def test_the_model_cannot_send_escape_sequences(self):
        seed = next(seed for seed in range(200) if "\x1b" in self.report(*NOISE, "--seed", seed)["content"])
        controls = "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
        self.assertIn("\u241b", self.output(*NOISE, "--seed", seed))
        self.assertNotRegex(self.output(*NOISE, "--seed", seed), controls)
        self.assertNotRegex(self.output(*NOISE, "--seed", seed, "--json"), controls)

    def with_template(self, source):
        """A copy of the test model with one more key, which keeps the tensors aligned."""
        source = source.ljust(512 - struct.calcsize("<Q23sIQ"))
        key = struct.pack("<Q23sIQ", 23, b"tokenizer.chat_template", 8, len(source)) + source
        data = SHARDS[0].read_bytes()
        count = struct.pack("<Q", struct.unpack_from("<Q", data, 16)[0] + 1)
        self.write(SHARDS[1].name, SHARDS[1].read_bytes())
        return self.write(SHARDS[0].name, data[:16] + count + key + data[24:])

    def test_a_revised_template_gets_a_warning(self):
        model = self.with_template(b"{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% endfor %}")
        out, err = self.expect(0, *TERSE, "-p", "Ping", model)
        self.assertEqual(out, b"Pong.\n")
        self.assertIn("unknown chat template", err)

    def test_another_format_of_turns_takes_only_raw_prompts(self):
        model = self.with_template(b"{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}")
        out, err = self.expect(1, *TERSE, "-p", "Ping", model)
        self.assertEqual(out, b"")
        self.assertIn("tokenizer.chat_template", err)
        chat = golden("chats.json", "hello")
        tokens = self.write("tokens", " ".join(map(str, chat["prompt_tokens"])).encode())
        self.assertEqual(self.output(*TERSE, "--tokens-file", tokens, model).strip(), chat["content"])


class PipedChat(ProgramTest):
    def test_later_turns_reuse_the_earlier_ones(self):
        lines = b"The code for apple is 4821.\n\nThe code for river is 906.\r\nWhat is the code for apple?"
        turns = [json.loads(line) for line in self.output(*TERSE, "--json", feed=lines).splitlines()]
        self.assertEqual([turn["content"] for turn in turns], ["Noted.", "Noted.", "The code for apple is 4821."])
        total = 0
        for timings in (turn["timings"] for turn in turns):
            self.assertEqual(timings["cache_n"], max(total - 1, 0))  # the stop token was chosen, not read
            total = timings["cache_n"] + timings["prompt_n"] + timings["predicted_n"]
        chat = golden("chats.json", "recall_turns")
        self.assertEqual(total, len(chat["prompt_tokens"]) + len(chat["reply_tokens"]))

    def test_commands_and_continued_lines(self):
        lines = b"The code for apple is 4821.\n/clear\nWhat is the code for apple?\nRepeat: one\\\ntwo\n/exit\nBye\n"
        self.assertEqual(self.output(*TERSE, feed=lines), "Noted.\nThe code for apple is unknown.\none\ntwo\n")

    def test_the_engine_watches_memory_while_it_waits(self):
        """Each look also tells other instances what its caches may still take."""
        process = self.start(*TERSE)
        self.assertTrue(any(line.startswith(b"Loaded") for line in process.stderr))
        (claim,) = self.folder.rglob("*.claim")
        first, deadline = claim.read_bytes(), time.monotonic() + TIMEOUT
        process.stdin.write(b"The code for apple is 4821.\n")
        process.stdin.flush()
        while claim.read_bytes() == first:
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.05)

    def test_a_line_that_never_ends_is_refused(self):
        with open("/dev/zero", "rb") as endless:
            self.refused(1, "larger than 256 MiB", *TERSE, stdin=endless, feed=None)

    def wait_until_reading(self, process):
        for line in process.stderr:
            if line.startswith(b"prefill"):
                return
        self.fail("the prompt was read without any progress shown")

    def test_ctrl_c_stops_the_reading_and_the_next_turn_goes_on_from_there(self):
        process = self.start("run", "--devices", "reference", "--prefill", 8, "--max-context", 16384, "--json")
        turns = []
        for message in [b"7" * 16000, b"Hello!"]:
            process.stdin.write(message + b"\n")
            process.stdin.flush()
            self.wait_until_reading(process)
            process.send_signal(signal.SIGINT)
            turns.append(json.loads(process.stdout.readline()))
        process.stdin.close()
        self.assertEqual(process.wait(TIMEOUT), 0)
        self.assertEqual([turn["finish_reason"] for turn in turns], ["cancelled"] * 2)
        self.assertGreaterEqual(turns[1]["timings"]["cache_n"], 4)

    def test_a_signal_fails_a_single_prompt(self):
        for number in [signal.SIGINT, signal.SIGTERM]:
            process = self.start("run", "--devices", "reference", "--prefill", 8, "-p", "7" * 16000)
            process.stdin.close()
            self.wait_until_reading(process)
            process.send_signal(number)
            self.assertIn(b"moraine: interrupted", process.stderr.read())
            self.assertEqual(process.wait(TIMEOUT), 1)


if __name__ == "__main__":
    unittest.main(verbosity=2)
