"""`moraine status`, `moraine stop`, and the routes that control the server."""

import http.server
import json
import os
import subprocess
import threading
import time
import unittest
from pathlib import Path

from running import APIS, CHAT, HELLO, TIMEOUT, ServerTest, ask, endless, eventually, text_of, user


def command(server, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MORAINE_")}
    return subprocess.Popen(
        [os.environ["MORAINE"], *map(str, arguments)],
        env=environment | {"MORAINE_HOME": server.folder.name} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


class Commands(ServerTest):
    arguments = ("--cors-origins", "https://chat.example.org")

    def expect(self, status, pattern, *arguments, server=None, **variables):
        process = command(server or self.server, *arguments, **variables)
        output = process.communicate(timeout=TIMEOUT)[0]
        self.assertEqual(process.returncode, status, output)
        self.assertRegex(output, pattern)
        return output

    def test_status_describes_the_server(self):
        port = self.server.port
        self.expect(0, rf"(?s)127.0.0.1:{port}, .*State +ready\n.*Device +CPU\n", "status", "--port", port)
        status = json.loads(self.expect(0, "^{", "status", "--json", LLAMA_ARG_PORT=str(port)))
        self.assertEqual(status["plan"], self.server.ok("/status")["plan"])

    def test_the_server_is_found_by_its_config_and_its_key(self):
        server = self.start("--api-key", "open-sesame").wait_until_ready()
        config = Path(server.folder.name) / "config.json"
        config.write_text(json.dumps({"vram": "8G", "serve": {"port": server.port, "queue": 3}}))
        self.expect(1, "needs a key", "stop", server=server)
        self.expect(1, "refuses the key", "status", "--api-key", "wrong", server=server)
        self.expect(0, "State +ready", "status", server=server, LLAMA_API_KEY="open-sesame,other")
        self.expect(0, "has stopped", "stop", server=server, MORAINE_API_KEY="open-sesame")
        self.assertEqual(server.process.wait(TIMEOUT), 0)
        self.expect(1, "no server runs at .*`moraine serve`", "status", server=server)

    def test_a_host_is_not_a_url(self):
        for host in ("http://127.0.0.1", f"127.0.0.1:{self.server.port}", "[::1]", ""):
            self.expect(
                1, "--host takes only a name or an address", "status", "--host", host, "--port", self.server.port
            )

    def test_stop_waits_for_requests_and_a_second_cancels_them(self):
        server = self.start().wait_until_ready()
        self.hold(server.send(CHAT, endless(CHAT, stream=True)))
        server.wait_for(running=1)
        first = command(server, "stop", "--port", server.port)
        eventually(lambda: "shutting down, with 1 running" in server.log(), "the draining")
        self.assertIsNone(first.poll())
        self.expect(0, "has stopped", "stop", "--port", server.port)
        self.assertRegex(first.communicate(timeout=TIMEOUT)[0], "(?s)waiting for 1 request;.*has stopped")

    def test_another_program_on_the_port_gets_no_key_and_no_order(self):
        seen = []

        class Other(http.server.BaseHTTPRequestHandler):
            def log_request(self, *_):
                seen.append((self.command, self.headers["Authorization"]))

            def log_error(self, *_):
                pass

        with http.server.HTTPServer(("127.0.0.1", 0), Other) as other:
            threading.Thread(target=other.serve_forever, daemon=True).start()
            self.expect(1, "is not Moraine", "stop", "--port", other.server_port, "--api-key", "secret")
            other.shutdown()
        self.assertEqual(seen, [("GET", None)])

    def test_no_other_page_controls_the_server(self):
        for path in ("/shutdown", "/unload", "/load"):
            for origin in ("https://example.org", "https://chat.example.org", "null"):
                self.refused(403, "pages of", path, b"", {"Origin": origin, "Content-Type": "text/plain"})
            self.refused(403, "does not know itself", path, b"", {"Host": "example.org"})
            self.refused(405, "takes POST", path)
        self.assertEqual(self.server.ok("/status")["state"], "ready")


class Unloading(ServerTest):
    def unload(self, server=None):
        self.assertEqual((server or self.server).ok("/unload", b""), {"state": "unloaded"})

    def test_every_api_wakes_it(self):
        for api in APIS:
            self.unload()
            self.assertIn(HELLO, text_of(api, self.server.ok(api, ask(api, max_tokens=64))))
            self.assertEqual(self.server.ok("/status")["state"], "ready")

    def test_it_describes_itself_without_waking(self):
        before = self.server.ok("/load", b""), self.server.ok("/health")
        self.unload()
        self.unload()
        self.assertEqual(before, ({"state": "ready"}, self.server.ok("/health") | {"loaded": True}))
        self.assertIs(self.server.ok("/health")["loaded"], False)
        for path in ("/v1/models", "/props", "/slots", "/status/experts"):
            self.server.ok(path)
        self.server.ok("/tokenize", {"content": "hello"})
        self.assertRegex(self.server.ok("/metrics"), r"(?s)\nmoraine_ready 1\n.*\nmoraine_loaded 0\n")
        status = self.server.ok("/status")
        self.assertEqual((status["state"], status["memory"]["ram"]["work"]), ("unloaded", 0))
        self.assertEqual(self.server.ok("/load", b""), {"state": "ready"})
        self.assertGreater(self.server.ok("/status")["memory"]["ram"]["work"], 0)

    def test_a_conversation_outlasts_it(self):
        def second_turn(server, between):
            request = ask(CHAT, messages=[user("The code for apple is 4711. " + "The sun is bright. " * 80)])
            request["messages"] += [server.ok(CHAT, request)["choices"][0]["message"], user("What is 17 + 25?")]
            between(server)
            reply = server.ok(CHAT, request)
            return text_of(CHAT, reply), reply["timings"]["cache_n"]

        expected = second_turn(self.start().wait_until_ready(), lambda _: None)
        self.assertGreater(expected[1], 400)
        for arguments in ((), ("--cache-dir", Path(self.server.folder.name) / "cache")):
            self.assertEqual(second_turn(self.start(*arguments).wait_until_ready(), self.unload), expected)

    def test_it_waits_for_a_running_request_and_a_load_cancels_it(self):
        for cancelled in (True, False):
            running = self.hold(self.server.send(CHAT, endless(CHAT, stream=True)))
            self.server.wait_for(running=1)
            unloading = self.hold(self.server.send("/unload", b""))
            time.sleep(0.3)
            self.assertEqual(self.server.ok("/status")["state"], "ready")
            if cancelled:
                self.server.ok("/load", b"")
                self.assertEqual(unloading.getresponse().status, 409)
            running.close()
            self.server.wait_for(running=0, state="ready" if cancelled else "unloaded")
        self.assertEqual(unloading.getresponse().status, 200)

    def test_an_idle_server_unloads_by_itself_and_stops_so(self):
        server = self.start("--idle-unload", "1s").wait_until_ready()
        server.wait_for(state="unloaded")
        self.assertIn(HELLO, text_of(CHAT, server.ok(CHAT, ask(CHAT))))
        server.wait_for(state="unloaded")
        self.assertRegex(server.log(), "(?s)unloaded after.*loaded again after.*unloaded after")


if __name__ == "__main__":
    unittest.main()
