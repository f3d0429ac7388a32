"""Reads a tool's JSON schema, for the tool parsers whose formats are not JSON. A schema may be malformed in any way."""

from typing import Any

from batching.settings import listed
from batching.types.conversation import JsonSchema

_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "null")


def properties_of(schema: JsonSchema) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def is_required(name: str, schema: JsonSchema) -> bool:
    required = schema.get("required")
    return isinstance(required, list) and name in required


def variants_of(schema: Any, root: JsonSchema, followed_references: tuple[str, ...] = ()) -> list[JsonSchema]:
    """The schema's alternatives, each with one `type` and perhaps one `const`. An empty one allows anything."""
    if not isinstance(schema, dict):
        return [{}]

    reference = schema.get("$ref")
    if isinstance(reference, str):
        if reference in followed_references:
            return [{}]
        return variants_of(_resolve(reference, root), root, (*followed_references, reference))

    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if values and isinstance(values, list):
        return [{"type": json_type(value), "const": value} for value in values]

    subschemas = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if subschemas and isinstance(subschemas, list) and "type" not in schema:
        return [variant for subschema in subschemas for variant in variants_of(subschema, root, followed_references)]

    types = listed(schema.get("type"))
    if types and isinstance(types, list):
        return [schema | {"type": str(name)} for name in types]
    return [{}]


def with_definitions(schema: JsonSchema, root: JsonSchema) -> JsonSchema:
    """A part of `root` as a schema of its own, with the definitions that it may refer to."""
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    return definitions | schema


def _resolve(reference: str, root: JsonSchema) -> Any:
    """What a reference such as `#/$defs/line` points to, or None."""
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target
