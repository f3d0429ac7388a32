"""The prefix cache beyond the device, for all models: host memory, and behind it the disk."""

from collections import OrderedDict

from batching.scheduling.kv_cache.disk_cache import DiskCache


class PromptStore:
    """A PromptStore keeps offloaded pages and snapshots by key, and evicts the least recently used."""

    def __init__(self, limit_bytes: int, disk: DiskCache | None) -> None:
        self.held_bytes = 0  # in host memory
        self.capacity_bytes = max(limit_bytes, disk.limit_bytes if disk else 0)
        self._limit_bytes = limit_bytes
        self._disk = disk
        self._in_memory: OrderedDict[bytes, bytes] = OrderedDict()  # least recently used first

    def __contains__(self, key: bytes) -> bool:
        return key in self._in_memory or (self._disk is not None and key in self._disk)

    async def get(self, key: bytes) -> bytes | None:
        if key in self._in_memory or not self._disk:
            return self._in_memory.get(key)
        return await self._disk.get(key)

    async def put(self, key: bytes, contents: bytes) -> None:
        if key not in self._in_memory and len(contents) <= self._limit_bytes:
            self._in_memory[key] = contents
            self.held_bytes += len(contents)
            self._evict_to_limit()
        if self._disk and key not in self._disk:
            await self._disk.put(key, contents)

    def touch(self, key: bytes) -> None:
        """Makes it the last to be evicted."""
        if key in self._in_memory:
            self._in_memory.move_to_end(key)
        if self._disk and key in self._disk:
            self._disk.touch(key)

    def close(self) -> None:
        if self._disk:
            self._disk.close()

    def _evict_to_limit(self) -> None:
        while self.held_bytes > self._limit_bytes:
            _, evicted = self._in_memory.popitem(last=False)
            self.held_bytes -= len(evicted)
