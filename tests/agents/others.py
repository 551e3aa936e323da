"""The real Hermes and aider, through `moraine launch`. ctest leaves them out, as they install 200 packages."""

import unittest

from agents import AgentTest


class Hermes(AgentTest):
    name = "hermes"

    def test_a_session(self):
        self.environment |= {"TIRITH_ENABLED": "0"}  # a scanner that it would download
        self.assertIn("green fox", self.launch("chat", "-Q", "-q", "Call read_file with path=a.py"))
        prompt = self.requests[-1]["cache_n"] + self.requests[-1]["prompt_n"]
        self.assertIn("You are welcome", self.launch("chat", "-Q", "-c", "-q", "Thanks"))
        self.assertGreater(self.requests[0]["cache_n"], prompt - 8)  # it sends answers back without their thinking
        self.assertFalse((self.home / ".hermes" / "config.yaml").exists())


class Aider(AgentTest):
    name = "aider"

    def test_a_message(self):
        self.environment |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        quiet = ("--no-git", "--no-analytics", "--no-check-update", "--no-show-release-notes")
        output = self.launch(*quiet, "--message", "Hello!")
        self.assertIn("openai/pico with diff edit format", output)
        self.assertIn("I am pico", output)
        self.assertNotIn("Warning for", output)  # about an unknown context or a missing key


if __name__ == "__main__":
    unittest.main()
