"""The grammar of a tool's arguments, with the `jsonschema` library as the judge of what fits."""

import itertools
import json
import random

import jsonschema
import pytest

from batching.checkpoint.source import open_source
from batching.text.grammars.builder import GrammarBuilder
from batching.text.tokenizer import Tokenizer
from tests.support.files import TINY

TOKENIZER = Tokenizer(open_source(TINY))
STRING = {"type": "string"}
INTEGER = {"type": "integer"}


def an_object(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def closed(schema):
    return schema | {"additionalProperties": False}


def matcher_for(schema):
    builder = GrammarBuilder(TOKENIZER)
    return builder.compile(builder.tool_arguments(schema), "tools").matcher


def allows(matcher, text):
    matcher = matcher.deep_copy()
    tokens = list(TOKENIZER.encode(text))
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


TREE = an_object(["name"], name=STRING, children={"type": "array", "items": {"$ref": "#"}})
VALUES = [
    *(None, True, 0, 1, 7, -3, 2.5, "", "a", "abc", 'é\n"😀', "2026-01-31"),
    *([], [1], [1, 2], [1, 2, 3], ["a", 1], ["a", 1, 2], {}, {"a": 1}, {"a": "x"}, {"b": "x", "a": 1}, {"b": "x"}),
]
VALUE_SCHEMAS = [
    {},
    True,
    STRING,
    {"type": ["integer", "null"]},
    {"type": "number", "minimum": 1, "exclusiveMaximum": 7},
    {"type": "string", "minLength": 1, "maxLength": 2},
    {"type": "string", "pattern": "^a"},
    {"enum": ["a", 7, None, [1], {"b": "x", "a": 1}, 'é\n"😀']},
    {"type": "string", "enum": ["a", 7]},
    {"const": 2.5},
    {"minimum": 1},
    {"type": "array", "items": INTEGER, "minItems": 1, "maxItems": 2},
    {"type": "array", "maxItems": 0},
    {"type": "array", "minItems": 3},
    {"type": "array", "prefixItems": [STRING, INTEGER], "items": False},
    {"type": "object", "additionalProperties": INTEGER},
    {"type": "object", "minProperties": 1, "maxProperties": 1},
    closed({"type": "object"}),
    an_object(["a"], a=INTEGER),
    an_object(a=False),
    closed(an_object(["b"], a=INTEGER, b=STRING)),
    {"anyOf": [STRING, {"type": "array", "items": INTEGER}]},
    {"allOf": [an_object(["a"], a={"type": "number"}), an_object(["b"], a=INTEGER)]},
    {"allOf": [{"type": "integer", "maximum": 1}, {"maximum": 9, "minimum": 0}]},
    {"type": "object", "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    {"$ref": "#/$defs/small"},
]


@pytest.mark.parametrize("value_schema", VALUE_SCHEMAS, ids=json.dumps)
def test_a_value_is_allowed_exactly_if_it_fits(value_schema):
    schema = an_object(["v"], v=value_schema) | {"$defs": {"small": {"enum": [0, 1]}}}
    matcher = matcher_for(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for value in VALUES:
        text = json.dumps({"v": value}, ensure_ascii=False)
        assert allows(matcher, text) == validator.is_valid({"v": value}), text


def test_keys_come_in_any_order_at_any_depth_but_once():
    inner = closed(an_object("xy", x=INTEGER, y=INTEGER))
    matcher = matcher_for(closed(an_object("ab", a=STRING, b=inner, c=INTEGER, d=INTEGER)))
    arguments = {"a": "", "b": {"y": 1, "x": 2}, "c": 3, "d": 4}
    for count in range(5):
        for keys in itertools.permutations(arguments, count):
            assert allows(matcher, json.dumps({key: arguments[key] for key in keys})) == ({"a", "b"} <= set(keys))
    assert not allows(matcher, '{"a": "", "a": "", "b": {"y": 1, "x": 2}}')


def test_an_object_may_have_more_keys_than_a_rule_has_bits():
    properties = {f"key{index}": INTEGER for index in range(70)}
    matcher = matcher_for(closed(an_object(["key69"], **properties)))
    assert allows(matcher, json.dumps(dict.fromkeys(reversed(properties), 1)))
    assert not allows(matcher, '{"key1": 1}')
    assert not allows(matcher, '{"key69": 1, "key68": ""}')


@pytest.mark.parametrize(
    "style", [{"separators": (",", ":")}, {"separators": (" , ", " : ")}, {"indent": 4}, {"indent": "\t"}]
)
def test_any_usual_whitespace_and_escape_is_allowed(style):
    tree = {"children": [{"name": "é😀\t/"}, {"name": "", "children": []}], "name": "root"}
    assert allows(matcher_for(TREE), json.dumps(tree, **style))


def test_blanks_are_not_endless_and_half_a_character_is_no_text():
    assert not allows(matcher_for(TREE), '{"name":' + " " * 9 + '""}')
    assert not allows(matcher_for(TREE), r'{"name": "\ud800"}')


@pytest.mark.parametrize(
    ("value_schema", "good", "bad"),
    [
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 2], ["a"]),
        ({"type": "string", "format": "made-up", "maxLength": 2}, "ab", "abc"),
        ({"type": "string", "pattern": "^(?!x)", "minLength": 2}, "ab", "a"),
        ({"type": "integer", "not": {"const": 3}, "minimum": 2}, 2, 1),
        ({"type": "integer", "minimum": "1", "maximum": 5}, 2, 6),
        ({"oneOf": [INTEGER, {"type": "number"}]}, 2.5, "a"),
        ({"type": "STRING", "nullable": True}, None, 1),
        ({"type": "object", "if": {}, "then": {}, "propertyNames": {}, "required": ["a"]}, {"a": 1}, {}),
    ],
)
def test_only_the_keyword_that_cannot_be_enforced_is_left_out(value_schema, good, bad):
    matcher = matcher_for(an_object("v", v=value_schema))
    assert allows(matcher, json.dumps({"v": good}))
    assert not allows(matcher, json.dumps({"v": bad}))


def test_a_schema_that_is_malformed_or_explodes_still_has_a_grammar():
    keywords = ["type", "properties", "required", "items", "prefixItems", "enum", "const", "anyOf", "allOf", "oneOf"]
    keywords += ["$ref", "minItems", "maxItems", "pattern", "minimum", "additionalProperties", "patternProperties", "a"]
    leaves = [None, True, False, -1, 2, 1e400, "", "#", "#/nowhere", "(", "\x7f\x00", "object", "array", "string"]
    draw = random.Random(0)

    def junk(depth):
        kind = draw.randrange(3) if depth else 0
        if kind == 0:
            return draw.choice(leaves)
        if kind == 1:
            return [junk(depth - 1) for _ in range(draw.randrange(3))]
        return {draw.choice(keywords): junk(depth - 1) for _ in range(draw.randrange(5))}

    doubling = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    schemas = [an_object(v={"$ref": "#/$defs/d0"}) | {"$defs": doubling}]
    schemas += [an_object(v={draw.choice(keywords): junk(3) for _ in range(4)}) for _ in range(150)]
    for schema in schemas:
        assert allows(matcher_for(schema), "{}"), schema
