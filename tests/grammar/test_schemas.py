"""The constrained decoder against the `jsonschema` package: whatever a random walk through the masks writes
must be valid, no walk may meet a dead end, and valid documents must pass.

`test_schemas.py N` repeats the random parts with N seeds.
"""

from __future__ import annotations

import datetime
import enum
import importlib.util
import json
import os
import random
import re
import subprocess
import sys
import unittest
import uuid
from pathlib import Path
from typing import Any, Literal

from schema_cases import FITTING, INTEGER, OLD, PARAMETERS, REFUSED, record, text

SKIPPED = 77
SEEDS = range(int(sys.argv.pop(1)) if sys.argv[1:] and sys.argv[1].isdigit() else 1)
ADDED_TOKEN = re.compile(r"(?=<\|\w+\|>)")
INVALID = "[C]f[CUT]"
SCALARS = [None, True, 0, 1, 2, 7, -3, 1.5, "", "a", "1", "ab", "null", "é🚀"]


def validator_of(schema: Any) -> Any:
    import jsonschema

    def pattern(_validator: Any, expression: str, instance: Any, _schema: Any) -> Any:
        """As in ECMA-262, \\d and \\w are ASCII and $ is the very end."""
        if isinstance(instance, str) and not re.search(re.sub(r"\$(?=$|[|)])", r"\\Z", expression), instance, re.ASCII):
            yield jsonschema.ValidationError(f"does not match {expression}")

    formats = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
    formats.checks("date-time", ValueError)(lambda v: not isinstance(v, str) or datetime.datetime.fromisoformat(v))
    formats.checks("time", ValueError)(lambda v: not isinstance(v, str) or datetime.time.fromisoformat(v))
    extended = jsonschema.validators.extend(jsonschema.Draft202012Validator, {"pattern": pattern})
    return extended(schema, format_checker=formats)


def reply_of(document: Any, tool: bool, **spelling: Any) -> str:
    if not tool:
        return ADDED_TOKEN.sub("~", json.dumps(document, **spelling))
    values = {name: v if isinstance(v, str) else json.dumps(v, **spelling) for name, v in document.items()}
    body = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def document_of(events: str, tool: bool) -> Any:
    match = re.fullmatch(r"\[C\]f\[A\](.*)\[END\]" if tool else r"\[T\](.*)", events, re.DOTALL)
    assert match, events
    document = json.loads(match[1])
    json.dumps(document, ensure_ascii=False, allow_nan=False).encode()  # no lone surrogates, no infinity
    return document


def random_schema(rng: random.Random, levels: int) -> Any:
    """Keywords in any mixture, so that they intersect in ways that nobody would write."""
    choices = {
        "type": lambda: rng.sample(["null", "boolean", "integer", "number", "string", "array", "object"], 3),
        "enum": lambda: rng.sample([*SCALARS, [1], {"a": 1}], 6),
        "pattern": lambda: rng.choice(["^a", "b$", r"^\d*$", "^(ab|é)+$", "^(?!a)"]),
        "required": lambda: rng.sample(["a", "b", "ab"], rng.randrange(3)),
        **{key: lambda: rng.randrange(4) for key in ["minLength", "maxLength", "minItems", "maxItems"]},
        **{
            key: lambda: rng.choice([0, 1, -3, 0.5, 12.25, 1e-3, 1000])
            for key in ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
        },
    }
    if levels:
        choices |= {key: lambda: random_schema(rng, levels - 1) for key in ["items", "additionalProperties"]}
        choices |= {
            key: lambda: [random_schema(rng, levels - 1) for _ in range(2)]
            for key in ["prefixItems", "allOf", "anyOf", "oneOf"]
        }
        choices["properties"] = lambda: {name: random_schema(rng, levels - 1) for name in rng.sample(["a", "b"], 2)}
    if rng.random() < 0.1:
        return rng.random() < 0.6
    return {key: make() for key, make in choices.items() if rng.random() < (0.7 if key == "type" else 0.16)}


