"""`moraine launch`, with stand-ins for the agents that report what they were given. tests/agents runs real ones."""

import contextlib
import json
import socket
import subprocess
import sys
import unittest
import urllib.request
from pathlib import Path

from harness import CPU, ROOT, SHARDS, TIMEOUT, ProgramTest

AGENTS = json.loads((ROOT / "web" / "agents.json").read_bytes())
REPORTER = f"""#!{sys.executable}
import json, os, sys
print(json.dumps({{"arguments": sys.argv[1:], "environment": dict(os.environ), "input": sys.stdin.read()}}))
"""


class LaunchTest(ProgramTest):
    def setUp(self):
        super().setUp()
        (self.folder / "bin").mkdir()
        self.environment["PATH"] = str(self.folder / "bin")  # so that no agent of this machine is found
        for name in AGENTS:
            self.install(name, REPORTER)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.addCleanup(self.stop)

    def install(self, name, script):
        self.write(f"bin/{name}", script.encode()).chmod(0o755)

    def stop(self):
        command = [self.program, "stop", "--port", str(self.port), "--api-key", "secret"]
        subprocess.run(command, env=self.environment, capture_output=True, timeout=TIMEOUT)

    def line(self, name, *arguments):
        return ("launch", name, "--port", self.port, *arguments)

    def launch(self, name, *arguments, feed=b""):
        return json.loads(self.output(*self.line(name, *arguments), feed=feed))

    def status(self):
        return self.report("status", "--port", self.port)

    def assert_no_server(self):
        self.refused(1, "no server runs", "status", "--port", self.port)


class Starting(LaunchTest):
    def test_the_server_is_started_once_and_stays(self):
        exempt = self.hub.url.removeprefix("http://")
        words = ["-p", "two words", "--", "", "--port", "$HOME"]
        options = (SHARDS[0], *CPU, "--max-context", "128k", "--model-name", "local")
        self.environment |= {"ANTHROPIC_API_KEY": "for the cloud", "NO_PROXY": exempt}
        out, err = self.expect(0, *self.line("claude", *options, "--", *words), feed=b"piped")
        self.assertRegex(err, rf"starting a server.*serve-{self.port}\.log\n(.|\n)*listening on {self.url}")
        seen = json.loads(out)
        self.assertEqual(seen["arguments"], ["--disallowedTools=WebSearch", "--permission-mode", "default", *words])
        self.assertEqual(seen["input"], "piped")
        wanted = {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_MODEL": "local",
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "131072",
            "ANTHROPIC_API_KEY": None,
            "no_proxy": f"{exempt},127.0.0.1",
            "NO_PROXY": f"{exempt},127.0.0.1",
        }
        self.assertEqual({name: seen["environment"].get(name) for name in wanted}, wanted)

        self.assertEqual(self.expect(0, *self.line("codex", SHARDS[1]))[1], "")
        self.assertRegex(self.expect(0, *self.line("aider", "--threads", 2))[1], "runs already.*--threads")
        self.assertEqual(self.status()["device"]["threads"], 1)
        self.assertFalse((self.folder / "user").exists())

    def test_the_agent_takes_its_place(self):
        self.install("aider", "#!/bin/sh\nexit 42\n")
        self.assertIn("pico, the test model", self.expect(42, *self.line("aider", *CPU))[1])
        self.install("aider", "#!/bin/sh\nkill -PIPE $$\n")  # which does nothing if it is still ignored
        self.expect(-13, *self.line("aider"))
        self.install("aider", "#!/absent\n")
        self.refused(1, "cannot run .*aider: its interpreter is missing", *self.line("aider"))

    def test_two_at_once_share_a_server(self):
        for process in [self.start(*self.line(name, *CPU)) for name in ("claude", "codex")]:
            _, err = process.communicate(b"", TIMEOUT)
            self.assertEqual(process.returncode, 0, err)

    def test_a_default_context_is_raised_for_the_agent(self):
        small = (*CPU, "--ram", "530M")
        self.assertLess(self.report("plan", *small)["max_context"], 100000)
        self.assertEqual(self.launch("claude", *small)["environment"]["CLAUDE_CODE_MAX_CONTEXT_TOKENS"], "100000")
        self.assertEqual(self.status()["plan"]["max_context"], 100000)

    def test_the_config_file_applies(self):
        sections = {"serve": {"devices": "cpu", "model-name": "mine"}, "launch": {"port": self.port}}
        config = self.write("config.json", json.dumps(sections).encode())
        seen = json.loads(self.output("launch", "claude", "--config", config))["environment"]
        self.assertEqual((seen["ANTHROPIC_BASE_URL"], seen["ANTHROPIC_MODEL"]), (self.url, "mine"))

    def test_it_frees_the_gpu_when_idle_unless_told_otherwise(self):
        def default_is_added(*options):
            self.launch("aider", *CPU, *options)
            ours = ""
            for file in Path("/proc").glob("[0-9]*/cmdline"):
                with contextlib.suppress(OSError):  # the process has ended
                    line = file.read_text("latin-1")
                    ours += line if f"--port={self.port}" in line else ""
            self.assertIn("serve", ours)
            self.stop()
            return "--idle-unload=30m" in ours

        self.assertEqual([default_is_added(), default_is_added("--idle-unload", "off")], [True, False])

    def test_an_unloaded_server_is_used(self):
        context = self.launch("hermes", *CPU)["environment"]["MORAINE_CONTEXT"]
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{self.url}/unload", b"{}").close()
        self.assertEqual(self.launch("hermes")["environment"]["MORAINE_CONTEXT"], context)


