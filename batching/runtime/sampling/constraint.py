"""Follows one reply under its Guide, on the host. A set of tokens is an int, with a bit for each."""

from collections import defaultdict
from collections.abc import Iterable
from typing import cast

from llguidance import LLMatcher

from batching.errors import InvalidRequest
from batching.text.grammars.compiled import Grammar
from batching.types.request import Constraint, ReasoningMarkers, Request
from batching.types.step import NO_TOKEN


class ConstraintState:
    def __init__(self, request: Request, constraint: Constraint) -> None:
        self._min_tokens, self._stops = constraint.min_tokens, request.end_tokens
        self._thinking = constraint.thinking or ReasoningMarkers((), ())
        self._all = (1 << request.model.vocabulary) - 1
        self._samplable = self._all & ~_bits(request.model.suppressed_tokens)  # the sampler drops the others
        self._ends = _bits(request.end_tokens or request.model.end_tokens)  # ignore_eos pads a finished grammar
        self._never = _bits(run[0] for run in constraint.banned if len(run) == 1)
        if constraint.allowed:
            self._never |= ~_bits(constraint.allowed)
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for run in constraint.banned:
            if len(run) > 1:
                self._banned_after[run[:-1]].append(run[-1])
        self._ban_lengths = set(map(len, self._banned_after))

        self._grammar = cast(Grammar | None, constraint.grammar)
        self._matcher = self._new_matcher()  # None too while the reply can only be the optional run
        self._reply: list[int] = []
        self._ended = False
        # What is left of a run that may come ahead of the grammar: a thought's opening, or the blank line after one.
        self._optional = self._thinking.opening
        self._may_think = bool(self._optional)
        self._thought_start = 0 if constraint.thinking and not self._optional else None

    @property
    def needs_tokens(self) -> bool:
        """Whether `allowed` depends on what `take` has been given. Once false, it stays so."""
        return not self._ended and bool(
            self._grammar or self._ban_lengths or self._may_think or self._thought_start is not None
        )

    def mere_opening(self) -> int | None:
        """The token that may start the reply only because it starts a thought."""
        if self._matcher and self._may_think and not self._reply:
            return None if self._matcher.validate_tokens([self._optional[0]]) else self._optional[0]
        return None

    def take(self, token: int) -> None:
        self._reply.append(token)
        self._ended = self._ended or token == NO_TOKEN or token in self._stops
        if self._ended:
            return
        if self._thought_start is not None:
            if _spells(self._thought_ending(self._thought_start), self._thinking.closing):
                self._thought_start = None
                self._optional = tuple(self._grammar.vocabulary.tokens.tokenize_str("\n\n")) if self._grammar else ()
        elif self._optional:
            self._take_optional(token)
        elif self._matcher and self._ends >> token & 1:
            self._matcher.try_consume_tokens([token])
        elif self._matcher:
            self._matcher.consume_token(token)

    def allowed(self, replied_tokens: int) -> int | None:
        """The tokens that may come next, or None for all. Raises if there are none."""
        if self._ended:  # this step is discarded
            return None
        forced = self._forced()
        allowed = self._unbanned(replied_tokens) if forced is None else 1 << forced
        opening = self.mere_opening()  # a thought would only put off the lack of a token
        if not allowed & self._samplable & ~_bits(() if opening is None else (opening,)):
            raise InvalidRequest("The reply cannot go on: its format and its bans leave no token.")
        return None if allowed == self._all else allowed

    def _unbanned(self, replied_tokens: int) -> int:
        fitting = self._fitting()
        banned = self._never | (self._ends if replied_tokens < self._min_tokens else 0)
        for length in self._ban_lengths:
            banned |= _bits(self._banned_after.get(tuple(self._reply[-length:]), ()))
        allowed = fitting & ~banned if banned else fitting
        # A grammar that is complete ends the reply, whatever else forbids that.
        return allowed if allowed & self._samplable else fitting & self._ends

    def _fitting(self) -> int:
        if not self._grammar:
            return self._all
        if self._thought_start is not None:
            return self._all & ~self._ends
        fitting = _bits(self._optional[:1])
        if self._matcher:
            mask, end = int.from_bytes(self._matcher.compute_bitmask(), "little"), self._grammar.vocabulary.size
            if self._matcher.is_error():
                raise InvalidRequest(f"The reply's format cannot be enforced: {self._matcher.get_error()[:500]}")
            fitting |= (mask ^ 1 << end) | self._ends if mask >> end else mask
        return fitting & self._all

    def _forced(self) -> int | None:
        """The next token of the closing, once the thought has spent its budget."""
        start, budget, closing = self._thought_start, self._thinking.budget_tokens, self._thinking.closing
        if start is None or budget is None or len(self._reply) - start < budget:
            return None
        ending = tuple(self._thought_ending(start))
        return closing[max((done for done in range(1, len(closing)) if ending[-done:] == closing[:done]), default=0)]

    def _take_optional(self, token: int) -> None:
        # Until the run is complete or left, its tokens may as well be the grammar's first.
        if self._matcher and not self._matcher.try_consume_tokens([token]):
            self._matcher = None
        opens = self._may_think and _spells(self._reply, self._thinking.opening)
        if opens or self._optional == (token,):
            self._thought_start = len(self._reply) if opens else None
            self._matcher = self._new_matcher()
        self._optional = self._optional[1:] if token == self._optional[0] else ()
        self._may_think = self._may_think and bool(self._optional)

    def _thought_ending(self, start: int) -> list[int]:
        """As many of its last tokens as the closing has."""
        return self._reply[max(start, len(self._reply) - len(self._thinking.closing)) :]

    def _new_matcher(self) -> LLMatcher | None:
        return self._grammar.matcher.deep_copy() if self._grammar else None


def _spells(tokens: list[int], tag: tuple[int, ...]) -> bool:
    """A tag that is ordinary text takes several tokens, and the last of them merges with the newline after it."""
    sure = len(tag) - (len(tag) > 2)
    return len(tokens) == len(tag) and tuple(tokens[:sure]) == tag[:sure]


def _bits(tokens: Iterable[int]) -> int:
    """Adding up shifted ones would take the square of the time, on the device thread."""
    tokens = set(tokens)
    packed = bytearray(max(tokens, default=0) // 8 + 1)
    for token in tokens:
        packed[token // 8] |= 1 << token % 8
    return int.from_bytes(packed, "little")