class Schemas(unittest.TestCase):
    walker: subprocess.Popen[str]

    @classmethod
    def setUpClass(cls) -> None:
        program = Path(os.environ["MORAINE"]).parent / "tests" / "grammar" / "walker"
        cls.walker = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8")

    @classmethod
    def tearDownClass(cls) -> None:
        cls.walker.communicate()
        assert cls.walker.returncode == 0

    def ask(self, schema: Any, **case: Any) -> Any:
        assert self.walker.stdin
        assert self.walker.stdout
        print(json.dumps({"schema": schema, **case}), file=self.walker.stdin, flush=True)
        return json.loads(self.walker.stdout.readline())

    def events(self, schema: Any, **case: Any) -> list[Any]:
        answer = self.ask(schema, **case)
        self.assertNotIn("error", answer)
        self.assertNotIn(False, answer["events"], "a dead end")
        return list(answer["events"])

    def walk(self, schema: Any, walks: int, seed: int, tool: bool = False, judge: Any = None) -> list[Any]:
        ended = [
            events for events in self.events(schema, walks=walks, seed=seed, tool=tool) if events not in (None, INVALID)
        ]
        documents = [document_of(events, tool) for events in ended]
        validator = validator_of(schema if judge is None else judge)
        for document in documents:
            validator.validate(document)
        return documents

    def check_cases(self, cases: list[tuple[Any, list[Any]]], tool: bool) -> None:
        for schema, documents in cases:
            with self.subTest(schema=schema):
                for seed in SEEDS:
                    self.assertGreater(len(self.walk(schema, 40, seed, tool)), 10)
                for document in documents:
                    validator_of(schema).validate(document)
                    spellings: list[Any] = [{"ensure_ascii": False}, {"indent": 4}, {"separators": (",", ":")}]
                    replies = [reply_of(document, tool, **spelling) for spelling in spellings]
                    for events in self.events(schema, texts=replies, tool=tool):
                        self.assertIsNotNone(events, document)
                        self.assertEqual(json.dumps(document_of(events, tool)), json.dumps(document))

    def test_answers(self) -> None:
        self.check_cases(FITTING, tool=False)

    def test_strict_tools(self) -> None:
        self.check_cases(PARAMETERS, tool=True)

    def test_strict_tools_are_checked_for_what_cannot_be_enforced(self) -> None:
        numbers = [0, 3, 4, 1.5, -6, "a", None]
        words = ["", "ab", "aa", "a b", "éa", "xab"]
        lists = [[], [1], [1, 2], [1, 1.0], [1, True], ["a", "a"], [{"a": 1, "b": 2}, {"b": 2, "a": 1}], [[1], [2], 3]]
        objects = [{}, {"a": 1}, {"a": 1, "b": 2}, {"b": "x"}, {"ab": 1}, {"ab": "x", "c": 3}]
        cases: list[tuple[Any, list[Any]]] = [
            ({"uniqueItems": True}, lists),
            ({"contains": INTEGER}, lists),
            ({"contains": INTEGER, "minContains": 0, "maxContains": 1}, lists),
            ({"prefixItems": [True], "unevaluatedItems": False}, lists),
            ({"multipleOf": 3}, numbers),
            ({"multipleOf": 0.75}, numbers),
            ({"not": {"enum": [3, None]}}, numbers),
            ({"oneOf": [INTEGER, {"minimum": 1}]}, numbers),
            ({"if": INTEGER, "then": {"exclusiveMaximum": 4}, "else": {"const": "a"}}, numbers),
            *((text(pattern=pattern), words) for pattern in [r"(.)\1", r"(?<=x)ab", r"a\b"]),
            ({"minProperties": 1, "maxProperties": 1}, objects),
            ({"propertyNames": {"maxLength": 1}}, objects),
            ({"patternProperties": {"^a": INTEGER}, "additionalProperties": False}, objects),
            ({"dependentRequired": {"a": ["b"]}, "dependentSchemas": {"c": {"required": ["a"]}}}, objects),
            (
                {
                    "anyOf": [{"properties": {"a": INTEGER}}, {"properties": {"b": INTEGER}}],
                    "unevaluatedProperties": False,
                },
                objects,
            ),
        ]
        tools = [(record(v=schema), [{"v": value} for value in values]) for schema, values in cases]
        tools += [
            (
                {"properties": {"a": INTEGER, "b": INTEGER}, "oneOf": [{"required": [name]} for name in "ab"]},
                objects[:3],
            )
        ]
        for schema, documents in tools:
            with self.subTest(schema=schema):
                answers = self.events(
                    schema, texts=[reply_of(d, True, ensure_ascii=False) for d in documents], tool=True
                )
                valid = [validator_of(schema).is_valid(document) for document in documents]
                self.assertEqual([events != INVALID for events in answers], valid)
                self.assertEqual(set(valid), {True, False})
                self.assertNotIn(None, answers)
        unique = record(v={"type": "array", "items": INTEGER, "uniqueItems": True})
        self.assertEqual(self.events(unique, texts=[reply_of({"v": ["a"]}, True)], tool=True), [None])
        endless = record(v={"not": text(pattern=r"^(a+)+\1b")})
        self.assertEqual(self.events(endless, texts=[reply_of({"v": "a" * 60 + "cb"}, True)], tool=True), [INVALID])

    def test_older_drafts(self) -> None:
        for old, new in OLD:
            self.assertGreater(len({json.dumps(document) for document in self.walk(old, 40, 0, judge=new)}), 1)

    def test_random_schemas(self) -> None:
        for seed in SEEDS:
            rng, walked = random.Random(seed), 0
            for _ in range(250):
                schema, tool = random_schema(rng, 2), rng.random() < 0.25
                schema = record(v=schema) if tool else schema
                with self.subTest(schema=schema):
                    validator = validator_of(schema)
                    valid = [validator.is_valid(scalar) for scalar in SCALARS]
                    error = self.ask(schema, walks=1, tool=tool).get("error")
                    if error:
                        self.assertRegex(error, "overlap|too large" if any(valid) else "overlap|too large|met|exist")
                        continue
                    walked += len(self.walk(schema, 8, seed, tool))
                    if not tool:
                        passed = self.events(
                            schema, texts=[reply_of(scalar, tool, ensure_ascii=False) for scalar in SCALARS]
                        )
                        self.assertEqual([events is not None for events in passed], valid)
            self.assertGreater(walked, 1000)

    def test_bounds_are_exact(self) -> None:
        numbers = [n / 4 if n % 4 else n // 4 for n in range(-90, 90)]
        for low, high in [(-12, 7), (3, 19), (-20.5, -9.75), (0.25, 0.75)]:
            schema = {"type": "number", "minimum": low, "exclusiveMaximum": high}
            passed = self.events(schema, texts=[str(number) for number in numbers])
            self.assertEqual([events is not None for events in passed], [low <= n < high for n in numbers])

    def test_bad_spellings(self) -> None:
        texts = ["01", "1.", "+1", "[1,]", '{"a":1,}', '"\n"', r'"\x"', r'"\ud83d"', r'"\udc00"', " 1", "1 ", "nul"]
        texts += ["[" + " " * 2 + "]", "[\n\n]", "[\n" + " " * 65 + "]", "9" * 21, "1e999", "[" * 101 + "]" * 101]
        self.assertEqual(self.events(True, texts=texts), [None] * len(texts))
        twice = ['{"a": 1, "a": ""}', r'{"\u0061": ""}', r'{"b\/": ""}']
        self.assertEqual(self.events({"properties": {"a": INTEGER, "b/": INTEGER}}, texts=twice), [None] * 3)

    def test_long_deep_and_ambiguous_answers(self) -> None:
        nested = {"anyOf": [{"type": "array", "items": {"$ref": "#"}, "maxItems": most} for most in range(1, 200)]}
        cases = [(True, "[" * 100 + "]" * 100), (nested, "[" * 40 + "]" * 40)]
        cases += [({"items": record(s=text(maxLength=20000))}, json.dumps([{"s": "ab cd " * 3000}]))]
        for schema, reply in cases:
            self.assertEqual(self.events(schema, texts=[reply]), ["[T]" + reply])

    def test_refusals(self) -> None:
        for schema, message in REFUSED:
            with self.subTest(message=message):
                self.assertIn(message, self.ask(schema, walks=1).get("error", ""))

    @unittest.skipUnless(importlib.util.find_spec("openai"), "openai is not installed")
    def test_what_the_sdk_makes_of_pydantic_models(self) -> None:
        import openai
        import pydantic

        field, model = pydantic.Field, pydantic.create_model
        cat = model("Cat", kind=(Literal["cat"], ...), lives=(int, field(ge=1, le=9)))
        dog = model("Dog", kind=(Literal["dog"], ...), weight=(pydantic.PositiveFloat, ...))
        owner = model(
            "Owner",
            name=(str, field(min_length=1, max_length=8, description="In full")),
            pet=(cat | dog, field(discriminator="kind")),
            size=(enum.Enum("Size", {"S": "small", "L": "large"}), field(description="Of the house")),
            born=(datetime.datetime | None, None),
            key=(uuid.UUID, ...),
            place=(tuple[int, str], ...),
            scores=(dict[str, bool], ...),
            site=(pydantic.AnyUrl, ...),
            wait=(datetime.timedelta, ...),
        )
        strict = openai.pydantic_function_tool(owner)["function"]["parameters"]
        for schema, tool in [(strict, False), (strict, True), (owner.model_json_schema(), False)]:
            documents = self.walk(schema, 30, 0, tool)
            self.assertGreater(len(documents), 10)
            for document in documents:
                owner.model_validate_json(json.dumps(document))


if __name__ == "__main__":
    if not importlib.util.find_spec("jsonschema"):
        print("skipped: jsonschema is not installed")
        sys.exit(SKIPPED)
    unittest.main()
