"""The HAProxy configuration that is shipped, in front of two servers on the loopback interface."""

import http.client
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import unittest

from harness import CPU, GREEDY, ROOT, TIMEOUT, ProgramTest

sys.path.append(str(ROOT / "tests" / "server"))
from running import Server  # noqa: E402

HAPROXY = shutil.which("haproxy") or shutil.which("/usr/sbin/haproxy")
KEY = "a-key-for-this-test"


def ask(port, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)
    try:
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"} | (headers or {})
        connection.request(method, path, body and json.dumps(body), headers)
        answer = connection.getresponse()
        return answer.status, answer.getheader("X-Replica"), answer.read()
    finally:
        connection.close()


@unittest.skipUnless(HAPROXY, "needs haproxy")
class Replicas(ProgramTest):
    def start_server(self):
        server = Server(*CPU, *GREEDY, "--api-key", KEY, "--think", "off", "--max-context", 1024)
        self.addCleanup(lambda: server.close(-signal.SIGKILL if server is self.killed else 0))
        return server.wait_until_ready()

    def setUp(self):
        """Only the addresses are changed."""
        super().setUp()
        self.servers, self.killed = {}, None
        text = (ROOT / "packaging" / "haproxy.cfg").read_text("utf-8")
        for name in ["one", "two"]:
            server = self.servers[name] = self.start_server()
            text = re.sub(rf"(?m)(?<=server {name} )\S+$", f"127.0.0.1:{server.port}", text)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
            text = re.sub(r"(?<=bind )\S+", f"fd@{listener.fileno()}", text)
            hosts = re.findall(r"(?m)^\s*server \S+ ([^:\s]+)", text)
            self.assertEqual(hosts, ["127.0.0.1"] * 2)
            command = [HAPROXY, "-q", "-db", "-f", self.write("haproxy.cfg", text.encode())]
            balancer = subprocess.Popen(command, pass_fds=[listener.fileno()])
        self.addCleanup(balancer.wait)
        self.addCleanup(balancer.kill)

    def turn(self, messages, text, headers=None, **fields):
        """Returns the server's name, and the tokens that it did not have to read."""
        messages.append({"role": "user", "content": text})
        body = {"messages": messages, "max_tokens": 12} | fields
        status, replica, data = ask(self.port, "POST", "/v1/chat/completions", body, headers)
        self.assertEqual(status, 200, data)
        answer = json.loads(data)
        messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
        return replica, answer["usage"]["prompt_tokens_details"]["cached_tokens"], answer["usage"]["prompt_tokens"]

    def test_conversations_spread_out_stay_put_and_survive_a_server(self):
        system = [{"role": "system", "content": "Be brief."}]
        chats = [system * (number % 2) for number in range(8)]
        first = [self.turn(chat, f"The code for apple is 482{number}.") for number, chat in enumerate(chats)]
        self.assertEqual({replica for replica, _, _ in first}, {"one", "two"})
        for chat, (home, _, length) in zip(chats, first):
            replica, cached, _ = self.turn(chat, "What is the code for apple?")
            self.assertEqual((replica, cached >= length), (home, True))

        self.killed = self.servers["one"]
        self.killed.process.kill()
        self.killed.process.wait()
        moved = next(chat for chat, (home, _, _) in zip(chats, first) if home == "one")
        self.assertEqual(self.turn(moved, "What is the code for apple?")[0], "two")

    def test_a_name_from_the_client_goes_before_the_text(self):
        forms = [
            lambda name: {"headers": {"X-Session-Id": name}},
            lambda name: {"prompt_cache_key": name},
            lambda name: {"metadata": {"user_id": name}},
        ]
        for form in forms:
            homes = [{self.turn([], text, max_tokens=1, **form(name))[0] for text in "123"} for name in "abcde"]
            self.assertEqual({frozenset(home) for home in homes}, {frozenset(["one"]), frozenset(["two"])})


if __name__ == "__main__":
    unittest.main(verbosity=2)
