"""A timeout for each of a stream's many waits."""

import asyncio
from collections.abc import Awaitable, Callable

from batching.types.backend import T


class Watchdog:
    """One timer serves all waits. A timer for each would cost more than the rest of a frame."""

    def __init__(self, patience_s: float, bark: Callable[[], object] | None = None) -> None:
        """When waits have gone on for too long it calls `bark`. Without one, the wait raises TimeoutError."""
        self._patience_s, self._bark = patience_s, bark
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(patience_s, self._check)
        self._waits, self._since, self._has_interrupted = 0, 0.0, False
        self._task: asyncio.Task[object] | None = None

    async def watch(self, awaited: Awaitable[T]) -> T:
        if not self._waits:
            self._since, self._task = self._loop.time(), asyncio.current_task(self._loop)
        self._waits += 1
        try:
            return await awaited
        except asyncio.CancelledError:
            if self._has_interrupted and self._task and not self._task.uncancel():
                raise TimeoutError from None
            raise
        finally:
            self._waits -= 1

    def close(self) -> None:
        self._timer.cancel()
        self._task = None  # a task that fails would otherwise form a cycle, which holds the whole request

    def _check(self) -> None:
        if (left_s := self._patience_s - (self._loop.time() - self._since if self._waits else 0)) > 0:
            self._timer = self._loop.call_later(left_s, self._check)
        elif self._bark:
            self._bark()
        else:
            self._has_interrupted = bool(self._task and self._task.cancel())
