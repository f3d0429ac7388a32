"""A pool of KV pages or of recurrent states, with prefix caching and LRU eviction."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import islice


class PrefixCachingPool:
    """A PrefixCachingPool hands out reference-counted slots, each of which holds one page or one state.

    A slot that is cached under a hash stays findable after it is freed, until it is evicted to be allocated again.
    """

    def __init__(self, size: int) -> None:
        self.ref_counts = [0] * size  # the reference count of each slot
        # In the order of eviction: uncached slots, then the least recently used.
        self.free_slots: OrderedDict[int, None] = OrderedDict.fromkeys(range(size))
        self.slot_by_hash: dict[bytes, int] = {}
        self._hash_by_slot: dict[int, bytes] = {}
        self.pending_offload: OrderedDict[int, bytes] = OrderedDict()  # released cached slots, with their hashes
        self.drafted: set[int] = set()  # the pages whose keys and values a small draft model has written too

    def count_uncached_free(self, limit: int) -> int:
        """How many slots, up to `limit`, can be allocated without an eviction."""
        return sum(slot not in self._hash_by_slot for slot in islice(self.free_slots, limit))

    def allocate(self) -> int:
        slot, _ = self.free_slots.popitem(last=False)
        self.evict(slot)
        self.drafted.discard(slot)
        self.ref_counts[slot] = 1
        return slot

    def allocate_cached(self, hashes: Sequence[bytes]) -> list[int]:
        """Returns free slots that are cached under these hashes, for contents that are about to be restored."""
        slots = [self.allocate() for _ in hashes]
        for slot, page_hash in zip(slots, hashes, strict=True):
            self.cache(slot, page_hash)
        self.release(slots)
        return slots

    def acquire(self, slots: Iterable[int]) -> None:
        """Takes a reference to each slot of a prefix cache hit."""
        for slot in slots:
            self.free_slots.pop(slot, None)
            self.ref_counts[slot] += 1

    def release(self, slots: Sequence[int]) -> None:
        # Last first: a prefix is of use without its tail, but not the other way round.
        for slot in reversed(slots):
            self.ref_counts[slot] -= 1
            if not self.ref_counts[slot]:
                self.free_slots[slot] = None
                self.free_slots.move_to_end(slot, last=slot in self._hash_by_slot)
            self._queue_for_offload(slot)

    def cache(self, slot: int, page_hash: bytes) -> None:
        """Enters a slot into the prefix cache, unless another that is in use has the same contents."""
        duplicate = self.slot_by_hash.get(page_hash)
        if duplicate is not None:
            if duplicate not in self.free_slots:
                return
            self.evict(duplicate)  # the slot that is in use will last longer
        self.slot_by_hash[page_hash] = slot
        self._hash_by_slot[slot] = page_hash

    def evict(self, slot: int) -> None:
        """Removes a slot from the prefix cache. If it is free, it is the next to be allocated."""
        if page_hash := self._hash_by_slot.pop(slot, None):
            del self.slot_by_hash[page_hash]
            self.pending_offload.pop(slot, None)
        if slot in self.free_slots:
            self.free_slots.move_to_end(slot, last=False)

    def evict_hash(self, page_hash: bytes) -> None:
        if page_hash in self.slot_by_hash:
            self.evict(self.slot_by_hash[page_hash])

    def touch(self, hashes: Iterable[bytes]) -> None:
        """Makes these the last to be evicted."""
        for page_hash in hashes:
            slot = self.slot_by_hash.get(page_hash)
            if slot is not None and slot in self.free_slots:
                self.free_slots.move_to_end(slot)
                self._queue_for_offload(slot)

    def _queue_for_offload(self, slot: int) -> None:
        if page_hash := self._hash_by_slot.get(slot):
            self.pending_offload[slot] = page_hash
            self.pending_offload.move_to_end(slot)
