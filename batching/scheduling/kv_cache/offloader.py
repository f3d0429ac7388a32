"""KV offloading: moves one model's pages and snapshots between the device and the prompt store.

The device runs its jobs in order. So a slot may be read without holding it, and cached before it has been filled.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol, TypeVar

from batching.scheduling.kv_cache.manager import KVCacheManager
from batching.scheduling.kv_cache.prompt_store import PromptStore
from batching.scheduling.sequence import SequenceState, SequenceStatus
from batching.types.backend import Runner

T = TypeVar("T")

# A request that arrives meanwhile waits for one batch.
_BATCH_BYTES = 32 << 20
_BATCH_SLOTS = 512


class DeviceQueue(Protocol):
    """A DeviceQueue runs jobs on the device's thread, in the order in which they were given."""

    def run(self, job: Callable[[], T], /) -> Awaitable[T]: ...


class KVOffloader:
    """A KVOffloader copies cached pages to the prompt store, and restores them for a sequence that starts with them."""

    def __init__(self, cache: KVCacheManager, runner: Runner, store: PromptStore, device: DeviceQueue) -> None:
        self._cache = cache
        self._runner = runner
        self._store = store
        self._device = device

    async def offload_next_batch(self) -> bool:
        """Offloads one batch of the slots that sequences have released. Returns False if there is none."""
        for kind, slot_bytes in enumerate(self._runner.slot_bytes):
            pending = self._cache.kinds[kind].pool.pending_offload
            while len(pending) * slot_bytes > self._store.capacity_bytes:  # later ones would evict these
                pending.popitem(last=False)
            if not pending:
                continue
            key_by_slot = {}
            for _ in range(min(len(pending), _slots_per_batch(slot_bytes))):
                slot, page_hash = pending.popitem(last=False)
                key_by_slot[slot] = _store_key(kind, page_hash)
            await self._offload(kind, key_by_slot)
            return True
        return False

    def wait_for_restore_if_offloaded(self, sequence: SequenceState) -> None:
        """Keeps a new sequence from being admitted until `restore`, if the store has more of its prefix."""
        if self._offloaded_prefix(sequence):
            sequence.status = SequenceStatus.WAITING_FOR_RESTORE

    async def restore(self, sequence: SequenceState) -> None:
        """Restores as much of its prefix as is intact and has room. Its admission then hits the prefix cache."""
        await self._restore_prefix(sequence)
        if sequence.status is SequenceStatus.WAITING_FOR_RESTORE:  # it may have been aborted meanwhile
            sequence.status = SequenceStatus.WAITING

    def _offloaded_prefix(self, sequence: SequenceState) -> dict[int, list[bytes]]:
        """For each kind of cache, the hashes that only the store has, if they let the sequence resume further on."""
        if not self._store.capacity_bytes or not self._runner.slot_bytes:
            return {}
        return self._cache.find_offloaded_prefix(sequence, self._is_offloaded)

    def _is_offloaded(self, kind: int, page_hash: bytes) -> bool:
        return _store_key(kind, page_hash) in self._store

    async def _offload(self, kind: int, key_by_slot: dict[int, bytes]) -> None:
        new_slots = [slot for slot, key in key_by_slot.items() if key not in self._store]
        for key in key_by_slot.values():
            self._store.touch(key)
        if not new_slots:
            return
        saved = await self._device.run(partial(self._runner.save, kind, new_slots))
        contents_by_slot = dict(zip(new_slots, saved, strict=True))
        for slot, key in key_by_slot.items():  # in this order, a prefix outlasts its tail
            if slot in contents_by_slot:
                await self._store.put(key, contents_by_slot[slot])
            else:
                self._store.touch(key)

    async def _restore_prefix(self, sequence: SequenceState) -> None:
        for kind, hashes in self._offloaded_prefix(sequence).items():
            batch_size = _slots_per_batch(self._runner.slot_bytes[kind])
            for start in range(0, len(hashes), batch_size):
                if not await self._restore_batch(sequence, kind, hashes[start : start + batch_size]):
                    return

    async def _restore_batch(self, sequence: SequenceState, kind: int, hashes: list[bytes]) -> bool:
        """Returns whether the next batch is worth restoring."""
        pool = self._cache.kinds[kind].pool
        stored = {page_hash: await self._store.get(_store_key(kind, page_hash)) for page_hash in hashes}
        wanted = {
            page_hash: contents
            for page_hash, contents in stored.items()
            if contents and page_hash not in pool.slot_by_hash
        }
        if sequence.status is SequenceStatus.FINISHED or len(wanted) > len(pool.free_slots):
            return False
        if slots := pool.allocate_cached(list(wanted)):
            await self._device.run(partial(self._runner.restore, kind, slots, list(wanted.values())))
        return None not in stored.values()


def _store_key(kind: int, page_hash: bytes) -> bytes:
    return page_hash + bytes([kind])


def _slots_per_batch(slot_bytes: int) -> int:
    fitting = _BATCH_BYTES // max(1, slot_bytes)
    return max(1, min(_BATCH_SLOTS, fitting))
