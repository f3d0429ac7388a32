"""The models that a server offers: those in the registry, the one that --model names, and those a program adds."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from batching.checkpoint.gguf.files import model_name
from batching.checkpoint.gguf.source import forget_headers
from batching.checkpoint.source import open_source
from batching.errors import BatchingError, InvalidRequest, ModelError, RegistryError, UnknownModel, Unloaded
from batching.registry import hub
from batching.registry.adapters import adapter_stamp
from batching.registry.inheritance import Inheritance, describe_entry, save_adapter, without_folder
from batching.registry.json_file import may_pass, stamp_of
from batching.registry.ownership import narrowest, owner_of_files
from batching.registry.paths import expand, resolve
from batching.registry.store import Entry, canonical, editing, entry_names, read_registry
from batching.settings import SINGLE_MODEL_SETTINGS, ModelSettings
from batching.types.caller import current_caller
from batching.types.model import ModelInfo

log = logging.getLogger(__name__)

_MOST_NAMES_IN_AN_ERROR = 50


class _Description(NamedTuple):
    state: tuple[Entry, int, int]  # the flattened entry, and the stamps of its weights and its adapter
    model: ModelInfo | None
    problem: str = ""  # why there is no model


def _weights_stamp(path: Path) -> int:
    try:
        return open_source(path).stamp
    except BatchingError:
        return 0


class Catalog:
    """It finds and describes models by name, and follows the registry file as that changes."""

    def __init__(self, registry: Path, flags: ModelSettings, first: str | None) -> None:
        self.registry = registry
        self._flags = flags
        self._shared_flags = ModelSettings(**flags.model_dump(exclude_unset=True, exclude=set(SINGLE_MODEL_SETTINGS)))
        self._inherited_flags = ModelSettings(**flags.model_dump(exclude_unset=True, exclude={"lora"}))
        self._lock = threading.Lock()
        self._stamp = stamp_of(self.registry)
        self._registry_problem = ""
        # These three are replaced and never changed, which tells when to index them again.
        self._registered = read_registry(registry)
        self._unregistered: dict[str, Entry] = {}
        self._aliases: dict[str, str] = {}  # those that a program added, each with its entry's name
        self._indexed: tuple[object, object, object] = None, None, None
        self._index = Inheritance({}, registry)
        self._described: dict[str, _Description] = {}
        self._left_out: dict[str, str] = {}  # of the last listing, each with its problem
        self._listing: asyncio.Task[list[ModelInfo]] | None = None
        self._download: asyncio.Task[None] | None = None
        self._turned_away: asyncio.Future[None] | None = None
        self._needs_download = False
        self.first_name: str | None = None
        if first is not None:
            self.first_name = self._name_first(first)

    async def find(self, name: str | None) -> ModelInfo:
        wanted = canonical(name) if name else self.first_name
        if wanted is None:
            raise InvalidRequest("model: Field required, as the server was started without --model", "model")
        if self._needs_download and wanted == self.first_name:
            await self._wait_for_download(wanted)
        return await asyncio.to_thread(self._find, wanted, is_default=not name)

    async def all(self) -> list[ModelInfo]:
        """Aliases too. Callers share a listing: the first reads every header, and must not use up the threads."""
        if self._listing and not self._listing.done():  # it may have begun before a change to the registry
            await asyncio.wait([self._listing])
        if not self._listing or self._listing.done():
            self._listing = asyncio.create_task(asyncio.to_thread(self._describe_all))
        return list(await asyncio.shield(self._listing))

    def entry_name(self, name: str) -> str:
        """Of the entry that answers to this name or alias."""
        lineage = self._lineage()
        if canonical(name) not in lineage.names:
            raise self._unknown(name, "does not exist")
        return lineage.names[canonical(name)]

    def check_aliases(self, aliases: Iterable[str]) -> None:
        if taken := self._lineage().entries.keys() & aliases:
            raise RegistryError(f"{min(taken)!r} is the name of a model, so it cannot be an alias.")

    def with_owner_kept(self, name: str, entry: Entry) -> Entry:
        return self._lineage().with_owner_kept(name, entry)

    def add(self, name: str, entry: Entry, is_registered: bool) -> None:
        """In place of whatever had that name, or those aliases."""
        with self._lock:
            others = {each: old for each, old in self._unregistered.items() if each != name}
            self._unregistered = others if is_registered else others | {name: entry}
            self._aliases = self._aliases | dict.fromkeys((name, *entry.aliases), name)

    def register_adapter(self, name: str, folder: Path, parent: str, owner: str | None) -> None:
        """With its base, if that is not registered. Doing it again changes nothing. The owner "" is the admins."""
        entries, parent = self._lineage().entries, self.entry_name(parent)
        parent = entries[parent].parent or parent
        base = entries[parent] if parent in self._unregistered else None
        if base:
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

    def point(self, alias: str, name: str) -> None:
        with self._lock:
            self._aliases = self._aliases | {alias: name}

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
        if canonical(given) in entry_names(self._registered):
            return canonical(given)
        if (path := expand(given)).exists():
            # The last part as typed: a link keeps its own name.
            return self._add_unregistered(model_name(Path(os.path.normpath(path.absolute())).name), path)
        if not hub.is_hub_id(given):
            raise self._unknown(given, "is not a registered name, a folder, a GGUF file or a Hugging Face id")
        self._needs_download = True
        return canonical(given)

    def _add_unregistered(self, name: str, path: Path) -> str:
        if name in entry_names(self._registered):
            log.warning("%s is served as %s, in place of the registered model of that name.", path, name)
        self._unregistered = {name: Entry(model_dir=resolve(path), created=int(time.time()))}
        return name

    def _find(self, name: str, is_default: bool = False) -> ModelInfo:
        lineage = self._lineage()
        if not self._may_use(name, lineage):
            if is_default:  # its name may be private
                raise UnknownModel("The request names no model, and this key has no default one. See /v1/models.")
            raise self._unknown(name, "does not exist")
        model = self._describe(lineage.names[name], lineage)
        return model if name == model.name else replace(model, name=name)

    def _describe_all(self) -> list[ModelInfo]:
        lineage, before = self._lineage(), dict(self._described)
        weights_stamp = cache(_weights_stamp)  # many adapters have one base
        models, left_out = {}, {}
        for name in lineage.entries:
            try:
                models[name] = self._describe(name, lineage, weights_stamp, retry=False)
            except Exception as error:  # no entry, however odd, may hide the others
                left_out[name] = str(error)
                if self._left_out.get(name) != left_out[name]:
                    is_ours = isinstance(error, BatchingError | OSError)
                    log.warning("%s is left out of the list of models: %s", name, error, exc_info=not is_ours)
        self._left_out = left_out
        for name in before.keys() - lineage.entries.keys():
            self._described.pop(name, None)
        if self._described != before:
            forget_headers()
        return [replace(models[entry], name=name) for name, entry in lineage.names.items() if entry in models]

    def _may_use(self, name: str, lineage: Inheritance) -> bool:
        """To a caller, the models that it may not use do not exist."""
        entry_name = lineage.names.get(name)
        if entry_name is None:
            return False
        return current_caller().may_use(name, self._owner(entry_name, lineage))

    def _owner(self, name: str, lineage: Inheritance) -> str | None:
        lora = self._flags_of(name, lineage).lora
        return narrowest([lineage.owner(name), owner_of_files(Path(lora)) if lora else None])

    def _flags_of(self, name: str, lineage: Inheritance) -> ModelSettings:
        first, parent = lineage.names.get(self.first_name or ""), lineage.entries[name].parent
        if self.first_name and name == first:
            return self._flags
        if self.first_name and parent and lineage.names.get(parent) == first:
            return self._inherited_flags  # or they would not share a load
        return self._shared_flags

    def _describe(
        self, name: str, lineage: Inheritance, weights_stamp: Callable[[Path], int] = _weights_stamp, retry: bool = True
    ) -> ModelInfo:
        """Without `retry`, files that were found wanting are read again only once they or the entry have changed."""
        entry, flags = lineage.flattened(name), self._flags_of(name, lineage)
        if flags.lora:
            entry = entry.model_copy(update={"owner": self._owner(name, lineage)})
        lora = flags.lora or entry.settings.lora
        state = entry, weights_stamp(entry.path(self.registry)), adapter_stamp(Path(lora)) if lora else 0
        known = self._described.get(name)
        if known and known.state == state:
            if known.model:
                return known.model
            if not retry:
                raise ModelError(known.problem)
        try:
            model = replace(describe_entry(name, entry, self.registry, flags), owner=entry.owner, parent=entry.parent)
        except Exception as error:
            if not may_pass(error):
                self._described[name] = _Description(state, None, str(error))
            raise
        self._described[name] = _Description(state, model)
        return model

    def _lineage(self) -> Inheritance:
        """Of all models, as they are now. Unless something has changed, it costs one look at the registry's stamp."""
        with self._lock:
            self._follow_registry()
            sources = self._registered, self._unregistered, self._aliases
            if any(now is not then for now, then in zip(sources, self._indexed, strict=True)):
                self._index, self._indexed = self._indexed_with(sources[1]), sources
            return self._index

    def _indexed_with(self, unregistered: dict[str, Entry]) -> Inheritance:
        """An unregistered model that stands in for a registered one is as private as that."""
        registered = Inheritance(self._registered, self.registry)
        standing_in = {
            name: registered.with_owner_kept(name, entry)
            for name, entry in unregistered.items()
            if name in registered.names and entry.owner is None
        }
        lineage = Inheritance(self._registered | unregistered | standing_in, self.registry)
        lineage.names |= {alias: name for alias, name in self._aliases.items() if name in lineage.entries}
        return lineage

    def _follow_registry(self) -> None:
        stamp = stamp_of(self.registry)
        if stamp == self._stamp:
            return
        try:
            self._registered = read_registry(self.registry)
        except RegistryError as error:
            if str(error) != self._registry_problem:
                log.error("The last good registry stays in use. %s", error)
            self._registry_problem = str(error)
            if may_pass(error):
                return
        else:
            self._registry_problem = ""
        self._stamp = stamp

    def _unknown(self, name: str, problem: str) -> UnknownModel:
        lineage, hint = self._lineage(), "/v1/models lists the known ones."
        if len(lineage.names) <= _MOST_NAMES_IN_AN_ERROR:
            usable = [each for each in lineage.names if self._may_use(each, lineage)]
            hint = f"Known models: {', '.join(usable) or 'none'}."
        return UnknownModel(f"The model {name!r} {problem}. Register it with create_model.py. {hint}")
