"""Moves one model's pages and snapshots between the device and the prompt store.

The device runs its jobs in order. So a slot may be read without holding it, and named before it has been filled.
"""

from functools import partial

from batching.engine.device_thread import DeviceThread
from batching.scheduling.kv_cache.manager import KVCacheManager
from batching.scheduling.kv_cache.prompt_store import PromptStore
from batching.scheduling.sequence import SequenceState
from batching.types.backend import Runner

# A request that arrives meanwhile waits for one batch.
_BATCH_BYTES, _BATCH_SLOTS = 32 << 20, 512


class KVOffloader:
    def __init__(self, cache: KVCacheManager, runner: Runner, store: PromptStore, device: DeviceThread) -> None:
        self._cache, self._runner, self._store, self._device = cache, runner, store, device

    async def save_some(self) -> bool:
        """A batch of what sequences have let go of. False if there is none."""
        for kind, size in enumerate(self._runner.slot_bytes):
            pool = self._cache.kinds[kind].pool
            while len(pool.released) * size > self._store.capacity_bytes:  # later ones would push these out
                pool.released.popitem(last=False)
            if not pool.released:
                continue
            batch = [pool.released.popitem(last=False) for _ in range(min(len(pool.released), _batch_slots(size)))]
            keys = {slot: _key(kind, name) for slot, name in batch}
            new = [slot for slot, key in keys.items() if key not in self._store]
            for key in keys.values():
                self._store.touch(key)
            if new:
                contents = dict(zip(new, await self._device.run(partial(self._runner.save, kind, new)), strict=True))
                for slot, key in keys.items():  # in this order, a prefix outlasts its tail
                    if slot in contents:
                        await self._store.put(key, contents[slot])
                    else:
                        self._store.touch(key)
            return True
        return False

    def missing(self, sequence: SequenceState) -> list[tuple[int, list[bytes]]]:
        """For each kind of cache, the names that only the store has, if they let the sequence resume further on."""
        if not self._store.capacity_bytes or not self._runner.slot_bytes:
            return []
        return self._cache.elsewhere(sequence, lambda kind, name: _key(kind, name) in self._store)

    async def restore(self, sequence: SequenceState) -> None:
        """As much as is whole and has room. Its admission then finds that in the pools."""
        for kind, names in self.missing(sequence):
            pool, count = self._cache.kinds[kind].pool, _batch_slots(self._runner.slot_bytes[kind])
            for batch in (names[start : start + count] for start in range(0, len(names), count)):
                stored = {name: await self._store.get(_key(kind, name)) for name in batch}
                whole = {name: contents for name, contents in stored.items() if contents and name not in pool.by_name}
                if sequence.ended or len(whole) > len(pool.free):
                    return
                if slots := pool.adopt(list(whole)):
                    await self._device.run(partial(self._runner.restore, kind, slots, list(whole.values())))
                if None in stored.values():
                    return


def _key(kind: int, name: bytes) -> bytes:
    return name + bytes([kind])


def _batch_slots(slot_bytes: int) -> int:
    return max(1, min(_BATCH_SLOTS, _BATCH_BYTES // max(1, slot_bytes)))
