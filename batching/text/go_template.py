"""Ollama's Go templates, with the data and functions that Ollama gives them."""

import json
import re
from collections.abc import Sequence
from datetime import date, timedelta
from functools import lru_cache, partial
from typing import Any

import gotpl

from batching.errors import ModelError
from batching.settings import listed
from batching.text.sandbox import OutOfSteps
from batching.types.conversation import Message

_ACTION = re.compile(r"\{\{-?\s*(/\*.*?\*/.*?|.*?)\}\}", re.DOTALL)
_TYPESCRIPT = {"integer": "number", "array": "any[]", "object": "Record<string, any>"}
_TYPESCRIPT |= {name: name for name in ("string", "number", "boolean", "null")}
_UNSET = {"Think": False, "ThinkLevel": "", "IsThinkSet": False, "Response": "", "Suffix": ""}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


class _List(list[Any]):
    __str__ = _json


class _Types(list[str]):
    def __str__(self) -> str:
        return f"[{' '.join(self)}]" if len(self) > 1 else "".join(self)


class _Object(dict[str, Any]):
    """Prints as JSON, and answers to Go's names for its keys."""

    __str__ = _json

    def __gotemplate_lookup__(self, field: str) -> Any:
        found = self.get(field, self.get(field[0].lower() + field[1:], "" if field == "Description" else _List()))
        is_property = not self.keys() & {"function", "properties"}  # which may have several types
        return _Types(listed(found)) if field == "Type" and is_property else found


def _go(value: Any) -> Any:
    if isinstance(value, dict):
        return _Object({key: _go(each) for key, each in value.items()})
    return _List(map(_go, value)) if isinstance(value, list) else value


def _typescript(schema: _Object) -> str:
    types = [_TYPESCRIPT.get(name, "any") for name in listed(schema.get("type", []))]
    return " | ".join([*map(_typescript, schema.get("anyOf", []))] or types) or "any"


_FUNCTIONS: dict[str, Any] = {
    "json": _json,
    "currentDate": lambda *_: str(date.today()),
    "yesterdayDate": lambda *_: str(date.today() - timedelta(days=1)),
    "toTypeScriptType": _typescript,
}


class GoTemplate:
    def __init__(self, source: str) -> None:
        _parse(source)
        actions = " ".join(action for action in _ACTION.findall(source) if not action.startswith("/*"))
        self._whole, self._last_turn = source, ""
        if ".Messages" not in actions:
            if ".Prompt" not in actions:
                raise ModelError("The Go template reads neither .Messages nor .Prompt, so the model would see no chat.")
            source += "" if ".Response" in actions else "{{ .Response }}"
            self._whole, self._last_turn = source, _up_to_response(source)

    def write(
        self, most_steps: int, /, messages: Sequence[Message], tools: Sequence[Any] | None, **variables: Any
    ) -> str:
        merged, thinks = _merged(messages), variables.get("enable_thinking")
        level = variables.get("reasoning_effort", "")
        given = _UNSET | {"Think": bool(thinks), "IsThinkSet": thinks is not None, "ThinkLevel": level}
        whole = partial(_render, self._whole, most_steps)
        if not self._last_turn:
            system = "\n\n".join(message["Content"] for message in merged if message["Role"] == "system")
            return whole(given | {"System": system, "Messages": merged, "Tools": _go(tools or [])})
        turns: list[dict[str, str]] = [{}]
        for message in merged:
            if not (field := {"system": "System", "user": "Prompt", "assistant": "Response"}.get(message["Role"])):
                raise ValueError(f"It has no place for the role {message['Role']}.")
            if field != "Response" and (turns[-1].get("Response") or turns[-1].get("Prompt")):
                turns.append({})
            turns[-1][field] = message["Content"]
        *earlier, last = (given | {"System": "", "Prompt": ""} | turn for turn in turns)
        return "".join(map(whole, earlier)) + _render(self._last_turn, most_steps, last)

    def infill(self, prefix: str, suffix: str) -> str:
        return _parse(self._whole).render(_UNSET | {"System": "", "Prompt": prefix, "Suffix": suffix})


def _render(source: str, most_steps: int, data: dict[str, Any]) -> str:
    try:
        return _parse(source, most_steps).render(data)
    except gotpl.BudgetExceededError as error:
        raise (OutOfSteps() if "iteration" in str(error) else error) from None


@lru_cache(maxsize=64)
def _parse(source: str, most_steps: int = 1 << 20) -> gotpl.Template:
    sandbox = gotpl.SandboxPolicy(
        allow_functions=_FUNCTIONS, default_budget=gotpl.ExecutionBudget(1 << 26, most_steps, 100)
    )
    try:
        # Only this mode lets a map print itself, which Ollama's tools do as JSON.
        return gotpl.Template(source, functions=_FUNCTIONS, format_mode="python", sandbox=sandbox)
    except gotpl.TemplateError as error:
        raise ModelError(f"The Go template is not valid ({error}). A Jinja template must be in a file.") from None


def _up_to_response(source: str) -> str:
    depth = 0
    for action in _ACTION.finditer(source):
        if re.match(r"(if|range|with|define|block|end)\b", action[1]):
            depth += -1 if action[1].startswith("end") else 1
        elif ".Response" in action[1] and not action[1].startswith(("else", "/*")):
            return source[: action.end()] + "{{ end }}" * depth
    return source


def _merged(messages: Sequence[Message]) -> list[dict[str, Any]]:
    merged: list[dict[str, Any]] = []
    for message in messages:
        calls = []
        for index, call in enumerate(message.get("tool_calls", ())):
            name, arguments = call["function"]["name"], _go(call["function"]["arguments"])
            function = {"Index": index, "Name": name, "Arguments": arguments}
            calls.append({"ID": call.get("id", ""), "Function": function})
        role, answered = message["role"], message.get("tool_call_id", "")
        if merged and merged[-1]["Role"] == role != "tool":
            merged[-1]["Content"] += "\n\n" + message["content"]
            merged[-1]["ToolCalls"] += calls
            continue
        tool = message.get("name", "") if role == "tool" else ""
        texts = {"Role": role, "Content": message["content"], "Thinking": message.get("reasoning_content", "")}
        merged.append(texts | {"ToolCalls": calls, "ToolName": tool, "ToolCallID": answered})
    return merged
