"""An agent's turn is not lost: not to its history, to tools that load late, or to the model's slips.

The requests have the forms that Claude Code and Codex send."""

import base64
import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests" / "tools"))

from gguf_reader import read_file  # noqa: E402
from random_model import write_file  # noqa: E402
from running import APIS, CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, ServerTest, ask, text_of, user  # noqa: E402

CHAT_APIS = (CHAT, RESPONSES, MESSAGES)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
CODEX_SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": QUERY}
FORECAST = {"type": "function", "name": "forecast", "description": "Of the sky.", "parameters": CITY}
SVG = base64.b64encode(b'<svg xmlns="http://www.w3.org/2000/svg"/>').decode()
ATTACHMENTS = (
    {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="}},
    {"type": "image", "source": {"type": "base64", "media_type": "image/svg+xml", "data": SVG}},
    {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}},
    {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
    {"type": "input_file", "file_id": "file-1"},
    {"type": "hologram"},
)


def assistant(content):
    return {"role": "assistant", "content": content}


def chat(api, messages, **fields):
    return {"input" if api == RESPONSES else "messages": messages, "enable_thinking": False, **fields}


class Requests(ServerTest):
    def count(self, body):
        return self.server.ok(f"{MESSAGES}/count_tokens", body)["input_tokens"]

    def test_the_reply_echoes_the_models_name(self):
        for api in APIS:
            for name in ("moraine", 'a "b"\n'):
                self.assertEqual(self.server.ok(api, ask(api, model=name, max_tokens=1))["model"], name)
                event = self.server.ok(api, ask(api, model=name, max_tokens=1, stream=True))[0]
                self.assertEqual(event.get("message", event.get("response", event))["model"], name)
            self.assertEqual(self.server.ok(api, ask(api, max_tokens=1))["model"], "pico")

    def test_an_effort_alone_does_not_make_messages_think(self):
        body = {"messages": [user("Hello!")], "max_tokens": 32000, "output_config": {"effort": "high"}}
        self.assertEqual(self.server.ok(MESSAGES, body)["content"], [{"type": "text", "text": HELLO}])
        reply = self.server.ok(MESSAGES, body | {"thinking": {"type": "adaptive"}})
        self.assertEqual(reply["content"][0]["type"], "thinking")

    def test_the_servers_thinking_budget_applies_where_a_request_has_none(self):
        limited = self.start("--think-budget", 5).wait_until_ready()

        def tokens(server, api, **fields):
            reply = server.ok(api, chat(api, [user("What is 58 + 67?")], enable_thinking=True, **fields))
            self.assertEqual(text_of(api, reply), "58 + 67 = 125")
            return reply["timings"]["predicted_n"]

        for api in CHAT_APIS:
            five, nine, whole = (tokens(self.server, api, thinking_budget_tokens=n) for n in (5, 9, -1))
            self.assertLess(five, nine)
            self.assertLess(nine, whole)
            self.assertEqual(tokens(limited, api), five)
            self.assertEqual(tokens(limited, api, max_tokens=32000, thinking={"type": "adaptive"}), five)
            self.assertEqual(tokens(limited, api, thinking_budget_tokens=9), nine)
            self.assertEqual(tokens(limited, api, thinking_budget_tokens=-1), whole)

    def test_a_repetition_may_be_as_long_as_the_prompts(self):
        reply = self.server.ok(COMPLETIONS, {"prompt": "!" * 900})  # which pico goes on with for ever
        self.assertEqual(
            (text_of(COMPLETIONS, reply), reply["choices"][0]["finish_reason"]), ("!" * (900 + 256), "length")
        )

    def test_the_assistants_last_text_is_continued(self):
        start = [user("What is the capital of France?"), assistant("The capital of")]
        for api in CHAT_APIS:
            self.assertEqual(text_of(api, self.server.ok(api, chat(api, start))), " France is Paris.")
        for body in (
            {"messages": start, "continue_final_message": False},
            {"messages": start, "add_generation_prompt": True},
            {"messages": start, "response_format": {"type": "json_object"}},
            {"input": [start[0], start[1] | {"status": "completed"}]},
        ):
            self.assertIn("The capital of<|im_end|>", self.prompt(**body))

    def test_unreadable_attachments_are_refused_only_while_they_can_be_taken_back(self):
        for part in ATTACHMENTS:
            asked = user([{"type": "text", "text": "Look"}, part])
            for api in CHAT_APIS:
                with self.subTest(api, part=part):
                    for after in ([], [{"role": "system", "content": "Be brief."}]):
                        self.refused(400, r"\[0\]\.content\[1\]", api, chat(api, [asked, *after]))
                    self.server.ok(api, chat(api, [asked, assistant("No."), user("Hi")], max_tokens=1))
            for history in ([asked, assistant("No.")], [asked], [user("Draw"), assistant([part])]):
                self.assertIn("was left out here", self.prompt(messages=[*history, user("Hi")]))
            call = assistant([{"type": "tool_use", "id": "1", "name": "Read", "input": {}}])
            result = {"type": "tool_result", "tool_use_id": "1", "content": "Read."}
            beside, alone = (
                self.count({"messages": [user("Hi"), call, user(blocks)]}) for blocks in ([result, part], [result])
            )
            self.assertGreater(beside, alone)

    def test_claude_codes_tool_search_keeps_the_prefix_and_shows_the_schema(self):
        search, write = {"name": "ToolSearch", "input_schema": QUERY}, {"name": "Write", "input_schema": {}}
        forecast = {"name": "forecast", "description": "Of the sky.", "input_schema": CITY, "defer_loading": True}
        messages = [user("Call ToolSearch with query=sky")]
        first = self.server.ok(MESSAGES, {"messages": messages, "tools": [search, write], "max_tokens": 80})
        call = {"type": "tool_use", "id": "1", "name": "ToolSearch", "input": {"query": "sky"}}

        def found(content):
            result = {"type": "tool_result", "tool_use_id": "1", "content": content}
            return {"messages": [*messages, assistant([call]), user([result])], "max_tokens": 1}

        body = found([{"type": "tool_reference", "tool_name": "forecast"}]) | {"tools": [search, forecast, write]}
        timings = self.server.ok(MESSAGES, body)["timings"]
        self.assertGreaterEqual(timings["cache_n"], first["usage"]["input_tokens"] - 8)
        definition = {"type": "function", "function": {key: FORECAST[key] for key in list(FORECAST)[1:]}}
        shown = f"You now have access to the following functions:\n<tools>\n{json.dumps(definition)}\n</tools>"
        self.assertEqual(self.count(body), self.count(found(shown) | {"tools": [search, write]}))

    def test_deferred_tools_that_cannot_be_found_are_shown(self):
        plain, search = {"name": "forecast", "input_schema": CITY}, {"name": "find", "input_schema": QUERY}
        hosted = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
        for others, fields in (
            ([], {}),
            ([search, hosted], {}),
            ([search], {"tool_choice": {"type": "tool", "name": "forecast"}}),
        ):
            tools = ([*others, plain], [*others, plain | {"defer_loading": True}])
            self.assertEqual(*(self.count({"messages": [user("Hi")], "tools": each, **fields}) for each in tools))
        for search, shown in ((CODEX_SEARCH, False), ({"type": "tool_search"}, True), ({"name": "f"}, True)):
            prompt = self.prompt(input="Hi", tools=[search, FORECAST | {"defer_loading": True}])
            self.assertEqual("Of the sky." in prompt, shown)

    def test_codexs_tool_search_reaches_the_model_both_ways(self):
        items = [user("Call tool_search with query=sky")]
        body = chat(RESPONSES, items, tools=[CODEX_SEARCH], tool_choice="required", max_tokens=200)
        (call,) = self.server.ok(RESPONSES, body | {"parallel_tool_calls": False})["output"]
        self.assertEqual(
            (call["type"], call["execution"], [*call["arguments"]]), ("tool_search_call", "client", ["query"])
        )
        events = self.server.ok(RESPONSES, body | {"stream": True, "parallel_tool_calls": False})
        self.assertEqual([event["item"]["arguments"] for event in events[2:-1]], [{}, call["arguments"]])

        space = {"type": "namespace", "name": "sky", "tools": [FORECAST | {"defer_loading": True}]}
        output = {"type": "tool_search_output", "call_id": call["call_id"], "execution": "client", "tools": [space]}
        before = self.prompt(**body)
        body["input"] = [*items, call, output]
        self.assertRegex(
            self.prompt(**body).removeprefix(before), r'(?s)^<tool_call>.*<tool_response>.*"sky__forecast"'
        )
        body["input"] += [call, output]
        choice = {"type": "function", "namespace": "sky", "name": "forecast"}
        item = self.server.ok(RESPONSES, body | {"tool_choice": choice})["output"][0]
        self.assertEqual((item["namespace"], item["name"]), ("sky", "forecast"))
        timings = self.server.ok(RESPONSES, body | {"tools": [], "tool_choice": "auto", "max_tokens": 1})["timings"]
        self.assertLess(timings["prompt_n"], 10)  # compaction

    def test_tools_that_are_added_later_keep_the_prefix(self):
        start = [user("Hi"), assistant("Yes?")]
        added = {"type": "additional_tools", "role": "developer", "tools": [FORECAST]}
        prompt = self.prompt(input=[*start, added, user("On")], tools=[{"name": "f"}])
        self.assertGreater(prompt.index("Of the sky."), prompt.index("Yes?"))

    def test_a_strict_tool_may_have_keywords_that_cannot_be_enforced(self):
        for city, calls in (({"not": {"pattern": "Rome"}}, 1), ({"not": {"pattern": "Paris"}}, 0)):
            schema = CITY | {"properties": {"city": {"type": "string", **city}, "days": {"uniqueItems": True}}}
            tool = {"name": "get_weather", "strict": True, "parameters": schema}
            body = chat(CHAT, [user("Call get_weather with city=Paris")], tools=[tool], max_tokens=80)
            choice = self.server.ok(CHAT, body)["choices"][0]
            self.assertEqual(len(choice["message"].get("tool_calls", [])), calls, choice)
            self.assertEqual(choice["finish_reason"], "tool_calls" if calls else "length")
            self.assertIn("Paris", json.dumps(choice))

    def test_other_servers_routes_are_named_as_such(self):
        for path, body, pattern in (
            ("/v1/embeddings", {"input": "Hi"}, "embeddings or reranking"),
            ("/api/embed", {}, "embeddings or reranking"),
            ("/api/tags", None, "Ollama's API"),
            ("/api/chat", {}, "Ollama's API"),
            ("/v1/audio/speech", {}, "only generates text"),
            ("/v1/responses/resp_1", None, "stores nothing"),
            ("/infill", {}, "/v1/completions"),
        ):
            self.assertNotIn("base URL", self.refused(404, pattern, path, body)[1]["message"])
        for path in ("/v1/v1/chat/completions", "/api/v1/chat/completions"):
            self.refused(404, "base URL", path, {})
        for path in ("/models/load", "/models/unload"):
            self.refused(501, "POST /load or /unload", path, {"model": "pico"})

    def test_every_form_of_tool_is_shown_with_its_name(self):
        tools = [CODEX_SEARCH | {"function": {}}, {"type": "custom", "custom": {"name": "f", "input_schema": {}}}]
        self.assertRegex(self.prompt(input="Hi", tools=tools), r'(?s)"name": "tool_search".*"function": {"name": "f"')

    def test_a_hosted_search_is_not_left_to_the_model(self):
        hosted = {"type": "web_search_20250305", "name": "web_search"}
        self.refused(400, "runs none", MESSAGES, ask(MESSAGES, tools=[hosted]))
        self.refused(400, "runs none", RESPONSES, ask(RESPONSES, tools=[{"type": "web_search"}]))
        choice = {"type": "tool", "name": "web_search"}
        self.refused(400, "web_search", MESSAGES, ask(MESSAGES, tools=[hosted, FORECAST], tool_choice=choice))


def write_slipping_pico(path):
    """With two rows of its head swapped, pico ends its turn where it would close its thinking."""
    (keys, tensors), (_, more) = (read_file(shard) for shard in sorted((ROOT / "models" / "pico").glob("pico-*.gguf")))
    tensors += more
    tokens = keys["tokenizer.ggml.tokens"][1]
    index, head = next((i, tensor) for i, tensor in enumerate(tensors) if tensor.name == "output.weight")
    size = len(head.data) // head.dims[1]
    rows = [head.data[at : at + size] for at in range(0, len(head.data), size)]
    a, b = tokens.index("</think>"), tokens.index("<|im_end|>")
    rows[a], rows[b] = rows[b], rows[a]
    tensors[index] = head._replace(data=b"".join(rows))
    write_file(path, {key: value for key, value in keys.items() if not key.startswith("split.")}, tensors)


class Slips(ServerTest):
    @classmethod
    def setUpClass(cls):
        cls.model = Path(cls.enterClassContext(tempfile.TemporaryDirectory())) / "slipping.gguf"
        write_slipping_pico(cls.model)
        cls.arguments = (cls.model,)
        super().setUpClass()

    def test_an_end_of_turn_inside_the_thinking_only_closes_it(self):
        for api in CHAT_APIS:
            body = chat(api, [user("Hello!")], enable_thinking=True, max_tokens=60)
            self.assertRegex(text_of(api, self.server.ok(api, body)), f"^{HELLO}")
            self.assertRegex(text_of(api, self.server.ok(api, body | {"json_schema": {"const": 7}})), "^7")
        command = [
            os.environ["MORAINE"],
            "run",
            self.model,
            "--devices",
            "cpu",
            "--temperature",
            "0",
            "--max-new",
            "60",
        ]
        environment = {"MORAINE_HOME": self.server.folder.name}
        answer = subprocess.run([*command, "-p", "Hello!"], env=environment, input=b"", capture_output=True, check=True)
        self.assertRegex(answer.stdout.decode(), f"^{HELLO}")


if __name__ == "__main__":
    unittest.main()
