"""Builds tools and tool calls as chat templates take them, whichever dialect sent them."""

from collections.abc import Iterable
from typing import Any

from batching.api.json_io import Json, parse_json_object
from batching.errors import InvalidRequest
from batching.types.conversation import Tool

# A custom tool takes free text, which the model writes as a function's one argument.
_FREE_TEXT_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def function_tool(name: str, description: str, parameters: Json | None) -> Tool:
    function = {
        "name": name,
        "description": description,
        "parameters": parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": function}


def custom_tool(name: str, description: str, grammar: Json) -> Tool:
    """The function that stands for a custom tool. Its grammar, if it has a `definition`, is only described."""
    if definition := grammar.get("definition"):
        description += f"\n\n`input` must fit this {grammar.get('syntax')} grammar:\n{definition}"
    return function_tool(name, description, _FREE_TEXT_PARAMETERS)


def custom_tool_input(arguments: str) -> str:
    """The free text in the function's one argument, or else all that the model wrote."""
    parsed = parse_json_object(arguments) or {}
    text = parsed.get("input")
    return text if isinstance(text, str) else arguments


def tool_call(call_id: str | None, name: str, arguments: Any) -> Json:
    """Templates expect an object, so what a model once wrote as broken JSON goes back to it inside one."""
    parsed = parse_json_object(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    if not isinstance(parsed, dict):
        parsed = {"arguments": arguments}
    call = {"type": "function", "function": {"name": name, "arguments": parsed}}
    return {"id": call_id, **call} if call_id else call


def check_allowed_tools(names: Iterable[str], tools: Iterable[Tool], mode: str) -> frozenset[str]:
    """The names that `tool_choice` lists, as `Conversation.allowed_tools`."""
    allowed = frozenset(names)
    if unknown := allowed - {tool["function"]["name"] for tool in tools}:
        raise InvalidRequest(f"tool_choice: It allows {min(unknown)[:80]!r}, which is not in tools.", "tool_choice")
    if mode == "required" and not allowed:
        raise InvalidRequest("tool_choice: It requires a tool call, and allows no tool.", "tool_choice")
    return allowed
