"""The Harmony format of gpt-oss."""

import re
from collections.abc import Sequence

from batching.text.chat.history import join_contents, split_parallel_tool_calls
from batching.text.grammars.builder import GrammarBuilder, one_of
from batching.text.parsers.scanner import ParseError
from batching.text.parsers.state import ParserState, ReplyStart
from batching.text.parsers.tool_calls.base import ToolParser
from batching.types.conversation import JsonSchema, Message

_MESSAGE = "<|message|>"
_END = "<|end|>"
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class HarmonyToolParser(ToolParser):
    """A HarmonyToolParser reads a run of messages, each of the form header<|message|>body<|end|>.

    The header says whether the body is reasoning, text for the user, or the arguments of a tool call.
    """

    signature = r"<\|channel\|>final<\|message\|>"
    special_tokens = ("<|constrain|>",)  # the reasoning parser lists the others
    end_tokens = ("<|call|>", "<|return|>")
    text_opening = ("<|channel|>", "final", _MESSAGE)
    has_parallel_tool_calls = False

    async def parse(self, state: ParserState) -> None:
        if state.start is ReplyStart.IN_TEXT:
            await _parse_text(state)
        while await state.peek():
            await state.parse_or_emit_as_text(self.parse_tool_call)
            await _parse_text(state)  # a body for the user, or the rest of a malformed tool call

    async def parse_tool_call(self, state: ParserState) -> None:
        """Consumes any message's header, and its body unless that is text for the user."""
        header = await state.read_until(_MESSAGE)
        if recipient := _RECIPIENT.search(header):
            await _parse_tool_call_body(state, recipient[1])
        elif await state.accept(_MESSAGE):
            if "analysis" in header:
                await state.stream_until(state.emit_reasoning, _END)
        elif "<|" not in header:  # plain text, and not a header that was cut off
            state.emit_text(header)

    def tool_call_grammar(self, builder: GrammarBuilder, name: str, schema: JsonSchema) -> str:
        recipient = builder.literals(f" to=functions.{name}")
        channel = builder.literals("<|channel|>", "commentary")
        header = one_of([f"{channel} {recipient}", f"{recipient} {channel}"])  # the model's order, and its template's
        content_type = f'" " {builder.literals("<|constrain|>")}? "json"'
        return f"{header} {content_type} {builder.literals(_MESSAGE)} {builder.tool_arguments(schema)}"

    def adapt_messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        return [_move_text_into_reasoning(message) for message in split_parallel_tool_calls(messages)]


async def _parse_text(state: ParserState) -> None:
    await state.stream_until(state.emit_text, _END)
    await state.accept(_END)


async def _parse_tool_call_body(state: ParserState, name: str) -> None:
    if not state.tools:
        raise ParseError
    state.set_tool_name(name)
    await state.expect(_MESSAGE)
    await state.stream_json(state.add_arguments)
    await state.read_whitespace()
    if await state.peek() and not await state.is_next(_END):
        raise ParseError
    state.end_tool_call()


def _move_text_into_reasoning(message: Message) -> Message:
    """The chat template raises for a tool call that comes with both reasoning and text."""
    if "tool_calls" not in message or "thinking" not in message:
        return message
    return message | {"content": "", "thinking": join_contents(message["thinking"], message["content"])}
