"""Finds out which parsers a chat template needs, and what it can take, by rendering small conversations with it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from batching.errors import InvalidRequest
from batching.text.parsers.reasoning import (
    DEFAULT_REASONING_PARSER,
    EFFORTS,
    REASONING_PARSERS,
    ReasoningParser,
    nearest_effort,
)
from batching.text.parsers.tool_calls import DEFAULT_TOOL_PARSER, TOOL_PARSERS
from batching.text.parsers.tool_calls.base import ToolParser
from batching.text.template import ChatTemplate
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import Message, Tool

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "-"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "-", "parameters": _SCHEMA}}
_TOOL_WITHOUT_DESCRIPTION = {"type": "function", "function": {"name": "probe", "parameters": _SCHEMA}}
_TOOL_CALL = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"key": "-"}}}
_USER = {"role": "user", "content": "-"}
_ASSISTANT = {"role": "assistant", "content": "-"}
_TOOL_ROUND_TRIP: list[Message] = [
    _USER,
    {"role": "assistant", "content": "", "tool_calls": [_TOOL_CALL]},
    {"role": "tool", "content": "-", "name": "probe", "tool_call_id": _TOOL_CALL["id"]},
]
_LATE_MESSAGE = "(a late message)"
# A model whose template takes any word for the effort has still been trained on these.
_USUAL_EFFORTS = ("low", "medium", "high")


@dataclass(frozen=True, slots=True)
class TemplateTraits:
    """TemplateTraits say how one chat template writes tool calls and reasoning, and which messages it cannot take."""

    tool_parser: ToolParser
    supports_tools: bool  # otherwise `tool_parser` is only the default
    reasoning_parser: ReasoningParser
    supports_reasoning: bool  # otherwise the model may still reason, but the template never asks for it
    assistant_markers: frozenset[str]  # the control tokens that a model writes within its own turn
    efforts: tuple[str, ...]  # the levels of `reasoning_effort` that it takes
    merged_roles: frozenset[str]  # it refuses or drops a late system message, or a second user's message in a row
    needs_tool_descriptions: bool

    def reasoning_variables(self, effort: str | None) -> dict[str, Any]:
        """The template variables that ask for this effort, under each name that templates read."""
        # The built-in chatml serves models that reason and models that do not.
        variables: dict[str, Any] = {"has_thinking": self.supports_reasoning}
        if effort:
            variables["enable_thinking"] = variables["thinking"] = effort != "none"
            if level := nearest_effort(effort, self.efforts):
                variables["reasoning_effort"] = level
        return variables


@lru_cache(maxsize=16)
def detect_traits(template: ChatTemplate, tokenizer: Tokenizer) -> TemplateTraits:
    probe = _TemplateProbe(template, tokenizer)
    detected_tool_parser = probe.tool_parser()
    tool_parser = detected_tool_parser or DEFAULT_TOOL_PARSER
    reasoning_parser = probe.reasoning_parser()

    assistant_markers = set(tool_parser.special_tokens)
    # Harmony's reasoning is a turn of its own, so its markers could open any other turn.
    if not reasoning_parser.after_closing:
        assistant_markers.update(reasoning_parser.special_tokens)

    return TemplateTraits(
        tool_parser=tool_parser,
        supports_tools=detected_tool_parser is not None,
        reasoning_parser=reasoning_parser,
        supports_reasoning=probe.supports_reasoning(reasoning_parser),
        assistant_markers=frozenset(assistant_markers),
        efforts=tuple(filter(probe.takes_effort, EFFORTS)),
        merged_roles=frozenset(filter(probe.loses_late_message, ("system", "user"))),
        needs_tool_descriptions=not probe.render([_USER], [_TOOL_WITHOUT_DESCRIPTION]),
    )


@dataclass(frozen=True, slots=True)
class _TemplateProbe:
    """A _TemplateProbe answers questions about one chat template, as used with one tokenizer."""

    template: ChatTemplate
    tokenizer: Tokenizer

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), **variables: Any) -> str:
        """An empty string if the template refuses."""
        try:
            return self.template.render(messages, tools, self.tokenizer.named_tokens | variables)
        except InvalidRequest:
            return ""

    def tool_parser(self) -> ToolParser | None:
        if not self.template.reads_tools:
            return None
        sample = self.render([_USER, _ASSISTANT, _USER]) + self.render(_TOOL_ROUND_TRIP, [_TOOL])
        return next((parser for parser in TOOL_PARSERS if re.search(parser.signature, sample)), None)

    def reasoning_parser(self) -> ReasoningParser:
        for parser in REASONING_PARSERS:
            if parser.signature in self.template.source:
                return parser
        # A template that takes reasoning as part of the text need not mention it, but the vocabulary does.
        for parser in REASONING_PARSERS:
            if parser.history_in_content and self._is_token(parser.signature):
                return parser
        return DEFAULT_REASONING_PARSER

    def supports_reasoning(self, parser: ReasoningParser) -> bool:
        if parser.signature not in self.template.source:
            return False
        return self.template.is_models_own or self._is_token(parser.signature)

    def takes_effort(self, level: str) -> bool:
        is_named = re.search(f"['\"]{level}['\"]", self.template.source)
        if level not in _USUAL_EFFORTS and not is_named:
            return False
        return bool(self.render([_USER], reasoning_effort=level))

    def loses_late_message(self, role: str) -> bool:
        late = {"role": role, "content": _LATE_MESSAGE}
        return _LATE_MESSAGE not in self.render([_USER, _ASSISTANT, late, _USER])

    def _is_token(self, text: str) -> bool:
        return self.tokenizer.backend.token_to_id(text) is not None
