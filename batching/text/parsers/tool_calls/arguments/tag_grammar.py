"""The grammar of arguments between tags."""

from collections.abc import Sequence
from typing import Any

from batching.text.grammars.builder import OPTIONAL_WHITESPACE, GrammarBuilder, one_of
from batching.text.grammars.flatten import flatten
from batching.text.grammars.rules import quoted
from batching.text.parsers.tool_calls.arguments.tags import Tags
from batching.text.parsers.tool_calls.arguments.value_grammars import PythonValues
from batching.text.parsers.tool_calls.fixed_text import text_grammar
from batching.types.conversation import JsonSchema

_ANY_TEXT = "/(?s:.*)/"
_ANY_KEY = r"""/[^\s<>"'][^\n<>"']*/"""
# A closing tag that anything else follows is a part of the string.
_AFTER_CLOSING = r"\r\n<"


class TagGrammar:
    """A TagGrammar builds the rules for one tool's arguments."""

    def __init__(self, builder: GrammarBuilder, tags: Tags, root: JsonSchema) -> None:
        self._builder = builder
        self._tags = tags
        self._root = root
        self._values = PythonValues(builder, root)
        self._closing = text_grammar(builder, tags.value_closing.strip())

    def arguments(self) -> str:
        members = self._builder.members(self._root, self._root, self._member, other_member=self._other_member)
        return f"{members} {text_grammar(self._builder, self._tags.end.strip())}"

    def _member(self, key: str, schema: Any) -> str:
        return self._argument(quoted(key), schema)

    def _other_member(self, listed_keys: Sequence[str], schema: Any) -> str:
        return self._argument(self._builder.any_but(_ANY_KEY, listed_keys), schema)

    def _argument(self, key: str, schema: Any) -> str:
        if not self._tags.key_opening.endswith('"'):  # models add quotes, which the parser drops
            key = one_of([key, *(f"{quoted(quote)} {key} {quoted(quote)}" for quote in "\"'")])
        opening = text_grammar(self._builder, self._tags.key_opening.lstrip())
        return f"{opening} {key} {self._value(schema)} {OPTIONAL_WHITESPACE}"

    def _value(self, schema: Any) -> str:
        """All that follows the key, through the closing tag."""
        alternatives = flatten(schema, self._root)
        if self._tags.names_types and any("type" not in each for each in alternatives):
            alternatives = [{"type": name} for name, _ in self._tags.value_openings]
        is_any_text = any(each.get("type", "string") == "string" and "enum" not in each for each in alternatives)
        if is_any_text and not self._tags.names_types:
            alternatives = [{"type": "string"}]  # which holds all the others
        return one_of(map(self._alternative, alternatives))

    def _alternative(self, schema: JsonSchema) -> str:
        tags = self._tags
        types = ("number", "integer") if schema["type"] == "number" else (schema["type"],)
        opening = one_of({text_grammar(self._builder, tags.value_opening(name).rstrip()): None for name in types})
        if schema["type"] != "string":
            return f"{opening} {OPTIONAL_WHITESPACE} {self._values.value(schema)} {OPTIONAL_WHITESPACE} {self._closing}"
        if "enum" not in schema:
            return f"{opening} {self._text_through_closing()}"
        before, after = (f"{quoted(text)}?" if text else "" for text in (tags.before_value, tags.after_value))
        return f"{opening} {before} {one_of(map(quoted, schema['enum']))} {after} {self._closing}"

    def _text_through_closing(self) -> str:
        builder = self._builder
        closing = self._tags.value_closing.strip()
        before_token, *from_token = builder.split_at_tokens(closing)
        if not from_token:
            ends_earlier = f"{_ANY_TEXT} {quoted(closing)} /[{_AFTER_CLOSING}]/ {_ANY_TEXT}"
            return builder.add_rule(f"({_ANY_TEXT} {quoted(closing)}) & ~({ends_earlier})", prefix="TEXT")

        # No text holds a token, so the text takes what the tag has before its token. It may not spell out the tag.
        not_spelled = f"~({_ANY_TEXT} {quoted(closing)} {_ANY_TEXT})"
        text = f"{_ANY_TEXT} {quoted(before_token) if before_token else ''}"
        first = builder.add_rule(f"({text}) & /(?s:.+)/ & {not_spelled}", prefix="TEXT")
        further = builder.add_rule(f"(/[^{_AFTER_CLOSING}]/ {text}) & {not_spelled}", prefix="TEXT")
        rest = text_grammar(builder, "".join(from_token))
        return f"{first}{'' if before_token else '?'} {rest} ({further} {rest})*"
