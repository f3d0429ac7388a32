"""The grammar of JSON that fits a tool's schema.

llguidance's own JSON grammar fixes the order of an object's keys, and refuses a whole schema for one keyword. So
objects and arrays are built here, and llguidance gets the strings and numbers that have limits.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llguidance import LLMatcher

from batching.text.grammars.flatten import JSON_TYPES, flatten, properties_of, required_of
from batching.text.grammars.rules import LarkRules, one_of, quoted
from batching.types.conversation import JsonSchema

# Room for any indentation, but not for the endless blanks that small models fall into.
OPTIONAL_WHITESPACE = r"/[ \t]{1,2}| ?(\r?\n){1,2}[ \t]{0,64}/?"

Member = Callable[[str, Any], str]  # the expression for a key with a value of this schema
OtherMember = Callable[[Sequence[str], Any], str]  # the same, for any key but these

_COMMA = f'{OPTIONAL_WHITESPACE} "," {OPTIONAL_WHITESPACE}'
_COLON = f'{OPTIONAL_WHITESPACE} ":" {OPTIONAL_WHITESPACE}'
_HEX = "[0-9a-fA-F]"
_CHARACTER_CODE = rf"[0-9a-cA-Ce-fE-F]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}"
_SURROGATE_PAIR = rf"[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_PLAIN_SCALARS = {
    # Models write line breaks and tabs as they are, and the parsers escape them.
    "string": rf'/"([^"\\\x00-\x08\x0B\x0C\x0E-\x1F]|\\["\\\/bfnrt]|\\u({_CHARACTER_CODE}|{_SURROGATE_PAIR}))*"/',
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/",
    "integer": r"/-?(0|[1-9][0-9]*)/",
    "boolean": '"true" | "false"',
    "null": '"null"',
}
_NUMBER_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_LIMITS = {
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": _NUMBER_LIMITS,
    "integer": _NUMBER_LIMITS,
}
_MAP_LIMITS = ("patternProperties", "minProperties", "maxProperties")
_MAX_COUNTED_ITEMS = 10_000
# Past these, any value is allowed. They bound the time that a grammar takes to compile.
_MAX_VALUES = 2000
_MAX_DEPTH = 32
_MAX_KEYS = 500  # of one object


class JsonValues:
    """JsonValues build the rules for the values in one schema, `root`. They leave out what cannot be enforced.

    A subclass may spell `enum`, `scalar`, `member` and `other_member` otherwise.
    """

    def __init__(self, rules: LarkRules, root: JsonSchema) -> None:
        self.root = root
        self._rules = rules
        self._rule_names: dict[str, str] = {}  # by the schema's JSON, since a schema may refer to itself
        self._value_count = 0
        self._depth = 0

    def value(self, schema: Any) -> str:
        if self._value_count > _MAX_VALUES or self._depth > _MAX_DEPTH:
            schema = {}
        key = json.dumps(schema)
        if key not in self._rule_names:
            self._rule_names[key] = self._rules.reserve_name()
            alternatives = flatten(schema, self.root)
            self._value_count += len(alternatives)
            self._depth += 1
            self._rules.define_rule(self._rule_names[key], one_of(map(self._alternative, alternatives)))
            self._depth -= 1
        return self._rule_names[key]

    def object(self, schema: JsonSchema) -> str:
        """An object, whatever else the schema allows."""
        return one_of(map(self._object, self._object_alternatives(schema)))

    def members(self, schema: Any, member: Member, separator: str, other_member: OtherMember | None) -> str:
        """An object's members in any order, in a syntax of the caller's."""
        alternatives = self._object_alternatives(schema)
        return one_of(self._members(each, member, separator, other_member) for each in alternatives)

    def _object_alternatives(self, schema: Any) -> list[JsonSchema]:
        alternatives = [each for each in flatten(schema, self.root) if each.get("type", "object") == "object"]
        return alternatives or [{}]

    def _alternative(self, schema: JsonSchema) -> str:
        if "enum" in schema:
            return self.enum(schema["enum"])
        match schema.get("type"):
            case None:
                return one_of(self._alternative(schema | {"type": name}) for name in JSON_TYPES if name != "integer")
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
        return self.scalar(schema)

    def enum(self, values: list[Any]) -> str:
        first = values[0]  # all have one type
        if isinstance(first, dict):
            as_schemas = [_schema_of_object(value) for value in values]
            return one_of(map(self.value, as_schemas))
        if isinstance(first, list):
            as_schemas = [_schema_of_array(value) for value in values]
            return one_of(map(self.value, as_schemas))
        spellings = [spelling for value in values for spelling in _spellings(value)]
        return self._rules.add_rule(one_of(map(quoted, spellings)), prefix="ENUM")

    def scalar(self, schema: JsonSchema) -> str:
        plain = {"type": schema["type"]}
        limits = {keyword: schema[keyword] for keyword in _LIMITS.get(schema["type"], ()) if keyword in schema}
        enforceable = _with_enforceable(plain, limits)
        return self._plain_scalar(schema["type"]) if enforceable == plain else self._delegate(enforceable)

    def _plain_scalar(self, type_name: str) -> str:
        return self._rules.add_rule(_PLAIN_SCALARS[type_name], prefix="SCALAR")

    def _delegate(self, schema: JsonSchema) -> str:
        options = {"x-guidance": {"whitespace_flexible": schema["type"] == "object"}}
        return self._rules.add_rule(f"%json {json.dumps(options | schema)}")

    def _object(self, schema: JsonSchema) -> str:
        # Only llguidance can enforce these limits, and with one listed key its order does no harm.
        if any(keyword in schema for keyword in _MAP_LIMITS) and len(properties_of(schema)) <= 1:
            keywords = ("properties", "required", "additionalProperties", *_MAP_LIMITS)
            whole = {"type": "object"} | {keyword: schema[keyword] for keyword in keywords if keyword in schema}
            if _is_enforceable(whole):
                return self._delegate(whole)
        members = self._members(schema, self.member, _COMMA, self.other_member)
        return _enclosed("{", members, "}")

    def _members(self, schema: JsonSchema, member: Member, separator: str, other_member: OtherMember | None) -> str:
        other_values = {} if "patternProperties" in schema else schema.get("additionalProperties", {})
        required_keys = dict.fromkeys(required_of(schema))
        properties = dict.fromkeys(required_keys, other_values) | properties_of(schema)
        if len(properties) > _MAX_KEYS:
            return self._members({}, member, separator, other_member)
        self._value_count += len(properties)
        required = [member(key, properties[key]) for key in required_keys]
        optional = [
            member(key, value) for key, value in properties.items() if key not in required_keys and value is not False
        ]
        other = other_member(list(properties), other_values) if other_member and other_values is not False else None
        return self._rules.any_order(required, optional, separator, other)

    def member(self, key: str, schema: Any) -> str:
        return f"{one_of(map(quoted, _spellings(key)))} {_COLON} {self.value(schema)}"

    def other_member(self, listed_keys: Sequence[str], schema: Any) -> str:
        listed = [spelling for key in listed_keys for spelling in _spellings(key)]
        return f"{self._rules.any_but(self._plain_scalar('string'), listed)} {_COLON} {self.value(schema)}"

    def _array(self, schema: JsonSchema) -> str:
        leading = schema.get("prefixItems")
        rest = schema.get("items", {})
        if isinstance(rest, list):  # as older drafts write a tuple
            leading = rest
            rest = schema.get("additionalItems", {})
        leading = leading if isinstance(leading, list) else []
        least = _count(schema.get("minItems")) or 0
        most = len(leading) if rest is False else _count(schema.get("maxItems"))
        if most is not None and most < least:
            most = None
        if most == 0:
            return _enclosed("[", '""', "]")

        # Built from the end: `items` are those from `index` on, each after its comma.
        leading = leading[:most] or [rest]
        more_at_least = max(0, least - len(leading))
        more_at_most = "" if most is None else most - len(leading)
        items = ""
        if more_at_most != 0:
            next_item = self._rules.add_rule(f"{_COMMA} {self.value(rest)}")
            items = f"{next_item}{{{more_at_least},{more_at_most}}}"
        for index in reversed(range(len(leading))):
            comma = _COMMA if index else ""
            quantifier = "" if index < least else "?"
            items = self._rules.add_rule(f"{comma} {self.value(leading[index])} {items}") + quantifier
        return _enclosed("[", items, "]")


def _enclosed(opening: str, content: str, closing: str) -> str:
    return f"{quoted(opening)} {OPTIONAL_WHITESPACE} {content} {OPTIONAL_WHITESPACE} {quoted(closing)}"


def _spellings(scalar: Any) -> list[str]:
    """The ways in which models write it in JSON."""
    dumps = partial(json.dumps, scalar)
    spellings = [dumps(ensure_ascii=False), dumps(ensure_ascii=True)]
    if isinstance(scalar, float) and scalar.is_integer():
        spellings.append(str(int(scalar)))
    return list(dict.fromkeys(spellings))


def _schema_of_object(value: dict[str, Any]) -> JsonSchema:
    properties = {key: {"const": item} for key, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}


def _schema_of_array(value: list[Any]) -> JsonSchema:
    return {"type": "array", "prefixItems": [{"const": item} for item in value], "items": False, "minItems": len(value)}


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value <= _MAX_COUNTED_ITEMS else None


def _with_enforceable(schema: JsonSchema, limits: JsonSchema) -> JsonSchema:
    """The schema with each of these keywords that llguidance takes."""
    if not limits or _is_enforceable(schema | limits):
        return schema | limits
    for keyword, value in limits.items():
        if _is_enforceable(schema | {keyword: value}):
            schema = schema | {keyword: value}
    return schema


def _is_enforceable(schema: JsonSchema) -> bool:
    try:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema))
    except ValueError:
        return False
    is_error, _ = LLMatcher.validate_grammar_with_warnings(grammar)
    return not is_error
