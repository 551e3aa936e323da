"""The official SDKs run pico's golden chats. They build their objects without checking, so every payload is also
validated against their types, strictly."""

import json
import os
import sys
import unittest
from typing import Literal

from running import CHAT, CHATS, COMPLETIONS, MESSAGES, RESPONSES, ServerTest, ask

try:
    import anthropic
    import openai
    from pydantic import BaseModel, TypeAdapter
except ImportError as missing:
    print(f"SKIPPED: {missing}; install the packages openai and anthropic")
    sys.exit(77)

os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1"
TYPES = {
    CHAT: (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
    COMPLETIONS: (openai.types.Completion, openai.types.Completion),
    RESPONSES: (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
}
ADAPTERS = {api: [TypeAdapter(kind) for kind in kinds] for api, kinds in TYPES.items()}
LONG = {"count_long", "story_long", "recall_long"}  # these test the model, not the APIs


def effort(case):
    options = case["options"]
    return options.get("reasoning_effort", "high") if options.get("enable_thinking", True) else "none"


class Mood(BaseModel):
    glad: bool


class Greeting(BaseModel):
    kind: Literal["plain", "世界"]
    mood: Mood


class Api:
    """`turn` returns the reasoning, the text, the calls as (id, name, arguments), and what continues the history."""

    def __init__(self, server):
        self.server = server
        self.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)

    def close(self):
        self.openai.close()
        self.anthropic.close()

    def check(self, value, streamed=False):
        payload = json.dumps(value if isinstance(value, dict) else value.to_dict(warnings=False))
        ADAPTERS[self.path][streamed].validate_json(payload, strict=True)
        return value


class Chat(Api):
    path = CHAT

    def turn(self, case, history, stream):
        request = {"model": "any", "messages": history, "reasoning_effort": effort(case), "tools": case["tools"]}
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in self.openai.chat.completions.create(
                **request, stream=True, stream_options={"include_usage": True}
            ):
                state.handle_chunk(self.check(chunk, True))
            reply = state.get_final_completion()
        else:
            reply = self.check(self.openai.chat.completions.create(**request))
        message = reply.choices[0].message
        calls = [(c.id, c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or []]
        assert reply.choices[0].finish_reason == ("tool_calls" if calls else "stop")
        self.usage = reply.usage.prompt_tokens, reply.usage.completion_tokens
        return getattr(message, "reasoning_content", ""), message.content or "", calls, [message.to_dict()]

    def results(self, results):
        return [{"role": "tool", "tool_call_id": id, "content": text} for id, text in results]


class Responses(Api):
    path = RESPONSES

    def turn(self, case, history, stream):
        tools = [{"type": "function", **tool["function"]} for tool in case["tools"]]
        request = {"model": "any", "input": history, "reasoning": {"effort": effort(case)}, "tools": tools}
        if stream:
            state = openai.lib.streaming.responses.ResponseStreamState(input_tools=[], text_format=openai.omit)
            events = [self.check(event, True) for event in self.openai.responses.create(**request, stream=True)]
            for event in events:
                state.handle_event(event)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            reply = events[-1].response
            assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == reply.output_text
            assert [e.item for e in events if e.type == "response.output_item.done"] == reply.output
        else:
            reply = self.check(self.openai.responses.create(**request))
        assert reply.status == "completed"
        self.usage = reply.usage.input_tokens, reply.usage.output_tokens
        reasoning = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
        calls = [(i.call_id, i.name, json.loads(i.arguments)) for i in reply.output if i.type == "function_call"]
        return reasoning, reply.output_text, calls, [item.to_dict() for item in reply.output]

    def results(self, results):
        return [{"type": "function_call_output", "call_id": id, "output": text} for id, text in results]


class Messages(Api):
    path = MESSAGES

    def turn(self, case, history, stream):
        functions = [tool["function"] for tool in case["tools"]]
        request = {
            "model": "any",
            "messages": [message for message in history if message["role"] != "system"],
            "system": [{"type": "text", "text": m["content"]} for m in history if m["role"] == "system"],
            "tools": [
                {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions
            ],
        }
        if effort(case) != "none":
            request |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort(case)}}
        if stream:
            with self.anthropic.messages.stream(**request, max_tokens=500) as events:
                reply = events.get_final_message()
        else:
            reply = self.check(self.anthropic.messages.create(**request, max_tokens=500))
        usage = reply.usage
        self.usage = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens
        assert self.anthropic.messages.count_tokens(**request).input_tokens == self.usage[0]
        calls = [(block.id, block.name, block.input) for block in reply.content if block.type == "tool_use"]
        assert reply.stop_reason == ("tool_use" if calls else "end_turn")
        reasoning, text = (
            "".join(getattr(b, key) for b in reply.content if b.type == key) for key in ("thinking", "text")
        )
        return reasoning, text, calls, [{"role": "assistant", "content": reply.content}]

    def results(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in results]
        return [{"role": "user", "content": blocks}]


class Sdks(ServerTest):
    def setUp(self):
        self.apis = [kind(self.server) for kind in (Chat, Responses, Messages)]
        for api in self.apis:
            self.addCleanup(api.close)

    def expect(self, api, case, history, stream):
        reasoning, text, calls, said = api.turn(case, history, stream)
        self.assertEqual((reasoning, text), (case["reasoning"], case["content"]))
        self.assertEqual([call[1:] for call in calls], [(c["name"], c["arguments"]) for c in case["tool_calls"]])
        self.assertEqual(api.usage, (len(case["prompt_tokens"]), len(case["reply_tokens"])))
        return [call[0] for call in calls], said

    def ways(self):
        return [(api, stream) for api in self.apis for stream in (False, True)]

    def test_golden_chats(self):
        for name, case in CHATS.items():
            for api, stream in [] if case["tools"] or name in LONG else self.ways():
                with self.subTest(name, api=api.path, stream=stream):
                    self.expect(api, case, case["messages"], stream)

    def test_tool_round_trips(self):
        for first, second in (("tool_call_think", "tool_result_think"), ("two_calls", "two_results")):
            outputs = [message["content"] for message in CHATS[second]["messages"] if message["role"] == "tool"]
            for api, stream in self.ways():
                with self.subTest(first, api=api.path, stream=stream):
                    history = CHATS[first]["messages"]
                    ids, said = self.expect(api, CHATS[first], history, stream)
                    self.assertEqual(len(set(ids)), len(outputs))
                    results = api.results(list(zip(ids, outputs))[::-1])  # only their ids put them in order
                    self.expect(api, CHATS[second], history + said + results, stream)

    def test_the_rarer_payloads_have_the_sdks_types(self):
        add = {"type": "function", **CHATS["tool_call_think"]["tools"][1]["function"]}
        custom = {"input": "Call search with input=fox", "tools": [{"type": "custom", "name": "search"}]}
        requests = [
            (CHAT, ask(CHAT, "emoji", logprobs=True, top_logprobs=2, return_progress=True)),
            (CHAT, custom | {"enable_thinking": False}),
            (COMPLETIONS, ask(COMPLETIONS, logprobs=2)),
            (RESPONSES, ask(RESPONSES, "hello_default_thinking", reasoning={"summary": "auto"}, top_logprobs=2)),
            (RESPONSES, ask(RESPONSES, "sum", tools=[add], tool_choice="required", max_output_tokens=16)),
            (RESPONSES, ask(RESPONSES, **custom)),
            (MESSAGES, ask(MESSAGES, "tool_call_think", tools=CHATS["tool_call_think"]["tools"])),
            (MESSAGES, ask(MESSAGES, "repeat_stop_word", stop_sequences=["STOP"])),
        ]
        for path, body in requests:
            with self.subTest(path, body=body):
                whole, event = ADAPTERS[path]
                whole.validate_json(json.dumps(self.server.ok(path, body)), strict=True)
                for data in self.server.ok(path, body | {"stream": True}):
                    if path == COMPLETIONS:  # the type lacks the null that OpenAI's own chunks have
                        data["choices"][0]["finish_reason"] = data["choices"][0]["finish_reason"] or "stop"
                    if data.get("type") != "ping":  # which the SDK drops
                        event.validate_json(json.dumps(data), strict=True)

    def test_the_helpers_that_parse_while_tokens_are_drafted(self):
        server = self.start("--spec", 4).wait_until_ready()
        api = Api(server)
        self.addCleanup(api.close)
        history = CHATS["hello"]["messages"]
        chat = {"model": "any", "messages": history, "max_tokens": 2000}
        forced = {"tools": [openai.pydantic_function_tool(Greeting)], "tool_choice": "required"}
        called = api.openai.chat.completions.parse(**chat, **forced, parallel_tool_calls=False)
        for value in (
            called.choices[0].message.tool_calls[0].function.parsed_arguments,
            api.openai.chat.completions.parse(**chat, response_format=Greeting).choices[0].message.parsed,
            api.openai.responses.parse(model="any", input=history, text_format=Greeting).output_parsed,
            api.anthropic.messages.parse(**chat, output_format=Greeting).parsed_output,
        ):
            self.assertIsInstance(value, Greeting)
        self.assertGreater(server.ok("/status")["totals"]["draft_n"], 0)

    def test_models(self):
        api = self.apis[0]
        for client, kind in ((api.openai, openai.types.Model), (api.anthropic, anthropic.types.ModelInfo)):
            self.assertEqual([model.id for model in client.models.list()], ["pico"])
            kind.model_validate_json(json.dumps(self.server.ok("/v1/models/anything")), strict=True)

    def test_errors(self):
        api = self.apis[0]
        with self.assertRaises(openai.BadRequestError) as caught:
            api.openai.chat.completions.create(model="any", messages=[])
        self.assertEqual(caught.exception.param, "messages")
        with self.assertRaises(anthropic.BadRequestError) as caught:
            api.anthropic.messages.create(model="any", messages=[], max_tokens=1)
        anthropic.types.ErrorResponse.model_validate(caught.exception.body, strict=True)


if __name__ == "__main__":
    unittest.main()
