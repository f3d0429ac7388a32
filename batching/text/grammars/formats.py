"""Formats as llguidance's grammars. These calls can take a second, so they belong on a worker thread."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, grammar_from

from batching.errors import InvalidRequest
from batching.text.grammars.compiled import Grammar, GrammarVocabulary
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import OutputFormat

# Room for any indentation, but not for the endless blanks that small models fall into.
_WHITESPACE = r"[ \t]|\r?\n[ \t]{0,40}"

_compilers: WeakKeyDictionary[Tokenizer, Callable[[str], Grammar]] = WeakKeyDictionary()
_building = threading.Lock()


def grammar_of(format: OutputFormat, tokenizer: Tokenizer) -> str:
    """Raises for a format that cannot be enforced."""
    try:
        if format.kind == "json_schema":
            text = LLMatcher.grammar_from_json_schema(json.dumps(bounded(format.spec)))
        else:
            spec = json.dumps(format.spec) if format.kind == "choice" else format.spec
            text = grammar_from(format.kind, spec)
    except (ValueError, RecursionError) as error:
        raise _refusal(format.field, str(error)) from None
    return checked(text, tokenizer, format.field)


def bounded(schema: Any) -> dict[str, Any]:
    """A JSON schema, or its text, with a limit on whitespace. Lark's `%json` takes it too."""
    schema = json.loads(schema) if isinstance(schema, str) else schema
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    return {"x-guidance": {"whitespace_pattern": _WHITESPACE}} | schema


def checked(grammar: str, tokenizer: Tokenizer, field: str) -> str:
    """The grammar, which may be in Lark, as a Guide needs it. Raises if llguidance refuses it."""
    try:
        compiled = _compiler(tokenizer)(grammar)
    except ValueError as error:
        raise _refusal(field, str(error)) from None
    if compiled.matcher.is_error():
        raise _refusal(field, compiled.matcher.get_error())
    return compiled


def prepare(tokenizer: Tokenizer) -> None:
    """llguidance holds the GIL while it indexes a vocabulary, so that is done before the model has streams to stall."""
    with suppress(ValueError):  # `checked` reports it to those who need a grammar
        _compiler(tokenizer)


def _compiler(tokenizer: Tokenizer) -> Callable[[str], Grammar]:
    with _building:
        if tokenizer not in _compilers:
            vocabulary = GrammarVocabulary(tokenizer.backend.to_str(), tokenizer.backend.get_vocab_size())
            _compilers[tokenizer] = lru_cache(32)(partial(Grammar, vocabulary=vocabulary))
        return _compilers[tokenizer]


def _refusal(field: str, why: str) -> InvalidRequest:
    return InvalidRequest(f"{field}: It cannot be enforced: {why.strip()[:500]}", field)
