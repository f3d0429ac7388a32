"""Compiled grammars. `text` makes them, off the device thread, and the runtime only copies their matchers."""

import json
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_AFTER_ADDED_TOKENS = '],"normalizer":'  # in a serialized tokenizer


class GrammarTokenizer:
    """A GrammarTokenizer is a model's tokenizer as llguidance has indexed it.

    Its end token is a made-up one with the id `size`, since each request has end tokens of its own.
    """

    def __init__(self, tokenizer_json: str, size: int) -> None:
        self.size = size
        self._tokenizer_json = tokenizer_json
        self.backend = LLTokenizer(_add_end_token(tokenizer_json, size), eos_token=size)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_tokenizer, (self._tokenizer_json, self.size)


def _add_end_token(tokenizer_json: str, token: int) -> str:
    """Splices it into the text, which is far quicker than parsing it all."""
    end_token = {"id": token, "content": "<|end of the grammar|>", "special": True}
    end_token |= dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    head, separator, tail = tokenizer_json.partition(_AFTER_ADDED_TOKENS)
    comma = "" if head.endswith("[") else ","
    return head + comma + json.dumps(end_token) + separator + tail


@cache  # so that a worker process indexes each tokenizer once
def _unpickle_tokenizer(tokenizer_json: str, size: int) -> GrammarTokenizer:
    return GrammarTokenizer(tokenizer_json, size)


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
        return Grammar, (str(self), self.tokenizer)
