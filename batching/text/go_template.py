"""Ollama's Go templates, with the data and functions that Ollama gives them."""

import json
import re
from collections.abc import Sequence
from datetime import date, timedelta
from functools import lru_cache
from typing import Any

import gotpl

from batching.errors import ModelError
from batching.settings import listed
from batching.text.sandbox import OutOfSteps
from batching.types.conversation import Message

_ACTION = re.compile(r"\{\{-?\s*(/\*.*?\*/.*?|.*?)\}\}", re.DOTALL)  # what stands between {{ and }}
_BLOCK_KEYWORD = re.compile(r"(if|range|with|define|block|end)\b")
_TYPESCRIPT_TYPES = {"integer": "number", "array": "any[]", "object": "Record<string, any>"}
_TYPESCRIPT_TYPES |= {name: name for name in ("string", "number", "boolean", "null")}
_DEFAULT_DATA = {"Think": False, "ThinkLevel": "", "IsThinkSet": False, "Response": "", "Suffix": ""}
_TURN_FIELD_OF_ROLE = {"system": "System", "user": "Prompt", "assistant": "Response"}


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


class _GoList(list[Any]):
    """A _GoList prints as JSON."""

    __str__ = _to_json


class _GoTypeList(list[str]):
    """A _GoTypeList holds a property's types, and prints as Ollama's does: `string`, or `[string null]`."""

    def __str__(self) -> str:
        return f"[{' '.join(self)}]" if len(self) > 1 else "".join(self)


class _GoObject(dict[str, Any]):
    """A _GoObject prints as JSON, and answers to Go's capitalized names for its keys."""

    __str__ = _to_json

    def __gotemplate_lookup__(self, field: str) -> Any:
        json_key = field[0].lower() + field[1:]
        zero_value = "" if field == "Description" else _GoList()
        value = self.get(field, self.get(json_key, zero_value))
        is_property = "function" not in self and "properties" not in self
        if field == "Type" and is_property:  # which may have several types
            return _GoTypeList(listed(value))
        return value


def _to_go(value: Any) -> Any:
    if isinstance(value, dict):
        return _GoObject({key: _to_go(item) for key, item in value.items()})
    if isinstance(value, list):
        return _GoList(map(_to_go, value))
    return value


def _to_typescript_type(schema: _GoObject) -> str:
    own_types = [_TYPESCRIPT_TYPES.get(name, "any") for name in listed(schema.get("type", []))]
    alternatives = [_to_typescript_type(alternative) for alternative in schema.get("anyOf", [])]
    return " | ".join(alternatives or own_types) or "any"


_FUNCTIONS: dict[str, Any] = {
    "json": _to_json,
    "currentDate": lambda *_: str(date.today()),
    "yesterdayDate": lambda *_: str(date.today() - timedelta(days=1)),
    "toTypeScriptType": _to_typescript_type,
}


class GoTemplate:
    """A GoTemplate renders a conversation as Ollama does.

    A template that reads .Messages runs once. One that reads .Prompt instead runs once for each turn.
    """

    def __init__(self, source: str) -> None:
        _parse(source)  # raises if it is not valid
        actions = " ".join(action for action in _ACTION.findall(source) if not action.startswith("/*"))
        self._reads_messages = ".Messages" in actions
        if not self._reads_messages:
            if ".Prompt" not in actions:
                raise ModelError("The Go template reads neither .Messages nor .Prompt, so the model would see no chat.")
            if ".Response" not in actions:
                source += "{{ .Response }}"
        self._source = source
        self._last_turn_source = "" if self._reads_messages else _cut_after_response(source)

    def render(
        self, max_steps: int, /, messages: Sequence[Message], tools: Sequence[Any] | None, **variables: Any
    ) -> str:
        go_messages = _to_go_messages(messages)
        enable_thinking = variables.get("enable_thinking")
        data = _DEFAULT_DATA | {
            "Think": bool(enable_thinking),
            "IsThinkSet": enable_thinking is not None,
            "ThinkLevel": variables.get("reasoning_effort", ""),
        }
        if self._reads_messages:
            system = "\n\n".join(message["Content"] for message in go_messages if message["Role"] == "system")
            data |= {"System": system, "Messages": go_messages, "Tools": _to_go(tools or [])}
            return _render(self._source, max_steps, data)

        data |= {"System": "", "Prompt": ""}
        *earlier_turns, last_turn = _group_into_turns(go_messages)
        history = "".join(_render(self._source, max_steps, data | turn) for turn in earlier_turns)
        return history + _render(self._last_turn_source, max_steps, data | last_turn)

    def infill(self, prefix: str, suffix: str) -> str:
        return _parse(self._source).render(_DEFAULT_DATA | {"System": "", "Prompt": prefix, "Suffix": suffix})


