"""Worker threads, kept apart by tenant."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from batching.types.caller import asking_tenant

T = TypeVar("T")


class TenantThreads(ThreadPoolExecutor):
    """This executor gives each tenant a pool, and keeps another for the server's own work.

    It is the event loop's default, so every `asyncio.to_thread` goes through it, and slow work delays only its tenant.
    """

    def __init__(self) -> None:
        super().__init__(thread_name_prefix="server")
        self._pools: dict[str, ThreadPoolExecutor] = {}

    def submit(self, job: Callable[..., T], /, *given: Any, **named: Any) -> Future[T]:
        tenant = asking_tenant()
        if tenant is None:
            return super().submit(job, *given, **named)
        if tenant not in self._pools:
            self._pools[tenant] = ThreadPoolExecutor(thread_name_prefix="tenant")
        return self._pools[tenant].submit(job, *given, **named)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for pool in list(self._pools.values()):
            pool.shutdown(wait, cancel_futures=cancel_futures)
        super().shutdown(wait, cancel_futures=cancel_futures)
