"""Each request field of OpenAI, Anthropic, llama.cpp, vLLM and Ollama is honoured or refused by name."""

import json
import re
import unittest

from running import APIS, CHAT, CHATS, COMPLETIONS, HELLO, MESSAGES, RESPONSES, ServerTest, ask, text_of, user

CHAT_APIS = (CHAT, RESPONSES, MESSAGES)
RENDERERS = {CHAT: "/apply-template", RESPONSES: f"{RESPONSES}/input_tokens", MESSAGES: f"{MESSAGES}/count_tokens"}
WEATHER = CHATS["tool_call"]["tools"][0]
SCHEMA = {"type": "object", "properties": {"ok": {"const": 3}}, "required": ["ok"], "additionalProperties": False}

# A field, a value that would change the answer, and its neutral value.
REFUSED = [
    ("typical_p", 0.5, 1),
    ("tfs_z", 0.5, 1.0),
    ("mirostat", 2, 0),
    ("dry_multiplier", 0.8, 0.0),
    ("xtc_probability", 0.5, 0),
    ("dynatemp_range", 1, 0),
    ("top_n_sigma", 1, -1),
    ("adaptive_target", 0, -1),
    ("min_keep", 5, 0),
    ("samplers", ["temperature"], "edskypmxt"),
    ("options.mirostat", 1, 0),
    ("options.typical_p", 0.2, 1),
    ("use_beam_search", True, False),
    ("logit_bias", {"5": -100}, {}),
    ("allowed_token_ids", [5], None),
    ("bad_words", ["Hello"], []),
    ("n_cmpl", 2, 1),
    ("min_tokens", 50, 0),
    ("n_indent", 4, 0),
    ("t_max_predict_ms", 1, -1),
    ("stop_token_ids", [5], []),
    ("repetition_detection", {"min_count": 2}, None),
    ("output_config.task_budget", {"type": "tokens", "total": 9}, None),
    ("include_stop_str_in_output", True, False),
    ("truncate_prompt_tokens", 5, -1),
    ("grammar", 'root ::= "a"', ""),
    ("grammar_lazy", True, False),
    ("grammar_triggers", [{"type": 1, "value": "{"}], []),
    ("chat_template_kwargs.continue_final_message", True, False),
    ("chat_template_kwargs.documents", [{"text": "x"}], []),
    ("chat_template_kwargs.chat_template", "{{ messages }}", None),
    ("guided_regex", "a+", None),
    ("guided_choice", ["a"], None),
    ("structured_outputs.regex", "a+", None),
    ("structured_outputs.choice", ["a"], None),
    ("reasoning_format", "none", "auto"),
    ("reasoning.mode", "pro", "standard"),
    ("reasoning_budget_message", "Enough.", ""),
    ("chat_template", "{{ messages }}", None),
    ("template", "{{ .Prompt }}", ""),
    ("chat_template_kwargs.add_vision_id", True, False),
    ("documents", [{"text": "x"}], []),
    ("suffix", "x", ""),
    ("images", ["AAAA"], []),
    ("mm_processor_kwargs", {"max_pixels": 9}, {}),
    ("context", [1, 2], []),
    ("previous_response_id", "resp_1", None),
    ("container", "container_1", None),
    ("compaction", {}, None),
    ("background", True, False),
    ("lora", [{"id": 0, "scale": 1}], []),
    ("functions", [{"name": "f"}], []),
    ("function_call", {"name": "f"}, "none"),
    ("mcp_servers", [{"name": "x"}], []),
    ("web_search_options", {}, None),
    ("modalities", ["text", "audio"], ["text"]),
    ("echo", True, False),
    ("prompt_logprobs", 0, None),
    ("return_token_ids", True, False),
    ("format", "xml", ""),
]
HARMLESS = {"user": "u", "store": True, "service_tier": "auto", "keep_alive": "5m", "id_slot": 0, "priority": 1}
HARMLESS |= {"mirostat_tau": 5, "repeat_last_n": 64, "truncation": "auto", "skip_special_tokens": True}


def nested(path, value):
    first, _, rest = path.partition(".")
    return {first: nested(rest, value) if rest else value}


def chat(api, messages, **fields):
    return {"input" if api == RESPONSES else "messages": messages, "enable_thinking": False, **fields}


