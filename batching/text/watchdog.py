"""A timeout for each of a stream's many waits."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


class Watchdog:
    """A Watchdog times out any wait that lasts too long, with one timer for all of them.

    A timer for each wait would cost more than the rest of a streamed event.
    """

    def __init__(self, timeout_s: float, on_timeout: Callable[[], object] | None = None) -> None:
        """Without `on_timeout`, the wait raises TimeoutError."""
        self._timeout_s = timeout_s
        self._on_timeout = on_timeout
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(timeout_s, self._check)
        self._open_waits = 0
        self._waiting_since = 0.0
        self._waiting_task: asyncio.Task[object] | None = None
        self._has_canceled_task = False

    async def watch(self, awaited: Awaitable[T]) -> T:
        if not self._open_waits:
            self._waiting_since = self._loop.time()
            self._waiting_task = asyncio.current_task(self._loop)
        self._open_waits += 1
        try:
            return await awaited
        except asyncio.CancelledError:
            if self._has_canceled_task and self._waiting_task:
                other_cancellations = self._waiting_task.uncancel()
                if not other_cancellations:
                    raise TimeoutError from None
            raise
        finally:
            self._open_waits -= 1

    def close(self) -> None:
        self._timer.cancel()
        self._waiting_task = None  # a task that fails would otherwise form a cycle, which holds the whole request

    def _check(self) -> None:
        waited_s = self._loop.time() - self._waiting_since if self._open_waits else 0
        if waited_s < self._timeout_s:
            self._timer = self._loop.call_later(self._timeout_s - waited_s, self._check)
        elif self._on_timeout:
            self._on_timeout()
        elif self._waiting_task:
            self._has_canceled_task = self._waiting_task.cancel()
