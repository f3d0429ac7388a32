"""<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>: JSON with bare keys, and strings that escape nothing."""

import json

from batching.text.grammars.rules import Rules, either
from batching.text.parsers.reply import Reply, Schema
from batching.text.parsers.scanner import Broken, escaped
from batching.text.parsers.schemas import is_required, properties, standalone, variants
from batching.text.parsers.tool_calls.base import Syntax, close

_QUOTE = '<|"|>'
_ANY = {"type": ["string", "number", "boolean", "null", "array", "object"]}


class Gemma4(Syntax):
    sign = r"<\|tool_call>call:probe"
    openings = ("<|tool_call>",)
    specials = ("<|tool_call>", "<tool_call|>", _QUOTE)
    ends = ("<|tool_response>",)

    async def read_call(self, reply: Reply) -> None:
        await reply.expect("<|tool_call>")
        await reply.expect("call:")
        reply.name_call(await reply.until("{", "<"))
        await reply.expect("{")
        reply.write("{")
        depth = 1
        while depth:
            depth += await _read_word(reply)
        await close(reply, "<tool_call|>")
        reply.end_call()

    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        arguments = _Values(rules, schema).of({"properties": {}} | schema | {"type": "object"})
        return f"{rules.text('<|tool_call>', f'call:{name}')} {arguments} {rules.text('<tool_call|>')}"


async def _read_word(reply: Reply) -> int:
    """Writes it as JSON, and returns by how much it deepens the brackets."""
    await reply.spaces()
    character = await reply.peek()
    if await reply.skip(_QUOTE):
        reply.write('"')
        await reply.flow(lambda text: reply.write(escaped(text)), _QUOTE)
        await reply.expect(_QUOTE)
        reply.write('"')
    elif character == '"':
        await reply.json(reply.write)
    elif character and character in "{}[],:":
        reply.write(reply.take(1) + (" " if character in ",:" else ""))
        return (character in "{[") - (character in "}]")
    elif word := (await reply.until(*"{}[],:<")).strip():
        reply.write(f'"{escaped(word)}"' if await reply.peek() == ":" else word.replace("None", "null"))
    else:
        raise Broken
    return 0


class _Values:
    """The grammar of the values in one tool's schema."""

    def __init__(self, rules: Rules, root: Schema) -> None:
        self._rules, self._root = rules, root
        self._named: dict[str, str] = {}  # a schema may refer to itself

    def of(self, schema: object) -> str:
        if (key := json.dumps(schema)) not in self._named:
            self._named[key] = self._rules.reserve()
            self._rules.define(self._named[key], either(map(self._variant, variants(schema, self._root))))
        return self._named[key]

    def _variant(self, schema: Schema) -> str:
        rules = self._rules
        match schema.get("type"):
            case None:
                return self.of(_ANY)
            case "string" if "const" in schema:
                return rules.text(_QUOTE, schema["const"], _QUOTE)
            case "string":
                return f"{rules.text(_QUOTE)} {rules.up_to(_QUOTE)}"
            case "null":
                return '("null" | "None")'
            case "array":
                item = self.of(schema.get("items"))
                return f'"[" ({item} ("," {item})*){"" if schema.get("minItems") else "?"} "]"'
            case "object" if "properties" in schema:
                return f'"{{" {self._members(schema)} "}}"'
            case "object":
                member = f"/[\\w-]+:/ {self.of(schema.get('additionalProperties'))}"
                return f'"{{" ({member} ("," {member})*)? "}}"'
        return rules.json(standalone(schema, self._root))

    def _members(self, schema: Schema) -> str:
        """In the order of the alphabet, as its template lists them."""
        first = later = ""  # the members from here on, if none or some came before
        for key in sorted(properties(schema), key=str.lower, reverse=True):
            member = f"{self._rules.text(key + ':')} {self.of(properties(schema)[key])}"
            if is_required(key, schema):
                first, later = f"{member} {later}", f'"," {member} {later}'
            else:
                first = f"{member} {later} | {first}" if first else f"({member} {later})?"
                later = f'("," {member})? {later}'
            first, later = self._rules.rule(first), self._rules.rule(later)
        return first
