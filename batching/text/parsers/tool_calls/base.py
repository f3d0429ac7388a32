"""What the server asks of a tool parser."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from batching.text.grammars.builder import GrammarBuilder, one_of
from batching.text.parsers.state import ParserState
from batching.types.conversation import JsonSchema


class ToolParser(ABC):
    """A ToolParser knows one syntax of tool calls: how to parse it, how to write it, and its grammar.

    One instance serves all requests. What belongs to a reply is in its ParserState.
    """

    # A regex for a tool call from its opening to its arguments, with the group `name`. `\A` is the start of the
    # answer, or the end of the last tool call's `arguments_grammar`.
    tool_call_head: str
    opening_starts: tuple[str, ...] = ()  # texts, at each of which a tool call may begin
    openings: tuple[str, ...] = ()  # those of them that are markers, and serve nothing else
    special_tokens: tuple[str, ...] = ()  # markers that may be special tokens, which the detokenizer would drop
    text_markers: tuple[str, ...] = ()  # those of them that a reply without tools has too
    end_tokens: tuple[str, ...] = ()  # after which the model waits for the tools' results
    text_opening: tuple[str, ...] = ()  # the markers that come before text for the user
    has_parallel_tool_calls = True  # otherwise the grammar allows one tool call in a turn

    @abstractmethod
    async def parse(self, state: ParserState) -> None:
        """Consumes all that follows the reasoning: text and tool calls, in any order."""

    @abstractmethod
    async def parse_tool_calls(self, state: ParserState) -> None:
        """Consumes the tool calls of one opening. Raises ParseError for text that is none."""

    @abstractmethod
    def write_tool_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        """The text of a tool call, for a chat template that leaves earlier ones out."""

    @abstractmethod
    def arguments_grammar(self, builder: GrammarBuilder, name: str, schema: JsonSchema) -> str:
        """The grammar of what follows `tool_call_head`, through the end of the arguments."""

    @abstractmethod
    def tool_call_grammar(self, builder: GrammarBuilder, name: str, schema: JsonSchema) -> str:
        """The grammar of one call to this tool, without what opens and closes a turn's tool calls."""

    @abstractmethod
    def grammar(self, builder: GrammarBuilder, tools: Mapping[str, JsonSchema], parallel: bool) -> str:
        """The grammar of a turn that calls one of the tools or, if `parallel`, one or more."""

    def new_tool_call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def any_tool_call_grammar(self, builder: GrammarBuilder, tools: Mapping[str, JsonSchema]) -> str:
        """The grammar of one call to any of the tools."""
        alternatives = [self.tool_call_grammar(builder, name, schema) for name, schema in tools.items()]
        return builder.add_rule(one_of(alternatives))
