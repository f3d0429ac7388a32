"""Compiled grammars. `text` makes them, off the device thread, and the runtime only copies their matchers."""

import json
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer


class GrammarVocabulary:
    """llguidance's end token is a made-up one after the last, since each request has end tokens of its own."""

    def __init__(self, tokenizer_json: str, size: int) -> None:
        self.size, self._json = size, tokenizer_json
        end = {"id": size, "content": "<|end of the grammar|>", "special": True}
        end |= dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added, joint, rest = tokenizer_json.partition('],"normalizer":')  # far quicker than parsing it all
        comma = "" if added.endswith("[") else ","
        self.tokens = LLTokenizer(added + comma + json.dumps(end) + joint + rest, eos_token=size)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._json, self.size)


@cache
def _unpickled(tokenizer_json: str, size: int) -> GrammarVocabulary:
    return GrammarVocabulary(tokenizer_json, size)


class Grammar(str):
    """The text carries its matcher, which thus lasts as long as any request that may need it."""

    vocabulary: GrammarVocabulary
    matcher: LLMatcher

    def __new__(cls, text: str, vocabulary: GrammarVocabulary) -> "Grammar":
        self = super().__new__(cls, text)
        self.vocabulary = vocabulary
        self.matcher = LLMatcher(vocabulary.tokens, text, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self.matcher.compute_bitmask()  # some faults show only now
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Grammar, (str(self), self.vocabulary)
