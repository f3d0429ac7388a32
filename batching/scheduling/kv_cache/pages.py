"""The KV pages of one kind of attention layer. Full attention is the kind whose sliding window never ends.

A `position` lies between two pages of a sequence, and counts the pages before it.
"""

from dataclasses import dataclass

from batching.scheduling.kv_cache.pool import PrefixCachingPool
from batching.scheduling.sequence import SequenceState
from batching.types.step import NO_WINDOW, PAGE_TOKENS

# Bounds on the new pages of one prefill chunk behind a sliding window.
_MIN_CHUNK_PAGES = 16
_MAX_CHUNK_PAGES = 512


@dataclass(slots=True)
class PageTable:
    """A PageTable lists the pages that a sequence holds. Those behind its sliding window are gone."""

    first: int  # the index of `pages[0]` among all of the sequence's pages
    pages: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class PageManager:
    """A PageManager allocates, caches and frees each sequence's pages, for the layers that share a window size."""

    def __init__(self, page_count: int, window: int) -> None:
        self.pool = PrefixCachingPool(page_count)
        self.held: dict[SequenceState, PageTable] = {}
        self._window = window

    def needed_at(self, position: int) -> range:
        """The indices of the pages that a sequence needs to resume there."""
        first_token = max(0, position * PAGE_TOKENS + 1 - self._window)
        return range(first_token // PAGE_TOKENS, position)

    def can_admit(self, sequence: SequenceState, position: int) -> bool:
        cached_pages = self._cached_pages(sequence, position)
        new_pages = self._count_new_pages(sequence, position, len(cached_pages))
        free_cached_pages = sum(page in self.pool.free_slots for page in cached_pages)
        # Each other sequence is left a page to grow into, or the new one would soon be preempted.
        watermark = len(self.held)
        return new_pages + free_cached_pages + watermark <= len(self.pool.free_slots)

    def admit(self, sequence: SequenceState, position: int) -> tuple[int, ...]:
        """Returns its page table for the device, whose entries behind the window are never read."""
        cached_pages = self._cached_pages(sequence, position)
        self.pool.acquire(cached_pages)
        new_pages = [self.pool.allocate() for _ in range(self._count_new_pages(sequence, position, len(cached_pages)))]
        table = PageTable(position - len(cached_pages), cached_pages + new_pages)
        self.held[sequence] = table
        return (0,) * table.first + tuple(table.pages)

    def room_tokens(self, sequence: SequenceState) -> int:
        """The most tokens that it can get pages for in the next step."""
        free_pages = len(self.pool.free_slots)
        min_pages = _pages_for(sequence.min_chunk_tokens)
        # It leaves each other sequence a page, unless it cannot go on then.
        watermark = len(self.held) - 1
        spare_pages = max(free_pages - watermark, min(free_pages, min_pages))
        if self._window != NO_WINDOW and sequence.unplanned_tokens > _MIN_CHUNK_PAGES * PAGE_TOKENS:
            # A long prefill evicts few of the windows that are cached at checkpoint positions.
            uncached_pages = self.pool.count_uncached_free(_MAX_CHUNK_PAGES)
            spare_pages = min(spare_pages, max(_MIN_CHUNK_PAGES, min_pages, uncached_pages))
        return (self.held[sequence].end + spare_pages) * PAGE_TOKENS - sequence.planned_tokens

    def allocate(self, sequence: SequenceState) -> list[tuple[int, int]]:
        """Allocates pages for its planned tokens. Returns each new page's index in the table, and the page."""
        table = self.held[sequence]
        new_pages = []
        for index in range(table.end, _pages_for(sequence.planned_tokens)):
            page = self.pool.allocate()
            table.pages.append(page)
            new_pages.append((index, page))
        return new_pages

    def cache_full_pages(self, sequence: SequenceState, start: int) -> None:
        """Enters its full pages, from the index `start` on, into the prefix cache."""
        table = self.held[sequence]
        for index in range(start, sequence.cacheable_pages):
            self.pool.cache(table.pages[index - table.first], sequence.page_hash(index))

    def free_behind_window(self, sequence: SequenceState) -> None:
        """Of the freed pages, only those that a checkpoint position needs stay in the prefix cache."""
        table = self.held[sequence]
        window_start = self.needed_at(sequence.cacheable_pages).start
        behind = table.pages[: window_start - table.first]
        for index, page in enumerate(behind, table.first):
            if not any(index in self.needed_at(position) for position in sequence.checkpoint_positions):
                self.pool.evict(page)
        self.pool.release(behind[::-1])  # the oldest are evicted first
        table.first += len(behind)
        del table.pages[: len(behind)]

    def free(self, sequence: SequenceState) -> None:
        # Once more, since a hash may have been cached for another's page, which has been evicted.
        self.cache_full_pages(sequence, self.held[sequence].first)
        self.pool.release(self.held.pop(sequence).pages)

    def _cached_pages(self, sequence: SequenceState, position: int) -> list[int]:
        return [self.pool.slot_by_hash[sequence.page_hash(index)] for index in self.needed_at(position)]

    def _count_new_pages(self, sequence: SequenceState, position: int, cached_pages: int) -> int:
        """A sequence starts with pages for all its tokens or for a whole window, so only growth can run short."""
        for_all_tokens = _pages_for(len(sequence.tokens)) - position
        for_window = self._window // PAGE_TOKENS + 1 - cached_pages
        return min(for_all_tokens, max(1, for_window))


def _pages_for(tokens: int) -> int:
    return (tokens + PAGE_TOKENS - 1) // PAGE_TOKENS
