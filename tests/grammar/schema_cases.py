"""Schemas, each with documents that fit it. Members are in the schema's order."""

from __future__ import annotations

from typing import Any


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def text(**keywords: Any) -> dict[str, Any]:
    return {"type": "string", **keywords}


INTEGER = {"type": "integer"}
TREE = {
    "$defs": {"a tree": record(name=text(maxLength=3), children={"type": "array", "items": {"$ref": "#"}})},
    "$ref": "#/$defs/a%20tree",
}
# In the manner of zod's strings and of pydantic's Decimal.
LOOKAHEAD_EMAIL = r"^(?!\.)(?!.*\.\.)[\w'+.-]*[\w+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"

FITTING: list[tuple[Any, list[Any]]] = [
    (True, [None, -1.5e-7, "a", [[], {}], {"a": {"": [True]}}]),
    ({"type": ["boolean", "null"]}, [True, False, None]),
    (text(), ["", 'é 世界 🚀 "\\/\b\f\n\r\t\x00\x7f', "<|im_end|>"]),
    (text(minLength=2, maxLength=3), ["🚀🚀", "a\nb"]),
    (text(maxLength=0), [""]),
    (text(pattern="^[a-c]{2}-(x|yz)+$", maxLength=6), ["ab-xyz"]),
    (text(pattern=r"\d\d", minLength=4, maxLength=5), ["a12b", "🚀é🚀00"]),
    (text(pattern=r"^[α-ω🚀]+[^\x00-\x7f]$"), ["βγ世", "🚀🚁"]),
    (text(pattern=r"^(?:a*|b?)*?c\.$|^\S{3}\W$"), ["abbac.", "x世z-"]),
    (text(pattern=LOOKAHEAD_EMAIL, format="email", maxLength=24), ["a.b+c@mail.example.org"]),
    (text(pattern=DECIMAL), ["-12.50", "7"]),
    (text(pattern=r"^(?=.*[A-Z])(?=.*\d)[ -~]{4,8}$"), ['a"B\\1']),
    (text(format="date"), ["2024-02-29", "2000-02-29", "1999-12-31"]),
    (text(format="date-time"), ["2025-01-31T23:59:59.123Z", "2025-06-01T00:00:00-07:30"]),
    (text(format="time"), ["12:00:00Z"]),
    (text(format="duration"), ["P1Y2M3DT4H5M6S", "PT30M", "P2W"]),
    (text(format="hostname"), ["a-b.example.org"]),
    (text(format="ipv4"), ["192.0.2.255"]),
    (text(format="ipv6"), ["::", "2001:db8::1", "1:2:3:4:5:6:7:8"]),
    (text(format="uuid"), ["123e4567-e89b-12d3-A456-426614174000"]),
    (text(format="uri", minLength=1, maxLength=2083), ["https://example.org:8080/a%20b?c=d#e", "urn:isbn:1"]),
    (text(format="path"), ["any thing"]),
    (INTEGER, [0, -12, 2**64]),
    ({"type": "number"}, [0.1, -0.0, 1e22, 2.5e-30, 3]),
    ({"type": "integer", "minimum": 17, "maximum": 123}, [17, 99, 100, 123]),
    ({"type": "integer", "exclusiveMinimum": -3.5, "exclusiveMaximum": -1}, [-3, -2]),
    ({"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**63 - 1}, [2**63 - 1, 1 - 2**53]),
    ({"type": "number", "minimum": 0, "maximum": 1}, [0, 1, 1.0, 0.25, 1e-7]),
    ({"type": "number", "exclusiveMinimum": 0.1, "exclusiveMaximum": 0.1001}, [0.10005]),
    ({"type": "number", "exclusiveMinimum": 0}, [1e-9, 1e40]),
    ({"type": "number", "minimum": -273.15, "maximum": -273.15}, [-273.15]),
    ({"enum": ["a", "ab", "", 'é"', 1, 12, 1.5, None, True]}, ["a", "ab", "", 1, 12, 1.5, None, True]),
    ({"enum": ["a", "bcd", 3, 40], "maxLength": 2, "maximum": 5}, ["a", 3]),
    ({"enum": [[1, {"a": None}], {"b": [], "c": 2}, 5, []], "maxItems": 1}, [{"b": [], "c": 2}, 5, []]),
    ({"allOf": [{"enum": [1, 2.0, 3]}, {"enum": [2, 3, 4]}, {"type": "integer", "maximum": 2}]}, [2]),
    ({"const": None}, [None]),
    ({"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3}, [[1, 2], [1, 2, 3]]),
    ({"type": "array", "prefixItems": [text(), INTEGER], "items": False, "minItems": 1}, [["a"], ["a", 1]]),
    ({"type": "array", "prefixItems": [INTEGER, False], "uniqueItems": False}, [[], [1]]),
    ({"type": "object"}, [{}, {"a": 1, "b": [{}]}]),
    ({"type": "object", "additionalProperties": INTEGER, "propertyNames": text()}, [{"a": 1, "é": 2}]),
    (
        {"type": "object", "properties": {"a": INTEGER, "": {"type": "null"}, "u/\n": False, "ab": text()}},
        [{}, {"ab": "x"}, {"a": 1, "": None, "abc": []}],
    ),
    (
        {"type": "object", "properties": {"a": INTEGER, "b": INTEGER, "c": INTEGER}, "required": ["b", "z"]},
        [{"b": 1, "z": "any"}, {"a": 0, "b": 1, "c": 2, "z": 3, "more": 4}],
    ),
    (TREE, [{"name": "a", "children": [{"name": "b", "children": []}]}]),
    (
        {"anyOf": [record(a=INTEGER, b=text()), record(a={"type": "number"}), {"not": {}}]},
        [{"a": 1}, {"a": 1, "b": ""}],
    ),
    (
        {
            "anyOf": [{"type": "null"}, record(again={"$ref": "#/$defs/e"})],
            "$defs": {"e": record(e={"$ref": "#/$defs/e"})},
        },
        [None],
    ),
    (
        {"oneOf": [record(kind={"const": "a"}, n=INTEGER), record(kind={"enum": ["b", "c"]}), text()]},
        [{"kind": "c"}, ""],
    ),
    (
        {"allOf": [{"properties": {"a": {"minimum": 1}}, "required": ["a"]}, record(a=INTEGER, b=True)], "x-note": 1},
        [{"a": 1, "b": []}],
    ),
    (
        {"type": "object", "oneOf": [{"properties": {"k": {"const": k}}, "required": ["k"]} for k in (1, "1")]},
        [{"k": "1"}],
    ),
    ({"type": "object", "properties": {"a": INTEGER}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}]),
]

# For strict tools, where a string is bare and could be taken for another type.
PARAMETERS: list[tuple[Any, list[Any]]] = [
    (record(), [{}]),
    (record(s=text(), n=INTEGER), [{"n": 1, "s": '"a"\n</parameter \\ é'}, {"s": "", "n": 0}, {"s": "\n5\n", "n": 0}]),
    (record(v={"anyOf": [text(maxLength=2), {"type": "integer", "minimum": 50}]}), [{"v": "5"}, {"v": 50}]),
    (record(v={"enum": ["1", 2, "null", "", "a\n</parameter>", False]}), [{"v": "1"}, {"v": 2}, {"v": "null"}]),
    (record(v={"type": ["string", "null"]}, w=True), [{"v": None, "w": [1]}, {"v": "nul", "w": "text"}]),
    (record(d=text(format="date"), t={"$ref": "#/properties/d"}), [{"d": "2020-01-01", "t": "2021-01-01"}]),
    (record(rows={"type": "array", "items": record(s=text())}), [{"rows": [{"s": "\n</parameter>\n"}]}]),
    (
        {"properties": {"a": INTEGER, "ab": text()}, "additionalProperties": {"type": "boolean"}},
        [{"abc": True, "a": 1}],
    ),
    (record(**{f"p{i}": {"const": i} for i in range(65)}), [{f"p{i}": i for i in range(65)}]),
]

# As older drafts spell things, and the same in draft 2020-12.
OLD: list[tuple[Any, Any]] = [
    (
        {"type": "array", "items": [INTEGER], "additionalItems": {"type": "null"}},
        {"type": "array", "prefixItems": [INTEGER], "items": {"type": "null"}},
    ),
    (
        {"type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 3, "exclusiveMaximum": False},
        {"enum": [2, 3]},
    ),
]

REFUSED: list[tuple[Any, str]] = [
    (record(a={"type": "array", "uniqueItems": True}), "`uniqueItems` at #/properties/a is not supported"),
    ({"items": {"anyOf": [{}, {"multipleOf": 2}]}}, "`multipleOf` at #/items/anyOf/1 is not supported"),
    ({"$ref": "#/$defs/a", "$defs": {"a": {"if": {}}}}, "`if` at #/$defs/a is not supported"),
    ({"not": INTEGER}, "`not` at # is not supported"),
    ({"propertyNames": text(maxLength=1)}, "`propertyNames` at #"),
    ({"type minLength": 1}, "`type minLength` at #"),
    ({"type": "text"}, "`type` at # must name"),
    ({"minLength": -1}, "`minLength` at # must be a count"),
    ({"required": [1]}, "`required` at # must be"),
    ({"properties": {"a": 1}}, "`properties` at # must hold schemas"),
    ({"$ref": "other.json"}, "must point to a schema in the same document"),
    ({"$ref": "#/$defs/absent"}, "must point to a schema in the same document"),
    ({"anyOf": [{"$ref": "#"}, INTEGER]}, "leads back to itself"),
    ({"oneOf": [INTEGER, {"type": "number"}]}, "`oneOf` at # has branches that may overlap"),
    ({"oneOf": [{"const": 1}, {"const": 1.0}]}, "may overlap"),
    ({"oneOf": [{"type": "object", "required": ["a"]}, {"type": "object", "required": ["b"]}]}, "may overlap"),
    (record(a=text(pattern=r"(a)\1")), "`pattern` at #/properties/a has a back reference"),
    (text(pattern="(?<!a)b"), "lookbehind"),
    *((text(pattern=pattern), "not a valid") for pattern in ["(a", "a)", "[a", "[z-a]", "*", "a{2,1}", "\\", r"\xg"]),
    (text(pattern="^a$", minLength=2), "cannot be met"),
    ({"type": "integer", "minimum": 1.2, "maximum": 1.8}, "cannot be met"),
    (record(again={"$ref": "#"}), "cannot be met"),
    ([], "must be a JSON Schema"),
    # These would take too much time or memory.
    (text(pattern="a.{40}$"), "too large"),
    (text(pattern="((){999}){999999}"), "too large"),
    (text(pattern="^(a?|b?){400}$"), "too large"),
    ({"allOf": [{"anyOf": [{"minLength": i}, {"maxLength": i}], "type": "null"} for i in range(30)]}, "too large"),
    (record(**{f"p{i}": text(pattern=f"^x{i}") for i in range(2000)}), "too large"),
]
