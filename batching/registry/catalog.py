"""The models that a server offers: those in the registry, and the one that --model names."""

import asyncio
import logging
import os
import threading
import time
from pathlib import Path

from batching.errors import BatchingError, InvalidRequest, RegistryError, UnknownModel, Unloaded
from batching.records import ModelInfo
from batching.registry import hub
from batching.registry.describe import describe_model
from batching.registry.gguf.files import model_name
from batching.registry.paths import expand, resolve
from batching.registry.source import open_source
from batching.registry.store import Entry, canonical, read_registry
from batching.settings import SINGLE_MODEL_SETTINGS, ModelSettings

log = logging.getLogger(__name__)


class Catalog:
    def __init__(self, registry: Path, flags: ModelSettings, first: str | None) -> None:
        self._registry = registry
        self._flags = flags
        self._shared_flags = ModelSettings(**flags.model_dump(exclude_unset=True, exclude=set(SINGLE_MODEL_SETTINGS)))
        self._lock = threading.Lock()
        self._stamp = self._read_stamp()
        self._registered = read_registry(registry)
        self._unregistered: dict[str, Entry] = {}
        self._described: dict[str, ModelInfo] = {}
        self._download: asyncio.Task[None] | None = None
        self._turned_away: asyncio.Future[None] | None = None
        self._needs_download = False
        self.first_name = None if first is None else self._name_first(first)

    async def find(self, name: str | None) -> ModelInfo:
        name = canonical(name) if name else self.first_name
        if name is None:
            raise InvalidRequest("model: Field required, as the server was started without --model", "model")
        if self._needs_download and name == self.first_name:
            await self._wait_for_download(name)
        return await asyncio.to_thread(self._describe, name)

    async def all(self) -> list[ModelInfo]:
        return await asyncio.to_thread(self._describe_all)

    def turn_away_waiting(self) -> None:
        """End the waits for a download. It goes on, since it cannot be stopped and the next request will want it."""
        if self._turned_away:
            self._turned_away.set_result(None)
            self._turned_away = None

    async def _wait_for_download(self, name: str) -> None:
        self._download = self._download or asyncio.create_task(self._fetch(name))
        self._turned_away = self._turned_away or asyncio.get_running_loop().create_future()
        await asyncio.wait([self._download, self._turned_away], return_when=asyncio.FIRST_COMPLETED)
        if not self._download.done():
            raise Unloaded(f"/unload came while {name} was downloading. Send the request again.")
        self._download.result()

    async def _fetch(self, name: str) -> None:
        self._add_unregistered(name, await asyncio.to_thread(hub.download, name))
        self._needs_download = False

    def _name_first(self, given: str) -> str:
        if canonical(given) in self._registered:
            return canonical(given)
        if (path := expand(given)).exists():
            # The last part as typed: a link keeps its own name.
            return self._add_unregistered(model_name(Path(os.path.normpath(path.absolute())).name), path)
        if not hub.is_hub_id(given):
            raise self._unknown(given, "is not a registered name, a folder, a GGUF file or a Hugging Face id")
        self._needs_download = True
        return canonical(given)

    def _add_unregistered(self, name: str, path: Path) -> str:
        if name in self._registered:
            log.warning("%s is served as %s, in place of the registered model of that name.", path, name)
        self._unregistered = {name: Entry(model_dir=resolve(path), created=int(time.time()))}
        return name

    def _describe(self, name: str) -> ModelInfo:
        with self._lock:
            entries = self._entries()
            if name not in entries:
                raise self._unknown(name, "does not exist")
            known = self._described.get(name)
            if known is None or known.weights.stamp != open_source(known.weights.path).stamp:
                entry, flags = entries[name], self._flags if name == self.first_name else self._shared_flags
                path = resolve(self._registry.parent / expand(entry.model_dir))
                self._described[name] = describe_model(name, path, entry.created, flags, entry.settings)
            return self._described[name]

    def _describe_all(self) -> list[ModelInfo]:
        with self._lock:
            names = list(self._entries())
        models = []
        for name in names:
            try:
                models.append(self._describe(name))
            except BatchingError as error:
                log.warning("%s is left out of the list of models: %s", name, error)
        return models

    def _entries(self) -> dict[str, Entry]:
        if (stamp := self._read_stamp()) != self._stamp:
            self._stamp = stamp
            try:
                self._registered, self._described = read_registry(self._registry), {}
            except RegistryError as error:
                log.error("%s. The last good registry stays in use.", error)
        return self._registered | self._unregistered

    def _read_stamp(self) -> tuple[int, ...]:
        try:
            status = self._registry.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_mtime_ns, status.st_size

    def _unknown(self, name: str, problem: str) -> UnknownModel:
        known = ", ".join(self._registered | self._unregistered) or "none"
        return UnknownModel(f"The model {name!r} {problem}. Register it with create_model.py. Known models: {known}.")
