"""The program knows the published chat templates by their hashes, and warns of any other."""

import sys
import unittest

from harness import CPU, GREEDY, ROOT, SHARDS, ProgramTest

sys.path.insert(0, str(ROOT / "tests" / "tools"))
import templates
from gguf_reader import read_file
from random_model import write_file


class Published(ProgramTest):
    def messages_with(self, template):
        """What `run` prints to stderr for a copy of pico with this template."""
        keys, tensors = read_file(SHARDS[0])
        model = self.write(SHARDS[1].name, SHARDS[1].read_bytes()).with_name(SHARDS[0].name)
        write_file(model, keys | {"tokenizer.chat_template": ("str", template)}, tensors)
        out, err = self.expect(0, "run", model, *CPU, *GREEDY, "--think", "off", "-p", "Ping")
        self.assertEqual(out, b"Pong.\n")
        return err

    def check(self, template):
        self.assertNotIn("template", self.messages_with(template))
        self.assertIn("unknown chat template", self.messages_with(template + " "))

    def test_qwens_gets_no_warning(self):
        self.check(templates.qwen())

    def test_unsloths_gets_no_warning(self):
        self.check(templates.unsloth())


if __name__ == "__main__":
    unittest.main(verbosity=2)
