"""What a tool's JSON schema says about one value, for the syntaxes that do not write JSON."""

from typing import Any

from batching.settings import listed
from batching.text.parsers.reply import Schema

_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "null")


def properties(schema: Schema) -> dict[str, Any]:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def is_required(name: str, schema: Schema) -> bool:
    return isinstance(found := schema.get("required"), list) and name in found


def variants(schema: Any, root: Schema, followed: tuple[str, ...] = ()) -> list[Schema]:
    """The schema's alternatives, each with one `type` or one `const`. With neither, it allows anything."""
    if not isinstance(schema, dict):
        return [{}]
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return [{}] if reference in followed else variants(target, root, (*followed, reference))
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if values and isinstance(values, list):
        return [{"type": kind_of(value), "const": value} for value in values]
    choices = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if choices and isinstance(choices, list) and "type" not in schema:
        return [variant for choice in choices for variant in variants(choice, root, followed)]
    kinds = listed(schema.get("type"))
    return [schema | {"type": str(kind)} for kind in kinds] if kinds and isinstance(kinds, list) else [{}]


def standalone(schema: Schema, root: Schema) -> Schema:
    """With the definitions that it may refer to."""
    return {name: root[name] for name in ("$defs", "definitions") if name in root} | schema
