"""Turns the detokenized text of one reply into parts, as it arrives."""

from collections.abc import Sequence
from contextlib import suppress

from batching.text.parsers.reasoning import ReasoningParser
from batching.text.parsers.state import ParserState
from batching.text.parsers.tool_calls.base import ToolParser
from batching.types.conversation import Part, Text


class OutputParser:
    """An OutputParser finds the parts of one reply in its text. This one, for raw completions, finds only text."""

    # Where the last result's Text parts stand in all the text so far. Only a chat's parser keeps track.
    text_spans: Sequence[range] = ()

    @property
    def has_broken_tool_call(self) -> bool:
        """Whether the start of a tool call was streamed, and the model then broke it off."""
        return False

    def feed(self, text: str) -> list[Part]:
        """The parts that this new piece of text settles."""
        return [Text(text)] if text else []

    def finish(self, *, is_cut_off: bool = False) -> list[Part]:
        """The parts that were held back, now that the reply has ended. It `is_cut_off` unless the model ended it."""
        return []


class ChatOutputParser(OutputParser):
    """A ChatOutputParser splits a chat reply into its reasoning, its text and its tool calls."""

    def __init__(self, reasoning_parser: ReasoningParser, tool_parser: ToolParser, state: ParserState) -> None:
        self._state = state
        self._coroutine = _parse_reply(reasoning_parser, tool_parser, state)
        self._coroutine.send(None)  # runs until it first needs text

    @property
    def has_broken_tool_call(self) -> bool:
        return self._state.has_broken_tool_call

    def feed(self, text: str) -> list[Part]:
        self.text_spans = self._state.text_spans = []
        self._state.append(text)
        with suppress(StopIteration):  # which comes only once the text has ended
            self._coroutine.send(None)
        return self._state.pop_parts()

    def finish(self, *, is_cut_off: bool = False) -> list[Part]:
        self._state.is_cut_off = is_cut_off
        self._state.has_ended = True
        return self.feed("")


async def _parse_reply(reasoning_parser: ReasoningParser, tool_parser: ToolParser, state: ParserState) -> None:
    await reasoning_parser.parse(state, tool_parser)
    await tool_parser.parse(state)
