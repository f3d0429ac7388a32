"""Speculation: guesses that a text goes on as it did when its last few tokens came before.

Guesses are scored against the real tokens whether or not a step checks them. So a text that does not repeat itself
never gets a draft, and loses nothing.
"""

from array import array
from collections.abc import Collection
from itertools import cycle, islice

from batching.scheduling.sequence import SequenceState
from batching.types.memory import Capacity
from batching.types.step import MOST_STEPWISE_TOKENS, PAGE_TOKENS

_MATCHED_TOKENS = 3, 8, 24  # the longest match wins
_SEARCH_EVERY_TOKENS = 4  # while guesses are poor; a search reads the whole text
_MOST_STREAMS, _MOST_DRAFT_TOKENS = 16, 7
# These two are shares of a plain step's time.
_USUAL_TOKEN_COST = 0.02
_STALL_COST = 0.4  # of the device's waits for the host, before and after a step with drafts


class _Guesser:
    def __init__(self, tokens: list[int]) -> None:
        self.chance = 0.5  # that the next guess is right
        self._tokens, self._text = tokens, bytearray()
        self._distance = self._search_at = 0

    def guess(self, count: int) -> tuple[int, ...]:
        tokens, seen = self._tokens, len(self._text) // 4
        self._text += array("i", tokens[seen:])
        while self._distance and seen < len(tokens):
            is_right = tokens[seen] == tokens[seen - self._distance]
            self.chance += (is_right - self.chance) / 8
            self._distance, seen = self._distance * is_right, seen + 1
        if not self._distance and len(tokens) >= self._search_at:
            self._search_at = len(tokens) + (1 if self.chance > 0.5 else _SEARCH_EVERY_TOKENS)
            self._search()
        source = len(tokens) - self._distance
        return tuple(islice(cycle(tokens[source : source + count]), count))

    def _search(self) -> None:
        end = len(self._text) - 4
        for count in _MATCHED_TOKENS:
            if (found := self._text.rfind(self._text[-4 * count :], 0, end)) < 0 or found % 4:
                return
            end, self._distance = found + 4 * count, len(self._tokens) - count - found // 4


class Drafter:
    def __init__(self, capacity: Capacity) -> None:
        self._most_tokens = min(MOST_STEPWISE_TOKENS, capacity.logit_rows)
        self._is_recurrent = bool(capacity.states)  # such layers take accepted tokens in again
        self._guessers: dict[SequenceState, _Guesser] = {}
        self._step_s, self._token_cost = 0.0, _USUAL_TOKEN_COST

    def propose(self, running: Collection[SequenceState]) -> dict[SequenceState, tuple[int, ...]] | None:
        """The drafts for a stepwise step, or None if an ordinary one is better."""
        if len(running) > _MOST_STREAMS or any(each.planned_tokens < len(each.request.prompt) for each in running):
            return None
        known = sum(each.unplanned_tokens for each in running)
        if (room := self._most_tokens - known) < 0:
            return None
        self._guessers = {
            each: self._guessers.get(each) or _Guesser(each.tokens) for each in running if each.request.takes_drafts
        }
        drafts, gain, cost = {}, 0.0, (1 + self._is_recurrent) * self._token_cost
        for sequence, guesser in self._guessers.items():
            left = sequence.limit_tokens - len(sequence.tokens) - 1
            if self._is_recurrent:  # some step must end with each page, for the reply's snapshot
                left = min(left, -(len(sequence.tokens) + 1) % PAGE_TOKENS)
            guess = guesser.guess(max(0, min(_MOST_DRAFT_TOKENS, room // len(self._guessers), left)))
            gains = [guesser.chance ** (place + 1) / len(running) - cost for place in range(len(guess))]
            drafts[sequence] = guess[: sum(each > 0 for each in gains)]
            gain += sum(gains[: len(drafts[sequence])])
        if gain > _STALL_COST:
            return drafts
        return {} if any(each.unplanned_tokens > 1 for each in running) else None

    def observe(self, streams: int, tokens: int, elapsed_s: float) -> None:
        """Of a step without prompts. Each estimate rises slowly, as a step that captures a graph takes far longer."""
        if tokens == streams:
            self._step_s = min(elapsed_s, 1.2 * self._step_s or elapsed_s)
            self._token_cost += (_USUAL_TOKEN_COST - self._token_cost) / 256  # so drafts get another try
        elif self._step_s:
            measured = (elapsed_s / self._step_s - 1) / (tokens - streams)
            self._token_cost += (min(max(measured, 0), 2 * self._token_cost + _USUAL_TOKEN_COST) - self._token_cost) / 4
