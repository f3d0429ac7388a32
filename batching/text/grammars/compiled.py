"""Compiled grammars, and the indexed vocabulary that they are compiled for."""

import json
import zlib
from collections.abc import Callable
from functools import cache, cached_property, lru_cache, partial
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_AFTER_ADDED_TOKENS = '],"normalizer":'  # in a serialized tokenizer
_CACHED_GRAMMARS = 64  # for each tokenizer
_ARBITRARY_TEXT = "<only free text may go on like this: é, ~ and | too>"


class GrammarTokenizer:
    """A GrammarTokenizer is a model's tokenizer as llguidance has indexed it.

    Its end token is a made-up one with the id `size`, since each request has end tokens of its own.
    """

    def __init__(self, tokenizer_json: str, size: int) -> None:
        self.size = size
        self._tokenizer_json = tokenizer_json
        self.backend = LLTokenizer(_add_end_token(tokenizer_json, size), eos_token=size)
        self.compile: Callable[[str], Grammar] = lru_cache(_CACHED_GRAMMARS)(partial(Grammar, tokenizer=self))
        self._arbitrary_tokens = self.backend.tokenize_str(_ARBITRARY_TEXT)

    def piece(self, token: int) -> bytes:
        """A token's bytes. A special token is spelled out, and a model's padding has none."""
        return self.backend.decode_bytes([token]) if token < self.size else b""

    def takes_any_text(self, matcher: LLMatcher) -> bool:
        """Whether it stands in free text, such as a string without limits."""
        return matcher.validate_tokens(self._arbitrary_tokens) == len(self._arbitrary_tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_tokenizer, (self._compressed_json, self.size)

    @cached_property
    def _compressed_json(self) -> bytes:
        """Tensor-parallel workers get these megabytes with each request that has tools."""
        return zlib.compress(self._tokenizer_json.encode(), level=1)


def _add_end_token(tokenizer_json: str, token: int) -> str:
    """Splices it into the text, which is far quicker than parsing it all."""
    end_token = {"id": token, "content": "<|end of the grammar|>", "special": True}
    end_token |= dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    head, separator, tail = tokenizer_json.partition(_AFTER_ADDED_TOKENS)
    comma = "" if head.endswith("[") else ","
    return head + comma + json.dumps(end_token) + separator + tail


@cache  # so that a worker process indexes each tokenizer once
def _unpickle_tokenizer(compressed_json: bytes, size: int) -> GrammarTokenizer:
    return GrammarTokenizer(zlib.decompress(compressed_json).decode(), size)


class Grammar(str):
    """A Grammar is a grammar's text that carries its matcher, which thus lasts as long as any request that needs it."""

    tokenizer: GrammarTokenizer
    matcher: LLMatcher

    def __new__(cls, text: str, tokenizer: GrammarTokenizer) -> "Grammar":
        self = super().__new__(cls, text)
        self.tokenizer = tokenizer
        self.matcher = LLMatcher(tokenizer.backend, text, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self.matcher.compute_bitmask()  # some faults show only now
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_grammar, (str(self), self.tokenizer)


def _unpickle_grammar(text: str, tokenizer: GrammarTokenizer) -> Grammar:
    return tokenizer.compile(text)
