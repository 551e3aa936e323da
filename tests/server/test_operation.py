"""Loading, queueing, cancelling, logging and stopping."""

import contextlib
import os
import re
import signal
import socket
import threading
import time
import unittest

from running import (
    APIS,
    CHAT,
    CHATS,
    COMPLETIONS,
    HELLO,
    MESSAGES,
    RESPONSES,
    ServerTest,
    ask,
    endless,
    events,
    eventually,
    text_of,
    user,
)


def fill(pipe):
    """Makes the next write to it wait. The flag is set on a second description, which nobody shares."""
    second = os.open(f"/proc/self/fd/{pipe}", os.O_WRONLY | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(second, b"\n")
    os.close(second)


class Operation(ServerTest):
    arguments = ("--batch", 1, "--queue", 4, "--prefill", 64)

    def tearDown(self):
        self.doCleanups()
        self.server.wait_for(running=0, waiting=0)

    def occupy(self, server):
        connection = self.hold(server.send(CHAT, endless(CHAT)))
        server.wait_for(running=1)
        return connection

    def last_record(self, requests):
        eventually(lambda: self.server.ok("/status")["totals"]["requests"] == requests, "the record")
        return self.server.ok("/status")["recent"][0]

    def test_closing_cancels_while_waiting_reading_and_writing(self):
        def phase():
            return self.server.ok("/status")["active"][-1:]

        long_prompt = {"prompt": list(range(300, 1000)) * 300}
        for stream in (False, True):
            for name, body in (
                ("waiting", ask(COMPLETIONS)),
                ("reading", long_prompt),
                ("writing", endless(COMPLETIONS)),
            ):
                with self.subTest(name, stream=stream):
                    requests = self.server.ok("/status")["totals"]["requests"]
                    other = self.occupy(self.server) if name == "waiting" else None
                    connection = self.hold(self.server.send(COMPLETIONS, body | {"stream": stream}))
                    eventually(lambda name=name: any(task["phase"] == name for task in phase()), name)
                    connection.close()
                    record = self.last_record(requests + 1)
                    self.assertEqual((record["finish"], record["predicted_n"] > 0), ("cancelled", name == "writing"))
                    if other:
                        other.close()
                        self.last_record(requests + 2)

    def test_a_full_queue_answers_429_and_silent_streams_are_kept_alive(self):
        busy = self.occupy(self.server)
        replies = {api: self.hold(self.server.send(api, ask(api, stream=True))).getresponse() for api in APIS}
        for api in APIS:
            self.assertEqual(self.refused(429, "--queue", api, ask(api))[0].getheader("Retry-After"), "2")
        self.server.process.send_signal(signal.SIGSTOP)  # the silence passes without any work
        time.sleep(5)
        self.server.process.send_signal(signal.SIGCONT)
        signs = {CHAT: [b": keep-alive\n"], COMPLETIONS: [b": keep-alive\n"] * 2, MESSAGES: [b"event: ping\n"]}
        for api, lines in (signs | {RESPONSES: [b"event: response.in_progress\n"] * 2}).items():
            for line in lines:
                self.assertIn(line, replies[api])
        busy.close()
        for api, reply in replies.items():
            self.assertEqual("".join(text_of(api, event) for event in events(reply)), HELLO)

    def test_a_reader_that_stalls_holds_up_nobody(self):
        body = ask(RESPONSES, stream=True, metadata={"echoed": "x" * (12 << 20)})  # more than sockets hold
        stalled = self.hold(self.server.send(RESPONSES, body)).getresponse()
        self.assertEqual(text_of(CHAT, self.server.ok(CHAT, ask(CHAT))), HELLO)
        self.assertEqual("".join(text_of(RESPONSES, event) for event in events(stalled)), HELLO)

    def test_the_log_the_status_and_the_metrics_count_without_any_text(self):
        def metrics():
            text = self.server.ok("/metrics") + self.server.ok("/metrics/prometheus")
            return {
                name: float(value) for name, value in (line.split() for line in text.splitlines() if line[0] != "#")
            }

        before = metrics()
        self.refused(400, "role", CHAT, {"messages": [{"role": "zebra"}]})
        self.server.ok(CHAT, ask(CHAT, messages=[user("Repeat: zebra")], max_tokens=2))
        change = {name: value - before[name] for name, value in metrics().items()}
        names = ["vllm:generation_tokens_total", "llamacpp:tokens_predicted_total", "moraine_refusals_total"]
        names += ['vllm:request_success_total{finished_reason="length"}', "vllm:time_to_first_token_seconds_count"]
        self.assertEqual([change[name] for name in names], [2, 2, 1, 1, 1])
        status = self.server.ok("/metrics", headers={"Accept": "application/json"})
        line = rf"#{status['recent'][0]['id']} chat length: .* prefill \d+ at \d+/s, decode 2 at [\d.]+/s; .*file reads"
        eventually(lambda: re.search(line, self.server.log()), "the log's line")
        self.assertNotIn("zebra", self.server.log() + str(status))
        self.assertGreater(status["memory"]["ram"]["dense"], 0)
        eventually(lambda: self.server.ok("/status")["memory"]["ram"]["sequences"] > 0, "the context's RAM")
        layers, model = self.server.ok("/status/experts")["layers"], status["model"]
        self.assertEqual(len(layers), model["layers"])
        self.assertRegex("".join(layers), f"^[RD]{{{model['layers'] * model['experts_per_layer']}}}$")

    def test_the_port_opens_before_the_model_loads_and_a_blocked_log_stops_nothing(self):
        reserved = self.hold(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        reader, writer = os.pipe()
        log = self.hold(os.fdopen(reader, "rb"))
        fill(writer)  # it waits to print its address, just before it loads
        server = self.start(port=reserved.getsockname()[1], stderr=writer)
        self.addCleanup(threading.Thread(target=log.read).start)
        self.addCleanup(os.close, writer)
        self.assertEqual(eventually(server.health, "the port"), 503)
        self.assertEqual(set(server.call("/health")[1]["loading"]), {"stage", "done", "total"})
        self.assertEqual([server.ok("/status")[key] for key in ("state", "plan")], ["loading", None])
        self.refused(503, "loading", MESSAGES, ask(MESSAGES), server=server)
        self.assertTrue(any(b"ready" in line for line in log))
        server.wait_until_ready()
        fill(writer)
        for _ in range(3):
            self.assertEqual(text_of(CHAT, server.ok(CHAT, ask(CHAT))), HELLO)

    def test_sigterm_drains(self):
        server = self.start("--batch", 1).wait_until_ready()
        busy = self.occupy(server)
        waiting = self.hold(server.send(CHAT, ask(CHAT, "count", stream=True))).getresponse()
        server.process.terminate()
        eventually(lambda: server.health() == 503, "draining")
        self.refused(503, "shutting down", MESSAGES, ask(MESSAGES), server=server)
        busy.close()
        self.assertEqual("".join(text_of(CHAT, event) for event in events(waiting)), CHATS["count"]["content"])
        server.process.wait()

    def test_ctrl_c_ends_answers_with_an_error(self):
        server = self.start("--batch", 2).wait_until_ready()
        whole = self.occupy(server)
        replies = {api: self.hold(server.send(api, endless(api, stream=True))).getresponse() for api in APIS}
        server.process.send_signal(signal.SIGINT)
        self.assertEqual(whole.getresponse().status, 503)
        for api, reply in replies.items():
            last = list(events(reply))[-1]
            if api == RESPONSES:
                self.assertEqual((last["type"], last["response"]["error"]["code"]), ("response.failed", "server_error"))
            else:
                self.assert_error(api, last, "stopped")
        server.process.wait()

    def test_options_set_defaults_and_a_ceiling(self):
        server = self.start("--think", "off", "--max-new", 3, "--model-name", "mine").wait_until_ready()
        reply = server.ok(CHAT, {"messages": [user("Hello!")], "max_tokens": 100})
        self.assertEqual((reply["model"], text_of(CHAT, reply)), ("mine", "Hello! I"))


if __name__ == "__main__":
    unittest.main()
