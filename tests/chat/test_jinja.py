"""The prompt renderer against Jinja2, on the real templates and random conversations.

Qwen's templates come from the package trl. What Unsloth's makes of the same conversations is stored as digests, by
tests/tools/make_prompt_golden.py.
"""

from __future__ import annotations

import copy
import hashlib
import importlib.util
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))
import random_model  # noqa: E402
import templates  # noqa: E402

UNSLOTH_PROMPTS = Path(__file__).resolve().parents[1] / "golden" / "unsloth_prompts.json"
needs_jinja = unittest.skipUnless(importlib.util.find_spec("jinja2"), "needs the Python package jinja2")

Json = dict[str, Any]

TEXTS = [
    "", " ", "Hello!", "\n  padded \t\n", "\u3000wide\u00a0\x1c", "\u0301 starts with a mark", "cafe\u0301 世界 🚀",
    'a "quote" \\ and\r\na line', "<b>&'</b>", "ends in a dot.", "1234", "a\x00b",
]  # fmt: skip
VALUES = [0, -7, 2**53 + 1, 1.0, 0.1, -2.5e-7, 1e21, 1e15, True, None, [], {}, [1, "é\n", {"k": [None]}], *TEXTS]
INLINE_REASONING = ["<think>\nhm \n</think>\n\n so", "hm</think>", "<think>a<think>b</think>c</think>\nd"]
ODD_ARGUMENTS = ["", " ", None, "{}", '{"city": "Par', "[1]", "{'a': 1}"]


def program(*arguments: str, stdin: str) -> subprocess.CompletedProcess[bytes]:
    command = [os.environ["MORAINE"], "tokenize", *arguments]
    return subprocess.run(command, input=stdin.encode(), capture_output=True, check=False)


def compile_template(source: str) -> Any:
    """With the settings and the filter of transformers."""
    import jinja2.sandbox

    def raise_exception(message: str) -> None:
        raise ValueError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    environment.globals["raise_exception"] = raise_exception
    return environment.from_string(source)


def digest(token_ids: bytes) -> str:
    return hashlib.sha256(b" ".join(token_ids.split())).hexdigest()[:16]


def random_object(rng: random.Random) -> Json:
    return {key: rng.choice(VALUES) for key in rng.sample(["z", "city", "ключ", 'a "b"'], rng.randrange(4))}


def random_call(rng: random.Random) -> Json:
    call: Json = {"name": rng.choice(["add", "get.weather"])}
    if rng.random() < 0.9:
        call["arguments"] = rng.choice([random_object(rng), json.dumps(random_object(rng)), rng.choice(ODD_ARGUMENTS)])
    return {"type": "function", "function": call} if rng.random() < 0.5 else call


def random_message(rng: random.Random, role: str) -> Json:
    parts = [{"type": "text", "text": text} for text in rng.sample(TEXTS, 2)]
    message: Json = {"role": role, "content": rng.choice([*TEXTS, parts, parts, None])}
    if role == "assistant" and rng.random() < 0.6:
        message["reasoning_content"] = rng.choice([*TEXTS, None])
    if role == "assistant" and rng.random() < 0.6:
        message["tool_calls"] = [{**random_call(rng), "id": name} for name in rng.sample("abc", rng.randrange(4))]
    if role == "tool":
        message["tool_call_id"] = rng.choice("abc")
    return message


def random_conversation(rng: random.Random) -> Json:
    roles = rng.choices(["system", "developer"], [4, 1], k=rng.choice([0, 0, 1, 1, 3]))
    runs = ["user", "assistant", "tool", "assistant tool tool", "system", "developer"]
    roles += " ".join(rng.choices(runs, [12, 8, 4, 8, 1, 1], k=rng.randrange(6))).split()
    choices = {
        "tools": [[], [random_object(rng)], [{"type": "function", "function": random_object(rng)}, random_object(rng)]],
        "enable_thinking": [True, False],
        "reasoning_effort": ["low", "medium", "xhigh", "high"],
        "preserve_thinking": [True, False, False],
    }
    options = {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.5}
    return {"messages": [random_message(rng, role) for role in roles], **options}


def is_empty_answer(message: Json) -> bool:
    content = message["content"]
    text = "".join(part["text"] for part in content) if isinstance(content, list) else content or ""
    said = (text + (message.get("reasoning_content") or "")).strip() or message.get("tool_calls")
    return message["role"] == "assistant" and not said


def parsed_arguments(arguments: Any) -> Any:
    if not isinstance(arguments, str) or not arguments.strip():
        return arguments
    try:
        value = json.loads(arguments)
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}


