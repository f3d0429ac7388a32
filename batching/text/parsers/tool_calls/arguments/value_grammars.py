"""The grammars of the values that `literals.py` reads."""

from collections.abc import Sequence
from typing import Any

from batching.text.grammars.builder import OPTIONAL_WHITESPACE, GrammarBuilder, one_of
from batching.text.grammars.json_values import JsonValues
from batching.text.grammars.rules import quoted
from batching.types.conversation import JsonSchema

_CONSTANTS = {"boolean": ('"True"', '"False"'), "null": ('"None"',)}
_STRING_LIMITS = {"pattern", "format", "minLength", "maxLength"}
_SINGLE_QUOTED = r"""/'([^'\\]|\\['"\\bfnrt]|\\x[0-9a-f]{2}|\\u[0-9a-f]{4})*'/"""
_COLON = f'{OPTIONAL_WHITESPACE} ":" {OPTIONAL_WHITESPACE}'


class PythonValues(JsonValues):
    """PythonValues are JSON, in which strings and constants may also be written as in Python."""

    def __init__(self, builder: GrammarBuilder, root: JsonSchema) -> None:
        super().__init__(builder, root)
        self._builder = builder

    def scalar(self, schema: JsonSchema) -> str:
        spellings = [super().scalar(schema), *_CONSTANTS.get(schema["type"], ())]
        if schema["type"] == "string" and _STRING_LIMITS.isdisjoint(schema):  # those hold only within JSON's quotes
            spellings.append(_SINGLE_QUOTED)
        return one_of(spellings)

    def enum(self, values: list[Any]) -> str:
        scalars = [value for value in values if not isinstance(value, list | dict)]
        return one_of([super().enum(values), *(quoted(repr(value)) for value in scalars)])

    def member(self, key: str, schema: Any) -> str:
        return one_of([super().member(key, schema), f"{quoted(repr(key))} {_COLON} {self.value(schema)}"])

    def other_member(self, listed_keys: Sequence[str], schema: Any) -> str:
        key = self._builder.any_but(_SINGLE_QUOTED, [repr(key) for key in listed_keys])
        return one_of([super().other_member(listed_keys, schema), f"{key} {_COLON} {self.value(schema)}"])


class BareKeyValues(JsonValues):
    """BareKeyValues are JSON with bare keys, and with strings between two raw quotes."""

    def __init__(self, builder: GrammarBuilder, root: JsonSchema, raw_quote: str) -> None:
        super().__init__(builder, root)
        self._builder = builder
        self._raw_quote = raw_quote

    def scalar(self, schema: JsonSchema) -> str:
        if schema["type"] == "string":
            return f"{self._builder.literals(self._raw_quote)} {self._builder.text_through(self._raw_quote)}"
        return '("null" | "None")' if schema["type"] == "null" else super().scalar(schema)

    def enum(self, values: list[Any]) -> str:
        if not isinstance(values[0], str):
            return self.scalar({"type": "null"}) if values[0] is None else super().enum(values)
        quote = self._builder.literals(self._raw_quote)
        return f"{quote} {one_of(map(quoted, values))} {quote}"

    def member(self, key: str, schema: Any) -> str:
        return f"{quoted(key + ':')} {OPTIONAL_WHITESPACE} {self.value(schema)}"

    def other_member(self, listed_keys: Sequence[str], schema: Any) -> str:
        key = self._builder.any_but(r"""/[^\s,:{}<"'][^\n,:{}<]*:/""", [f"{key}:" for key in listed_keys])
        return f"{key} {OPTIONAL_WHITESPACE} {self.value(schema)}"
