"""Shares among the tenants something that one job at a time can use."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class RoundRobinLock:
    """A RoundRobinLock queues each tenant's jobs in order, and gives the head of each queue a time slice in turn."""

    def __init__(self) -> None:
        self._tenant_queues = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._lock = asyncio.Lock()
        self._waiters = 0

    @property
    def is_locked(self) -> bool:
        return self._lock.locked()

    @property
    def is_contended(self) -> bool:
        """Whether another tenant than the holder waits for it."""
        return self._waiters > 0

    def tenant_queue(self, tenant: str) -> asyncio.Lock:
        """A job holds this for as many time slices as it needs."""
        return self._tenant_queues[tenant]

    @asynccontextmanager
    async def time_slice(self) -> AsyncIterator[None]:
        self._waiters += 1
        try:
            await self._lock.acquire()
        finally:
            self._waiters -= 1
        try:
            yield
        finally:
            self._lock.release()
