"""The prompt cache beyond the device, for all models: host memory, and behind it the disk."""

from collections import OrderedDict

from batching.scheduling.kv_cache.disk_cache import DiskCache


class PromptStore:
    def __init__(self, limit_bytes: int, disk: DiskCache | None) -> None:
        self.held_bytes = 0
        self.capacity_bytes = max(limit_bytes, disk.limit_bytes if disk else 0)
        self._limit_bytes, self._disk = limit_bytes, disk
        self._held: OrderedDict[bytes, bytes] = OrderedDict()  # used longest ago first

    def __contains__(self, key: bytes) -> bool:
        return key in self._held or (self._disk is not None and key in self._disk)

    async def get(self, key: bytes) -> bytes | None:
        if key in self._held or not self._disk:
            return self._held.get(key)
        return await self._disk.get(key)

    async def put(self, key: bytes, contents: bytes) -> None:
        if key not in self._held and len(contents) <= self._limit_bytes:
            self._held[key] = contents
            self.held_bytes += len(contents)
            while self.held_bytes > self._limit_bytes:
                self.held_bytes -= len(self._held.popitem(last=False)[1])
        if self._disk and key not in self._disk:
            await self._disk.put(key, contents)

    def touch(self, key: bytes) -> None:
        if key in self._held:
            self._held.move_to_end(key)
        if self._disk and key in self._disk:
            self._disk.touch(key)

    def close(self) -> None:
        if self._disk:
            self._disk.close()
