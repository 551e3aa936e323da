"""What each field does, and the habits of the clients that people use."""

import json
import math
import unittest

from running import APIS, CHAT, CHATS, COMPLETIONS, HELLO, MESSAGES, RESPONSES, ServerTest, ask, text_of, user

WEATHER = CHATS["tool_call"]["tools"][0]
FLAT_WEATHER = {"type": "function", **WEATHER["function"]}
ADD = CHATS["tool_call_think"]["tools"][1]
DOCUMENT = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
NOTE = "[A sound, video or file was left out here: this model cannot read it.]"


class Fields(ServerTest):
    arguments = ("--max-context", 1000)

    def chat(self, name="hello", **fields):
        return self.server.ok(CHAT, ask(CHAT, name, **fields))

    def test_prompts_are_the_templates(self):
        for name, case in CHATS.items():
            with self.subTest(name):
                body = {"messages": case["messages"], "tools": case["tools"], "chat_template_kwargs": case["options"]}
                self.assertEqual(self.prompt(**body), case["prompt"])

    def test_added_tokens_count_in_raw_text_but_not_in_messages(self):
        case = CHATS["emoji"]
        self.assertEqual(self.server.ok("/tokenize", {"content": case["prompt"]})["tokens"], case["prompt_tokens"])
        self.assertEqual(self.server.ok("/detokenize", {"tokens": case["reply_tokens"]})["content"], case["reply"])
        for prompt in (case["prompt"], [case["prompt"]], case["prompt_tokens"], [case["prompt_tokens"]]):
            self.assertEqual(text_of(COMPLETIONS, self.server.ok(COMPLETIONS, {"prompt": prompt})), case["content"])
        for tag in ("</think>", "<|im_end|>"):
            plain = self.server.ok("/tokenize", {"content": tag, "parse_special": False})["count"]
            counts = [
                self.server.ok(f"{MESSAGES}/count_tokens", {"messages": [user(t)]})["input_tokens"] for t in (tag, "a")
            ]
            self.assertGreater(plain, 1)
            self.assertEqual(counts[0] - counts[1], plain - 1)

    def test_pieces_that_split_a_character_are_bytes(self):
        pieces = [t["piece"] for t in self.server.ok("/tokenize", {"content": "a🚀", "with_pieces": True})["tokens"]]
        self.assertEqual(b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces), "a🚀".encode())

    def test_stop_strings(self):
        for api in APIS:
            events = self.server.ok(api, ask(api, "repeat_stop_word", stop=["never", "OP fo"], stream=True))
            self.assertEqual("".join(text_of(api, event) for event in events), "one two three ST")
        reply = self.server.ok(MESSAGES, ask(MESSAGES, "repeat_stop_word", stop_sequences=["never", "STOP"]))
        self.assertEqual((reply["stop_reason"], reply["stop_sequence"]), ("stop_sequence", "STOP"))

    def test_a_seed_repeats_the_draws(self):
        hot = {"temperature": 50, "top_k": 0, "top_p": 1, "max_tokens": 8}
        texts = [text_of(CHAT, self.chat(seed=seed, **hot)) for seed in (7, 7, 8, None, None)]
        self.assertEqual(texts[0], texts[1])
        self.assertEqual(len(set(texts)), 4)

    def test_logprobs_cover_the_text_alone(self):
        body = ask(CHAT, "hello_default_thinking", logprobs=True, top_logprobs=3)
        chunks = [event["choices"][0] for event in self.server.ok(CHAT, body | {"stream": True})]
        streamed = [entry for chunk in chunks for entry in chunk.get("logprobs", {}).get("content", [])]
        for entries in (self.server.ok(CHAT, body)["choices"][0]["logprobs"]["content"], streamed):
            self.assertEqual(bytes(byte for entry in entries for byte in entry["bytes"]).decode(), HELLO)
            for entry in entries:
                likeliest = [top["logprob"] for top in entry["top_logprobs"]]
                self.assertEqual((len(likeliest), likeliest[0]), (3, entry["logprob"]))
                self.assertEqual(likeliest, sorted(likeliest, reverse=True))
                self.assertTrue(0.99 < sum(map(math.exp, likeliest)) < 1.00001)
        scores = self.server.ok(COMPLETIONS, ask(COMPLETIONS, logprobs=1))["choices"][0]["logprobs"]
        self.assertEqual("".join(scores["tokens"]), HELLO)
        self.assertEqual(scores["text_offset"][:2], [0, len("Hello")])

    def test_reasoning_levels(self):
        def level(**fields):
            prompt = self.prompt(messages=[user("Hi")], **fields)
            return next((mark for mark in ("to low", "to xhigh", "</think>") if mark in prompt), "medium")

        levels = {"low": "to low", "medium": "medium", "high": "to xhigh", "max": "to xhigh", None: "to xhigh"}
        for name, mark in (levels | dict.fromkeys(["none", "off", "minimal"], "</think>")).items():
            self.assertEqual(level(reasoning_effort=name), mark)
            self.assertEqual(level(reasoning={"effort": name}), mark)
            self.assertEqual(level(chat_template_kwargs={"reasoning_effort": name}), mark)
        self.assertEqual(level(reasoning_effort="low", chat_template_kwargs={"enable_thinking": False}), "</think>")

    def test_budgets(self):
        for budget, name in ((2047, "low"), (2048, "medium"), (8191, "medium"), (8192, "xhigh")):
            adaptive = {"thinking": {"type": "adaptive"}, "output_config": {"effort": name}}
            ways = ({"thinking": {"type": "enabled", "budget_tokens": budget}}, adaptive)
            self.assertEqual(
                *(self.server.ok(f"{MESSAGES}/count_tokens", {"messages": [user("Hi")], **w}) for w in ways)
            )
        whole = CHATS["sum_think_xhigh"]["reasoning"]
        for key, budget in (
            ("reasoning_budget_tokens", 0),
            ("reasoning_budget_tokens", 6),
            ("thinking_budget_tokens", 6),
        ):
            message = self.chat("sum_think_xhigh", max_tokens=70, **{key: budget})["choices"][0]["message"]
            self.assertEqual(message["reasoning_content"] == whole, budget == 0)
            self.assertTrue(message["content"])

    def test_an_oversized_limit_is_clamped_to_the_context(self):
        reply = self.server.ok(COMPLETIONS, {"prompt": [70] * 995, "max_tokens": 10**12, "ignore_eos": True})
        self.assertEqual((reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]), ("length", 6))

    def test_a_call_cut_off_is_never_complete(self):
        def cut(api, **fields):
            return self.server.ok(api, ask(api, "tool_call", tools=[WEATHER], max_tokens=limit, **fields))

        limit = len(CHATS["tool_call"]["reply_tokens"]) - 8
        choice = cut(CHAT)["choices"][0]
        self.assertEqual((choice["finish_reason"], choice["message"].get("tool_calls")), ("length", None))
        self.assertEqual(cut(CHAT, stream=True)[-1]["choices"][0]["finish_reason"], "length")
        reply = cut(MESSAGES)
        self.assertEqual((reply["stop_reason"], reply["content"]), ("max_tokens", []))
        events = cut(RESPONSES, stream=True)
        self.assertEqual(events[-1]["type"], "response.incomplete")
        self.assertEqual([item["status"] for item in events[-1]["response"]["output"]], ["incomplete"])
        self.assertNotIn("response.function_call_arguments.done", [event["type"] for event in events])

    def test_tool_choice(self):
        def calls(name, **fields):
            message = self.chat(name, tools=[WEATHER], max_tokens=60, **fields)["choices"][0]["message"]
            return [call["function"]["name"] for call in message.get("tool_calls", [])]

        self.assertEqual(calls("tool_call", tool_choice="none"), [])
        self.assertEqual(calls("two_calls", parallel_tool_calls=False), ["get_weather"])
        self.assertEqual(
            calls("two_calls", tool_choice={"type": "auto", "disable_parallel_tool_use": True}), ["get_weather"]
        )
        for choice in (
            {"type": "function", "function": {"name": "get_weather"}},
            {"type": "tool", "name": "get_weather"},
        ):
            self.assertEqual(calls("two_calls", tool_choice=choice), ["get_weather"])

    def test_schemas_are_enforced_in_every_api(self):
        schema = {
            "type": "object",
            "properties": {"ok": {"const": 3}},
            "required": ["ok"],
            "additionalProperties": False,
        }
        form = {"type": "json_schema", "schema": schema}
        nested = {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}
        ways = {
            CHAT: nested,
            COMPLETIONS: nested,
            RESPONSES: {"text": {"format": form}},
            MESSAGES: {"output_config": {"format": form}},
        }
        for api, fields in ways.items():
            self.assertEqual(
                json.loads(text_of(api, self.server.ok(api, ask(api, max_tokens=200, **fields)))), {"ok": 3}
            )

    def test_a_prefill_is_continued(self):
        messages = [*CHATS["capital"]["messages"], {"role": "assistant", "content": "The capital of"}]
        self.assertEqual(text_of(MESSAGES, self.server.ok(MESSAGES, {"messages": messages})), " France is Paris.")

    def test_progress_usage_and_timings(self):
        body = ask(
            CHAT, "story", max_tokens=3, stream=True, return_progress=True, stream_options={"include_usage": True}
        )
        reply, events = self.server.call(CHAT, body)
        self.assertEqual(reply.getheader("X-Accel-Buffering"), "no")
        progress = [event["prompt_progress"] for event in events if "prompt_progress" in event]
        usage, timings, count = events[-1]["usage"], events[-1]["timings"], len(CHATS["story"]["prompt_tokens"])
        self.assertEqual((progress[-1]["processed"], progress[-1]["total"]), (count, count))
        self.assertEqual((events[-1]["choices"], timings["cache_n"] + timings["prompt_n"]), ([], count))
        self.assertEqual({progress[0]["cache"], usage["prompt_tokens_details"]["cached_tokens"]}, {timings["cache_n"]})
        self.assertAlmostEqual(timings["predicted_per_second"] * timings["predicted_ms"], 3000, 1)

    def test_timings_say_where_a_prompt_diverged(self):
        messages = CHATS["recall_turns"]["messages"]
        self.chat(messages=messages)
        for index in (4, 2):
            edited = [*messages[:index], user("Something else."), *messages[index + 1 :]]
            body = {"messages": edited, "system": "", "max_tokens": 1}
            self.assertEqual(self.server.ok(MESSAGES, body)["timings"]["diverged_at_message"], index)


