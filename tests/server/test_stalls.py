"""One client cannot stall the others. The loads are the benchmark's; the checks are of work and order, not of time."""

import contextlib
import json
import os
import resource
import select
import sys
import time
import unittest
from pathlib import Path

from running import CHAT, HELLO, MESSAGES, PICO, Server, ask, eventually, text_of

sys.path.append(str(Path(__file__).resolve().parents[2] / "bench"))
import stalls
from stalls import MIB, Clients


def has_reply(connection):
    return bool(select.select([connection.sock], [], [], 0)[0])


class Stalls(unittest.TestCase):
    def setUp(self):
        self.server = Server(*PICO, "--max-context", 4096, "--image-max-tokens", 64)
        self.addCleanup(self.server.close)
        self.server.wait_until_ready()
        self.clients = Clients(self.server.port)
        self.addCleanup(self.clients.close)
        self.assert_answers()

    def assert_answers(self):
        self.assertEqual(text_of(CHAT, self.server.ok(CHAT, ask(CHAT))), HELLO)

    def assert_logged(self, words):
        eventually(lambda: words in self.server.log(), words)

    def spent(self):
        """The server's processor time."""
        return time.clock_gettime(~self.server.process.pid << 3 | 2)

    def spent_at_rest(self):
        while True:
            before = self.spent()
            time.sleep(0.5)
            if self.spent() - before < 0.01:
                return self.spent()

    def cost(self, path, body, status=200):
        before = self.spent()
        reply, data = self.server.call(path, body)
        self.assertEqual(reply.status, status, str(data)[:300])
        return self.spent() - before

    def cost_after_hanging_up(self, work):
        """Once the server has done so many seconds of work."""
        start = self.spent()
        eventually(lambda: self.spent() > start + work, "the work to start")
        self.clients.close()
        before = self.spent()
        return self.spent_at_rest() - before

    # ---- Processor time ----

    def test_a_light_request_overtakes_heavy_schemas_which_end_with_their_clients(self):
        one = self.cost(CHAT, stalls.schema_request())
        before = self.spent()
        stalls.schemas(self.clients)
        self.server.ok(CHAT, stalls.light_request())
        patterned = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": "^[a-z]+$"}}}
        self.server.ok(CHAT, stalls.chat("Hello!", response_format=patterned))
        self.clients.close()
        self.assertLess(self.spent_at_rest() - before, 20 * one)

    def test_heavy_requests_all_get_their_answers(self):
        for connection in [self.clients.send(CHAT, stalls.schema_request()) for _ in range(5)]:
            self.assertEqual(connection.getresponse().status, 200)

    def test_other_answers_do_not_wait_for_slow_masks(self):
        self.clients.send(CHAT, stalls.ambiguous_request(1000))
        eventually(lambda: any(task["predicted_n"] for task in self.server.ok("/status")["active"]), "its start")
        self.clients.send(CHAT, ask(CHAT, ignore_eos=True))
        self.server.wait_for(running=2)
        before = [task["predicted_n"] for task in self.server.ok("/status")["active"]]

        def progress():
            slow, quick = (
                task["predicted_n"] - n for task, n in zip(self.server.ok("/status")["active"], before, strict=True)
            )
            return slow >= 20 and (slow, quick)

        slow, quick = eventually(progress, "tokens")
        self.assertGreater(quick, 1.5 * slow)  # in the same passes they would be equal
        self.clients.close()
        self.server.wait_for(running=0, waiting=0)

    def test_slow_masks_give_the_same_answer_with_drafts(self):
        drafting = Server(*PICO, "--spec", 8)
        self.addCleanup(drafting.close)
        body = stalls.ambiguous_request(40)
        plain, drafted = (server.ok(CHAT, body) for server in (self.server, drafting.wait_until_ready()))
        self.assertRegex(text_of(CHAT, plain), '^"[a-z ]{39,}$')
        self.assertEqual(text_of(CHAT, drafted), text_of(CHAT, plain))
        self.assertGreater(drafted["timings"]["draft_n"], 0)

    def test_work_ends_when_the_client_leaves_on_every_route(self):
        text = stalls.text_request()

        def pictures(salt):
            parts = [stalls.picture_request(f"{salt}{i}", 4000)["messages"][0]["content"][0] for i in range(12)]
            return stalls.chat(parts)

        reals = [{"name": "f", "input_schema": {"default": [1 / 3] * 100_000}}]
        cases = (
            (CHAT, lambda _: text, 400),
            (f"{MESSAGES}/count_tokens", lambda _: {"messages": text["messages"]}, 200),
            ("/tokenize", lambda _: {"content": "é́犬" * 2_000_000}, 400),
            ("/detokenize", lambda _: {"tokens": [300] * 1_000_000}, 200),
            ("/apply-template", pictures, 200),
            (f"{MESSAGES}/count_tokens", lambda _: {"messages": ask(MESSAGES)["messages"], "tools": reals}, 200),
        )
        for path, make, status in cases:
            with self.subTest(path):
                whole = self.cost(path, make("first"), status)
                body = json.dumps(make("second")).encode()
                before = self.spent()
                self.clients.send(path, body)
                self.clients.close()
                eventually(lambda before=before: self.spent() > before, "the work to start")
                self.assertLess(self.spent_at_rest() - before, whole / 2)

    def test_following_a_tools_references_ends_when_the_client_leaves(self):
        def any_of(name):
            return {"anyOf": [{"$ref": f"#/$defs/{name}"}] * 24}

        parts = {"a": {"enum": [0.5] * 256}, "b": any_of("a"), "c": any_of("b"), "d": any_of("c")}
        tool = {"name": "f", "parameters": {"$defs": parts, "properties": {"p": any_of("d")}}}
        body = ask(CHAT, tools=[tool], tool_choice={"type": "function", "name": "missing"})  # refused after that
        whole = self.cost(CHAT, body, 400)
        self.clients.send(CHAT, body)
        self.assertLess(self.cost_after_hanging_up(whole / 10), whole / 3)

    def test_a_namespaces_name_cannot_multiply_a_request(self):
        members = [{"type": "function", "name": f"f{i}"} for i in range(4000)]
        reply, data = self.server.call(
            CHAT, ask(CHAT, tools=[{"type": "namespace", "name": "n" * 2000, "tools": members}])
        )
        self.assertEqual(reply.status, 400)
        self.assertIn("`tools[0].name` has 2000 bytes", data["error"]["message"])

    # ---- Pictures ----

    def decode_for_the_encoder(self, body):
        connection = self.clients.send(CHAT, body)
        self.server.wait_for(running=1)
        return connection

    def test_the_engine_does_not_wait_for_a_decoder(self):
        small = stalls.picture_request("small", 64)
        heavy = self.decode_for_the_encoder(stalls.picture_request("large"))
        self.server.ok(CHAT, ask(CHAT, max_tokens=1))
        self.server.ok(CHAT, small)
        self.assertEqual([task["prompt_done"] for task in self.server.ok("/status")["active"]], [0])
        self.assertEqual(heavy.getresponse().status, 200)

    def test_a_decoder_stops_when_its_request_is_cancelled(self):
        self.cost("/apply-template", stalls.picture_request("whole"))  # only a file that is new is checked
        whole = self.cost(CHAT, stalls.picture_request("whole"))
        self.decode_for_the_encoder(stalls.picture_request("cancelled"))
        self.assertLess(self.cost_after_hanging_up(whole / 20), whole / 5)

    def test_a_picture_is_checked_anew_under_another_salt(self):
        """Or the time of a reply would tell whether another client has sent it."""
        body = stalls.picture_request("secret", 4000)
        first = self.cost("/apply-template", body | {"cache_salt": "mine"})
        self.assertLess(self.cost("/apply-template", body | {"cache_salt": "mine"}), first / 3)
        for fields in ({"cache_salt": "yours"}, {"cache_prompt": False}, {}, {"cache_prompt": False}):
            with self.subTest(**fields):
                self.assertGreater(self.cost("/apply-template", body | fields), first / 3)

    # ---- RAM ----

    def test_an_unfinished_upload_counts_as_its_bytes(self):
        stalls.unfinished_braces(self.clients)
        self.spent_at_rest()
        self.assert_answers()
        self.server.ok("/tokenize", {"content": "{" * 300_000})

    def test_unfinished_uploads_give_way(self):
        stalls.unfinished_uploads(self.clients)
        self.assert_answers()
        self.server.ok("/tokenize", b'{"content": "a"}' + b" " * (20 * MIB))
        self.assert_logged("the RAM for requests is used up")

    def test_answers_that_fill_the_request_memory_leave_room_for_light_requests(self):
        def padded(size, **fields):
            return json.dumps(ask(CHAT, **fields)).encode() + b" " * (size * MIB)

        self.server = Server(*PICO, "--batch", 1)
        self.addCleanup(self.server.close)
        clients = Clients(self.server.wait_until_ready().port)
        self.addCleanup(clients.close)
        for count, size in enumerate((60, 29)):
            clients.send(CHAT, padded(size, ignore_eos=True))
            self.server.wait_for(running=1, waiting=count)
        reply, data = self.server.call("/apply-template", padded(10))
        self.assertEqual((reply.status, data["error"]["code"]), (429, "bodies_too_large"))
        self.server.ok("/apply-template", padded(3))
        clients.close()
        self.server.wait_for(running=0, waiting=0)
        self.server.ok("/apply-template", padded(10))

    def test_a_body_in_chunks_that_never_ends_is_cut_off(self):
        connection = self.clients.connect()
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n")
        with self.assertRaises(ConnectionError):
            for _ in range(200):
                connection.sendall(b"100000\r\n" + bytes(MIB) + b"\r\n")

    # ---- Connections ----

    def test_idle_silent_and_slow_connections_give_way_but_no_answer_does(self):
        def slow_uploads(clients):
            for _ in range(300):
                clients.send(CHAT, b"{", unsent=1)

        self.server = Server(*PICO)
        self.addCleanup(self.server.close)
        self.server.wait_until_ready()
        with contextlib.closing(self.server.send(CHAT, ask(CHAT, ignore_eos=True))) as answer:
            self.server.wait_for(running=1)
            for load in (stalls.idle_connections, stalls.silent_connections, slow_uploads):
                with self.subTest(load.__name__), Clients(self.server.port) as clients:
                    load(clients)
                    self.assertEqual(self.server.health(), 200)
                    self.assert_answers()
            self.assertFalse(has_reply(answer))
        self.assertIn(self.server.log().count("all 288 connections are in use"), range(1, 20))

    def limit_descriptors(self, spare):
        pid = self.server.process.pid
        self.spent_at_rest()
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        first_free = min(set(range(100)) - set(map(int, os.listdir(f"/proc/{pid}/fd"))))
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (first_free + spare, limits[1]))
        return lambda: resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)

    def test_idle_connections_give_up_their_file_descriptors(self):
        self.addCleanup(self.limit_descriptors(10))
        for _ in range(30):
            self.clients.connect()
        self.assert_answers()
        self.assert_logged("out of file descriptors")

    def test_waiting_for_a_file_descriptor_costs_no_processor_time(self):
        lift = self.limit_descriptors(0)
        self.addCleanup(lift)
        before = self.spent()
        waiting = self.clients.send("/health")
        time.sleep(2)
        self.assertLess(self.spent() - before, 0.1)
        self.assertEqual(self.server.log().count("out of file descriptors"), 1)
        lift()
        self.assertEqual(waiting.getresponse().status, 200)


if __name__ == "__main__":
    unittest.main()
