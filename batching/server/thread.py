"""The thread on which an embedded server runs."""

import asyncio
import gc
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from batching.errors import BatchingError
from batching.settings import ModelSettings, ServerSettings

# Their caches hold tokenizers and, in FastAPI's case, our routes and so the engine. All can be filled again.
_CACHING_MODULES = (
    "batching.text.",
    "batching.registry.",
    "batching.checkpoint.",
    "batching.vision.",
    "fastapi.dependencies.",
)


class ServerThread(threading.Thread):
    """A ServerThread runs the event loop of one start of a `Server`.

    In the program's own loop, each would wait for the other, and worker threads would outlive the server.
    """

    def __init__(self, settings: ServerSettings, flags: ModelSettings, registry: str | os.PathLike[str] | None) -> None:
        super().__init__(name="batching", daemon=True)
        self.ready = Future[str]()  # gives the URL
        self.ended = Future[None]()
        self.stopping = False
        for future in (self.ready, self.ended):
            future.set_running_or_notify_cancel()  # so that a waiter who is canceled does not cancel it
        self._settings = settings
        self._flags = flags
        self._registry = registry
        self._stop_service: Callable[[], None] | None = None

    def stop(self) -> None:
        self.stopping = True
        if stop_service := self._stop_service:
            stop_service()

    async def call(self, job: Callable[[], None]) -> None:
        """Runs a blocking job on one of the server's worker threads."""
        done = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.to_thread(job), self._loop))
        await asyncio.wait([done])
        if done.cancelled():
            raise BatchingError("The server was stopped meanwhile.")
        done.result()

    def run(self) -> None:
        failure = None
        try:
            self._serve()
        except BaseException as error:
            failure = error
        self.stopping = True
        self._stop_service = None
        _release_memory()
        if not self.ready.done():
            self.ready.set_exception(failure or BatchingError("The server was stopped before it was ready."))
            failure = None
        if failure:
            self.ended.set_exception(failure)
        else:
            self.ended.set_result(None)

    def _serve(self) -> None:
        # Imported here, so that the program's loop does not wait for them.
        from batching.registry.catalog import Catalog
        from batching.registry.paths import default_registry, expand
        from batching.server.additions import Additions, located
        from batching.server.service import open_service

        async def on_ready() -> None:
            self._loop = asyncio.get_running_loop()
            if not self.stopping:
                self.ready.set_result(service.url)

        registry = expand(Path(self._registry)).absolute() if self._registry else default_registry()
        catalog = Catalog(registry, located(self._flags), self._settings.model)
        self.additions = Additions(catalog, registry, self._settings)
        service = open_service(catalog, self._settings, owns_process=False)
        self._stop_service = service.stop
        if self.stopping:
            service.stop()
        service.run(on_ready)


def _release_memory() -> None:
    for name, module in sys.modules.copy().items():
        if not name.startswith(_CACHING_MODULES):
            continue
        for member in list(vars(module).values()):
            if hasattr(member, "cache_clear"):
                member.cache_clear()
    gc.collect()
