"""The tool calls of Gemma 4."""

import json

from batching.text.grammars.builder import GrammarBuilder, one_of
from batching.text.parsers.scanner import ParseError, json_escape
from batching.text.parsers.schemas import is_required, properties_of, variants_of, with_definitions
from batching.text.parsers.state import ParserState
from batching.text.parsers.tool_calls.base import ToolParser, expect_or_end
from batching.types.conversation import JsonSchema

_QUOTE = '<|"|>'
_ANY_VALUE = {"type": ["string", "number", "boolean", "null", "array", "object"]}


class Gemma4ToolParser(ToolParser):
    """A Gemma4ToolParser reads <|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>.

    The arguments are JSON with bare keys, and with strings that escape nothing.
    """

    signature = r"<\|tool_call>call:probe"
    openings = ("<|tool_call>",)
    special_tokens = ("<|tool_call>", "<tool_call|>", _QUOTE)
    end_tokens = ("<|tool_response>",)

    async def parse_tool_call(self, state: ParserState) -> None:
        await state.expect("<|tool_call>")
        await state.expect("call:")
        state.set_tool_name(await state.read_until("{", "<"))
        await _parse_arguments(state)
        await expect_or_end(state, "<tool_call|>")
        state.end_tool_call()

    def tool_call_grammar(self, builder: GrammarBuilder, name: str, schema: JsonSchema) -> str:
        object_schema: JsonSchema = {"properties": {}} | schema | {"type": "object"}
        arguments = _ValueGrammar(builder, schema).rule_for(object_schema)
        return f"{builder.literals('<|tool_call>', f'call:{name}')} {arguments} {builder.literals('<tool_call|>')}"


async def _parse_arguments(state: ParserState) -> None:
    """Translates them to JSON, piece by piece."""
    await state.expect("{")
    state.add_arguments("{")
    depth = 1
    while depth:
        await state.read_whitespace()
        character = await state.peek()
        if await state.accept(_QUOTE):
            await _parse_string(state)
        elif character == '"':
            await state.stream_json(state.add_arguments)
        elif character in ("{", "["):
            depth += 1
            state.add_arguments(state.take(1))
        elif character in ("}", "]"):
            depth -= 1
            state.add_arguments(state.take(1))
        elif character in (",", ":"):
            state.add_arguments(state.take(1) + " ")
        else:
            await _parse_bare_word(state)


async def _parse_string(state: ParserState) -> None:
    """Consumes a string, after its opening quote."""
    state.add_arguments('"')
    await state.stream_until(lambda text: state.add_arguments(json_escape(text)), _QUOTE)
    await state.expect(_QUOTE)
    state.add_arguments('"')


async def _parse_bare_word(state: ParserState) -> None:
    """Consumes a key, a number, or a constant such as `true`."""
    word = (await state.read_until(*"{}[],:<")).strip()
    if not word:
        raise ParseError
    is_key = await state.peek() == ":"
    if is_key:
        state.add_arguments(f'"{json_escape(word)}"')
    else:
        state.add_arguments(word.replace("None", "null"))


class _ValueGrammar:
    """A _ValueGrammar builds the rules for the values in one tool's schema."""

    def __init__(self, builder: GrammarBuilder, root: JsonSchema) -> None:
        self._builder = builder
        self._root = root
        self._rule_names: dict[str, str] = {}  # by the schema's JSON, since a schema may refer to itself

    def rule_for(self, schema: object) -> str:
        key = json.dumps(schema)
        if key not in self._rule_names:
            self._rule_names[key] = self._builder.reserve_name()
            alternatives = [self._variant(variant) for variant in variants_of(schema, self._root)]
            self._builder.define_rule(self._rule_names[key], one_of(alternatives))
        return self._rule_names[key]

    def _variant(self, schema: JsonSchema) -> str:
        builder = self._builder
        match schema.get("type"):
            case None:
                return self.rule_for(_ANY_VALUE)
            case "string" if "const" in schema:
                return builder.literals(_QUOTE, schema["const"], _QUOTE)
            case "string":
                return f"{builder.literals(_QUOTE)} {builder.text_through(_QUOTE)}"
            case "null":
                return '("null" | "None")'
            case "array":
                item = self.rule_for(schema.get("items"))
                quantifier = "" if schema.get("minItems") else "?"
                return f'"[" ({item} ("," {item})*){quantifier} "]"'
            case "object" if "properties" in schema:
                return f'"{{" {self._members(schema)} "}}"'
            case "object":
                value = self.rule_for(schema.get("additionalProperties"))
                member = f"/[\\w-]+:/ {value}"
                return f'"{{" ({member} ("," {member})*)? "}}"'
        return builder.json_value(with_definitions(schema, self._root))

    def _members(self, schema: JsonSchema) -> str:
        """An object's members in alphabetical order, as the chat template lists them."""
        properties = properties_of(schema)
        # Built from the last member backwards. Both are the members from here on: `leading` if none came before, and
        # `following` if one did, so that a comma must come first.
        leading = following = ""
        for key in sorted(properties, key=str.lower, reverse=True):
            member = f"{self._builder.literals(key + ':')} {self.rule_for(properties[key])}"
            if is_required(key, schema):
                leading = f"{member} {following}"
                following = f'"," {member} {following}'
            else:
                leading = f"{member} {following} | {leading}" if leading else f"({member} {following})?"
                following = f'("," {member})? {following}'
            leading = self._builder.add_rule(leading)
            following = self._builder.add_rule(following)
        return leading
