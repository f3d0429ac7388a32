"""Builds the grammar of a tool call, or of a structured output after some markers."""

import json
import re
from typing import Any

from batching.text.grammars.formats import compile_format, compile_grammar, marker_tokens
from batching.text.grammars.json_values import OPTIONAL_WHITESPACE, JsonValues, Member, OtherMember
from batching.text.grammars.rules import LarkRules, one_of, quoted
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import JsonSchema, OutputFormat

__all__ = ["OPTIONAL_WHITESPACE", "GrammarBuilder", "one_of"]

_ANY_TEXT = "(?s:.*)"
_MARKER = re.compile(r"<.+>|\[.+\]")


def _escape_regex(text: str) -> str:
    return "".join(character if character.isalnum() else f"\\x{ord(character):02x}" for character in text)


class GrammarBuilder(LarkRules):
    """A GrammarBuilder collects the rules of one grammar. Its methods return expressions in llguidance's Lark."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._tokenizer = tokenizer
        self._json_values: dict[int, JsonValues] = {}  # by the id of the root, which each keeps alive
        self._subgrammars: list[dict[str, Any]] = []

    def literals(self, *pieces: str) -> str:
        """These pieces in a row. A marker such as <tool_call> means that token, if the vocabulary has it."""
        return " ".join(self._marker_token(piece) or self._spelled(piece) for piece in pieces)

    def split_at_tokens(self, text: str) -> list[str]:
        """Text and the added tokens that llguidance matches only by their ids, in turns. It begins with text."""
        tokens = [token for token in marker_tokens(self._tokenizer) if token in text]
        if not tokens:
            return [text]
        longest_first = sorted(tokens, key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, longest_first))})", text)

    def text_through(self, marker: str) -> str:
        """Any text up to the first `marker`, and that marker."""
        ends_with_marker = _ANY_TEXT + _escape_regex(marker)
        token = self._marker_token(marker)
        if token is None:
            return self.add_rule(f"/{ends_with_marker}/", options="[lazy]")
        text_without_marker = self.add_rule(f"/{_ANY_TEXT}/ & ~/{ends_with_marker}{_ANY_TEXT}/", prefix="TEXT")
        return f"{text_without_marker}? {token}"

    def structured_output(self, format: OutputFormat) -> str:
        """Text that fits the format, as a grammar of its own within this one."""
        grammar = compile_format(format, self._tokenizer)
        if grammar.lstrip().startswith("{"):
            main, *others = json.loads(grammar)["grammars"]
        else:
            main, others = {"lark_grammar": grammar}, []
        name = f"embedded_{len(self._subgrammars)}"
        self._subgrammars += [main | {"name": name}, *others]
        return f"@{name}"

    def tool_arguments(self, schema: JsonSchema) -> str:
        """A JSON object that fits a tool's schema, with its keys in any order."""
        return self._values_in(schema).object(schema)

    def members(
        self,
        schema: Any,
        root: JsonSchema,
        member: Member,
        separator: str = "",
        other_member: OtherMember | None = None,
    ) -> str:
        """An object's members in any order, for a syntax that is not JSON. `other_member` is for an unlisted key."""
        return self._values_in(root).members(schema, member, separator, other_member)

    def compile(self, start: str, field: str, options: str = "") -> str:
        """The whole grammar. If it cannot be enforced, the error names the request's `field`."""
        return compile_grammar(self.source(start, options), self._tokenizer, field)

    def source(self, start: str, options: str = "") -> str:
        """The whole grammar's text, not yet compiled."""
        return json.dumps({"grammars": [{"lark_grammar": options + self.lark(start)}, *self._subgrammars]})

    def _values_in(self, root: JsonSchema) -> JsonValues:
        if id(root) not in self._json_values:
            self._json_values[id(root)] = JsonValues(self, root)
        return self._json_values[id(root)]

    def _spelled(self, text: str) -> str:
        parts = [part for part in self.split_at_tokens(text) if part] or [""]
        return " ".join(self._marker_token(part) or quoted(part) for part in parts)

    def _marker_token(self, piece: str) -> str | None:
        if not _MARKER.fullmatch(piece) and piece not in marker_tokens(self._tokenizer):
            return None
        token = self._tokenizer.backend.token_to_id(piece)
        return None if token is None else f"<[{token}]>"
