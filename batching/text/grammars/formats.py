"""Compiles a structured output's format into a grammar. That can take a second, so it belongs on a worker thread."""

import json
import threading
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, grammar_from

from batching.errors import InvalidRequest
from batching.text.grammars.compiled import GrammarTokenizer
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import JsonSchema, OutputFormat

# Room for any indentation, but not for the endless blanks that small models fall into.
_JSON_WHITESPACE = r"[ \t]|\r?\n[ \t]{0,40}"
_MAX_ERROR_CHARACTERS = 500

_indexed: WeakKeyDictionary[Tokenizer, GrammarTokenizer] = WeakKeyDictionary()
_marker_tokens: WeakKeyDictionary[Tokenizer, dict[str, int]] = WeakKeyDictionary()
_indexed_lock = threading.Lock()


def compile_format(format: OutputFormat, tokenizer: Tokenizer) -> str:
    """Compiles a format. Raises InvalidRequest for one that cannot be enforced."""
    try:
        if format.kind == "json_schema":
            text = LLMatcher.grammar_from_json_schema(json.dumps(_limit_whitespace(format.spec)))
        elif format.kind == "choice":
            text = grammar_from(format.kind, json.dumps(format.spec))
        else:
            text = grammar_from(format.kind, format.spec)
    except (ValueError, RecursionError) as error:
        raise _unenforceable(format.field, str(error)) from None
    return compile_grammar(text, tokenizer, format.field)


def compile_grammar(grammar: str, tokenizer: Tokenizer, field: str) -> str:
    """Compiles a grammar's text, which may be Lark, for a Constraint. Raises InvalidRequest if llguidance refuses."""
    try:
        compiled = grammar_tokenizer(tokenizer).compile(grammar)
    except ValueError as error:
        raise _unenforceable(field, str(error)) from None
    if compiled.matcher.is_error():
        raise _unenforceable(field, compiled.matcher.get_error())
    return compiled


def index_for_grammars(tokenizer: Tokenizer) -> None:
    """llguidance holds the GIL for about a second to index a tokenizer, so do it before the model has any streams."""
    with suppress(ValueError):  # the requests that need a grammar get this error
        grammar_tokenizer(tokenizer)


def grammar_tokenizer(tokenizer: Tokenizer) -> GrammarTokenizer:
    """Raises ValueError if llguidance cannot read the tokenizer."""
    with _indexed_lock:
        if tokenizer not in _indexed:
            _indexed[tokenizer] = GrammarTokenizer(tokenizer.backend.to_str(), tokenizer.backend.get_vocab_size())
        return _indexed[tokenizer]


def marker_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """The added tokens that llguidance never takes as text, by their spelling."""
    if tokenizer not in _marker_tokens:
        is_marker = grammar_tokenizer(tokenizer).backend.is_special_token
        added = tokenizer.added_tokens.items()
        _marker_tokens[tokenizer] = {each.content: token for token, each in added if is_marker(token)}
    return _marker_tokens[tokenizer]


def _limit_whitespace(schema: Any) -> JsonSchema:
    """Takes a JSON schema or its text."""
    if isinstance(schema, str):
        schema = json.loads(schema)
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    return {"x-guidance": {"whitespace_pattern": _JSON_WHITESPACE}} | schema


def _unenforceable(field: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"{field}: It cannot be enforced: {reason.strip()[:_MAX_ERROR_CHARACTERS]}", field)