class Habits(ServerTest):
    def same_prompt(self, api, body, messages, **fields):
        """The body renders as these plain messages do."""
        tokens = self.server.ok("/tokenize", {"content": self.prompt(messages=messages, **fields)})["tokens"]
        self.server.ok(COMPLETIONS, {"prompt": tokens, "max_tokens": 1})
        timings = self.server.ok(api, body | {"max_tokens": 1})["timings"]
        self.assertEqual((timings["known_n"], timings["cache_n"] + timings["prompt_n"]), (len(tokens), len(tokens)))

    def test_claude_code_posts_with_a_query_and_side_requests_do_not_think(self):
        for extra in ({}, {"output_config": {"effort": "high"}}):
            body = {"model": "claude-haiku", "max_tokens": 20, "messages": [user("Hello!")], **extra}
            self.assertEqual(
                self.server.ok(f"{MESSAGES}/?beta=true", body)["content"], [{"type": "text", "text": HELLO}]
            )

    def test_claude_code_puts_system_messages_in_the_middle(self):
        start = [user("Hi"), {"role": "assistant", "content": "Yes?"}]
        body = {"messages": [*start, {"role": "system", "content": "Be brief."}]}
        self.same_prompt(MESSAGES, body, [*start, user("Be brief.")], enable_thinking=False)

    def test_claude_codes_billing_header_does_not_defeat_the_cache(self):
        for stamp in ("1a2b3", "9f8e7"):
            header = f"x-anthropic-billing-header: cc_version=2.1.37.{stamp[:3]}; cc_entrypoint=cli; cch={stamp};"
            system = [{"type": "text", "text": text} for text in (header, "You are a helpful assistant.")]
            timings = self.server.ok(MESSAGES, {"system": system, "messages": [user("Hi")], "max_tokens": 1})["timings"]
        self.assertEqual(timings["known_n"], timings["cache_n"] + timings["prompt_n"])

    def test_claude_code_sends_unknown_blocks_server_tools_and_screenshots(self):
        said = [
            {"type": "redacted_thinking", "data": "x"},
            {"type": "server_tool_use", "id": "s", "name": "web_search"},
        ]
        said += [
            {"type": "web_search_tool_result", "content": []},
            {"type": "tool_use", "id": "1", "name": "f", "input": {}},
        ]
        result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference"}, DOCUMENT]}
        messages = [user("Hi"), {"role": "assistant", "content": said}, user([result])]
        body = {"messages": messages, "tools": [{"type": "web_search_20250305", "name": "web_search"}, WEATHER]}
        plain = [user("Hi"), {"role": "assistant", "tool_calls": [{"name": "f"}]}, {"role": "tool", "content": NOTE}]
        self.same_prompt(MESSAGES, body, plain, enable_thinking=False, tools=[WEATHER])

    def test_claude_code_hands_back_thinking_that_it_was_not_shown(self):
        thinking = {"type": "adaptive", "display": "omitted"}
        said = self.server.ok(MESSAGES, {"messages": [user("Hello!")], "thinking": thinking})["content"]
        self.assertEqual(said[0]["thinking"], "")
        plain = {
            "role": "assistant",
            "content": HELLO,
            "reasoning_content": CHATS["hello_default_thinking"]["reasoning"],
        }
        body = {"messages": [user("Hello!"), {"role": "assistant", "content": said}, user("Hi")], "thinking": thinking}
        self.same_prompt(MESSAGES, body, [user("Hello!"), plain, user("Hi")])

    def test_codex_restores_thinking_from_encrypted_content(self):
        body = {"input": "Hello!", "store": False, "include": ["reasoning.encrypted_content"]}
        blob = self.server.ok(RESPONSES, body)["output"][0]["encrypted_content"]
        self.assertEqual(blob, "moraine1.VGhlIHVzZXIgZ3JlZXRzIG1lLiBJIGhhdmUgY2hlY2tlZCB0aGlzLg==")  # version 1
        for content, reasoning in ((blob, CHATS["hello_default_thinking"]["reasoning"]), ("gAAAAforeign", "")):
            items = [user("Hi"), {"type": "reasoning", "summary": [], "encrypted_content": content}]
            items += [{"role": "assistant", "content": [{"type": "output_text", "text": "Yes?"}]}]
            items += [{"type": "web_search_call"}, {"role": "developer", "content": "Be brief."}]
            plain = [
                user("Hi"),
                {"role": "assistant", "content": "Yes?", "reasoning_content": reasoning},
                user("Be brief."),
            ]
            self.same_prompt(RESPONSES, {"input": items}, plain)

    def test_codex_has_namespaces_custom_and_hosted_tools(self):
        space = {"type": "namespace", "name": "mcp__sky", "tools": [FLAT_WEATHER | {"strict": True}]}
        choice = {"type": "function", "namespace": "mcp__sky", "name": "get_weather"}
        body = ask(RESPONSES, "tool_call", tools=[{"type": "web_search"}, space], tool_choice=choice, max_tokens=80)
        item = self.server.ok(RESPONSES, body)["output"][0]
        self.assertEqual((item["type"], item["namespace"], item["name"]), ("function_call", "mcp__sky", "get_weather"))
        self.assertIn("<function=mcp__sky__get_weather>", self.prompt(input=[user("Hi"), item]))
        body = ask(RESPONSES, input="Call search with input=fox", tools=[{"type": "custom", "name": "search"}])
        item = self.server.ok(RESPONSES, body)["output"][0]
        self.assertEqual(self.server.ok(RESPONSES, body | {"max_tokens": 20})["output"], [])  # cut off
        self.assertEqual((item["type"], item["input"]), ("custom_tool_call", "fox"))
        result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": [{"type": "input_file"}]}
        prompt = self.prompt(input=[user("Hi"), item, result])
        self.assertIn("<parameter=input>\nfox\n</parameter>", prompt)
        self.assertIn(NOTE, prompt)

    def test_codex_compacts_with_an_empty_list_of_tools(self):
        for session in ({}, {"prompt_cache_key": "0199a213-81c0-7800-8aa1-bbab2a035a53"}):
            body = ask(RESPONSES, instructions=f"You are Codex {len(session)}.", **session)
            first = self.server.ok(RESPONSES, body | {"tools": [FLAT_WEATHER]})
            said = [item | {"id": None} if session else item for item in first["output"]]
            body |= {"tools": [], "input": [*body["input"], *said, user("Summarise.")], "max_output_tokens": 1}
            self.assertEqual(self.server.ok(RESPONSES, body)["timings"]["cache_n"], first["usage"]["total_tokens"] - 1)

    def test_opencode_needs_the_name_in_a_calls_first_delta_only(self):
        events = self.server.ok(CHAT, ask(CHAT, "two_calls", tools=[WEATHER], stream=True))
        deltas = [call for event in events for call in event["choices"][0]["delta"].get("tool_calls", [])]
        for index, city in enumerate(["Paris", "Tokyo"]):
            first, *rest = (delta for delta in deltas if delta["index"] == index)
            self.assertEqual((first["id"][:5], first["function"]["name"]), ("call_", "get_weather"))
            self.assertFalse([delta for delta in rest if "id" in delta or "name" in delta["function"]])
            self.assertEqual(json.loads("".join(delta["function"]["arguments"] for delta in rest)), {"city": city})

    def test_opencode_shuffles_its_tools(self):
        self.assertEqual(
            *(self.prompt(messages=[user("Hi")], tools=tools) for tools in ([WEATHER, ADD], [ADD, WEATHER]))
        )

    def test_open_webuis_side_requests_do_not_evict_the_chat(self):
        first = self.server.ok(CHAT, ask(CHAT, "recall_turns"))
        for task in ("title", "tags", "follow-ups"):
            self.server.ok(
                CHAT, ask(CHAT, messages=[user(f"### Task: {task}. The code for apple is 4821.")], max_tokens=2)
            )
        messages = [*CHATS["recall_turns"]["messages"], first["choices"][0]["message"], user("Hello!")]
        timings = self.server.ok(CHAT, ask(CHAT, messages=messages))["timings"]
        self.assertGreaterEqual(timings["cache_n"], first["usage"]["total_tokens"] - 1)

    def test_cursor_sends_responses_bodies_to_chat_with_mixed_tools(self):
        case = CHATS["tool_call_think"]
        body = {"input": case["messages"], "tools": [FLAT_WEATHER, ADD]}
        self.assertEqual(self.prompt(**body), self.prompt(messages=case["messages"], tools=case["tools"]))
        last = self.server.ok(CHAT, body | {"stream": True})[-1]
        self.assertEqual((last["object"], last["choices"][0]["finish_reason"]), ("chat.completion.chunk", "tool_calls"))

    def test_hermes_probes_the_context_and_sends_several_system_messages(self):
        entry, props = self.server.ok("/v1/models")["data"][0], self.server.ok("/props")
        lengths = {entry["max_model_len"], entry["context_length"], entry["meta"]["n_ctx"]}
        lengths |= {props["default_generation_settings"]["n_ctx"], self.server.ok("/health")["max_context"]}
        self.assertEqual(lengths, {self.server.ok("/status")["plan"]["max_context"]})
        self.refused(404, "no route", "/api/tags")  # an answer would pass for Ollama's
        prompt = self.prompt(messages=[{"role": "system", "content": text} for text in ("One.", "Two.")] + [user("Hi")])
        self.assertRegex(prompt, r"One\.\s+Two\.")

    def test_zed_and_launchers_read_capabilities(self):
        props, health = self.server.ok("/props"), self.server.ok("/health")
        self.assertTrue(props["chat_template_caps"]["supports_tools"])
        self.assertEqual((props["modalities"]["vision"], props["total_slots"]), (True, len(self.server.ok("/slots"))))
        self.assertEqual([health[key] for key in ("status", "loaded", "images", "api_key")], ["ok", True, True, False])

    def test_histories_hold_empty_turns_and_malformed_arguments(self):
        call = {"id": "1", "function": {"name": "add", "arguments": '{"a": 1, "b'}}
        messages = [
            user("Hi"),
            {"role": "assistant", "content": None},
            user("Add."),
            {"role": "assistant", "tool_calls": [call]},
        ]
        messages += [{"role": "tool", "tool_call_id": "1", "content": "bad arguments"}]
        self.assertRegex(self.prompt(messages=messages), "(?s)<function=add>.*bad arguments")

    def test_stratas_controls_are_refused_clearly(self):
        for path, remedy in (
            ("/v1/vram", "--vram"),
            ("/slots/0?action=save", "--cache-dir"),
        ):
            self.refused(501, remedy, path, {"filename": "slot.bin"})


if __name__ == "__main__":
    unittest.main()
