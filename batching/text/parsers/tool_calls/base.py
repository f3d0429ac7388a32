"""The base class of the tool parsers, and the pieces that several formats share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from batching.text.grammars.builder import OPTIONAL_WHITESPACE, GrammarBuilder, one_of
from batching.text.parsers.scanner import ParseError
from batching.text.parsers.state import ParserState
from batching.types.conversation import JsonSchema, Message


class ToolParser(ABC):
    """A ToolParser knows one format of tool calls: how to parse it, and the grammar that forces a model to write it.

    One instance serves all requests. What belongs to a reply is in its ParserState.
    """

    signature: str  # a regex that matches what this format's chat templates write for a call to the tool `probe`
    openings: tuple[str, ...] = ()  # markers, each of which begins a tool call
    special_tokens: tuple[str, ...] = ()  # markers that may be special tokens, which the detokenizer would drop
    end_tokens: tuple[str, ...] = ()  # after which the model waits for the tools' results
    text_opening: tuple[str, ...] = ()  # the markers that come before text for the user
    has_parallel_tool_calls = True  # otherwise the grammar allows one tool call in a turn

    async def parse(self, state: ParserState) -> None:
        """Consumes all that follows the reasoning: text and tool calls, in any order."""
        if not state.tools:
            await state.stream_until(state.emit_text)
        while await state.peek():
            await state.stream_until(state.emit_text, *self.openings, leave_whitespace=True)
            if await state.is_next(*self.openings):
                await state.parse_or_emit_as_text(self.parse_tool_call)
                continue
            trailing_whitespace = await state.read_whitespace()
            if state.tool_call_count == 0:
                state.emit_text(trailing_whitespace)

    @abstractmethod
    async def parse_tool_call(self, state: ParserState) -> None:
        """Consumes a tool call from its opening on. Raises ParseError for text that is none."""

    @abstractmethod
    def tool_call_grammar(self, builder: GrammarBuilder, name: str, schema: JsonSchema) -> str:
        """The grammar of one call to this tool."""

    def grammar(self, builder: GrammarBuilder, tools: Mapping[str, JsonSchema], parallel: bool) -> str:
        """The grammar of a turn that calls one of the tools or, if `parallel`, one or more."""
        tool_call = self.any_tool_call_grammar(builder, tools)
        if parallel and self.has_parallel_tool_calls:
            return f"{tool_call} ({OPTIONAL_WHITESPACE} {tool_call})*"
        return tool_call

    def any_tool_call_grammar(self, builder: GrammarBuilder, tools: Mapping[str, JsonSchema]) -> str:
        """The grammar of one call to any of the tools."""
        alternatives = [self.tool_call_grammar(builder, name, schema) for name, schema in tools.items()]
        return builder.add_rule(one_of(alternatives))

    def write_tool_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        """The text of a tool call, for a chat template that leaves earlier ones out."""
        call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        return f"<tool_call>\n{call}\n</tool_call>"

    def adapt_messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The conversation as this format's chat templates need it."""
        return messages

    def adapt_tool_call_id(self, tool_call_id: str) -> str:
        """The id in a form that this format's chat templates accept."""
        return tool_call_id


async def expect_or_end(state: ParserState, marker: str) -> None:
    """Consumes a closing marker. A model may end its reply in place of it."""
    await state.read_whitespace()
    if await state.peek():
        await state.expect(marker)


async def parse_json_tool_call(state: ParserState, *, known_tools_only: bool = False) -> None:
    """Consumes {"name": …, "arguments": …}, with its keys in any order. The caller ends the tool call."""
    await state.expect("{")
    seen_keys: set[str] = set()
    while not seen_keys or await state.accept(","):
        key = await state.read_json_string()
        if key == "parameters":
            key = "arguments"
        if key in seen_keys:
            raise ParseError
        seen_keys.add(key)
        if key not in ("name", "arguments", "id", "type"):
            raise ParseError
        await state.expect(":")
        if key == "arguments":
            await _parse_json_arguments(state)
            continue
        value = await state.read_json_string()
        if key == "name":
            if known_tools_only and value not in state.tools:
                raise ParseError
            state.set_tool_name(value)
    await state.expect("}")


async def _parse_json_arguments(state: ParserState) -> None:
    if await state.is_next('"'):  # the model encoded them twice
        arguments = await state.read_json_string()
        state.add_arguments(arguments.strip())
    else:
        await state.stream_json(state.add_arguments)


def json_tool_call_grammar(
    builder: GrammarBuilder, name: str, schema: JsonSchema, arguments_key: str = "arguments"
) -> str:
    """The grammar of {"name": …, "arguments": … without the last brace."""
    # The literals are cut as JSON's tokens are. The lexer takes the longest match, so one long literal would shut out
    # a structured output that also begins with a brace.
    quoted_name = json.dumps(name, ensure_ascii=False)
    head = builder.literals("{", '"name"', ":", " ", quoted_name, ",", " ", f'"{arguments_key}"', ":", " ")
    return f"{head} {builder.tool_arguments(schema)}"
