"""Finds out which parsers a chat template needs, and what it can take, by rendering small conversations with it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from batching.errors import InvalidRequest
from batching.text.chat.quirks import PROBE_TOOL, QuirkFinder, Rewriter, plainest_rewriter
from batching.text.chat.turn_end import find_turn_end
from batching.text.parsers import UnknownToolSyntax, detect_reasoning_parser, detect_tool_parser, detect_turn_markers
from batching.text.parsers.reasoning import EFFORTS, ReasoningParser, nearest_effort
from batching.text.parsers.tool_calls import DEFAULT_TOOL_PARSER
from batching.text.parsers.tool_calls.base import ToolParser
from batching.text.template import ChatTemplate
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import Message, Tool

_USER = {"role": "user", "content": "-"}
_DEFINED_KEY = "defined_key"
_DEFINITION = {"type": "object", "properties": {_DEFINED_KEY: {"type": "string"}}}
_REFERENCE = {"$ref": "#/$defs/Key", "type": "object", "description": "-"}
# Keywords at a schema's root, each group with a schema that only shows its key through them.
_INDIRECT_SCHEMAS = {
    ("$defs", "definitions"): {"type": "object", "properties": {"key": _REFERENCE}, "$defs": {"Key": _DEFINITION}},
    ("$ref", "oneOf", "anyOf", "allOf"): {"type": "object", "properties": {}, "oneOf": [_DEFINITION]},
}
# A model whose template takes any word for the effort has still been trained on these.
_USUAL_EFFORTS = ("low", "medium", "high")


@dataclass(frozen=True, slots=True)
class TemplateTraits:
    """TemplateTraits say how one chat template writes tool calls and reasoning, and what it cannot take."""

    tool_parser: ToolParser  # the generic one, if the template writes no tool calls or those are unknown
    tool_syntax_problem: str | None  # why its tool calls could not be learned
    shows_tools: bool
    hidden_schema_keywords: frozenset[str]  # it shows nothing of what these hold at a schema's root
    knows_tool_syntax: bool  # the model needs no word on how to write a tool call
    reasoning_parser: ReasoningParser
    supports_reasoning: bool  # otherwise the model may still reason, but the template never asks for it
    efforts: tuple[str, ...]  # the levels of `reasoning_effort` that it takes
    assistant_markers: frozenset[str]  # the control tokens that a model writes within its own turn
    end_tokens: frozenset[int]  # those that end the assistant's turn, after an answer or after tool calls
    rewriter_with_tools: Rewriter
    rewriter_without_tools: Rewriter
    plainest_rewriter: Rewriter

    @property
    def supports_tools(self) -> bool:
        """Whether the model was made for tools, and the server can read its calls."""
        return self.shows_tools and self.tool_syntax_problem is None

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
    bare = _TemplateProbe(template, tokenizer)
    with_tools, without_tools = QuirkFinder(bare.render, [PROBE_TOOL]), QuirkFinder(bare.render, [])
    fields = with_tools.field_rewriter()
    probe = replace(bare, rewriter=fields)

    added_tokens = {token.content for token in tokenizer.added_tokens.values()}
    reasoning_parser = detect_reasoning_parser(probe.render, template.source, added_tokens)
    supports_reasoning = probe.supports_reasoning(reasoning_parser)

    tools_prompt = probe.render([_USER], [PROBE_TOOL])
    shows_tools = PROBE_TOOL["function"]["name"] in tools_prompt
    own_tool_parser = tool_syntax_problem = None
    try:
        own_tool_parser = detect_tool_parser(probe.render, reasoning_parser, added_tokens)
    except UnknownToolSyntax as error:
        # A template that only prints whole messages has no syntax of its own.
        if shows_tools or "tool_calls" in template.source:
            tool_syntax_problem = str(error)
    tool_parser = own_tool_parser or DEFAULT_TOOL_PARSER
    describes_syntax = any(opening in tools_prompt for opening in tool_parser.openings)

    def find_rewriter(finder: QuirkFinder) -> Rewriter:
        rewriter = finder.rewriter(fields, tool_parser)
        if supports_reasoning or reasoning_parser.history_in_content:
            return finder.with_reasoning_in_text(rewriter, reasoning_parser)
        return rewriter

    assistant_markers = set(tool_parser.special_tokens)
    # Harmony's reasoning is a turn of its own, so its markers could open any other turn.
    if not reasoning_parser.after_closing:
        assistant_markers.update(reasoning_parser.special_tokens)

    turn_markers = detect_turn_markers(probe.render, reasoning_parser, added_tokens)
    turn_end = find_turn_end(probe.render, template.source, tokenizer)
    end_tokens = (turn_end, *map(tokenizer.backend.token_to_id, tool_parser.end_tokens))

    return TemplateTraits(
        tool_parser=tool_parser,
        tool_syntax_problem=tool_syntax_problem,
        shows_tools=shows_tools,
        hidden_schema_keywords=probe.hidden_schema_keywords(),
        knows_tool_syntax=shows_tools and (own_tool_parser is not None or describes_syntax),
        reasoning_parser=reasoning_parser,
        supports_reasoning=supports_reasoning,
        efforts=tuple(filter(probe.takes_effort, EFFORTS)),
        assistant_markers=frozenset(assistant_markers) - turn_markers,
        end_tokens=frozenset(token for token in end_tokens if token is not None),
        rewriter_with_tools=find_rewriter(with_tools),
        rewriter_without_tools=find_rewriter(without_tools),
        plainest_rewriter=plainest_rewriter(fields, tool_parser),
    )


@dataclass(frozen=True, slots=True)
class _TemplateProbe:
    """A _TemplateProbe answers questions about one chat template, as used with one tokenizer."""

    template: ChatTemplate
    tokenizer: Tokenizer
    rewriter: Rewriter | None = None

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), **variables: Any) -> str:
        """An empty string if the template refuses."""
        if self.rewriter:
            messages = self.rewriter(messages)
        try:
            return self.template.render(messages, tools, self.tokenizer.named_tokens | variables)
        except InvalidRequest:
            return ""

    def supports_reasoning(self, parser: ReasoningParser) -> bool:
        if not parser.is_in_template:
            return False
        return self.template.is_models_own or self._is_token(parser.special_tokens[0])

    def hidden_schema_keywords(self) -> frozenset[str]:
        hidden: set[str] = set()
        for keywords, schema in _INDIRECT_SCHEMAS.items():
            tool = PROBE_TOOL | {"function": PROBE_TOOL["function"] | {"parameters": schema}}
            if _DEFINED_KEY not in self.render([_USER], [tool]):
                hidden.update(keywords)
        return frozenset(hidden)

    def takes_effort(self, level: str) -> bool:
        is_named = re.search(f"['\"]{level}['\"]", self.template.source)
        if level not in _USUAL_EFFORTS and not is_named:
            return False
        return bool(self.render([_USER], reasoning_effort=level))

    def _is_token(self, text: str) -> bool:
        return self.tokenizer.backend.token_to_id(text) is not None
