"""Constrained decoding of one reply, on the host. A set of tokens is an int, with a bit for each."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from typing import cast

from llguidance import LLMatcher

from batching.errors import InvalidRequest
from batching.text.grammars.compiled import Grammar
from batching.types.request import Constraint, ReasoningMarkers, Request
from batching.types.step import NO_TOKEN


class ConstraintState:
    """A ConstraintState follows a reply token by token, and says which tokens its Constraint allows next.

    It enforces a grammar or a lazy one, bans, a least length and a reasoning budget. A grammar starts after any
    reasoning.
    """

    def __init__(self, request: Request, constraint: Constraint) -> None:
        self._min_tokens = constraint.min_tokens
        self._stop_tokens = request.end_tokens
        self._reasoning = constraint.reasoning or ReasoningMarkers((), ())
        self._grammar = cast(Grammar | None, constraint.grammar)
        self._lazy = constraint.lazy_grammar.new_matcher() if constraint.lazy_grammar else None
        self._is_only_lazy = constraint == Constraint(lazy_grammar=constraint.lazy_grammar)

        self._all = (1 << request.model.vocab_size) - 1
        self._samplable = self._all & ~_bitmask(request.model.suppressed_tokens)  # the sampler drops the others
        self._eos = _bitmask(request.end_tokens or request.model.end_tokens)  # ignore_eos pads a finished grammar
        self._always_banned = _bitmask(banned[0] for banned in constraint.banned if len(banned) == 1)
        if constraint.allowed:
            self._always_banned |= ~_bitmask(constraint.allowed)
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for banned in constraint.banned:
            if len(banned) > 1:
                self._banned_after[banned[:-1]].append(banned[-1])
        self._ban_prefix_lengths = set(map(len, self._banned_after))

        self._reply: list[int] = []
        self._ended = False
        self._matcher = self._new_matcher()  # None too while the reply can only be the optional prefix
        # What is left of a prefix that may come ahead of the grammar: reasoning's opening, or the blank line after it.
        self._optional_prefix = self._reasoning.opening
        self._may_open_reasoning = bool(self._optional_prefix)
        prompt_opened_reasoning = constraint.reasoning and not self._optional_prefix
        self._reasoning_start = 0 if prompt_opened_reasoning else None  # in the reply, while it is reasoning
        self._forced: tuple[int, ...] = ()  # what is left of the reasoning's closing, once its budget is spent
        self._enforce_budget()

    @property
    def follows_tokens(self) -> bool:
        """Whether `advance` must get the sampled tokens, though perhaps a step late. Once false, it stays so."""
        return self.needs_tokens or (self._lazy is not None and not self._ended)

    @property
    def needs_tokens(self) -> bool:
        """Whether `allowed_tokens` must wait until `advance` has been given the token that is still in flight."""
        if self._ended:
            return False
        if self._lazy and self._lazy.needs_tokens:
            return True
        tracks_reasoning = self._may_open_reasoning or self._reasoning_start is not None
        return bool(self._grammar or self._ban_prefix_lengths or tracks_reasoning)

    @property
    def is_dormant(self) -> bool:
        """Whether it is only a lazy grammar, outside any tool call."""
        return self._is_only_lazy and not self._is_in_tool_call

    def fork(self) -> "ConstraintState":
        """A copy that can advance through draft tokens."""
        fork = copy.copy(self)
        fork._reply = list(self._reply)
        fork._matcher = self._matcher.deep_copy() if self._matcher else None
        fork._lazy = self._lazy.fork() if self._lazy else None
        return fork

    def reasoning_only_token(self) -> int | None:
        """The token that may start the reply only because it opens reasoning."""
        if self._matcher and self._may_open_reasoning and not self._reply:
            token = self._optional_prefix[0]
            return None if self._matcher.validate_tokens([token]) else token
        return None

    def advance(self, token: int) -> None:
        self._reply.append(token)
        if token == NO_TOKEN or token in self._stop_tokens:
            self._ended = True
        if self._ended:
            return
        if self._lazy:
            self._lazy.advance(token)
        if self._reasoning_start is not None:
            self._advance_reasoning(self._reasoning_start)
        elif self._optional_prefix:
            self._advance_optional_prefix(token)
        elif self._matcher and self._eos >> token & 1:
            self._matcher.try_consume_tokens([token])
        elif self._matcher:
            self._matcher.consume_token(token)
        self._enforce_budget()

    def allowed_tokens(self, reply_length: int) -> int | None:
        """The tokens that may come next, or None for all. Raises if there are none."""
        if self._ended or self.is_dormant:  # after the end, this step is discarded
            return None
        allowed = 1 << self._forced[0] if self._forced else self._unbanned_tokens(reply_length)
        useful = allowed & self._samplable
        opener = self.reasoning_only_token()
        if opener is not None:  # reasoning would only put off the lack of a token
            useful &= ~(1 << opener)
        if not useful:
            raise InvalidRequest("The reply cannot go on: its format and its bans leave no token.")

        in_tool_call = self._lazy.allowed_tokens() if self._lazy and not self._forced else None
        if in_tool_call is not None and in_tool_call & useful:  # a lazy grammar gives way, and never fails a reply
            allowed &= in_tool_call
        return None if allowed == self._all else allowed

    @property
    def _is_in_tool_call(self) -> bool:
        return self._lazy is not None and self._lazy.is_in_tool_call

    def _unbanned_tokens(self, reply_length: int) -> int:
        grammatical = self._grammar_tokens()
        banned = self._always_banned
        if reply_length < self._min_tokens:
            banned |= self._eos
        for length in self._ban_prefix_lengths:
            banned |= _bitmask(self._banned_after.get(tuple(self._reply[-length:]), ()))
        allowed = grammatical & ~banned if banned else grammatical
        # A grammar that is complete ends the reply, whatever else forbids that.
        return allowed if allowed & self._samplable else grammatical & self._eos

    def _grammar_tokens(self) -> int:
        if not self._grammar:
            return self._all
        if self._reasoning_start is not None:
            return self._all & ~self._eos
        allowed = _bitmask(self._optional_prefix[:1])
        if self._matcher:
            mask = int.from_bytes(self._matcher.compute_bitmask(), "little")
            if self._matcher.is_error():
                raise InvalidRequest(f"The reply's format cannot be enforced: {self._matcher.get_error()[:500]}")
            grammar_eos = self._grammar.tokenizer.size  # one past the real tokens; it stands for any of the request's
            if mask >> grammar_eos:
                mask = (mask ^ 1 << grammar_eos) | self._eos
            allowed |= mask
        return allowed & self._all

    def _enforce_budget(self) -> None:
        """Begins to close the reasoning once it has spent its budget, though not in the middle of a tool call."""
        start = self._reasoning_start
        budget = self._reasoning.budget_tokens
        if start is None or budget is None or len(self._reply) - start < budget:
            return
        if self._forced or self._is_in_tool_call:
            return
        closing = self._reasoning.closing
        forced_closing = self._reasoning.forced_closing or closing
        reasoning = tuple(self._reply[start:])
        written = _overlap(reasoning, forced_closing)
        written_bare = _overlap(reasoning, closing)  # one token, such as "<", may as well begin something else
        self._forced = closing[written_bare:] if written_bare > max(1, written) else forced_closing[written:]

    def _advance_reasoning(self, start: int) -> None:
        if self._forced:
            self._forced = self._forced[1:]
            is_closed = not self._forced
        else:
            is_closed = _is_marker(self._reasoning_tail(start), self._reasoning.closing)
        if is_closed:
            self._reasoning_start = None
            self._optional_prefix = tuple(self._grammar.tokenizer.backend.tokenize_str("\n\n")) if self._grammar else ()

    def _advance_optional_prefix(self, token: int) -> None:
        # Until the prefix is complete or left, its tokens may as well be the grammar's first.
        if self._matcher and not self._matcher.try_consume_tokens([token]):
            self._matcher = None
        opens_reasoning = self._may_open_reasoning and _is_marker(self._reply, self._reasoning.opening)
        if opens_reasoning or self._optional_prefix == (token,):
            self._reasoning_start = len(self._reply) if opens_reasoning else None
            self._matcher = self._new_matcher()
        self._optional_prefix = self._optional_prefix[1:] if token == self._optional_prefix[0] else ()
        if not self._optional_prefix:
            self._may_open_reasoning = False

    def _reasoning_tail(self, start: int) -> list[int]:
        """As many of its last tokens as the closing marker has."""
        return self._reply[max(start, len(self._reply) - len(self._reasoning.closing)) :]

    def _new_matcher(self) -> LLMatcher | None:
        return self._grammar.matcher.deep_copy() if self._grammar else None


def _is_marker(tokens: list[int], marker: tuple[int, ...]) -> bool:
    """A marker that is ordinary text takes several tokens, and the last of them merges with the newline after it."""
    compared = len(marker) - 1 if len(marker) > 2 else len(marker)
    return len(tokens) == len(marker) and tuple(tokens[:compared]) == marker[:compared]


def _overlap(tokens: tuple[int, ...], marker: tuple[int, ...]) -> int:
    """How many tokens of an incomplete marker these end with."""
    return max((count for count in range(1, len(marker)) if tokens[-count:] == marker[:count]), default=0)


def _bitmask(tokens: Iterable[int]) -> int:
    """Adding up shifted ones would take the square of the time, on the device thread."""
    tokens = set(tokens)
    packed = bytearray(max(tokens, default=0) // 8 + 1)
    for token in tokens:
        packed[token // 8] |= 1 << token % 8
    return int.from_bytes(packed, "little")
