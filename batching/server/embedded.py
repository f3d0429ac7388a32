"""The server inside another program."""

import asyncio
import gc
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import ValidationError

from batching.errors import BatchingError
from batching.settings import SINGLE_MODEL_SETTINGS, ModelSettings, Record, ServerSettings, explain_all

R = TypeVar("R", bound=Record)

# Their caches hold tokenizers and, in FastAPI's case, our routes and so the engine. All can be filled again.
_CACHING_MODULES = (
    "batching.text.",
    "batching.registry.",
    "batching.checkpoint.",
    "batching.vision.",
    "fastapi.dependencies.",
)


class Server:
    """`settings` are the command's flags, with underscores. Only `port` differs: by default it is a free one."""

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        registry: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        own = {name: settings.pop(name) for name in settings.keys() & ServerSettings.model_fields.keys()}
        self._settings = _validate(ServerSettings, {"port": 0, "model": model and os.fspath(model)} | own)
        self._flags = _validate(ModelSettings, settings)
        if model is None and (lonely := sorted(SINGLE_MODEL_SETTINGS & self._flags.model_fields_set)):
            raise BatchingError(f"{lonely[0]} applies to `model` alone; for other models, give it to add_model.")
        self._registry = registry
        self._run: _Run | None = None

    @property
    def url(self) -> str:
        """Such as http://127.0.0.1:8000, without /v1."""
        return self._running().ready.result()

    async def start(self) -> str:
        """Returns `url` once `model` is loaded."""
        if self._run:
            raise BatchingError("The server has been started already.")
        self._run = run = _Run(self._settings, self._flags, self._registry)
        run.start()
        try:
            return await asyncio.wrap_future(run.ready)
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        """Running requests get `shutdown_grace` seconds to end. Does nothing to a server that is not running."""
        if run := self._run:
            run.stop()
            try:
                await asyncio.wrap_future(run.ended)
            finally:
                if run.ended.done():
                    run.join()
                    self._run = None if self._run is run else self._run

    async def add_model(
        self,
        name: str,
        source: str | os.PathLike[str],
        *,
        aliases: Sequence[str] = (),
        save: bool = False,
        **settings: Any,
    ) -> None:
        """From a folder, a GGUF file or a Hugging Face id. It is checked now, and loaded by its first request."""
        run, chosen = self._running(), _validate(ModelSettings, settings)
        await run.call(lambda: run.additions.add_model(name, os.fspath(source), aliases, chosen, save))

    async def add_alias(self, alias: str, name: str, *, save: bool = False) -> None:
        run = self._running()
        await run.call(lambda: run.additions.add_alias(alias, name, save))

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.stop()

    def _running(self) -> "_Run":
        if not self._run or not self._run.ready.done() or self._run.stopping:
            raise BatchingError("The server is not running. Await its start() first.")
        return self._run


class _Run(threading.Thread):
    """One start's event loop. In the program's own, each would wait for the other, and worker threads would stay."""

    def __init__(self, settings: ServerSettings, flags: ModelSettings, registry: str | os.PathLike[str] | None) -> None:
        super().__init__(name="batching", daemon=True)
        self.ready, self.ended, self.stopping = Future[str](), Future[None](), False
        for future in (self.ready, self.ended):
            future.set_running_or_notify_cancel()  # so that a waiter who is canceled does not cancel it
        self._settings, self._flags, self._registry = settings, flags, registry
        self._stop_service: Callable[[], None] | None = None

    def stop(self) -> None:
        self.stopping = True
        if stop_service := self._stop_service:
            stop_service()

    async def call(self, job: Callable[[], None]) -> None:
        done = asyncio.run_coroutine_threadsafe(asyncio.to_thread(job), self._loop)
        await asyncio.wait([awaited := asyncio.wrap_future(done)])
        if awaited.cancelled():
            raise BatchingError("The server was stopped meanwhile.")
        awaited.result()

    def run(self) -> None:
        failure = None
        try:
            self._serve()
        except BaseException as error:
            failure = error
        self.stopping, self._stop_service = True, None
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
    for module in [module for name, module in sys.modules.copy().items() if name.startswith(_CACHING_MODULES)]:
        for member in list(vars(module).values()):
            if hasattr(member, "cache_clear"):
                member.cache_clear()
    gc.collect()


def _validate(declared: type[R], given: dict[str, Any]) -> R:
    try:
        return declared.model_validate(given)
    except ValidationError as error:
        raise BatchingError(explain_all(error)) from None
