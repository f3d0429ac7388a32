"""One request's progress through the scheduler."""

import hashlib
from array import array
from dataclasses import dataclass, field

from batching.types.request import Logprobs, Request
from batching.types.step import PAGE_TOKENS


@dataclass(slots=True, eq=False)
class SequenceState:
    request: Request
    tokens: list[int]  # the prompt, and what retired steps have sampled
    limit_tokens: int  # the reply ends when `tokens` is this long
    root: bytes  # stands for all besides tokens that shapes its pages
    cached_tokens: int | None = None  # what its first admission found
    restorable: bool = False  # it waits for pages from the prompt store

    row: int = -1
    marks: list[int] = field(default_factory=list)  # in pages: where it resumed, then where others should be able to
    computed_tokens: int = 0  # by retired steps
    planned_tokens: int = 0  # by those and the steps in flight
    samples_in_flight: int = 0
    ended: bool = False
    is_spoiled: bool = False  # its logits were not finite, so its pages may not be
    failed_at: int | None = None  # the start of a step that failed for it alone, from which its pages are wrong
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    _names: list[bytes] = field(default_factory=list)

    @property
    def in_flight(self) -> bool:
        return self.planned_tokens > self.computed_tokens

    @property
    def unplanned_tokens(self) -> int:
        """Tokens that the device holds, or will when the steps in flight are done, and that no step computes yet."""
        length = len(self.tokens) + self.samples_in_flight
        return length - self.planned_tokens if length < self.limit_tokens else 0

    @property
    def least_tokens(self) -> int:
        """The fewest that its next step can compute."""
        start = self.planned_tokens
        return next((span.stop - start for span in self.request.unsplit if start in span), 1)

    @property
    def lacks_prompt_logprobs(self) -> bool:
        return self.request.prompt_logprobs is not None and len(self.prompt_logprobs) < len(self.request.prompt) - 1

    def last_break(self, place: int) -> int:
        """The last place, up to this one, at which a step can end or start."""
        return next((span.start for span in self.request.unsplit if place in span), place)

    @property
    def settled_pages(self) -> int:
        """Full pages of computed tokens. Steps that retire after its end may compute tokens that it never got."""
        tokens = min(self.computed_tokens, len(self.tokens))
        return (tokens if self.failed_at is None else min(tokens, self.failed_at)) // PAGE_TOKENS

    def name_of(self, page_index: int) -> bytes:
        """A full page's name stands for the adapter, and for all tokens and images up to its end."""
        while len(self._names) <= page_index:
            start = len(self._names) * PAGE_TOKENS
            tokens = array("i", self.tokens[start : start + PAGE_TOKENS]).tobytes()
            for image in self.request.images:
                if start <= image.places[0].start < start + PAGE_TOKENS:
                    tokens += image.digest
            if not start and self.request.adapter:
                tokens += repr(self.request.adapter).encode()
            before = self._names[-1] if start else self.root + self.request.cache_scope
            self._names.append(hashlib.sha256(before + tokens).digest())
        return self._names[page_index]
