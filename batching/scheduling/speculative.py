"""Speculative decoding by n-gram lookup: a text is expected to go on as it did when its last few tokens came before.

Proposals are scored against the real tokens whether or not a step verifies them. So a text that does not repeat itself
never gets draft tokens, and loses nothing.
"""

from array import array
from collections.abc import Collection
from itertools import cycle, islice

from batching.scheduling.sequence import SequenceState
from batching.types.memory import Capacity
from batching.types.step import MAX_VERIFICATION_TOKENS, PAGE_TOKENS

Drafts = dict[SequenceState, tuple[int, ...]]

_NGRAM_SIZES = 3, 8, 24  # the longest match wins
SEARCH_EVERY_TOKENS = 4  # while proposals are poor; a search reads the whole text
_TOKEN_BYTES = array("i").itemsize
_MAX_SEQUENCES = 16
_MAX_DRAFT_TOKENS = 7
# These two are shares of a plain decode step's time.
_USUAL_TOKEN_COST = 0.02
STALL_COST = 0.4  # of the device's waits for the host, before and after a step that verifies drafts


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


class SpeculativeDecodingPolicy:
    """A SpeculativeDecodingPolicy decides whether the next step verifies draft tokens, and how many of each sequence's.

    It weighs the steps that a draft token is expected to save against the measured cost of verifying it.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._max_step_tokens = min(MAX_VERIFICATION_TOKENS, capacity.logit_rows)
        self._is_recurrent = bool(capacity.states)  # such layers compute accepted tokens a second time
        self._proposers: dict[SequenceState, NgramProposer] = {}
        self._decode_step_s = 0.0
        self._token_cost = _USUAL_TOKEN_COST

    def propose(self, running: Collection[SequenceState]) -> Drafts | None:
        """The drafts for a verification step, or None if an ordinary step is better."""
        if len(running) > _MAX_SEQUENCES:
            return None
        if any(sequence.planned_tokens < len(sequence.request.prompt) for sequence in running):  # it is in prefill
            return None
        spare_tokens = self._max_step_tokens - sum(sequence.unplanned_tokens for sequence in running)
        if spare_tokens < 0:
            return None
        self._proposers = {
            sequence: self._proposers.get(sequence) or NgramProposer(sequence.tokens)
            for sequence in running
            if sequence.request.supports_speculation
        }

        token_cost = 2 * self._token_cost if self._is_recurrent else self._token_cost
        drafts: Drafts = {}
        total_gain = 0.0
        for sequence, proposer in self._proposers.items():
            count = self._max_draft_tokens(sequence, spare_tokens // len(self._proposers))
            proposal = proposer.propose(count)
            # A draft token is accepted only if all before it are, and then saves one sequence a step.
            gains = [proposer.acceptance_rate**n / len(running) - token_cost for n in range(1, len(proposal) + 1)]
            worthwhile = [gain for gain in gains if gain > 0]
            drafts[sequence] = proposal[: len(worthwhile)]
            total_gain += sum(worthwhile)
        if total_gain > STALL_COST:
            return drafts
        has_tokens_to_recompute = any(sequence.unplanned_tokens > 1 for sequence in running)
        return {} if has_tokens_to_recompute else None

    def observe(self, sequences: int, tokens: int, elapsed_s: float) -> None:
        """Learns from a step without prefill. Estimates rise slowly, as a step that captures a graph is far slower."""
        if tokens == sequences:
            ceiling_s = 1.2 * self._decode_step_s if self._decode_step_s else elapsed_s
            self._decode_step_s = min(elapsed_s, ceiling_s)
            self._token_cost += (_USUAL_TOKEN_COST - self._token_cost) / 256  # so drafts get another try
        elif self._decode_step_s:
            measured_cost = (elapsed_s / self._decode_step_s - 1) / (tokens - sequences)
            ceiling = 2 * self._token_cost + _USUAL_TOKEN_COST
            bounded_cost = min(max(measured_cost, 0), ceiling)
            self._token_cost += (bounded_cost - self._token_cost) / 4

    def _max_draft_tokens(self, sequence: SequenceState, share_tokens: int) -> int:
        next_length = len(sequence.tokens) + 1
        count = min(_MAX_DRAFT_TOKENS, share_tokens, sequence.limit_tokens - next_length)
        if self._is_recurrent:  # some step must end with each page, for the reply's snapshot
            count = min(count, -next_length % PAGE_TOKENS)
        return max(0, count)