def normalise(conversation: Json) -> Json:
    """Applies what docs/prompts.md lists, and nothing else."""
    messages = [message for message in copy.deepcopy(conversation["messages"]) if not is_empty_answer(message)]
    leading = True
    for index, message in enumerate(messages):
        if message["role"] not in ("system", "developer"):
            leading = False
        elif not leading:
            message["role"] = "user"
        calls = message.get("tool_calls", [])
        for function in (call.get("function", call) for call in calls):
            if "arguments" in function:
                function["arguments"] = parsed_arguments(function["arguments"])
        results = list(itertools.takewhile(lambda later: later["role"] == "tool", messages[index + 1 :]))
        ids, answered = [call["id"] for call in calls], {result["tool_call_id"] for result in results}
        if len(answered) == len(results) and answered <= set(ids):
            results.sort(key=lambda result: ids.index(result["tool_call_id"]))
            messages[index + 1 : index + 1 + len(results)] = results
    return {**conversation, "messages": messages}


def render(template: Any, conversation: Json) -> str | None:
    """None if the template refuses. Qwen's trips over some arguments by accident."""
    try:
        return template.render(**conversation, add_generation_prompt=True)
    except (ValueError, TypeError):
        return None


def random_conversations() -> Iterator[Json]:
    """Always the same ones. Those that have only empty answers are left out."""
    rng = random.Random(1)
    for _ in range(250):
        conversation = random_conversation(rng)
        if normalise(conversation)["messages"] or not conversation["messages"]:
            yield conversation


class Templates(unittest.TestCase):
    def test_unsloth(self) -> None:
        conversations, digests = list(random_conversations()), json.loads(UNSLOTH_PROMPTS.read_bytes())
        for conversation, expected in zip(conversations, digests, strict=True):
            with self.subTest(conversation=conversation):
                ours = program("--chat", "-", stdin=json.dumps(conversation))
                self.assertEqual(ours.returncode, 0 if expected else 1, ours.stderr)
                if expected:
                    self.assertEqual(digest(ours.stdout), expected)
        self.assertIn(None, digests)  # only a conversation without messages is refused
        self.assertGreater(sum(normalise(conversation) != conversation for conversation in conversations), 20)

    @needs_jinja
    def test_qwen(self) -> None:
        template = compile_template(templates.qwen())
        cases = [(conversation, render(template, normalise(conversation))) for conversation in random_conversations()]
        accepted = [(conversation, text) for conversation, text in cases if text is not None]
        for conversation, text in accepted:
            with self.subTest(conversation=conversation):
                ours = program("--pieces", "--chat", "-", stdin=json.dumps(conversation))
                self.assertEqual(ours.returncode, 0, ours.stderr)
                expected = program("--pieces", "--special", stdin=text)
                self.assertEqual(ours.stdout.splitlines(), expected.stdout.splitlines())
        self.assertGreater(len(accepted), 20)
        self.assertGreater(sum(text is None and bool(case["messages"]) for case, text in cases), 20)  # Unsloth's only

    @needs_jinja
    def test_qwen35_family(self) -> None:
        variant = random_model.VARIANTS["e"]
        keys, tensors = random_model.model_keys(variant), random_model.Builder(variant).model()
        model = Path(self.enterContext(tempfile.TemporaryDirectory())) / "qwen35.gguf"
        rng = random.Random(2)
        for name, count in [("qwen3_6", 60), ("qwen3_5_think", 60), ("qwen3_8", 15)]:
            source = templates.qwen(name)
            random_model.write_file(model, keys | {"tokenizer.chat_template": ("str", source)}, tensors)
            template = compile_template(source)
            while count:
                conversation = random_conversation(rng)
                for message in conversation["messages"]:
                    if name != "qwen3_8" and message["role"] == "assistant" and rng.random() < 0.3:
                        message |= {"content": rng.choice(INLINE_REASONING), "reasoning_content": None}
                text = render(template, normalise(conversation))
                if text is None:
                    continue
                count -= 1
                with self.subTest(template=name, conversation=conversation):
                    ours = program(str(model), "--pieces", "--chat", "-", stdin=json.dumps(conversation))
                    self.assertEqual(ours.returncode, 0, ours.stderr)
                    expected = program(str(model), "--pieces", "--special", stdin=text)
                    self.assertEqual(ours.stdout.splitlines(), expected.stdout.splitlines())


if __name__ == "__main__":
    unittest.main(verbosity=2)