class Fields(ServerTest):
    def assert_named(self, name, path, body):
        with self.subTest(path, field=name):
            self.refused(400, f"^`{re.escape(name)}` ", path, body)

    def answer(self, api, name="hello", **fields):
        return text_of(api, self.server.ok(api, ask(api, name, **fields)))

    def assert_renders_as(self, api, body, messages, **fields):
        prompt = self.prompt(**({"messages": messages, "enable_thinking": False} | fields))
        rendered = self.server.ok(RENDERERS[api], body)
        if api == CHAT:
            self.assertEqual(rendered["prompt"], prompt)
        else:
            self.assertEqual(rendered["input_tokens"], self.server.ok("/tokenize", {"content": prompt})["count"])

    def test_tokenize_drops_neither_of_two_texts(self):
        self.assert_named("prompt", "/tokenize", {"content": "one", "prompt": "two"})
        self.server.ok("/tokenize", {"content": "one", "prompt": "one"})

    def test_what_cannot_be_honoured_is_refused_by_name_on_every_route(self):
        for api, path in (*zip(APIS, APIS, strict=True), *RENDERERS.items()):
            for name, value, _ in REFUSED:
                self.assert_named(name, path, ask(api) | nested(name, value))
            self.assert_named("repeat_last_n", path, ask(api, repeat_last_n=64, repeat_penalty=1.1))
            self.assert_named("guided_json", path, ask(api, json_schema=SCHEMA, guided_json={"type": "array"}))
            edits = {"edits": [{"type": "clear_tool_uses_20250919"}]}
            self.assert_named("context_management.edits[0]", path, ask(api, context_management=edits))
            self.assert_named("context_management[0]", path, ask(api, context_management=[{"type": "compaction"}]))

    def test_neutral_and_harmless_values_are_accepted(self):
        body = HARMLESS | {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
        for name, _, neutral in REFUSED:
            for key, value in nested(name, neutral).items():
                body[key] = body.get(key, {}) | value if "." in name else value
        for api in APIS:
            self.assertEqual(self.answer(api, **body), HELLO)

    def test_what_only_another_route_takes(self):
        for api, name, value in (
            (COMPLETIONS, "system", "Be brief."),
            (COMPLETIONS, "messages", [user("Hi")]),
            (COMPLETIONS, "tools", [WEATHER]),
            (COMPLETIONS, "thinking_token_budget", 5),
            (MESSAGES, "logprobs", True),
            (MESSAGES, "input", "Hi"),
            (RESPONSES, "messages", [user("Hi")]),
            (CHAT, "input", "Hi"),
            *((api, "prompt", "Hi") for api in CHAT_APIS),
            *((api, "raw", True) for api in CHAT_APIS),
            *((api, "add_generation_prompt", False) for api in CHAT_APIS),
            *((api, "continue_final_message", True) for api in CHAT_APIS),
        ):
            self.assert_named(name, api, ask(api) | {name: value})

    def test_nested_fields_are_refused(self):
        cited = {"type": "document", "source": {"type": "text", "data": "x"}, "citations": {"enabled": True}}
        for api in CHAT_APIS:
            first = "input[0]" if api == RESPONSES else "messages[0]"
            for name, message in (
                (".images", user("Hi") | {"images": ["AAAA"]}),
                (".tool_calls", user("Hi") | {"tool_calls": [{"name": "f"}]}),
                (".audio", {"role": "assistant", "content": "Hi", "audio": {"id": "a"}}),
                (".content[0].citations.enabled", user([cited])),
                (".content[0]", user([{"type": "container_upload", "file_id": "f"}])),
                (".content[0]", {"role": "assistant", "content": [{"type": "compaction", "content": "So far"}]}),
            ):
                self.assert_named(first + name, api, chat(api, [message]))
            for name, tools in (
                ("tools[1].type", [WEATHER, {"type": "bash_20250124", "name": "bash"}]),
                ("tools[1].type", [WEATHER, {"type": "mcp", "server_label": "x"}]),
                ("tools[0].allowed_callers", [{"name": "f", "allowed_callers": ["programmatic"]}]),
                ("tools", [{"type": "web_search_20250305", "name": "web_search"}]),
            ):
                self.assert_named(name, api, ask(api, tools=tools))
        self.assert_named("input[1]", RESPONSES, {"input": [user("Hi"), {"type": "shell_call_output", "output": []}]})

    def test_every_way_to_give_a_schema(self):
        form = {"type": "json_schema", "schema": SCHEMA}
        for api in APIS:
            for name, value in (
                ("guided_json", SCHEMA),
                ("guided_json", json.dumps(SCHEMA)),
                ("structured_outputs.json", SCHEMA),
                ("format", SCHEMA),
                ("response_format", form),
                ("text.format", form),
                ("output_config.format", form),
            ):
                with self.subTest(api, field=name):
                    self.assertEqual(json.loads(self.answer(api, max_tokens=200, **nested(name, value))), {"ok": 3})
            for fields in ({"format": "json"}, {"structured_outputs": {"json_object": True}}):
                self.assertRegex(self.answer(api, max_tokens=8, **fields), r"^\s*(\{|$)")

    def test_ollamas_options(self):
        hot = {"temperature": 50, "top_k": 0, "top_p": 1, "seed": 7}
        for api in APIS:
            self.assertEqual(self.answer(api, options={"stop": [" can"], "num_ctx": 4096}), HELLO.split(" can")[0])
            self.assertEqual(self.answer(api, options=hot | {"num_predict": 5}), self.answer(api, max_tokens=5, **hot))

    def test_a_system_prompt_outside_the_list(self):
        question = [user("What is the code for apple?")]
        for api in CHAT_APIS:
            for name in ("system", "instructions"):
                reply = self.server.ok(api, chat(api, question, **{name: "The code for apple is 4821."}))
                self.assertIn("4821", text_of(api, reply))
            plain = [{"role": "system", "content": "Keep your answers concise."}, *question]
            self.assert_renders_as(api, chat(api, question, text={"verbosity": "low"}), plain)

    def test_every_way_to_switch_thinking(self):
        for api in CHAT_APIS:
            for fields, effort in (
                ({"thinking": {"type": "disabled"}}, "none"),
                ({"thinking": {"type": "disabled"}, "reasoning_effort": "low"}, "none"),
                ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low"),
                ({"output_config": {"effort": "medium"}}, "none" if api == MESSAGES else "medium"),
                ({"think": False}, "none"),
                ({"think": True}, "xhigh"),
                ({"think": "low"}, "low"),
                ({"thinking_token_budget": 0}, "none"),
            ):
                with self.subTest(api, fields=fields):
                    body = chat(api, [user("Hi")], enable_thinking=None, **fields)
                    self.assert_renders_as(api, body, [user("Hi")], enable_thinking=None, reasoning_effort=effort)

    def test_reasoning_is_capped_hidden_and_forgotten(self):
        whole = CHATS["hello_default_thinking"]["reasoning"]
        said = {"role": "assistant", "content": "Yes?"}
        for api in CHAT_APIS:
            for fields in ({}, {"thinking_token_budget": 2}, {"include_reasoning": False}):
                reply = self.server.ok(api, chat(api, [user("Hello!")], enable_thinking=True, max_tokens=90, **fields))
                self.assertEqual(whole in json.dumps(reply), not fields)
            for fields in (
                {"reasoning": {"context": "current_turn"}},
                {"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}},
            ):
                body = chat(api, [user("Hi"), said | {"thinking": whole}, user("Hi")], **fields)
                self.assert_renders_as(api, body, [user("Hi"), said, user("Hi")], preserve_thinking=False)

    def test_what_messages_and_parts_hold_beside_their_text(self):
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
        document = {"type": "document", "source": {"type": "text", "data": "Text"}, "title": "T", "context": "C"}
        result = {"type": "search_result", "source": "S", "title": "T", "content": [{"type": "text", "text": "Text"}]}
        said = {"role": "assistant", "content": "No."}
        for api in CHAT_APIS:
            for sent, meant in (
                (user("Hi") | {"name": "Ann"}, user("Ann: Hi")),
                (user([document]), user("Title: T\nContext: C\nText")),
                (user([result]), user("Title: T\nSource: S\nText")),
                (said | {"content": "", "refusal": "No."}, said),
                (said | {"thinking": "Hmm"}, said | {"reasoning_content": "Hmm"}),
                (call, call),
            ):
                with self.subTest(api, message=sent):
                    self.assert_renders_as(api, chat(api, [sent, user("On")]), [meant, user("On")])
        passing = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}
        body = chat(MESSAGES, [user("Hi"), passing, said, user("On"), passing])
        self.assert_renders_as(MESSAGES, body, [user("Hi"), said, user("On"), passing])

    def test_what_tools_hold_beside_their_schema(self):
        space = {"type": "namespace", "name": "n", "description": "Of the sky.", "tools": [{"name": "f"}]}
        items = [{"type": "additional_tools", "role": "developer", "tools": [{"name": "later"}]}, user("Hi")]
        prompt = self.prompt(input=items, tools=[space, {"name": "g", "input_examples": [{"city": "Oslo"}]}])
        for shown in ("Of the sky.", "Oslo", '"later"'):
            self.assertIn(shown, prompt)

    def test_a_custom_tools_regular_expression_is_enforced(self):
        search = {"type": "custom", "name": "search", "format": {"type": "grammar", "syntax": "regex"}}
        search["format"]["definition"] = "cat|dog"
        body = ask(RESPONSES, input="Call search with input=fox", tools=[search], max_tokens=60)
        self.assertIn(self.server.ok(RESPONSES, body)["output"][0]["input"], ("cat", "dog"))

    def test_tokenize_refuses_what_it_would_drop(self):
        self.assert_named("tools", "/tokenize", {"prompt": "Hi", "tools": [WEATHER]})
        self.assert_named("return_token_strs", "/tokenize", {"prompt": "Hi", "return_token_strs": True})

    def test_logprobs_and_prefills_under_the_other_names(self):
        for api in (CHAT, COMPLETIONS, RESPONSES):
            for fields in ({"n_probs": 2}, {"top_logprobs": 2}, {"logprobs": True}):
                self.assertRegex(json.dumps(self.server.ok(api, ask(api, **fields))), r'logprobs?": \[?-?\d')
        messages = [*CHATS["capital"]["messages"], {"role": "assistant", "content": "The capital of"}]
        for api in CHAT_APIS:
            body = chat(api, messages, continue_final_message=True, add_generation_prompt=False)
            self.assertEqual(text_of(api, self.server.ok(api, body)), " France is Paris.")


if __name__ == "__main__":
    unittest.main()
