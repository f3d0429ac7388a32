"""Learns from a chat template how its model writes reasoning and tool calls."""

import re
from collections.abc import Collection, Sequence
from typing import Any, Protocol

from batching.text.parsers.reasoning import DEFAULT_REASONING_PARSER, REASONING_PARSERS, ReasoningParser
from batching.text.parsers.tool_calls import TOOL_PARSERS
from batching.text.parsers.tool_calls.base import ToolParser
from batching.types.conversation import Message, Tool

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "-"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "-", "parameters": _SCHEMA}}
_TOOL_CALL = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"key": "(value)"}}}
_USER = {"role": "user", "content": "-"}


class Render(Protocol):
    """A Render applies one chat template. It returns an empty string if the template refuses."""

    def __call__(self, messages: Sequence[Message], tools: Sequence[Tool] = (), **variables: Any) -> str: ...


class UnknownToolSyntax(Exception):
    """UnknownToolSyntax says that a chat template writes tool calls in a way that could not be learned."""


def detect_reasoning_parser(render: Render, source: str, added_tokens: Collection[str]) -> ReasoningParser:
    for parser in REASONING_PARSERS:
        if parser.signature in source:
            return parser
    for parser in REASONING_PARSERS:
        if parser.history_in_content and parser.signature in added_tokens:
            return parser
    return DEFAULT_REASONING_PARSER


def detect_tool_parser(
    render: Render, reasoning_parser: ReasoningParser, added_tokens: Collection[str]
) -> ToolParser | None:
    """None if the template writes no tool calls. Raises UnknownToolSyntax."""
    call: Message = {"role": "assistant", "content": "", "tool_calls": [_TOOL_CALL]}
    result = {"role": "tool", "content": "-", "name": "probe", "tool_call_id": _TOOL_CALL["id"]}
    sample = render([_USER, {"role": "assistant", "content": "-"}, _USER]) + render([_USER, call, result], [_TOOL])
    if "(value)" not in sample:
        return None
    for parser in TOOL_PARSERS:
        if re.search(parser.signature, sample):
            return parser
    raise UnknownToolSyntax