def _render(source: str, max_steps: int, data: dict[str, Any]) -> str:
    try:
        return _parse(source, max_steps).render(data)
    except gotpl.BudgetExceededError as error:
        if "iteration" in str(error):
            raise OutOfSteps from None
        raise


@lru_cache(maxsize=64)
def _parse(source: str, max_steps: int = 1 << 20) -> gotpl.Template:
    budget = gotpl.ExecutionBudget(max_output_chars=1 << 26, max_iterations=max_steps, max_template_depth=100)
    sandbox = gotpl.SandboxPolicy(allow_functions=_FUNCTIONS, default_budget=budget)
    try:
        # Only this mode lets a map print itself, which Ollama's tools do as JSON.
        return gotpl.Template(source, functions=_FUNCTIONS, format_mode="python", sandbox=sandbox)
    except gotpl.TemplateError as error:
        raise ModelError(f"The Go template is not valid ({error}). A Jinja template must be in a file.") from None


def _cut_after_response(source: str) -> str:
    """The template up to where it writes .Response, with the blocks closed that are open there."""
    open_blocks = 0
    for match in _ACTION.finditer(source):
        action = match[1]
        if keyword := _BLOCK_KEYWORD.match(action):
            open_blocks += -1 if keyword[1] == "end" else 1
        elif ".Response" in action and not action.startswith(("else", "/*")):
            return source[: match.end()] + "{{ end }}" * open_blocks
    return source


def _group_into_turns(go_messages: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    """Each turn has up to one of System, Prompt and Response."""
    turns: list[dict[str, str]] = [{}]
    for message in go_messages:
        field = _TURN_FIELD_OF_ROLE.get(message["Role"])
        if field is None:
            raise ValueError(f"It has no place for the role {message['Role']}.")
        has_begun = turns[-1].get("Response") or turns[-1].get("Prompt")
        if field != "Response" and has_begun:
            turns.append({})
        turns[-1][field] = message["Content"]
    return turns


def _to_go_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Neighbours of one role become one message, unless they are tool results."""
    go_messages: list[dict[str, Any]] = []
    for message in messages:
        role = message["role"]
        tool_calls = [_to_go_tool_call(index, each) for index, each in enumerate(message.get("tool_calls", ()))]
        if role != "tool" and go_messages and go_messages[-1]["Role"] == role:
            go_messages[-1]["Content"] += "\n\n" + message["content"]
            go_messages[-1]["ToolCalls"] += tool_calls
            continue
        go_message = {
            "Role": role,
            "Content": message["content"],
            "Thinking": message.get("reasoning_content", ""),
            "ToolCalls": tool_calls,
            "ToolName": message.get("name", "") if role == "tool" else "",
            "ToolCallID": message.get("tool_call_id", ""),
        }
        go_messages.append(go_message)
    return go_messages


def _to_go_tool_call(index: int, tool_call: dict[str, Any]) -> dict[str, Any]:
    function = tool_call["function"]
    go_function = {"Index": index, "Name": function["name"], "Arguments": _to_go(function["arguments"])}
    return {"ID": tool_call.get("id", ""), "Function": go_function}
