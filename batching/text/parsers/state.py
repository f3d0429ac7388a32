"""What the reasoning parser and the tool parser share while they parse one reply: its text, and what they emit."""

import copy
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from batching.text.parsers.markdown import CodeTracker
from batching.text.parsers.scanner import ParseError, Scanner, parse_json
from batching.types.conversation import JsonSchema, Part, Reasoning, Text, ToolCall

# What has been streamed cannot be taken back, so a tool call with shorter arguments waits until it is complete.
_BUFFERED_ARGUMENT_CHARACTERS = 100


class ReplyStart(Enum):
    """A ReplyStart says where in the assistant's turn the prompt ends, and so what the model writes first."""

    TURN = auto()  # at the start of the turn: the model may reason or not
    NEW_REASONING = auto()  # just after the opening marker, which the chat template wrote
    IN_REASONING = auto()  # within the reasoning of a message that is continued
    IN_TEXT = auto()  # within the text of a message that is continued


@dataclass(slots=True)
class _PendingToolCall:
    """A _PendingToolCall is the tool call that is being parsed."""

    name: str = ""
    id: str = ""  # set when its first piece is emitted
    emitted_arguments: list[str] = field(default_factory=list)
    buffered_arguments: str = ""


class ParserState(Scanner):
    """A ParserState is a Scanner over one reply that also collects the parts that the parsers find.

    A tool parser reports a tool call with `set_tool_name` and `add_arguments`, in any order, and then `end_tool_call`.
    """

    def __init__(
        self,
        start: ReplyStart,
        tools: Mapping[str, JsonSchema],
        new_tool_call_id: Callable[[], str],
        *,
        streams_tool_calls: bool,
        parallel_tool_calls: bool,
        passes_unknown_tools: bool = False,
    ) -> None:
        super().__init__()
        self.start = start
        self.tools = tools  # those that may be called: the schema of each one's arguments, by its name
        self.tool_call_count = 0  # of those that have been emitted, even in part
        self.has_broken_tool_call = False  # one of those was never completed
        # A model that makes up a tool can recover only if the client gets the call, and says that there is none such.
        # After any text, such a call is more likely an example.
        self.passes_unknown_tools = passes_unknown_tools
        self.text_spans: list[range] = []  # where in the reply the latest Text parts stand
        self._new_tool_call_id = new_tool_call_id
        self._code = CodeTracker()
        self._is_rehearsing = False
        self._streams_tool_calls = streams_tool_calls
        self._parallel_tool_calls = parallel_tool_calls
        self._pending = _PendingToolCall()
        self._parts: list[Part] = []

    def emit_text(self, text: str) -> None:
        """Emits text that ends at the cursor."""
        if text:
            self.text_spans.append(range(self.offset - len(text), self.offset))
            self._parts.append(Text(text))
            if self.passes_unknown_tools and not text.isspace():
                self.passes_unknown_tools = False

    def emit_prose(self, text: str) -> None:
        """Emits text that is no broken tool call, so that its Markdown counts."""
        self._follow_code(text)
        self.emit_text(text)

    def emit_reasoning(self, text: str) -> None:
        if text:
            self._follow_code(text)
            self._parts.append(Reasoning(text))

    def end_reasoning(self) -> None:
        self._code = CodeTracker()

    async def is_in_code(self) -> bool:
        """Whether what comes next, after any whitespace, stands in Markdown's code."""
        code = copy.copy(self._code)
        with self.lookahead():
            code.feed(await self.read_whitespace())
        return code.is_in_code

    def _follow_code(self, text: str) -> None:
        if self.tools:
            self._code.feed(text)

    async def rehearse(self, parse: Callable[["ParserState"], Awaitable[None]]) -> bool:
        """Whether `parse` succeeds. It consumes the text, but its tool calls are not emitted."""
        self._is_rehearsing = True
        try:
            await parse(self)
        except ParseError:
            return False
        finally:
            self._is_rehearsing = False
            self._pending = _PendingToolCall()
        return True

    async def parse_or_emit_as_text(self, parse: Callable[["ParserState"], Awaitable[None]]) -> None:
        """Runs `parse`. If it fails, what it consumed after its last complete tool call is emitted as text."""
        self.consumed.clear()
        try:
            await parse(self)
        except ParseError:
            self.has_broken_tool_call |= bool(self._pending.id)
            self._start_next_tool_call()
            self.emit_text("".join(self.consumed))

    @property
    def has_begun_arguments(self) -> bool:
        return bool(self._pending.id) or len(self._pending.buffered_arguments) > len("{")

    def distrust_rest(self) -> None:
        """After a tool call that broke midway, what looks like another may be a part of its strings."""
        if not self._is_rehearsing:
            self.tools = {}

    def set_tool_name(self, name: str) -> None:
        """A tool call has one name, of one word."""
        if self._pending.name or len(name.split()) != 1:
            raise ParseError
        self._pending.name = name.strip()

    def add_arguments(self, piece: str) -> None:
        """Adds a piece of the JSON object that holds the tool call's arguments."""
        pending = self._pending
        pending.buffered_arguments += piece
        if not self._streams_tool_calls or pending.name not in self.tools:
            return
        if pending.id or len(pending.buffered_arguments) > _BUFFERED_ARGUMENT_CHARACTERS:
            # Without its last brace, no client can run a tool call that turns out to be malformed.
            self._emit_arguments(len(pending.buffered_arguments) - 1)

    def end_tool_call(self) -> None:
        """Emits the rest of the tool call, if it names a tool and its arguments are a JSON object."""
        pending = self._pending
        pending.buffered_arguments = pending.buffered_arguments or "{}"
        arguments = "".join(pending.emitted_arguments) + pending.buffered_arguments
        if not self._may_be_called(pending.name) or not isinstance(parse_json(arguments), dict):
            raise ParseError
        self._emit_arguments(len(pending.buffered_arguments))
        self._start_next_tool_call()
        if not self._is_rehearsing:
            self.consumed.clear()

    def pop_parts(self) -> list[Part]:
        """The parts emitted since the last time, with neighbours of one kind joined."""
        parts: list[Part] = []
        for part in self._parts:
            last = parts[-1] if parts else None
            if isinstance(part, ToolCall) and isinstance(last, ToolCall) and part.index == last.index:
                parts[-1] = replace(last, arguments=last.arguments + part.arguments)
            elif not isinstance(part, ToolCall) and isinstance(last, type(part)):
                parts[-1] = replace(part, text=last.text + part.text)
            else:
                parts.append(part)
        self._parts.clear()
        return parts

    def _may_be_called(self, name: str) -> bool:
        if name in self.tools:
            return True
        return self.passes_unknown_tools and bool(name and self.tools) and not self._is_rehearsing

    def _emit_arguments(self, count: int) -> None:
        """Emits that many of the buffered characters. Without parallel tool calls, all but the first are dropped."""
        is_dropped = self.tool_call_count > 0 and not self._parallel_tool_calls
        if count <= 0 or is_dropped or self._is_rehearsing:
            return
        pending = self._pending
        if not pending.id:
            pending.id = self._new_tool_call_id()
        piece = pending.buffered_arguments[:count]
        pending.buffered_arguments = pending.buffered_arguments[count:]
        pending.emitted_arguments.append(piece)
        self._parts.append(ToolCall(self.tool_call_count, pending.id, pending.name, piece))

    def _start_next_tool_call(self) -> None:
        if self._pending.id:
            self.tool_call_count += 1
        self._pending = _PendingToolCall()
