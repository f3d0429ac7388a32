"""Simpler forms of a tool, for a chat template that trips over its schema or shows only a part of it.

What leaves a schema goes into a description as JSON, so the model still sees it. Grammars keep the client's schema.
"""

from collections.abc import Callable, Set
from typing import Any

from batching.text.chat.history import join_contents, to_json_text, without
from batching.types.conversation import JsonSchema, Tool

_TYPES = ("string", "integer", "number", "boolean", "array", "object")
_NO_PARAMETERS: JsonSchema = {"type": "object", "properties": {}, "required": []}


def simplify_until_taken(tool: Tool, is_taken: Callable[[Tool], bool]) -> Tool:
    """The first form of the tool that the template takes, or else the tool as it is."""
    if is_taken(tool):
        return tool
    forms = (simplify(tool) for simplify in (_complete, _flatten, _without_parameters))
    return next(filter(is_taken, forms), tool)


def make_visible(tool: Tool, hidden_keywords: Set[str]) -> Tool:
    """Templates may skip a tool without a type, a parameter whose schema is `true`, and their hidden keywords."""
    schema = _schema_of(tool)
    properties = schema.get("properties")
    has_bare_parameter = isinstance(properties, dict) and any(each is True for each in properties.values())
    if has_bare_parameter or not hidden_keywords.isdisjoint(schema):
        return _flatten(tool)
    return tool if "type" in tool else {"type": "function"} | tool


def _flatten(tool: Tool) -> Tool:
    """Each parameter keeps only a simple type and a description."""
    schema = _schema_of(tool)
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return _without_parameters(tool)
    listed_required = [name for name in required if isinstance(name, str) and name in properties]
    rest = without(schema, "type", "properties", *(["required"] if listed_required == required else []))
    flat_properties = {name: _flatten_property(each) for name, each in properties.items()}
    return _with_schema(tool, {"type": "object", "properties": flat_properties, "required": listed_required}, rest)


def _flatten_property(schema: Any) -> JsonSchema:
    rest = dict(schema) if isinstance(schema, dict) else {}
    simple_type = rest.pop("type") if rest.get("type") in _TYPES else "any"
    description = rest.pop("description") if isinstance(rest.get("description"), str) else ""
    return {"type": simple_type, "description": _describe(description, rest)}


def _complete(tool: Tool) -> Tool:
    """Adds the fields that a client may leave out."""
    return _with_schema(tool, _NO_PARAMETERS | _schema_of(tool), {})


def _without_parameters(tool: Tool) -> Tool:
    return _with_schema(tool, _NO_PARAMETERS, _schema_of(tool))


def _with_schema(tool: Tool, schema: JsonSchema, rest: JsonSchema) -> Tool:
    function = tool["function"]
    description = _describe(str(function.get("description") or ""), rest)
    return {"type": "function"} | tool | {"function": function | {"description": description, "parameters": schema}}


def _schema_of(tool: Tool) -> JsonSchema:
    return tool["function"].get("parameters") or {}


def _describe(description: str, rest: JsonSchema) -> Any:
    return join_contents(description, f"JSON Schema: {to_json_text(rest)}" if rest else "", " ")
