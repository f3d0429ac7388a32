"""Resolves a JSON schema's references and combinations into plain alternatives.

A tool's schema may be malformed in any way. What cannot be read is left out, so the alternatives allow all that the
schema does, and perhaps more.
"""

from typing import Any
from urllib.parse import unquote

from batching.types.conversation import JsonSchema

JSON_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_TYPE_OF_VALUE = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_COMBINING_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf")
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_MAX_STEPS = 2000  # combinations multiply
_ITEMS_PER_STEP = 64  # a large schema that is referred to many times is copied as often
_MAX_DEPTH = 32


class _TooComplex(Exception):
    """A _TooComplex says that a schema has too many alternatives to list."""


def flatten(schema: Any, root: JsonSchema) -> list[JsonSchema]:
    """The alternatives of a part of `root`. Each has one `type`, or none if it allows all; `const` becomes `enum`."""
    try:
        alternatives = _Flattener(root).alternatives(schema, depth=0)
    except _TooComplex:
        return [{}]
    return alternatives or [{}]  # a grammar that allows nothing would leave the reply no token


def json_type(value: Any) -> str:
    return _TYPE_OF_VALUE.get(type(value), "null")


def properties_of(schema: JsonSchema) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_of(schema: JsonSchema) -> list[str]:
    return [key for key in _list_at(schema, "required") if isinstance(key, str)]


class _Flattener:
    """A _Flattener lists the alternatives of one schema, within a bound on its work."""

    def __init__(self, root: JsonSchema) -> None:
        self._root = root
        self._steps = 0

    def alternatives(self, schema: Any, depth: int) -> list[JsonSchema]:
        self._spend(1)
        if schema is False:
            return []
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return [{}]

        # A value must fit one alternative of each group.
        groups = [self.alternatives(part, depth + 1) for part in _list_at(schema, "allOf")]
        if isinstance(schema.get("$ref"), str):
            groups.append(self.alternatives(self._resolve(schema["$ref"]), depth + 1))
        for keyword in ("anyOf", "oneOf"):
            if parts := _list_at(schema, keyword):
                groups.append([each for part in parts for each in self.alternatives(part, depth + 1)])

        alternatives = _split_by_type({key: value for key, value in schema.items() if key not in _COMBINING_KEYWORDS})
        for group in groups:
            items = len(group) * sum(map(_count_items, alternatives)) + len(alternatives) * sum(
                map(_count_items, group)
            )
            self._spend(len(alternatives) * len(group) + items // _ITEMS_PER_STEP)
            pairs = (_intersect(first, second) for first in alternatives for second in group)
            alternatives = [pair for pair in pairs if pair is not None]
        if schema.get("nullable") is True:  # OpenAPI's way to say so
            alternatives.append({"type": "null"})
        return alternatives

    def _resolve(self, reference: str) -> Any:
        """What a reference such as `#/$defs/line` points to, or None."""
        document, *path = reference.split("/")
        target: Any = self._root if document == "#" else None
        for step in path:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
        return target

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise _TooComplex


def _count_items(schema: JsonSchema) -> int:
    return len(schema) + sum(len(value) for value in schema.values() if isinstance(value, list | dict))


def _split_by_type(schema: JsonSchema) -> list[JsonSchema]:
    values = [schema["const"]] if "const" in schema else _list_at(schema, "enum")
    names = _list_at(schema, "type") or [schema.get("type")]
    types = [str(name).lower() for name in names]  # Gemini's clients write them in capitals
    untyped = {key: value for key, value in schema.items() if key not in ("type", "const", "enum")}

    if values:
        by_type: dict[str, list[Any]] = {}
        for value in values:
            by_type.setdefault(json_type(value), []).append(value)
        fitting = [name for name in by_type if any(_common_type(name, allowed) for allowed in types)]
        return [untyped | {"type": name, "enum": by_type[name]} for name in fitting or by_type]
    if all(name in JSON_TYPES for name in types):
        return [untyped | {"type": name} for name in dict.fromkeys(types)]
    return [untyped]


def _intersect(first: JsonSchema, second: JsonSchema) -> JsonSchema | None:
    """An alternative for the values that fit both, or None if there are none."""
    both = first | second
    if "type" in first and "type" in second:
        both["type"] = _common_type(first["type"], second["type"])
        if not both["type"]:
            return None
    if "enum" in first and "enum" in second:
        allowed = set(map(repr, second["enum"]))
        both["enum"] = [value for value in first["enum"] if repr(value) in allowed]
        if not both["enum"]:
            return None

    for keyword in first.keys() & second.keys():
        values = first[keyword], second[keyword]
        are_numbers = all(isinstance(value, int | float) for value in values)
        if keyword in _LOWER_BOUNDS and are_numbers:
            both[keyword] = max(values)
        elif keyword in _UPPER_BOUNDS and are_numbers:
            both[keyword] = min(values)
        elif keyword == "required":
            both[keyword] = list(dict.fromkeys(required_of(first) + required_of(second)))
        elif keyword == "properties":
            both[keyword] = _intersect_properties(properties_of(first), properties_of(second))
    return both


def _intersect_properties(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    shared = {key: {"allOf": [first[key], second[key]]} for key in first if key in second}
    return first | second | shared


def _common_type(first: str, second: str) -> str | None:
    if first == second:
        return first
    return "integer" if {first, second} == {"integer", "number"} else None


def _list_at(schema: JsonSchema, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
