"""The one parser, writer and grammar of every learned syntax."""

import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from batching.text.grammars.builder import OPTIONAL_WHITESPACE, GrammarBuilder, one_of
from batching.text.parsers.markers import ID, NAME, is_marker, solid_pieces, special_tokens_in
from batching.text.parsers.scanner import ParseError
from batching.text.parsers.state import ParserState, ReplyStart
from batching.text.parsers.tool_calls.base import ToolParser
from batching.text.parsers.tool_calls.fixed_text import text_grammar
from batching.text.parsers.tool_calls.json_call import parse_json_call
from batching.text.parsers.tool_calls.patterns import CallPatterns
from batching.text.parsers.tool_calls.syntax import JsonKeys, ToolSyntax
from batching.types.conversation import JsonSchema


class LearnedToolParser(ToolParser):
    """A LearnedToolParser reads, writes and enforces the tool calls that a ToolSyntax describes."""

    def __init__(self, syntax: ToolSyntax, added_tokens: Collection[str] = ()) -> None:
        self.syntax = syntax
        self._patterns = CallPatterns(syntax)
        self._text_ends = _first_pieces(syntax.text_closings)
        self.tool_call_head = self._patterns.through_head
        self.has_parallel_tool_calls = syntax.separator is not None
        self.end_tokens = syntax.end_tokens
        self.text_opening = (syntax.text_opening,) if syntax.text_opening else ()

        around_text = [syntax.text_opening, *syntax.text_closings]
        around_arguments = [*syntax.openings, syntax.head, *syntax.other_heads, syntax.tail]
        after_tool_call = [syntax.separator or "", syntax.closing]
        texts = [*around_text, *around_arguments, *syntax.arguments.texts, *after_tool_call]
        self.special_tokens = special_tokens_in(texts, added_tokens)
        self.text_markers = special_tokens_in(around_text, added_tokens)

        self.opening_starts = _first_pieces(syntax.openings)
        other_uses = "".join([*around_text, syntax.turn_end])
        self.openings = tuple(start for start in self.opening_starts if is_marker(start) and start not in other_uses)

    async def parse(self, state: ParserState) -> None:
        if state.start is not ReplyStart.IN_TEXT:
            await self._begin_message(state)
        markers = self._text_ends + (self.opening_starts if state.tools else ())
        while await state.peek():
            await state.stream_until(state.emit_prose, *markers, leave_whitespace=bool(markers))
            if state.tools and await state.peek_match(self._patterns.opening) and not await state.is_in_code():
                await state.parse_or_emit_as_text(self.parse_tool_calls)
            elif await state.is_next(*self._text_ends):
                await state.accept_longest_start(self.syntax.text_closings)
                await self._begin_message(state)
            else:
                whitespace = await state.read_whitespace()
                if await state.peek():  # a marker that opens nothing
                    state.emit_prose(whitespace + state.take(1))
                elif state.tool_call_count == 0:
                    state.emit_text(whitespace)

    async def _begin_message(self, state: ParserState) -> None:
        """Consumes the opening of text, or the tool calls that need no opening here."""
        syntax = self.syntax
        if syntax.text_opening and await state.accept(syntax.text_opening.lstrip()):
            return
        if not state.tools or syntax.opening.strip():
            return
        start = await state.peek_match(self._patterns.start)
        if start and start.groupdict().get("name") in (None, *state.tools):
            await state.parse_or_emit_as_text(self._parse_unmarked_tool_calls)

    async def _parse_unmarked_tool_calls(self, state: ParserState) -> None:
        state.passes_unknown_tools = False  # with no marker, only a tool's name tells a call from an answer in JSON
        await self._parse_run(state, opening="")

    async def parse_tool_calls(self, state: ParserState) -> None:
        match = await state.peek_match(self._patterns.opening)
        if not match:
            raise ParseError
        state.take_through(match, "opening")
        await self._parse_run(state, match["opening"])

    async def _parse_run(self, state: ParserState, opening: str) -> None:
        """Consumes tool calls from the first one's head through the closing."""
        is_list = self.syntax.has_json_arguments and await state.accept("[")
        closing = "]" * is_list + self.syntax.closing
        needs_closing = not opening or opening != self.syntax.name_tag
        end_token = "".join(self.end_tokens[:1])  # which is text if the vocabulary lacks it
        while True:
            await self._parse_tool_call(state, is_marked=bool(opening))
            if needs_closing:
                await self._expect_boundary(state, closing)
            state.end_tool_call()
            is_closed = await state.peek_match(self._patterns.closing)
            separator = None if is_closed else await state.peek_match(self._patterns.separator)
            if not separator:
                await state.accept_longest_start([closing + self.syntax.optional_closing, closing + end_token])
                return
            state.take_through(separator, "separator")

    async def _expect_boundary(self, state: ParserState, closing: str) -> None:
        """Checks that the closing or another tool call comes next. A model may end its reply in place of those."""
        closing_pieces = solid_pieces(closing)
        if (
            not closing_pieces
            or await state.is_next(closing_pieces[0])
            or await state.peek_match(self._patterns.separator)
        ):
            return
        await state.read_whitespace()
        if await state.peek() or state.is_cut_off:
            raise ParseError

    async def _parse_tool_call(self, state: ParserState, is_marked: bool) -> None:
        syntax = self.syntax
        if syntax.has_json_arguments and await state.is_next("{"):
            await parse_json_call(state, syntax.json_keys or JsonKeys(), is_marked=is_marked)
            return
        head = await state.peek_match(self._patterns.head)
        if not head or len(set(head.captures("name"))) != 1:
            raise ParseError
        state.take_through(head)
        state.set_tool_name(head["name"])
        try:
            await syntax.arguments.parse(state, state.tools.get(head["name"], {}))
        except ParseError:
            if state.has_begun_arguments:
                state.distrust_rest()
            raise

    def new_tool_call_id(self) -> str:
        return secrets.token_hex(5)[:9] if self.syntax.has_short_ids else super().new_tool_call_id()

    def write_tool_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        syntax = self.syntax
        before = (syntax.opening + syntax.head).replace(ID, "0").replace(NAME, name)
        after = (syntax.tail + syntax.closing).replace(ID, "0")
        return before + syntax.arguments.write(arguments) + after

    def arguments_grammar(self, builder: GrammarBuilder, name: str, schema: JsonSchema) -> str:
        syntax = self.syntax
        arguments = f"{OPTIONAL_WHITESPACE} {syntax.arguments.grammar(builder, schema)}"
        if not syntax.json_keys:
            return arguments
        tails = dict.fromkeys(text_grammar(builder, tail.strip()) for tail in (syntax.tail, "}"))  # an id is optional
        return f"{arguments} {OPTIONAL_WHITESPACE} {one_of(tails)}"

    def tool_call_grammar(self, builder: GrammarBuilder, name: str, schema: JsonSchema) -> str:
        texts = [head.rstrip().replace(NAME, name) for head in (self.syntax.head, *self.syntax.other_heads)]
        heads = [text_grammar(builder, text) for text in texts]
        return f"{one_of(heads)} {self.arguments_grammar(builder, name, schema)}"

    def grammar(self, builder: GrammarBuilder, tools: Mapping[str, JsonSchema], parallel: bool) -> str:
        syntax = self.syntax
        tool_call = self.any_tool_call_grammar(builder, tools)
        opening = text_grammar(builder, syntax.opening)
        if empty_text := self._empty_text_grammar(builder):
            opening = one_of([opening or '""', empty_text])
        others = ""
        if parallel and syntax.separator is not None:
            others = f"({text_grammar(builder, syntax.separator)} {tool_call})*"
        closing = text_grammar(builder, syntax.closing)
        if syntax.optional_closing:
            closing += f" ({text_grammar(builder, syntax.optional_closing)})?"
        return f"{opening} {tool_call} {others} {closing}"

    def _empty_text_grammar(self, builder: GrammarBuilder) -> str:
        """What some templates write first: a message without text, and the opening that follows text."""
        syntax = self.syntax
        if not syntax.text_opening:
            return ""
        after_text = [text for text in syntax.openings if text.startswith(self._text_ends)]
        if not after_text:
            return ""
        return text_grammar(builder, syntax.text_opening + after_text[0])


def _first_pieces(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(solid_pieces(text)[0] for text in texts))
