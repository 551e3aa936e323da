"""The chat on a pseudo-terminal: editing, Ctrl-C, and a context that overflows."""

import fcntl
import os
import re
import select
import signal
import termios
import time
import unittest

from harness import CPU, GOLDEN, GREEDY, TIMEOUT, ProgramTest

CTRL_C, CTRL_D, LEFT, UP = "\x03", "\x04", "\x1b[D", "\x1b[A"
PROMPT = r"\n> "


class Terminal(ProgramTest):
    def chat(self, *arguments, **options):
        self.master, self.slave = os.openpty()
        self.addCleanup(os.close, self.master)
        self.addCleanup(os.close, self.slave)
        self.unread = b""
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], self.slave) | options

        def take_terminal():
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        self.process = self.start(
            "run", *CPU, *GREEDY, *arguments, **streams, start_new_session=True, preexec_fn=take_terminal
        )
        self.wait_for_input()

    def see(self, pattern):
        """Reads the screen up to the next match."""
        while not (match := re.search(pattern.encode(), self.unread)):
            self.assertTrue(select.select([self.master], [], [], TIMEOUT)[0], (pattern, self.unread))
            self.unread += os.read(self.master, 4096)
        self.unread = self.unread[match.end() :]
        return match

    def wait_for_input(self):
        """Until the program has prompted and sleeps in its read."""
        self.see(PROMPT)
        with open(f"/proc/{self.process.pid}/stat", "rb", buffering=0) as stat:
            while os.pread(stat.fileno(), 200, 0).rpartition(b")")[2].split()[0] not in b"SZ":
                time.sleep(0.005)

    def type(self, keys):
        os.write(self.master, keys.encode())

    def ask(self, keys, answer):
        self.type(keys + "\r")
        match = self.see(answer)
        self.wait_for_input()
        return match

    def is_cooked(self):
        return bool(termios.tcgetattr(self.slave)[3] & termios.ICANON)

    def leave(self):
        self.type(CTRL_D)
        self.assertEqual(self.process.wait(TIMEOUT), 0)
        self.assertTrue(self.is_cooked())

    def test_lines_can_be_edited_and_recalled(self):
        self.chat("--think", "off")
        if self.is_cooked():
            self.skipTest("built without libedit")
        self.ask(f"What is 17 + 5?{LEFT}{LEFT}2", "17 \\+ 25 = 42")
        self.ask(UP, "17 \\+ 25 = 42")
        self.ask("/clear", "/clear")
        self.ask("Repeat: hello café", "\nhello café\r\n")
        self.leave()

    def test_a_message_that_is_not_utf8_is_refused_and_the_chat_goes_on(self):
        self.chat("--think", "off")
        os.write(self.master, "Repeat: café\r".encode("cp1252"))
        self.see("not in UTF-8")
        self.wait_for_input()
        self.ask("What is 17 + 25?", "17 \\+ 25 = 42")
        self.leave()

    def test_pasted_lines_are_one_message(self):
        text = "if (a) \\\n\tb();\n\nWhat is 2 + 2?"
        whole = self.report("run", *CPU, "-p", text, "--max-new", 1)["timings"]["prompt_n"]
        self.chat("--max-new", 1)
        self.type(text.replace("\n", "\r") + ("\r" if self.is_cooked() else ""))
        if not self.is_cooked():  # the last line waits for Enter
            self.see(r"\. What is 2 \+ 2\?")
            self.type("\r")
        self.assertEqual(int(self.see(r"\[prefill (\d+) tokens")[1]), whole)
        self.wait_for_input()
        self.leave()

    def test_commands_do_not_reach_the_model(self):
        (self.folder / "user").symlink_to(GOLDEN)
        self.chat("--think", "off")
        for command in ["/help", "/?", "/claer"]:
            self.ask(command, "\nCtrl-C stops")
        self.ask("/image ~/red_circle.png", "next message")
        self.ask("What is in this picture?", r"red circle.*\n\[prefill \d+ tokens at \d+/s,")
        self.leave()

    def test_ctrl_c_drops_the_line(self):
        self.chat("--think", "off")
        self.type("Count from")
        self.see("Count from")
        self.type(CTRL_C)
        self.wait_for_input()
        self.ask("What is 2 + 2?", "2 \\+ 2 = 4")
        self.leave()

    def test_ctrl_c_stops_the_answer_and_the_chat_goes_on(self):
        # The answer goes into a pipe that is full, so it cannot end before the key is pressed.
        reader, writer = os.pipe()
        self.addCleanup(os.close, reader)
        self.addCleanup(os.close, writer)
        filling = fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)
        os.write(writer, bytes(filling))
        self.chat(stdout=writer)
        self.type("The code for apple is 4821.\r")
        self.see("\x1b\\[2m")  # the reasoning has begun
        self.type(CTRL_C)
        self.see("\\^C")
        while filling:
            filling -= len(os.read(reader, filling))
        first = self.see(r"\[prefill (\d+) tokens.*; stopped\]")
        self.wait_for_input()
        second = self.ask("What is the code for apple?", r"\[prefill (\d+) tokens[^;\]]*\]")
        self.assertLess(int(second[1]), int(first[1]) / 2)
        self.assertIn(b"The code for apple is 4821.\n", os.read(reader, 4096))
        self.leave()

    def test_a_message_beyond_the_context_is_dropped(self):
        self.chat("--think", "off", "--max-context", 100)
        self.ask("The code for apple is 4821.", "Noted")
        self.ask("7" * 100, "context of 100")
        self.ask("What is the code for apple?", "\nThe code for apple is 4821")
        self.leave()

    def test_a_failed_turn_does_not_end_the_chat(self):
        self.chat(self.edited_model(b"<think>", b"<thank>"))
        self.ask("Hello!", "no token <think>.*\n.*dropped")
        self.leave()

    def test_termination_restores_the_terminal(self):
        self.chat()
        self.process.send_signal(signal.SIGTERM)
        self.assertEqual(self.process.wait(TIMEOUT), 1)
        self.assertTrue(self.is_cooked())


if __name__ == "__main__":
    unittest.main(verbosity=2)
