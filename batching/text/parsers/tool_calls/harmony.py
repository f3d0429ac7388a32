"""The Harmony format of gpt-oss."""

import json
import re
from collections.abc import Mapping
from typing import Any

from batching.text.grammars.builder import OPTIONAL_WHITESPACE, GrammarBuilder, one_of
from batching.text.parsers.scanner import ParseError
from batching.text.parsers.state import ParserState, ReplyStart
from batching.text.parsers.tool_calls.base import ToolParser
from batching.types.conversation import JsonSchema

_MESSAGE = "<|message|>"
_END = "<|end|>"
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class HarmonyToolParser(ToolParser):
    """A HarmonyToolParser reads a run of messages, each of the form header<|message|>body<|end|>.

    The header says whether the body is reasoning, text for the user, or the arguments of a tool call.
    """

    tool_call_head = (
        r"(?:\A|<\|start\|>assistant|<\|channel\|>\w{1,16}) ?to=(?:functions\.)?(?P<name>[^\s<]{1,256})"
        r"(?:\s[^<]{0,32})?(?:<\|(?:channel|constrain)\|>[^<]{0,32}){0,2}<\|message\|>"
    )
    special_tokens = ("<|constrain|>",)  # the reasoning parser lists the others
    end_tokens = ("<|call|>", "<|return|>")
    text_opening = ("<|channel|>", "final", _MESSAGE)

    async def parse(self, state: ParserState) -> None:
        if state.start is ReplyStart.IN_TEXT:
            await _parse_text(state)
        while await state.peek():
            await state.parse_or_emit_as_text(self.parse_tool_calls)
            await _parse_text(state)  # a body for the user, or the rest of a malformed tool call

    async def parse_tool_calls(self, state: ParserState) -> None:
        """Consumes any message's header, and its body unless that is text for the user."""
        header = await state.read_until(_MESSAGE)
        if recipient := _RECIPIENT.search(header):
            await _parse_tool_call_body(state, recipient[1])
        elif await state.accept(_MESSAGE):
            if "analysis" in header:
                await state.stream_until(state.emit_reasoning, _END)
        elif "<|" not in header:  # plain text, and not a header that was cut off
            state.emit_text(header)

    def write_tool_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"<|channel|>commentary to=functions.{name} json{_MESSAGE}{json.dumps(arguments, ensure_ascii=False)}"

    def arguments_grammar(self, builder: GrammarBuilder, name: str, schema: JsonSchema) -> str:
        return f"{OPTIONAL_WHITESPACE} {builder.tool_arguments(schema)}"

    def tool_call_grammar(self, builder: GrammarBuilder, name: str, schema: JsonSchema) -> str:
        recipient = f'" "? {builder.literals(f"to=functions.{name}")}'
        channel = builder.literals("<|channel|>", "commentary")
        header = one_of([f"{channel} {recipient}", f"{recipient} {channel}"])  # the model's order, and its template's
        content_type = f'" " ({builder.literals("<|constrain|>")} " "?)? "json"'
        return f"{header} {content_type} {builder.literals(_MESSAGE)} {self.arguments_grammar(builder, name, schema)}"

    def grammar(self, builder: GrammarBuilder, tools: Mapping[str, JsonSchema], parallel: bool) -> str:
        tool_call = self.any_tool_call_grammar(builder, tools)
        next_message = builder.literals(_END, "<|start|>", "assistant")
        return f"{tool_call} ({next_message} {tool_call})*" if parallel else tool_call


async def _parse_text(state: ParserState) -> None:
    await state.stream_until(state.emit_text, _END)
    await state.accept(_END)


async def _parse_tool_call_body(state: ParserState, name: str) -> None:
    state.set_tool_name(name)
    await state.expect(_MESSAGE)
    await state.stream_json(state.add_arguments)
    await state.read_whitespace()
    if await state.peek() and not await state.is_next(_END):
        raise ParseError
    state.end_tool_call()
