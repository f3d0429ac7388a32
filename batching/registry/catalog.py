"""The models that a server offers: those in the registry, the one that --model names, and those a program adds."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from batching.caller import current_caller
from batching.errors import BatchingError, InvalidRequest, RegistryError, UnknownModel, Unloaded
from batching.records import ModelInfo
from batching.registry import hub
from batching.registry.adapters import adapter_stamp
from batching.registry.edited import stamp_of
from batching.registry.gguf.files import model_name
from batching.registry.gguf.source import forget_headers
from batching.registry.lineage import describe_entry, flattened, save_adapter, without_folder
from batching.registry.paths import expand, resolve
from batching.registry.source import open_source
from batching.registry.store import Entry, canonical, editing, owners, read_registry
from batching.settings import SINGLE_MODEL_SETTINGS, ModelSettings

log = logging.getLogger(__name__)


class Catalog:
    def __init__(self, registry: Path, flags: ModelSettings, first: str | None) -> None:
        self.registry = registry
        self._flags = flags
        self._shared_flags = ModelSettings(**flags.model_dump(exclude_unset=True, exclude=set(SINGLE_MODEL_SETTINGS)))
        self._inherited_flags = ModelSettings(**flags.model_dump(exclude_unset=True, exclude={"lora"}))
        self._lock = threading.Lock()
        self._stamp = stamp_of(self.registry)
        self._registered = read_registry(registry)
        self._unregistered: dict[str, Entry] = {}
        self._aliases: dict[str, str] = {}  # those that a program added, each with its entry's name
        self._described: dict[str, tuple[tuple[Entry, int, int], ModelInfo | None]] = {}  # None after an error
        self._listing: asyncio.Task[list[ModelInfo]] | None = None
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
        return await asyncio.to_thread(self._find, name)

    async def all(self) -> list[ModelInfo]:
        """Aliases too. Callers share a listing: the first reads every header, and must not use up the threads."""
        if self._listing and not self._listing.done():  # it may have begun before a change to the registry
            await asyncio.wait([self._listing])
        if not self._listing or self._listing.done():
            self._listing = asyncio.create_task(asyncio.to_thread(self._describe_all))
        return list(await asyncio.shield(self._listing))

    def owner(self, name: str) -> str:
        if not (owner := self._owners(self._entries()).get(canonical(name))):
            raise self._unknown(name, "does not exist")
        return owner

    def check_aliases(self, aliases: Iterable[str]) -> None:
        if taken := self._entries().keys() & aliases:
            raise RegistryError(f"{min(taken)!r} is the name of a model, so it cannot be an alias.")

    def add(self, name: str, entry: Entry, is_registered: bool) -> None:
        """In place of whatever had that name, or those aliases."""
        with self._lock:
            self._unregistered = {each: old for each, old in self._unregistered.items() if each != name}
            self._unregistered |= {} if is_registered else {name: entry}
            self._aliases = self._aliases | dict.fromkeys((name, *entry.aliases), name)

    def register_adapter(self, name: str, folder: Path, parent: str, owner: str | None) -> None:
        """With its base, if that is not registered. Doing it again changes nothing. The owner "" is the admins."""
        entries, parent = self._entries(), self.owner(parent)
        parent = entries[parent].parent or parent
        if base := self._unregistered.get(parent):
            own = self._flags.model_dump(exclude_unset=True, include=set(SINGLE_MODEL_SETTINGS - {"lora"}))
            own = own if parent == self.first_name else {}
            base = base.model_copy(update={"settings": ModelSettings.layered(ModelSettings(**own), base.settings)})
        save_adapter(self.registry, name, Entry(model_dir=resolve(folder), parent=parent, owner=owner), base)

    def unregister_adapters(self, folder: Path) -> None:
        """Remove every entry whose adapter, or merged model, lies under `folder`. It blocks."""
        registered = read_registry(self.registry)
        if without_folder(registered, self.registry, folder) != registered:
            with editing(self.registry) as entries:
                for name in entries.keys() - without_folder(entries, self.registry, folder).keys():
                    del entries[name]
        with self._lock:
            self._unregistered = without_folder(self._unregistered, self.registry, folder)

    def point(self, alias: str, owner: str) -> None:
        with self._lock:
            self._aliases = self._aliases | {alias: owner}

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
        if canonical(given) in owners(self._registered):
            return canonical(given)
        if (path := expand(given)).exists():
            # The last part as typed: a link keeps its own name.
            return self._add_unregistered(model_name(Path(os.path.normpath(path.absolute())).name), path)
        if not hub.is_hub_id(given):
            raise self._unknown(given, "is not a registered name, a folder, a GGUF file or a Hugging Face id")
        self._needs_download = True
        return canonical(given)

    def _add_unregistered(self, name: str, path: Path) -> str:
        if name in owners(self._registered):
            log.warning("%s is served as %s, in place of the registered model of that name.", path, name)
        self._unregistered = {name: Entry(model_dir=resolve(path), created=int(time.time()))}
        return name

    def _find(self, name: str) -> ModelInfo:
        entries = self._entries()
        if not (owner := self._usable(entries).get(name)):
            raise self._unknown(name, "does not exist")
        model = self._describe(owner, entries, retry=True)
        assert model
        return model if name == owner else replace(model, name=name)

    def _describe_all(self) -> list[ModelInfo]:
        entries, before, models = self._entries(), dict(self._described), {}
        for name in entries:
            try:
                models[name] = self._describe(name, entries, retry=False)
            except BatchingError as error:
                log.warning("%s is left out of the list of models: %s", name, error)
        if self._described != before:
            forget_headers()
        named = self._owners(entries).items()
        return [replace(model, name=name) for name, owner in named if (model := models.get(owner))]

    def _owners(self, entries: dict[str, Entry]) -> dict[str, str]:
        return owners(entries) | {alias: owner for alias, owner in self._aliases.items() if owner in entries}

    def _usable(self, entries: dict[str, Entry]) -> dict[str, str]:
        """To a caller, the models that it may not use do not exist."""
        may_use = current_caller().may_use
        return {name: entry for name, entry in self._owners(entries).items() if may_use(name, entries[entry].owner)}

    def _describe(self, name: str, entries: dict[str, Entry], retry: bool) -> ModelInfo | None:
        """Without `retry`, an error is raised once, and then None is returned until the entry or its files change."""
        entry, flags = flattened(entries[name], entries, self.registry), self._shared_flags
        if self.first_name in (name, *entry.aliases):
            flags = self._flags
        elif entries[name].parent and owners(entries).get(self.first_name or "") == entry.parent:
            flags = self._inherited_flags  # or they would not share a load
        lora = flags.lora or entry.settings.lora
        state = entry, _weights_stamp(entry.path(self.registry)), adapter_stamp(Path(lora)) if lora else 0
        known_state, model = self._described.get(name, (None, None))
        if state != known_state or (retry and not model):
            model = None
            try:
                model = describe_entry(name, entry, self.registry, flags)
                model = replace(model, owner=entry.owner, parent=entry.parent)
            finally:
                self._described[name] = state, model
        return model

    def _entries(self) -> dict[str, Entry]:
        with self._lock:
            if (stamp := stamp_of(self.registry)) != self._stamp:
                self._stamp = stamp
                try:
                    self._registered = read_registry(self.registry)
                except RegistryError as error:
                    log.error("The last good registry stays in use. %s", error)
            return self._registered | self._unregistered

    def _unknown(self, name: str, problem: str) -> UnknownModel:
        known = ", ".join(self._usable(self._registered | self._unregistered)) or "none"
        return UnknownModel(f"The model {name!r} {problem}. Register it with create_model.py. Known models: {known}.")


def _weights_stamp(path: Path) -> int:
    try:
        return open_source(path).stamp
    except BatchingError:
        return 0