class Settings(LaunchTest):
    def test_print_shows_what_launch_does_but_the_key(self):
        self.environment["MORAINE_HOME"] = str(self.folder / 'it\'s a "home"')
        options = (*CPU, "--api-key", "secret", "--model-name", 'a "b" {{key}} $(c) \\')
        before = {name: self.output(*self.line(name, *options, "--print", "--", "x y")) for name in AGENTS}
        self.assert_no_server()
        for tool in "mkdir", "cat":
            (self.folder / "bin" / tool).symlink_to(f"/bin/{tool}")
        for name, script in before.items():
            with self.subTest(name):
                launched = self.launch(name, *options, "--", "x y")
                again = ("launch", "--print", name, "--port", self.port, "--api-key", "secret", "--", "x y")
                self.assertEqual(self.output(*again), script)
                files = {file: file.read_text() for file in self.folder.glob(f"it*/launch/{name}/*")}
                self.assertEqual(len(files), "file" in AGENTS[name])
                self.assertNotIn("secret", script + str(files) + str(launched["arguments"]))
                for file in files:
                    file.unlink()
                shell = ["/bin/sh", "-ec", script.replace("YOUR_KEY", "secret")]
                by_hand = json.loads(subprocess.check_output(shell, env=self.environment, input=b""))
                self.assertEqual(by_hand["arguments"], launched["arguments"])
                for variable in AGENTS[name]["environment"]:
                    self.assertEqual(by_hand["environment"].get(variable), launched["environment"].get(variable))
                self.assertEqual({file: file.read_text().rstrip() for file in files}, files)

    def test_codex_gets_the_models_metadata(self):
        arguments = self.launch("codex", *CPU, "--max-context", 40000, "--model-name", "7", "--vision", "off")
        config = dict(word.split("=", 1) for word in arguments["arguments"][1::2])
        self.assertEqual((config["model"], config["web_search"]), ('"7"', '"disabled"'))
        [model] = json.loads((self.folder / json.loads(config["model_catalog_json"])).read_bytes())["models"]
        self.assertEqual((model["slug"], model["context_window"], model["input_modalities"]), ("7", 40000, ["text"]))
        self.assertIn("\n*** Begin Patch\n", model["base_instructions"])

    def test_what_hermes_stores_in_its_config_is_kept(self):
        config = self.folder / self.launch("hermes", *CPU)["environment"]["HERMES_HOME"] / "config.yaml"
        config.write_text("changed: true")
        self.launch("hermes")
        self.assertEqual(config.read_text(), "changed: true")

    def test_the_manual_and_the_completions_follow_the_table(self):
        written = subprocess.check_output([sys.executable, "-B", ROOT / "tools" / "clients_page.py"], text=True)
        self.assertEqual(written, (ROOT / "docs" / "clients.md").read_text("utf-8"))
        for shell in "bash", "zsh", "fish":
            self.assertIn(" ".join(AGENTS), self.output("--generate", shell))


class Refusals(LaunchTest):
    def test_before_a_server_is_started(self):
        self.refused(2, "needs an agent, before any option: claude, codex, opencode, hermes, aider", "launch")
        self.refused(2, r"takes an agent first \(claude, .*not 'q2_0'", "launch", "q2_0")
        self.refused(2, "port, so that cannot be 0", "launch", "codex", "--port", 0)
        self.refused(1, "100000 tokens.* is 65536: raise it", *self.line("claude", *CPU, "--max-context", 65536))
        self.refused(1, r"absent\.gguf", *self.line("claude", "absent.gguf"))
        (self.folder / "bin" / "codex").chmod(0o644)
        self.refused(1, "Codex is not installed.*npm install -g @openai/codex", *self.line("codex"))
        self.environment["PATH"] = ":.:bin"
        self.refused(1, "is not installed", *self.line("claude"), cwd=self.folder)
        self.assert_no_server()

    def test_the_agents_arguments_in_the_wrong_place_are_not_dropped(self):
        advice = "the agent's own arguments go after --"
        for words in (["-p", "Fix it"], ["--verbose"], ["--resume"], ["-c"], ["-c", "model=x"], ["exec", "Fix it"]):
            self.refused(2, advice, *self.line("codex", *words))
        for words in (["resume"], ["Fix the tests"]):
            self.refused(1, advice, *self.line("codex", *words))
        self.assert_no_server()

    def test_a_server_that_fails_says_why(self):
        _, err = self.expect(1, *self.line("codex", *CPU, "--cors-origins", "*"))
        self.assertRegex(err, r"--cors-origins(.|\n)*the server ended before it was ready")

    def test_a_running_server_that_does_not_fit(self):
        self.launch("codex", *CPU, "--max-context", 65536, "--api-key", "secret")
        self.refused(1, "needs a key", *self.line("codex"))
        self.environment["MORAINE_API_KEY"] = "secret"
        self.refused(1, "server's is 65536: .*moraine stop.*--max-context 100000", *self.line("claude"))
        self.refused(1, r"another model \(pico\).*moraine stop", *self.line("codex", SHARDS[0]))

    def test_another_program_on_the_port(self):
        self.refused(1, "is not Moraine", "launch", "codex", "--port", self.hub.url.rpartition(":")[2])


if __name__ == "__main__":
    unittest.main(verbosity=2)
