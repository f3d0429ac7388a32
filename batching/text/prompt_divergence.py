"""Explains a miss in the prefix cache: finds where a prompt parts from a recent one that it otherwise repeats."""

from __future__ import annotations  # `array[int]` is no type at run time

import re
import threading
from array import array
from collections import OrderedDict
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from batching.metrics.request_log import SAME_PLACE_TOKENS, Divergence, DivergentWords
from batching.text.prompt import Prompt
from batching.text.tokenizer import Tokenizer

MAX_TOKENS = 1 << 22
MAX_SCOPES = 1024
MAX_PROMPTS_PER_SCOPE = 32

_MIN_LOST_TOKENS = 64  # a miss that costs fewer is not worth a word
_MIN_REPEATED_SHARE = 0.5
_SAMPLES = 16  # runs of tokens, by which the share of one text that is in another is estimated
_SAMPLE_TOKENS = 16
_MAX_COMPARISONS = 8

_QUOTED_TOKENS = 48
_QUOTED_CHARACTERS = 40
_LAST_WORD = re.compile(r"\S{0,20}\Z")
_IMAGE_BIT = 1 << 31  # no token id has it


class PromptScope(NamedTuple):
    """A PromptScope holds the prompts that can share a cached prefix. No others are compared."""

    model: str
    cache_scope: bytes


@dataclass(frozen=True, slots=True)
class _SeenPrompt:
    """A _SeenPrompt is the prompt of a recent request."""

    request_number: int
    tokens: array[int]


class RecentPrompts:
    """RecentPrompts are the latest prompts of each scope. Several worker threads use them at once."""

    def __init__(self) -> None:
        self._prompts: OrderedDict[PromptScope, list[_SeenPrompt]] = OrderedDict()  # newest last, in both
        self._token_count = 0
        self._lock = threading.Lock()

    def add(self, scope: PromptScope, request_number: int, prompt: Prompt, tokenizer: Tokenizer) -> Divergence | None:
        """Remembers the prompt, and says where it parts from an earlier one, if that loses it much of the cache."""
        if len(prompt.tokens) < _MIN_LOST_TOKENS:
            return None
        tokens = _comparable_tokens(prompt)
        with self._lock:
            earlier_prompts = list(self._prompts.get(scope, ()))
        partings = [(earlier, _common_prefix_length(earlier.tokens, tokens)) for earlier in earlier_prompts]
        continued = {earlier.request_number for earlier, position in partings if position == len(earlier.tokens)}
        with self._lock:
            self._remember(scope, _SeenPrompt(request_number, tokens), continued)

        # The cache serves the longest prefix that any prompt has, so nothing before its end was lost.
        cached_tokens = max((position for _, position in partings), default=0)
        closest = [parting for parting in partings if parting[1] >= cached_tokens - SAME_PLACE_TOKENS]
        for earlier, position in reversed(closest[-_MAX_COMPARISONS:]):
            earlier_rest = earlier.tokens[position:]
            # A long system prompt counts by itself, as each conversation that it opens may go on differently.
            rests = tokens[cached_tokens : prompt.shared_tokens], tokens[cached_tokens:]
            if any(_mostly_repeats(rest, earlier_rest) for rest in rests):
                words = _words_around(position, earlier.tokens, tokens, tokenizer)
                return Divergence(position, earlier.request_number, words)
        return None

    def _remember(self, scope: PromptScope, prompt: _SeenPrompt, continued: set[int]) -> None:
        """The prompt takes the place of those that it continues, so that a conversation is held once."""
        earlier_prompts = self._prompts.pop(scope, [])
        kept = [earlier for earlier in earlier_prompts if earlier.request_number not in continued]
        self._prompts[scope] = [*kept, prompt][-MAX_PROMPTS_PER_SCOPE:]
        self._token_count += _count_tokens(self._prompts[scope]) - _count_tokens(earlier_prompts)
        while self._token_count > MAX_TOKENS or len(self._prompts) > MAX_SCOPES:
            oldest_scope, prompts = next(iter(self._prompts.items()))
            self._token_count -= len(prompts.pop(0).tokens)
            if not prompts:
                del self._prompts[oldest_scope]


def _count_tokens(prompts: list[_SeenPrompt]) -> int:
    return sum(len(prompt.tokens) for prompt in prompts)


def _comparable_tokens(prompt: Prompt) -> array[int]:
    """All images have the same placeholder tokens, so these are replaced by a part of each image's hash."""
    tokens = array("I", prompt.tokens)
    for image in prompt.images:
        stand_in = array("I", [int.from_bytes(image.digest[:4], "little") | _IMAGE_BIT])
        for span in image.spans:
            tokens[span.start : span.stop] = stand_in * len(span)
    return tokens


def _common_prefix_length(first: array[int], second: array[int]) -> int:
    start = 0
    end = min(len(first), len(second))
    while start < end:  # halving the range compares each token about twice, and at the speed of C
        middle = (start + end) // 2 + 1
        if first[start:middle] == second[start:middle]:
            start = middle
        else:
            end = middle - 1
    return start


def _mostly_repeats(first: array[int], second: array[int]) -> bool:
    """Whether most of the shorter is in the longer too, and that is enough tokens to matter."""
    shorter, longer = sorted((first, second), key=len)
    if len(shorter) < _MIN_LOST_TOKENS:
        return False
    searched = longer.tobytes()
    last_start = len(shorter) - _SAMPLE_TOKENS
    starts = [last_start * index // (_SAMPLES - 1) for index in range(_SAMPLES)]
    found = sum(shorter[start : start + _SAMPLE_TOKENS].tobytes() in searched for start in starts)
    share = found / _SAMPLES
    return share >= _MIN_REPEATED_SHARE and share * len(shorter) >= _MIN_LOST_TOKENS


def _words_around(position: int, earlier: array[int], current: array[int], tokenizer: Tokenizer) -> DivergentWords:
    quoted = slice(max(0, position - _QUOTED_TOKENS), position + _QUOTED_TOKENS)
    earlier_text = _decode(earlier[quoted], tokenizer)
    current_text = _decode(current[quoted], tokenizer)
    same_text = _decode(current[quoted.start : position], tokenizer).rstrip("\ufffd")  # they may part in a character
    before = _LAST_WORD.sub("", same_text, count=1)  # each side gets the whole word in which they part
    after = slice(len(before), len(before) + _QUOTED_CHARACTERS)
    return DivergentWords(before[-_QUOTED_CHARACTERS:], earlier_text[after], current_text[after])


def _decode(tokens: array[int], tokenizer: Tokenizer) -> str:
    pieces = []
    for token, run in groupby(tokens):
        pieces.append(b"[image]" if token & _IMAGE_BIT else tokenizer.piece(token) * len(list(run)))
    return b"".join(pieces).decode(errors="replace")
