"""Shares something that one job at a time can use among the tenants."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Turns:
    """A tenant's jobs stand in a line of their own, and the first of each line take turns."""

    def __init__(self) -> None:
        self._lines = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._turn = asyncio.Lock()
        self._waiting = 0

    @property
    def is_taken(self) -> bool:
        return self._turn.locked()

    @property
    def is_wanted(self) -> bool:
        """By another tenant than the one that has it."""
        return self._waiting > 0

    def line(self, tenant: str) -> asyncio.Lock:
        """A job holds it for as many turns as it needs."""
        return self._lines[tenant]

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        self._waiting += 1
        try:
            await self._turn.acquire()
        finally:
            self._waiting -= 1
        try:
            yield
        finally:
            self._turn.release()
