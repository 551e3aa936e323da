"""Bad input, and who may use the server."""

import re
import unittest

from running import APIS, CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, ServerTest, ask, text_of, user

MIB = 1 << 20
PAGE = "https://chat.example.org"


class BadInput(ServerTest):
    arguments = ("--max-context", 256)

    def test_bodies_that_are_not_json_objects(self):
        bodies = {
            b"": "not JSON",
            b'{"a":': "not JSON",
            b'{"a": "\xff"}': "not JSON",
            b"[]": "object",
            b"null": "object",
        }
        bodies |= {
            b'{"a":' * 129 + b"1" + b"}" * 129: "128",
            b"[" * MIB: "128",
            b"[" + b"{}," * 300000 + b"1]": "objects",
        }
        for path in (*APIS, "/tokenize", f"{MESSAGES}/count_tokens"):
            for body, complaint in bodies.items():
                with self.subTest(path, body=body[:20]):
                    self.refused(400, complaint, path, body)

    def test_wrong_fields_are_named_before_any_stream(self):
        common = {"temperature": "hot", "top_p": 1.5, "top_k": 0.5, "max_tokens": 0, "seed": "x", "stop": 5, "n": 2}
        common |= {"logit_bias": {"1": 5}, "reasoning_effort": "huge", "stream_options": [], "model": 4}
        cases = [(api, {key: value}, key) for api in APIS for key, value in common.items()]
        cases += [
            (CHAT, {"messages": [user("Hi"), {"role": "robot"}]}, "messages[1].role"),
            (CHAT, {"messages": [user([{"type": "text", "text": 4}])]}, "messages[0].content[0].text"),
            (
                CHAT,
                {"messages": [user([{"type": "image_url", "image_url": {"url": "data:,"}}])]},
                "messages[0].content[0]",
            ),
            (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
            (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
            (COMPLETIONS, {"prompt": [5, 10**6]}, "prompt[1]"),
            (COMPLETIONS, {"prompt": ["a", "b"]}, "prompt"),
            (COMPLETIONS, {"prompt": ""}, "prompt"),
            (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
            (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "input[0]"),
            (MESSAGES, {"messages": [user([{"type": "image"}])]}, "messages[0].content[0]"),
            (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": "x"}}, "thinking.budget_tokens"),
        ]
        for api, fields, name in cases:
            with self.subTest(api, fields=fields):
                self.refused(400, f"^`{re.escape(name)}` ", api, ask(api, stream=True) | fields)

    def test_no_value_in_any_place_does_harm(self):
        def variants(value):
            yield from (None, True, -1, 1e99, "", "\0", [], [None], {}, [[{}]])
            for key, inner in (
                value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
            ):
                for variant in variants(inner):
                    changed = value.copy()
                    changed[key] = variant
                    yield changed

        call = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "x"}]}
        tools = [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f", "format": {}}]}]
        items = [
            {"type": "reasoning", "encrypted_content": "moraine1.===="},
            call | {"type": "function_call", "namespace": "n"},
        ]
        bodies = {
            "/apply-template": {
                "messages": [{"role": "assistant", "tool_calls": [{"function": call}]}],
                "tools": [{"function": call}],
            },
            f"{MESSAGES}/count_tokens": {
                "messages": [{"role": "assistant", "content": [call]}, user([result])],
                "system": "x",
            },
            f"{RESPONSES}/input_tokens": {
                "input": items,
                "tools": tools,
                "tool_choice": {"type": "custom", "name": "f"},
            },
        }
        for path, body in bodies.items():
            statuses = {self.server.call(path, v)[0].status for v in variants(body) if isinstance(v, dict)}
            self.assertEqual(statuses, {200, 400})

    def test_an_unsupported_keyword_is_refused_by_name(self):
        form = {"type": "json_schema", "schema": {"type": "object", "unevaluatedProperties": False}}
        self.refused(400, "unevaluatedProperties", CHAT, ask(CHAT, response_format=form, stream=True))

    def test_a_prompt_beyond_the_context(self):
        for api in APIS:
            _, error = self.refused(
                400, r"^prompt is too long: 744 tokens > 256 maximum", api, ask(api, "recall_long", stream=True)
            )
            self.assertEqual(error.get("code"), None if api == MESSAGES else "context_length_exceeded")

    def test_large_bodies(self):
        self.refused(413, "64 MiB", CHAT, b"", {"Content-Length": str(64 * MIB + 1)})  # at once
        self.refused(413, "64 MiB", MESSAGES, b" " * (64 * MIB + 1))  # to a client that sends all before it reads
        self.refused(413, "64 MiB", CHAT, (b" " * MIB for _ in range(65)))  # of no stated length

    def test_a_reply_of_pieces_is_bounded(self):
        body = {"content": "1" * (MIB + 1), "with_pieces": True}
        self.refused(400, f"^`content` has {MIB + 1} tokens.* {MIB}", "/tokenize", body)

    def test_a_number_that_is_too_large_is_told_the_upper_limit(self):
        for key in ("seed", "max_tokens"):
            self.refused(400, f"^`{key}` .* to {2**63 - 1}$", CHAT, ask(CHAT) | {key: 2**64 - 1})

    def test_wrong_routes_methods_and_encodings(self):
        self.refused(404, "/v1/embeddings", "/v1/embeddings", {})
        self.assertEqual(self.refused(405, "takes POST", CHAT)[0].getheader("Allow"), "POST")
        self.refused(415, "compressed", CHAT, b"x", {"Content-Encoding": "gzip"})


class WithoutKey(ServerTest):
    arguments = ("--allowed-hosts", "pc.lan, other.lan", "--cors-origins", PAGE)

    def test_hosts(self):
        for host in (
            "localhost:1",
            "127.0.0.1",
            "[::1]:80",
            "192.168.1.7:8080",
            "host.docker.internal:8080",
            "OTHER.lan:5",
        ):
            self.server.ok("/v1/models", headers={"Host": host})
        for host in ("example.org", "localhost.example.org", "127.0.0.1.example.org", "pc.lan.example.org"):
            self.refused(403, "--allowed-hosts", "/health", headers={"Host": host})

    def test_origins(self):
        for origin, shared in ((self.server.url, None), (PAGE, PAGE)):
            reply, _ = self.server.call("/v1/models", headers={"Origin": origin})
            self.assertEqual((reply.status, reply.getheader("Access-Control-Allow-Origin")), (200, shared))
        for origin in ("https://example.org", "null", "http://127.0.0.1:1", f"{PAGE}.net"):
            reply, _ = self.refused(403, "--cors-origins", MESSAGES, ask(MESSAGES), {"Origin": origin})
            self.assertIsNone(reply.getheader("Access-Control-Allow-Origin"))

    def test_settings_that_would_expose_it_are_refused(self):
        cases = {
            ("--host", "0.0.0.0"): "set --api-key",
            ("--cors-origins", "*"): "set --api-key",
            ("--api-key", "a b"): "ASCII",
        }
        cases |= {("--cors-origins", "example.org"): "https://", ("--port", self.server.port): "another --port"}
        for arguments, remedy in cases.items():
            server = self.start(*arguments, status=1)
            server.process.wait()
            self.assertIn(remedy, server.log())


class WithKey(ServerTest):
    arguments = ("--api-key", "s3cret", "--cors-origins", PAGE)

    def test_the_key_is_needed(self):
        for headers in ({}, {"Authorization": "Bearer s3cre"}, {"x-api-key": "s3cret2"}, {"Authorization": "s3cret"}):
            for api in APIS:
                self.refused(401, "API key", api, ask(api), headers)
        for path in ("/status", "/status/experts", "/metrics", "/props", "/v1/models", "/slots"):
            self.refused(401, "API key", path)
        self.server.ok("/props", headers={"x-api-key": "s3cret", "Authorization": "Bearer other"})
        self.assertNotIn("s3cre", self.server.log())

    def test_the_key_can_come_from_the_environment(self):
        server = self.start(MORAINE_API_KEY="hidden").wait_until_ready()
        self.refused(401, "API key", "/props", server=server)
        server.ok("/props", headers={"x-api-key": "hidden"})

    def test_health_and_the_page_need_none(self):
        self.assertTrue(self.server.ok("/health")["api_key"])
        reply, page = self.server.call("/")
        self.assertIn("<html", page)
        self.assertIn("default-src 'none'", reply.getheader("Content-Security-Policy"))
        self.assertEqual(self.server.call("/", method="HEAD")[0].status, 200)

    def test_cursor_comes_through_a_tunnel(self):
        headers = {"Host": "tunnel.example.org", "Authorization": "bearer s3cret"}
        self.assertEqual(text_of(CHAT, self.server.ok(CHAT, ask(CHAT), headers)), HELLO)

    def test_open_webuis_preflight_allows_the_sdks_headers(self):
        wanted = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization,x-stainless-os",
        }
        reply, _ = self.server.call(CHAT, headers=wanted | {"Origin": PAGE}, method="OPTIONS")
        self.assertEqual(
            (reply.status, reply.getheader("Access-Control-Allow-Headers")), (204, "authorization,x-stainless-os")
        )
        self.assertEqual(self.server.call(CHAT, headers=wanted | {"Origin": "null"}, method="OPTIONS")[0].status, 403)


if __name__ == "__main__":
    unittest.main()
