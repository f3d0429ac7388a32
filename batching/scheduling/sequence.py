"""One request's progress through the scheduler."""

import hashlib
from array import array
from dataclasses import dataclass, field
from enum import Enum, auto

from batching.types.request import Logprobs, Request
from batching.types.step import PAGE_TOKENS

NO_ROW = -1


class SequenceStatus(Enum):
    """A SequenceStatus says where a sequence is in its life. Prefill and decode are both RUNNING."""

    WAITING_FOR_RESTORE = auto()  # of its offloaded prefix, after which it is WAITING
    WAITING = auto()
    RUNNING = auto()
    PREEMPTED = auto()  # it is WAITING again once its steps in flight have retired
    FINISHED = auto()  # or aborted; it keeps its row and pages until its steps in flight have retired


@dataclass(slots=True, eq=False)
class SequenceState:
    """A SequenceState holds a request's tokens, and counts how many of them are computed or planned."""

    request: Request
    tokens: list[int]  # the prompt, and what retired steps have sampled
    limit_tokens: int  # the reply ends when `tokens` is this long
    cache_root: bytes  # a hash of all besides tokens that shapes its pages
    status: SequenceStatus = SequenceStatus.WAITING
    cached_tokens: int | None = None  # the prefix cache hit of its first admission

    row: int = NO_ROW
    # In pages: where it resumed, then where later sequences should be able to.
    checkpoint_positions: list[int] = field(default_factory=list)
    computed_tokens: int = 0  # by retired steps
    planned_tokens: int = 0  # by those and the steps in flight
    samples_in_flight: int = 0
    draft_model_tokens: int = 0  # that a small draft model has computed
    has_nonfinite_logits: bool = False  # so its pages may not be finite either
    invalid_from: int | None = None  # the start of a step that failed for it alone, from which its pages are wrong
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    _page_hashes: list[bytes] = field(default_factory=list)

    @property
    def in_flight(self) -> bool:
        return self.planned_tokens > self.computed_tokens

    @property
    def unplanned_tokens(self) -> int:
        """Tokens that no step computes yet: many during prefill, and one during decode.

        It includes those that the steps in flight will sample.
        """
        length = len(self.tokens) + self.samples_in_flight
        return length - self.planned_tokens if length < self.limit_tokens else 0

    @property
    def min_chunk_tokens(self) -> int:
        """The fewest tokens that its next step can compute, as tokens that attend to each other share a step."""
        for span in self.request.bidirectional_spans:
            if self.planned_tokens in span:
                return span.stop - self.planned_tokens
        return 1

    @property
    def lacks_prompt_logprobs(self) -> bool:
        return self.request.prompt_logprobs is not None and len(self.prompt_logprobs) < len(self.request.prompt) - 1

    @property
    def cacheable_pages(self) -> int:
        """Its full pages of rightly computed tokens."""
        # Steps that retire after it has finished may compute tokens that it never got.
        tokens = min(self.computed_tokens, len(self.tokens))
        if self.invalid_from is not None:
            tokens = min(tokens, self.invalid_from)
        return tokens // PAGE_TOKENS

    def last_chunk_boundary(self, position: int) -> int:
        """The last position, up to this one, at which a chunk of its prefill can end or start."""
        for span in self.request.bidirectional_spans:
            if position in span:
                return span.start
        return position

    def page_hash(self, page_index: int) -> bytes:
        """A full page's key in the prefix cache. It covers the adapter, and all tokens and images up to its end."""
        while len(self._page_hashes) <= page_index:
            self._page_hashes.append(self._hash_next_page())
        return self._page_hashes[page_index]

    def _hash_next_page(self) -> bytes:
        start = len(self._page_hashes) * PAGE_TOKENS
        contents = array("i", self.tokens[start : start + PAGE_TOKENS]).tobytes()
        for image in self.request.images:
            if start <= image.spans[0].start < start + PAGE_TOKENS:
                contents += image.digest
        if self._page_hashes:
            parent_hash = self._page_hashes[-1]
        else:
            parent_hash = self.cache_root + self.request.cache_scope
            if self.request.adapter:
                contents += repr(self.request.adapter).encode()
        return hashlib.sha256(parent_hash + contents).digest()
