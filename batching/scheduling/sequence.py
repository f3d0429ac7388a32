"""One request's progress through the scheduler."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from batching.records import PAGE_TOKENS, Request
from batching.scheduling.pages import page_name


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, and what retired steps have sampled
    limit_tokens: int  # the reply ends when `tokens` is this long
    root: bytes  # stands for all besides tokens that shapes its pages
    cached_tokens: int | None = None  # what its first admission found

    row: int = -1
    pages: list[int] = field(default_factory=list)
    computed_tokens: int = 0  # by retired steps
    planned_tokens: int = 0  # by those and the steps in flight
    samples_in_flight: int = 0
    ended: bool = False
    _names: list[bytes] = field(default_factory=list)

    @property
    def in_flight(self) -> bool:
        return self.planned_tokens > self.computed_tokens

    @property
    def unplanned_tokens(self) -> int:
        """Tokens that the device holds, or will when the steps in flight are done, and that no step computes yet."""
        length = len(self.tokens) + self.samples_in_flight
        return length - self.planned_tokens if length < self.limit_tokens else 0

    def name_of(self, page_index: int) -> bytes:
        while len(self._names) <= page_index:
            start = len(self._names) * PAGE_TOKENS
            self._names.append(
                page_name(self._names[-1] if start else self.root, self.tokens[start : start + PAGE_TOKENS])
            )
        return self._names[page_index]

    def reusable_names(self) -> Iterator[bytes]:
        """The last token is always computed, since its logits are needed."""
        return map(self.name_of, range((len(self.tokens) - 1) // PAGE_TOKENS))
