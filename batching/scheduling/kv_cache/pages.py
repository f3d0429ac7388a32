"""The KV pages of one kind of attention layer. Full attention is the kind whose window never ends."""

from dataclasses import dataclass

from batching.scheduling.kv_cache.pool import Pool
from batching.scheduling.sequence import SequenceState
from batching.types.step import NO_WINDOW, PAGE_TOKENS

_LEAST_CHUNK_PAGES, _MOST_CHUNK_PAGES = 16, 512


@dataclass(slots=True)
class Held:
    first: int  # the place of `pages[0]` in the page table
    pages: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class PageManager:
    """A `point` is a place between two pages of a sequence, and counts the pages before it."""

    def __init__(self, count: int, window: int) -> None:
        self.pool = Pool(count)
        self.held: dict[SequenceState, Held] = {}
        self._window = window

    def needed_at(self, point: int) -> range:
        """The places of the pages that a sequence needs to go on from there."""
        return range(max(0, point * PAGE_TOKENS + 1 - self._window) // PAGE_TOKENS, point)

    def fits(self, sequence: SequenceState, point: int) -> bool:
        """Each other sequence is left a page to grow into, or the newcomer would soon be preempted."""
        found, missing = self._needs(sequence, point)
        return missing + sum(page in self.pool.free for page in found) + len(self.held) <= len(self.pool.free)

    def open(self, sequence: SequenceState, point: int) -> tuple[int, ...]:
        """Its page table, in which the places behind the window are never read."""
        found, missing = self._needs(sequence, point)
        self.pool.share(found)
        held = self.held[sequence] = Held(point - len(found), found + [self.pool.take() for _ in range(missing)])
        return (0,) * held.first + tuple(held.pages)

    def room_tokens(self, sequence: SequenceState) -> int:
        """A prompt leaves each other sequence a page, unless it cannot go on then. It takes few of the marks' pages."""
        free, least = len(self.pool.free), -(-sequence.least_tokens // PAGE_TOKENS)
        spare = max(min(free, least), free + 1 - len(self.held))
        if self._window != NO_WINDOW and sequence.unplanned_tokens > _LEAST_CHUNK_PAGES * PAGE_TOKENS:
            spare = min(spare, max(_LEAST_CHUNK_PAGES, least, self.pool.nameless(_MOST_CHUNK_PAGES)))
        return (self.held[sequence].end + spare) * PAGE_TOKENS - sequence.planned_tokens

    def extend(self, sequence: SequenceState) -> list[tuple[int, int]]:
        """Take pages for its planned tokens. Returns each one's place and page."""
        held = self.held[sequence]
        if sequence.planned_tokens <= held.end * PAGE_TOKENS:
            return []
        taken = [(place, self.pool.take()) for place in range(held.end, -(-sequence.planned_tokens // PAGE_TOKENS))]
        held.pages += (page for _, page in taken)
        return taken

    def settle(self, sequence: SequenceState, settled_before: int) -> None:
        """Name its newly full pages, and free those behind the window. Of these, only a mark's stay findable."""
        held = self.held[sequence]
        self._publish(sequence, settled_before)
        behind = held.pages[: self.needed_at(sequence.settled_pages).start - held.first]
        for place, page in enumerate(behind, held.first):
            if not any(place in self.needed_at(mark) for mark in sequence.marks):
                self.pool.forget(page)
        self.pool.release(behind[::-1])  # the oldest are reused first
        held.first += len(behind)
        del held.pages[: len(behind)]

    def close(self, sequence: SequenceState) -> None:
        self._publish(sequence, self.held[sequence].first)  # a name may have been another's page, which is gone
        self.pool.release(self.held.pop(sequence).pages)

    def _publish(self, sequence: SequenceState, start: int) -> None:
        held = self.held[sequence]
        for place in range(start, sequence.settled_pages):
            self.pool.publish(held.pages[place - held.first], sequence.name_of(place))

    def _needs(self, sequence: SequenceState, point: int) -> tuple[list[int], int]:
        """It starts with pages for all its tokens or for a whole window, so only growth can run short."""
        found = [self.pool.by_name[sequence.name_of(place)] for place in self.needed_at(point)]
        remaining = -(-len(sequence.tokens) // PAGE_TOKENS) - point
        return found, min(remaining, max(1, self._window // PAGE_TOKENS + 1 - len(found)))
