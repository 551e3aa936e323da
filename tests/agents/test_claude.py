"""The real Claude Code, through `moraine launch`."""

import json
import sys
import unittest

from agents import MCP_SERVER, AgentTest

QUIET = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"]
SERVERS = {"mcpServers": {"zoo": {"command": sys.executable, "args": [MCP_SERVER]}}}
OPTIONS = [
    f"--mcp-config={json.dumps(SERVERS)}",
    "--allowedTools=mcp__zoo__fox",
    "--output-format=stream-json",
    "--verbose",
    "--max-turns=3",
    "-p",
]


def event(output, **members):
    """The last one that has these members."""
    return [each for each in map(json.loads, output.splitlines()) if members.items() <= each.items()][-1]


def tool_result(output):
    return event(output, type="user")["message"]["content"][0]["content"]


class ClaudeCode(AgentTest):
    name = "claude"

    def test_a_session(self):
        self.environment |= dict.fromkeys(QUIET, "1")
        theirs = {"env": {"ANTHROPIC_BASE_URL": self.elsewhere.url}, "permissions": {"defaultMode": "auto"}}
        settings = self.home / ".claude" / "settings.json"
        settings.parent.mkdir()
        settings.write_text(json.dumps(theirs))

        output = self.launch(*OPTIONS, "Hello!")
        start = event(output, subtype="init")
        self.assertEqual((start["model"], start["permissionMode"]), ("pico", "default"))
        self.assertEqual({"ToolSearch", "WebSearch"} & {*start["tools"]}, {"ToolSearch"})
        self.assertEqual(event(output, type="result")["modelUsage"]["pico"]["contextWindow"], 100000)

        output = self.resume("-c", *OPTIONS, "Call Read with file_path=a.py")
        self.assertIn("green fox", tool_result(output))
        self.assertIn("green fox", event(output, type="result")["result"])

        output = self.resume("-c", *OPTIONS, "Call ToolSearch with query=fox")
        self.assertEqual(tool_result(output), [{"type": "tool_reference", "tool_name": "mcp__zoo__fox"}])
        self.assertGreater(self.requests[-1]["prompt_n"], 60, "the model is shown the tool's schema")
        output = self.resume("-c", *OPTIONS, "Call mcp__zoo__fox", after_search=True)
        self.assertIn("in the forest", event(output, type="result")["result"])

        history = self.requests[-1]["cache_n"]
        output = self.launch("-c", *OPTIONS, "/compact")
        self.assertEqual(event(output, subtype="status")["compact_result"], "success")
        self.assertGreater(self.requests[0]["cache_n"], history - 400)
        output = self.launch("-c", *OPTIONS, "Hello!")
        self.assertEqual(event(output, type="result")["subtype"], "success")
        self.assertGreater(self.requests[0]["cache_n"], history / 2, "the system prompt stays cached")
        self.assertEqual(json.loads(settings.read_text()), theirs)


if __name__ == "__main__":
    unittest.main()
