"""Draft tokens by n-gram lookup: a text is expected to go on as it did when its last few tokens came before.

Proposals are scored against the real tokens whether or not a step verifies them. So a text that does not repeat itself
never gets draft tokens, and loses nothing.
"""

from array import array
from itertools import cycle, islice

_NGRAM_SIZES = 3, 8, 24  # the longest match wins
SEARCH_EVERY_TOKENS = 4  # while proposals are poor; a search reads the whole text
_TOKEN_BYTES = array("i").itemsize


class NgramProposer:
    """An NgramProposer proposes draft tokens for one sequence, by copying from earlier in its own text."""

    def __init__(self, tokens: list[int]) -> None:
        self.acceptance_rate = 0.5  # the chance that the next draft token is right
        self._tokens = tokens  # the sequence's own list, which grows
        self._packed_tokens = bytearray()  # those seen so far, as bytes, which can be searched quickly
        self._match_distance = 0  # how far back the text is that it repeats, or 0
        self._next_search_at = 0

    def propose(self, count: int) -> tuple[int, ...]:
        self._score_new_tokens()
        length = len(self._tokens)
        if not self._match_distance and length >= self._next_search_at:
            self._next_search_at = length + (1 if self.acceptance_rate > 0.5 else SEARCH_EVERY_TOKENS)
            self._find_match()
        start = length - self._match_distance
        continuation = self._tokens[start : start + count]
        return tuple(islice(cycle(continuation), count))

    def _score_new_tokens(self) -> None:
        """Compares the tokens that have come since with what the match predicted. A wrong one ends the match."""
        tokens = self._tokens
        seen = len(self._packed_tokens) // _TOKEN_BYTES
        self._packed_tokens += array("i", tokens[seen:])
        if not self._match_distance:
            return
        for position in range(seen, len(tokens)):
            is_right = tokens[position] == tokens[position - self._match_distance]
            self.acceptance_rate += (is_right - self.acceptance_rate) / 8
            if not is_right:
                self._match_distance = 0
                return

    def _find_match(self) -> None:
        """Looks for the latest earlier occurrence of the text's last n-gram."""
        search_end = len(self._packed_tokens) - _TOKEN_BYTES
        for size in _NGRAM_SIZES:
            ngram = self._packed_tokens[-size * _TOKEN_BYTES :]
            offset = self._packed_tokens.rfind(ngram, 0, search_end)
            if offset < 0 or offset % _TOKEN_BYTES:
                return
            search_end = offset + size * _TOKEN_BYTES
            self._match_distance = len(self._tokens) - size - offset // _TOKEN_BYTES
