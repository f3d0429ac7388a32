"""The one thread that makes every launch, capture and copy, in the order in which they were asked for."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from batching.records import T


class DeviceThread(ThreadPoolExecutor):
    def __init__(self, enter: Callable[[], None]) -> None:
        super().__init__(1, "device", initializer=enter)

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(self.submit(job))
