"""The small conversations from which a chat template's syntax is learned."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

from batching.text.grammars.flatten import json_type
from batching.text.parsers.markers import common_prefix, markers_in
from batching.types.conversation import JsonSchema, Message, Tool

# Each is one word that no template has.
QUESTION = "probequestion"
ANSWER = "probeanswer"
REASONING = "probereasoning"
TOOL_NAMES = ("probetoolone", "probetooltwo")
TOOL_CALL_IDS = ("probeid01", "probeid02")  # Mistral's templates want nine characters
_FOLLOW_UP = "probefollowup"
_USER = {"role": "user", "content": QUESTION}


class Render(Protocol):
    """A Render applies one chat template. It returns an empty string if the template refuses."""

    def __call__(self, messages: Sequence[Message], tools: Sequence[Tool] = (), **variables: Any) -> str: ...


def schema_for(arguments: Mapping[str, Any]) -> JsonSchema:
    """A schema with the types of these arguments."""
    properties = {key: {"type": json_type(value), "description": "-"} for key, value in arguments.items()}
    return {"type": "object", "properties": properties, "required": list(arguments)}


def _tools_for(arguments: Mapping[str, Any]) -> list[Tool]:
    parameters = schema_for(arguments)
    functions = [{"name": name, "description": "-", "parameters": parameters} for name in TOOL_NAMES]
    return [{"type": "function", "function": function} for function in functions]


def _calling(arguments: Mapping[str, Any], count: int) -> Message:
    tool_calls = [
        {"id": tool_call_id, "type": "function", "function": {"name": name, "arguments": dict(arguments)}}
        for tool_call_id, name in zip(TOOL_CALL_IDS, TOOL_NAMES, strict=True)
    ]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls[:count]}


class Probe:
    """A Probe renders conversations that start with one question, and returns what follows that question.

    A conversation that the template refuses gives an empty string.
    """

    def __init__(self, render: Render) -> None:
        self._render = render

    def prompt(self, **variables: Any) -> str:
        return self._after_question([], **variables)

    def answer(self, **fields: Any) -> str:
        """The assistant's turn with ANSWER, as the last one."""
        return self._last_turn({"role": "assistant", "content": ANSWER, **fields})

    def tool_calls(self, arguments: Mapping[str, Any], count: int = 1, **fields: Any) -> str:
        """The assistant's turn with that many tool calls, each with these arguments."""
        return self._last_turn(_calling(arguments, count) | fields, _tools_for(arguments))

    def after_tool_call(self, arguments: Mapping[str, Any]) -> str:
        """What the template adds to `tool_calls` once there is a result. Empty if it rewrites that turn."""
        result = {"role": "tool", "content": "-", "name": TOOL_NAMES[0], "tool_call_id": TOOL_CALL_IDS[0]}
        round_trip = self._after_question([_calling(arguments, 1), result], _tools_for(arguments))
        return round_trip.partition(self.tool_calls(arguments))[2]

    @cached_property
    def earlier_answer(self) -> str:
        """The assistant's turn with ANSWER, up to the user's next words."""
        messages = [{"role": "assistant", "content": ANSWER}, {"role": "user", "content": _FOLLOW_UP}]
        return self._after_question(messages).partition(_FOLLOW_UP)[0]

    @cached_property
    def header(self) -> str:
        """What every turn of the assistant's starts with, whether it reasons or not."""
        prompts = [self.prompt(enable_thinking=is_on, thinking=is_on) for is_on in (True, False)]
        starts = [common_prefix(prompt, self.earlier_answer) for prompt in prompts]
        return min(filter(None, starts), key=len, default="")  # GLM's switch goes right after the question

    def without_prompt(self, turn: str) -> str:
        """The part of the assistant's turn that the model writes itself."""
        prompt = self._prompt_with_tools
        rest = turn.removeprefix(common_prefix(prompt, turn))
        # Command R+ puts its instructions before the last turn, so the two part before the assistant's marker.
        last_marker = "".join(markers_in(prompt)[-1:])
        if not turn.startswith(prompt) and prompt.endswith(last_marker):
            return rest.removeprefix(last_marker)
        return rest

    def _last_turn(self, message: Message, tools: Sequence[Tool] = ()) -> str:
        reasons = "reasoning_content" in message
        variables = {"enable_thinking": True, "thinking": True} if reasons else {}
        turn = self._after_question([message], tools, add_generation_prompt=False, **variables)
        return turn.removesuffix(self._unasked_header)

    @cached_property
    def _unasked_header(self) -> str:
        """What some templates end with even if they are told to open no turn."""
        prompt = self.prompt()
        markers = markers_in(prompt)
        if not markers or prompt != self.prompt(add_generation_prompt=False):
            return ""
        return prompt.partition(markers[0])[2]  # that marker ends the user's turn

    @cached_property
    def _prompt_with_tools(self) -> str:
        return self._after_question([], _tools_for({"key": "-"})) or self.prompt()

    def _after_question(self, messages: Sequence[Message], tools: Sequence[Tool] = (), **variables: Any) -> str:
        return self._render([_USER, *messages], tools, **variables).partition(QUESTION)[2]
