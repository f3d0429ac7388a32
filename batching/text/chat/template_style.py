"""How a template writes calls and thoughts, found by giving it small conversations."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from batching.errors import InvalidRequest
from batching.text.parsers.reasoning import EFFORTS, THINK, THOUGHTS, ReasoningSyntax, nearest_effort
from batching.text.parsers.tool_calls import HERMES, SYNTAXES
from batching.text.parsers.tool_calls.base import Syntax
from batching.text.template import ChatTemplate
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import Message, Tool

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "-"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "-", "parameters": _SCHEMA}}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"key": "-"}}}
_USER, _ASSISTANT = {"role": "user", "content": "-"}, {"role": "assistant", "content": "-"}
_ROUND_TRIP: list[Message] = [
    _USER,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "-", "name": "probe", "tool_call_id": _CALL["id"]},
]
_LATE_WORDS = "(a late message)"


@dataclass(frozen=True, slots=True)
class Style:
    syntax: Syntax
    has_tools: bool  # otherwise the syntax is a guess
    reply_marks: frozenset[str]  # the control tokens that a model writes within its own turn
    thought: ReasoningSyntax
    has_thinking: bool  # otherwise a thought is unannounced
    efforts: tuple[str, ...]
    folded_roles: frozenset[str]  # it refuses or drops a late system message, or a second user's in a row
    needs_descriptions: bool

    def variables(self, effort: str | None) -> dict[str, Any]:
        found: dict[str, Any] = {"has_thinking": self.has_thinking}  # the built-in chatml serves both kinds of model
        if effort:
            found |= dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
            if level := nearest_effort(effort, self.efforts):
                found["reasoning_effort"] = level
        return found


@lru_cache(maxsize=16)
def style_of(template: ChatTemplate, tokenizer: Tokenizer) -> Style:
    def written(messages: Sequence[Message], tools: Sequence[Tool] = (), **variables: Any) -> str:
        try:
            return template.render(messages, tools, tokenizer.named_tokens | variables)
        except InvalidRequest:
            return ""

    def is_token(mark: str) -> bool:
        return tokenizer.backend.token_to_id(mark) is not None

    def knows(level: str) -> bool:  # a template that takes any word has still been trained on the usual three
        named = level in ("low", "medium", "high") or re.search(f"['\"]{level}['\"]", template.source)
        return bool(named and written([_USER], reasoning_effort=level))

    def needs_folding(role: str) -> bool:
        return _LATE_WORDS not in written([_USER, _ASSISTANT, {"role": role, "content": _LATE_WORDS}, _USER])

    sample = written([_USER, _ASSISTANT, _USER]) + written(_ROUND_TRIP, [_TOOL])
    syntaxes = SYNTAXES if template.reads_tools else ()
    syntax = next((syntax for syntax in syntaxes if re.search(syntax.sign, sample)), None)
    mentioned = [thought for thought in THOUGHTS if thought.specials[0] in template.source]
    spelled = [thought for thought in THOUGHTS if thought.in_content and is_token(thought.specials[0])]
    thought = [*mentioned, *spelled, THINK][0]
    bare_tool = {"type": "function", "function": {"name": "probe", "parameters": _SCHEMA}}
    # Harmony's thought is a turn of its own, so its marks could open any other.
    reply_marks = {*(() if thought.then else thought.specials), *(syntax or HERMES).specials}
    return Style(
        syntax or HERMES,
        has_tools=bool(syntax),
        reply_marks=frozenset(reply_marks),
        thought=thought,
        has_thinking=bool(mentioned) and (template.is_models_own or is_token(thought.specials[0])),
        efforts=tuple(filter(knows, EFFORTS)),
        folded_roles=frozenset(filter(needs_folding, ("system", "user"))),
        needs_descriptions=not written([_USER], [bare_tool]),
    )
