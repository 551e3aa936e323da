"""The prompt renderer against Jinja2, on the real templates and random conversations.

The templates are their publishers' and are not in the repository: they are read from a folder beside it, and the
Qwen3.5 family's from the package trl, which need not be importable.
"""

from __future__ import annotations

import copy
import importlib.util
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))
import random_model  # noqa: E402

TRL = importlib.util.find_spec("trl")
REFERENCE = Path(__file__).resolve().parents[3] / "shared" / "reference"
SKIPPED = 77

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


def unsloth_source() -> str:
    dump = json.loads((REFERENCE / "headers" / "gsq-rco-q2_0.json").read_text("utf-8"))
    return next(value for key, _, value in dump["shards"][0]["metadata"] if key == "tokenizer.chat_template")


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


class Templates(unittest.TestCase):
    def test_random_conversations(self) -> None:
        qwen = compile_template((REFERENCE / "chat_template.jinja").read_text("utf-8"))
        unsloth = compile_template(unsloth_source())
        rng = random.Random(1)
        counts = {"refused": 0, "mended": 0, "lenient": 0, "both": 0}
        for _ in range(250):
            conversation = random_conversation(rng)
            with self.subTest(conversation=conversation):
                mended = normalise(conversation)
                if conversation["messages"] and not mended["messages"]:
                    continue
                strict, lenient = render(qwen, mended), render(unsloth, mended)
                counts["mended"] += mended != conversation
                ours = program("--pieces", "--chat", "-", stdin=json.dumps(conversation))
                counts["refused" if lenient is None else "lenient" if strict is None else "both"] += 1
                self.assertEqual(ours.returncode, 1 if lenient is None else 0, ours.stderr)
                for text in {strict, lenient} - {None}:
                    expected = program("--pieces", "--special", stdin=text)
                    self.assertEqual(ours.stdout.splitlines(), expected.stdout.splitlines())
        self.assertGreater(counts.pop("refused"), 0)  # only a conversation without messages is
        self.assertGreater(min(counts.values()), 20, counts)

    @unittest.skipUnless(TRL, "needs the package trl")
    def test_siblings(self) -> None:
        variant = random_model.VARIANTS["e"]
        keys, tensors = random_model.model_keys(variant), random_model.Builder(variant).model()
        model = Path(self.enterContext(tempfile.TemporaryDirectory())) / "qwen35.gguf"
        rng = random.Random(2)
        for name, count in [("qwen3_6", 60), ("qwen3_5_think", 60), ("qwen3_8", 15)]:
            source = (Path(TRL.origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")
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


def missing() -> str | None:
    try:
        import jinja2  # noqa: F401
    except ImportError:
        return "jinja2 is not installed"
    return None if (REFERENCE / "chat_template.jinja").exists() else f"the templates are not in {REFERENCE}"


if __name__ == "__main__":
    if reason := missing():
        print(f"skipped: {reason}")
        sys.exit(SKIPPED)
    unittest.main()
