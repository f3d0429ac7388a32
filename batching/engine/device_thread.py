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
    """A DeviceThread runs the jobs of all models on one thread, and notices when the device has been lost."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(1, "device", initializer=backend.enter_thread)
        self.loss: str | None = None  # the message that says how the device was lost
        self._backend = backend
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()

    @property
    def queued_jobs(self) -> int:
        """How many wait behind the one that runs."""
        return len(self._jobs)

    def submit(self, job: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = Future[T]()
        self._jobs.append((future, partial(job, *args, **kwargs)))
        super().submit(self._run_next)
        return future

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        """As `submit`, for the event loop."""
        return asyncio.wrap_future(self.submit(job))

    def run_queued_jobs(self) -> None:
        """Called from within a long job: runs those that wait behind it now, but none that come meanwhile."""
        for _ in range(len(self._jobs)):
            self._run_next()

    def raise_if_lost(self) -> None:
        if self.loss:
            raise DeviceLost(self.loss)

    def _run_next(self) -> None:
        if not self._jobs:  # a long job has already run it
            return
        future, job = self._jobs.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._run_job(job))
            except BaseException as error:
                future.set_exception(error)
                del future, job  # the error's traceback holds this frame

    def _run_job(self, job: Callable[[], T]) -> T:
        self.raise_if_lost()
        try:
            return job()
        except Exception as error:
            self._probe_device(error)
            self.raise_if_lost()
            raise

    def _probe_device(self, job_error: Exception) -> None:
        """After most errors a GPU goes on. After some, every call fails until the process has ended."""
        try:
            self._backend.release_memory(thoroughly=False)  # which waits for the device
        except Exception as probe_error:
            log.exception("The device no longer answers.")
            cause = job_error if isinstance(job_error, DeviceError) else probe_error  # a DeviceError names a kernel
            first_line = str(cause).partition("\n")[0]
            self.loss = f"The server has lost {self._backend.name}, and must be restarted: {first_line}"
