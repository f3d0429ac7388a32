"""Builds the grammar of a reply that must be a call, or must hold a format inside some marks."""

import json
import re
from collections.abc import Iterable
from typing import Any

from batching.text.grammars.formats import checked, grammar_of
from batching.text.parsers.reply import Schema
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import OutputFormat

GAP = r"/[ \n]{1,2}/?"
_ANY_TEXT = "(?s:.*)"


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def _regex(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{ord(each):02x}" for each in text)


class Rules:
    """Its methods return expressions in llguidance's Lark."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: dict[str, str] = {}
        self._embedded: list[dict[str, Any]] = []

    def text(self, *pieces: str) -> str:
        """A piece that is a mark, such as <tool_call>, means that token if the vocabulary has it."""
        return " ".join(self._token(piece) or json.dumps(piece, ensure_ascii=False) for piece in pieces)

    def up_to(self, mark: str) -> str:
        """Any text, and then the mark."""
        if token := self._token(mark):
            return f"{self.rule(f'/{_ANY_TEXT}/ & ~/{_ANY_TEXT}{_regex(mark)}{_ANY_TEXT}/', 'TEXT')}? {token}"
        return self.rule(f"/{_ANY_TEXT}{_regex(mark)}/", options="[lazy]")

    def rule(self, body: str, kind: str = "rule", options: str = "") -> str:
        name = self.reserve(kind)
        self.define(name, body, options)
        return name

    def reserve(self, kind: str = "rule") -> str:
        """A name for a rule that refers to itself."""
        self._rules[name := f"{kind}_{len(self._rules)}"] = ""
        return name

    def define(self, name: str, body: str, options: str = "") -> None:
        self._rules[name] = f"{name}{options}: {body}"

    def format(self, format: OutputFormat) -> str:
        grammar = grammar_of(format, self._tokenizer)
        first, *others = json.loads(grammar)["grammars"] if re.match(r"\s*\{", grammar) else [{"lark_grammar": grammar}]
        self._embedded += [first | {"name": (name := f"embedded_{len(self._embedded)}")}, *others]
        return f"@{name}"

    def json(self, schema: Schema) -> str:
        return self.format(OutputFormat("json_schema", schema, "tools"))

    def arguments(self, schema: Schema) -> str:
        """A JSON object, with no keys but the listed ones unless the schema says so."""
        listed = "properties" in schema or schema.keys() <= {"type"}
        return self.json({"type": "object"} | ({"additionalProperties": False} if listed else {}) | schema)

    def grammar(self, start: str, field: str) -> str:
        lark = "\n".join([f"start: {start}", *self._rules.values()])
        return checked(json.dumps({"grammars": [{"lark_grammar": lark}, *self._embedded]}), self._tokenizer, field)

    def _token(self, piece: str) -> str:
        token = self._tokenizer.backend.token_to_id(piece) if re.fullmatch(r"<.+>|\[.+\]", piece) else None
        return "" if token is None else f"<[{token}]>"
