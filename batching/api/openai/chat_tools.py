"""The tools of a chat completion request, and its choice among them."""

from typing import Any, Literal, NamedTuple

from batching.api.common.tools import check_allowed_tools, custom_tool
from batching.api.json_io import Json
from batching.errors import InvalidRequest
from batching.types.conversation import Tool


class ChatToolChoice(NamedTuple):
    """A ChatToolChoice says whether the model must call a tool, and which ones it may."""

    mode: Literal["auto", "none", "required"]
    forced_tool: str | None = None
    allowed_tools: frozenset[str] | None = None


def is_custom(tool: Json) -> bool:
    return tool.get("type") == "custom"


def check_tool(tool: Json) -> Json:
    """It keeps the client's order of fields, since templates print it."""
    kind, object_field = ("custom", "format") if is_custom(tool) else ("function", "parameters")
    if not _name_of(tool) or not isinstance(tool[kind].get(object_field) or {}, dict):
        raise ValueError(f"A tool must have a `{kind}` with a `name`, and with an object for any `{object_field}`")
    without_nulls = {key: value for key, value in tool[kind].items() if value is not None}
    return tool | {kind: without_nulls}


def as_function(tool: Json) -> Tool:
    if not is_custom(tool):
        return tool
    custom = tool["custom"]
    text_format = custom.get("format") or {}
    grammar = text_format.get("grammar")
    if not isinstance(grammar, dict):  # in Responses, the format itself holds the grammar's fields
        grammar = text_format
    return custom_tool(custom["name"], str(custom.get("description", "")), grammar)


def parse_tool_choice(choice: str | Json, tools: tuple[Tool, ...]) -> ChatToolChoice:
    match choice:
        case "auto" | "none" | "required":
            return ChatToolChoice(choice)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(listed)}}:
            allowed = check_allowed_tools(map(_name_of, listed), tools, mode)
            return ChatToolChoice(mode, allowed_tools=allowed)
    if name := _name_of(choice):
        return ChatToolChoice("required", forced_tool=name)
    raise InvalidRequest(
        'tool_choice: It must be none, auto, required, {"type": "function", "function": {"name": …}}, the same for a '
        'custom tool, or {"type": "allowed_tools", "allowed_tools": {"mode": …, "tools": […]}}.',
        "tool_choice",
    )


def _name_of(tool: Any) -> str:
    """Empty if it has none."""
    if not isinstance(tool, dict):
        return ""
    match tool.get("custom" if is_custom(tool) else "function"):
        case {"name": str(name)}:
            return name
    return ""
