"""Arguments that each stand between tags, as in XML."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex

from batching.text.grammars.builder import GrammarBuilder
from batching.text.grammars.flatten import json_type
from batching.text.parsers.markers import GAP, any_of, pattern_of
from batching.text.parsers.scanner import ParseError, Sink, json_escape
from batching.text.parsers.schemas import Parameters
from batching.text.parsers.state import ParserState
from batching.text.parsers.tool_calls.arguments.base import ArgumentForm, LearnedArguments, WriteReply
from batching.text.parsers.tool_calls.arguments.literals import LiteralReader
from batching.text.parsers.tool_calls.arguments.tag_grammar import TagGrammar
from batching.text.parsers.tool_calls.arguments.tags import CDATA_CLOSING, CDATA_OPENING, Tags, learn_tags
from batching.types.conversation import JsonSchema

_READER = LiteralReader()
_TAG = regex.compile("<[^>]*>?")


@dataclass(frozen=True)
class TaggedArguments(ArgumentForm):
    """TaggedArguments are written as <parameter=a>1</parameter><parameter=b>text</parameter></function>.

    Strings have no quotes and no escapes. So the tool's schema gives a value its type, and only what follows a closing
    tag tells whether it ends the string or is a part of it.
    """

    tags: Tags

    @classmethod
    def learn(cls, write_reply: WriteReply) -> LearnedArguments | None:
        learned = learn_tags(write_reply)
        return LearnedArguments(cls(learned[0]), learned[1]) if learned else None

    @property
    def texts(self) -> tuple[str, ...]:
        tags = self.tags
        return (tags.key_opening, *dict(tags.value_openings).values(), tags.value_closing, tags.end)

    @cached_property
    def _key(self) -> regex.Pattern[str]:
        """Matches all from an argument's start to its value."""
        tags = self.tags
        string_opening = f"(?P<string>{pattern_of(tags.value_opening('string'))})"
        value_opening = any_of([string_opening, *(pattern_of(text) for _, text in tags.value_openings)])
        key = rf"(?P<key>[^<>\n]{{1,256}}?){GAP}"
        return regex.compile(rf"\s*+{pattern_of(tags.key_opening)}{key}{value_opening}")

    @cached_property
    def _value_end(self) -> regex.Pattern[str]:
        """Matches a closing tag that the next argument or the end of the arguments follows."""
        tags = self.tags
        follower = any_of([pattern_of(tags.key_opening), pattern_of(tags.end)])
        return regex.compile(rf"\s*+{regex.escape(tags.value_closing.strip())}(?=\s*+{follower})")

    async def parse(self, state: ParserState, schema: JsonSchema) -> None:
        parameters = Parameters(schema)
        missing_keys = set(parameters.keys)
        state.add_arguments("{")
        separator = ""
        while match := await state.peek_match(self._key):
            state.take_through(match)
            await state.accept(self.tags.before_value, skip_whitespace=False)
            key = _key_of(match)
            missing_keys.discard(key)
            state.add_arguments(f'{separator}"{json_escape(key)}": ')
            alternatives = parameters.alternatives(key)
            if self.tags.names_types:
                alternatives = _of_named_type(alternatives, is_string=match["string"] is not None)
            await self._parse_value(state, alternatives, missing_keys)
            await state.expect_match(self._value_end)
            separator = ", "
        await state.expect(self.tags.end.strip())
        if separator and await self._has_stray_closing(state):
            raise ParseError
        state.add_arguments("}")

    async def _parse_value(self, state: ParserState, alternatives: list[JsonSchema], missing_keys: set[str]) -> None:
        """Translates a value to JSON. It streams if its type is clear from the start."""
        types = {each.get("type") for each in alternatives}
        is_string = types - {"null"} == {"string"}
        if is_string and "null" in types:
            is_string = not await state.is_next("null", "None")

        if is_string:
            state.add_arguments('"')
            await self._stream_text(state, lambda text: state.add_arguments(json_escape(text)), missing_keys)
            state.add_arguments('"')
        elif types <= {"array", "object", "null"} and await state.is_next("[", "{"):
            await _READER.stream(state, state.add_arguments)
        else:
            pieces: list[str] = []
            await self._stream_text(state, pieces.append, missing_keys)
            state.add_arguments(json.dumps(_convert("".join(pieces), alternatives), ensure_ascii=False))

    async def _stream_text(self, state: ParserState, sink: Sink, missing_keys: Collection[str]) -> None:
        """Passes a value's text to `sink`, with any tags that it only quotes."""
        tags = self.tags
        closing = tags.value_closing.strip()
        if tags.has_cdata and await state.accept(CDATA_OPENING, skip_whitespace=False):
            await state.stream_until(sink, CDATA_CLOSING + closing)
            await state.expect(CDATA_CLOSING)
            return

        depth = 0  # of the arguments that the text quotes
        while True:
            await state.stream_until(sink, tags.after_value + closing, closing, tags.key_opening.strip())
            if not await state.peek():
                raise ParseError
            if match := await state.peek_match(self._key):
                if _key_of(match) in missing_keys:  # the model may have left out a closing tag
                    raise ParseError
                sink(state.take_through(match))
                if not tags.before_value or await state.peek() == tags.before_value[0]:
                    depth += 1
            elif await state.is_next(closing):
                if depth == 0 and await state.peek_match(self._value_end):
                    return
                depth = max(0, depth - 1)
                sink(await state.read_whitespace() + state.take(len(closing)))
            else:
                sink(state.take(1))

    async def _has_stray_closing(self, state: ParserState) -> bool:
        """Whether a closing tag comes before any further argument. Then the last string only quoted the call's end.

        One may still have been to come, if the reply is cut off in the text that follows.
        """
        closing = self.tags.value_closing.strip()
        with state.lookahead():
            following = await state.read_until(closing, self.tags.key_opening.strip())
            if not await state.peek():
                return state.is_cut_off and bool(_TAG.sub("", following).strip())
            return await state.is_next(closing)

    def write(self, arguments: Mapping[str, Any]) -> str:
        tags = self.tags
        text = ""
        for key, value in arguments.items():
            written = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            if tags.has_cdata and isinstance(value, str) and not set(value).isdisjoint("<&\n"):
                written = CDATA_OPENING + value + CDATA_CLOSING
            text += tags.key_opening + key + tags.value_opening(json_type(value)) + written + tags.value_closing
        return text + tags.end

    def grammar(self, builder: GrammarBuilder, schema: JsonSchema) -> str:
        return TagGrammar(builder, self.tags, schema).arguments()


def _key_of(match: regex.Match[str]) -> str:
    """Models put quotes around it at times."""
    key: str = match["key"].strip()
    is_quoted = len(key) > 2 and key[0] == key[-1] and key[0] in "\"'"
    return key[1:-1] if is_quoted else key


def _of_named_type(alternatives: list[JsonSchema], *, is_string: bool) -> list[JsonSchema]:
    """Those that agree with the model on whether the value is a string. If none does, the schema decides."""
    if is_string and any("type" not in each for each in alternatives):
        return [{"type": "string"}]
    return [each for each in alternatives if (each.get("type") == "string") == is_string] or alternatives


def _convert(text: str, alternatives: list[JsonSchema]) -> Any:
    """The value that a text stands for. One that is no literal stays a string, for the client to object to."""
    if any(text in each.get("enum", ()) for each in alternatives):
        return text
    try:
        value = _READER.parse(text)
    except ParseError:
        return text
    value_type = json_type(value)
    if value_type == "string":  # its quotes are part of it
        return text
    types = {each.get("type") for each in alternatives}
    is_allowed = value_type in types or (value_type == "integer" and "number" in types)
    return value if is_allowed or "string" not in types else text
