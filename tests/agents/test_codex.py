"""The real Codex, through `moraine launch`."""

import json
import sys
import unittest

from agents import AGENTS, MCP_SERVER, AgentTest

CONFIG = f"""model = "another"
model_provider = "theirs"
check_for_update_on_startup = false
analytics.enabled = false
features.plugins = false
mcp_servers.zoo = {{command = {json.dumps(sys.executable)}, args = [{json.dumps(MCP_SERVER)}], required = true}}
"""
RESUME = ("exec", "resume", "--last")


class Codex(AgentTest):
    name = "codex"

    def recorded(self, kind):
        """What Codex has saved of the session."""
        [session] = self.home.glob(".codex/sessions/**/*.jsonl")
        lines = map(json.loads, session.read_text().splitlines())
        return [line["payload"] for line in lines if kind in (line["type"], line["payload"].get("type"))]

    def test_a_session(self):
        theirs = CONFIG + f'model_providers.theirs = {{name = "Theirs", base_url = "{self.elsewhere.url}/v1"}}\n'
        config = self.home / ".codex" / "config.toml"
        config.parent.mkdir()
        config.write_text(theirs)

        self.launch("exec", "Call exec_command with cmd=ls")
        [result] = self.recorded("function_call_output")
        self.assertRegex(result["output"], r"exited with code 0(.|\n)*a\.py")
        self.assertIn("You are welcome", self.resume(*RESUME, "Thanks"))

        self.resume(*RESUME, "Calltool_search with query=fox")  # with the space, pico misspells the name
        [found] = self.recorded("tool_search_output")
        self.assertIn("Tells where the fox lives", json.dumps(found["tools"]))
        self.resume(*RESUME, "Call mcp__zoo__fox", after_search=True)
        self.assertIn("in the forest", json.dumps(self.recorded("function_call_output")[-1]))

        self.resume(*RESUME, "Call apply_patch with input=fox")  # pico cannot write a patch
        self.assertIn("*** Begin Patch", json.dumps(self.recorded("custom_tool_call_output")))

        history = self.requests[-1]["cache_n"]
        output = self.launch(*RESUME, "-c", "model_auto_compact_token_limit=1000", "Hello!")
        self.assertEqual(len(self.recorded("compacted")), 1)
        self.assertGreater(self.requests[0]["cache_n"], history)
        self.assertIn("I am pico", output)
        self.assertTrue(config.read_text().startswith(theirs))

    def test_the_patch_in_the_instructions_applies(self):
        lines = AGENTS["codex"]["instructions"]
        patch = "\n".join(lines[lines.index("*** Begin Patch") : lines.index("*** End Patch") + 1])
        source = self.project / "src" / "shapes.py"
        source.parent.mkdir()
        source.write_text("def area(width, height):\n    check(width, height)\n    return width + height\n")
        source.with_name("old_shapes.py").touch()
        self.run_program("codex", "--codex-run-as-apply-patch", patch)
        self.assertIn("width * height", source.read_text())


if __name__ == "__main__":
    unittest.main()
