"""Builds the grammar of a reply that must be a tool call, or must hold a structured output after some markers."""

import json
import re
from collections.abc import Iterable
from typing import Any

from batching.text.grammars.formats import compile_format, compile_grammar
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import JsonSchema, OutputFormat

OPTIONAL_WHITESPACE = r"/[ \n]{1,2}/?"
_ANY_TEXT = "(?s:.*)"
_MARKER = re.compile(r"<.+>|\[.+\]")


def one_of(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def _escape_regex(text: str) -> str:
    return "".join(character if character.isalnum() else f"\\x{ord(character):02x}" for character in text)


class GrammarBuilder:
    """A GrammarBuilder collects the rules of one grammar. Its methods return expressions in llguidance's Lark."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: dict[str, str] = {}
        self._subgrammars: list[dict[str, Any]] = []

    def literals(self, *pieces: str) -> str:
        """These pieces in a row. A marker such as <tool_call> means that token, if the vocabulary has it."""
        return " ".join(self._marker_token(piece) or json.dumps(piece, ensure_ascii=False) for piece in pieces)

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

    def json_value(self, schema: JsonSchema) -> str:
        """JSON that fits a part of a tool's schema."""
        return self.structured_output(OutputFormat("json_schema", schema, "tools"))

    def tool_arguments(self, schema: JsonSchema) -> str:
        """A JSON object, with no keys but the listed ones unless the schema says so."""
        defaults: JsonSchema = {"type": "object"}
        if "properties" in schema or schema.keys() <= {"type"}:
            defaults["additionalProperties"] = False
        return self.json_value(defaults | schema)

    def add_rule(self, body: str, prefix: str = "rule", options: str = "") -> str:
        """Returns its name. In Lark, a prefix in capitals makes it a terminal."""
        name = self.reserve_name(prefix)
        self.define_rule(name, body, options)
        return name

    def reserve_name(self, prefix: str = "rule") -> str:
        """A name for a rule that is defined later, so that it can refer to itself."""
        name = f"{prefix}_{len(self._rules)}"
        self._rules[name] = ""
        return name

    def define_rule(self, name: str, body: str, options: str = "") -> None:
        self._rules[name] = f"{name}{options}: {body}"

    def compile(self, start: str, field: str) -> str:
        """The whole grammar. If it cannot be enforced, the error names the request's `field`."""
        lark = "\n".join([f"start: {start}", *self._rules.values()])
        grammars = [{"lark_grammar": lark}, *self._subgrammars]
        return compile_grammar(json.dumps({"grammars": grammars}), self._tokenizer, field)

    def _marker_token(self, piece: str) -> str | None:
        if not _MARKER.fullmatch(piece):
            return None
        token = self._tokenizer.backend.token_to_id(piece)
        return None if token is None else f"<[{token}]>"
