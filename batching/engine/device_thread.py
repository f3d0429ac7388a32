"""The one thread that makes every launch, capture and copy, in the order in which they were asked for."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from batching.errors import DeviceError, DeviceLost
from batching.types.backend import Backend, T

log = logging.getLogger(__name__)


class DeviceThread(ThreadPoolExecutor):
    def __init__(self, backend: Backend) -> None:
        super().__init__(1, "device", initializer=backend.enter_thread)
        self.loss: str | None = None
        self._backend = backend
        self._waiting: deque[tuple[Future[Any], Callable[[], Any]]] = deque()

    def submit(self, job: Callable[..., T], /, *given: Any, **named: Any) -> Future[T]:
        self._waiting.append((future := Future[T](), partial(job, *given, **named)))
        super().submit(self._run_next)
        return future

    def give_way(self) -> None:
        """Called from within a long job: runs those that wait behind it now, but none that come meanwhile."""
        for _ in range(len(self._waiting)):
            self._run_next()

    def _run_next(self) -> None:
        if not self._waiting:  # a long job has given way to it
            return
        future, job = self._waiting.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._watch(job))
            except BaseException as error:
                future.set_exception(error)
                del future, job  # the error's traceback holds this frame

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(self.submit(job))

    def check(self) -> None:
        if self.loss:
            raise DeviceLost(self.loss)

    def _watch(self, job: Callable[[], T]) -> T:
        """After most errors a GPU goes on. After some, every call fails until the process has ended."""
        self.check()
        try:
            return job()
        except Exception as first:
            try:
                self._backend.release_memory(thoroughly=False)  # which waits for the device
            except Exception as error:
                log.exception("The device no longer answers.")
                cause = str(first if isinstance(first, DeviceError) else error).partition("\n")[0]  # it names a kernel
                self.loss = f"The server has lost {self._backend.name}, and must be restarted: {cause}"
            self.check()
            raise
