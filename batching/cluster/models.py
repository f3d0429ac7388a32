"""`user_config.models`. The ingress turns it into entries, and those travel with each call to a replica."""

import asyncio
import logging
import time
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from batching.checkpoint.gguf.files import model_name
from batching.checkpoint.safetensors.source import check_whole
from batching.checkpoint.source import open_source
from batching.errors import BatchingError, InvalidRequest, ModelError
from batching.registry import hub, s3
from batching.registry.adapters import CONFIG, TENSORS, locate_adapter
from batching.registry.catalog import Catalog
from batching.registry.downloads import Downloads
from batching.registry.inheritance import Inheritance
from batching.registry.paths import expand, resolve
from batching.registry.store import Entry, canonical, checked_name
from batching.registry.support import check_config, check_support
from batching.server.additions import located
from batching.settings import ModelSettings, explain_all
from batching.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

RETRY_S = 60.0
_ENTRIES = TypeAdapter(dict[str, Entry])


class _Listed(ModelSettings):
    model_source: str
    model_id: str | None = None
    parent: str | None = None  # if so, the source holds an adapter for it
    owner: str | None = None  # as in the registry


def _read(given: Any) -> tuple[str, Entry]:
    listed = _Listed.model_validate({"model_source": given} if isinstance(given, str) else given)
    source = listed.model_source
    last_part = source.rstrip("/").rpartition("/")[2].partition("@")[0]
    settings = ModelSettings(**listed.model_dump(exclude_unset=True, include=set(ModelSettings.model_fields)))
    entry = Entry(model_dir=Path(), source=source, parent=listed.parent, owner=listed.owner, settings=settings)
    return checked_name(listed.model_id or model_name(last_part)), entry


def _obtain(entry: Entry, registry: Path) -> Entry:
    """With its files on this machine. It blocks."""
    source, downloads = str(entry.source), Downloads(registry)

    def check(config: dict[str, Any]) -> None:
        check_config(config, entry.settings)

    if source.startswith("s3://") and entry.parent:
        path = s3.fetch(source, downloads, check, lambda *_: ([], [CONFIG, TENSORS])).parent
    elif source.startswith("s3://"):
        path = s3.fetch(source, downloads, check)
    elif entry.parent:
        path = Path(locate_adapter(source))
    elif hub.is_hub_id(source) and not expand(source).exists():
        path = hub.fetch(source, downloads, check)
    elif not (path := resolve(expand(source))).exists():
        raise ModelError(f"{path} does not exist on this machine.")
    return entry.model_copy(update={"model_dir": path})


class Listing(Catalog):
    """The ingress's models: the registry's, and the listed ones as their files arrive."""

    def __init__(self, registry: Path, flags: ModelSettings) -> None:
        super().__init__(registry, flags, None)
        self.offer = b"{}"  # for `Offered.take`
        self._wanted: dict[str, tuple[Entry, asyncio.Task[None], asyncio.Event]] = {}

    def change(self, user_config: Any) -> None:
        """Returns at once. A model whose entry has changed is served as before until its new files are here."""
        config = user_config or {}
        models = (config.get("models") or []) if isinstance(config, dict) and set(config) <= {"models"} else None
        if not isinstance(models, list):
            raise BatchingError("user_config must hold a list under `models`, and nothing else.")
        entries: dict[str, Entry] = {}
        for given in models:
            try:
                name, entry = _read(given)
                if entries.setdefault(name, entry) is not entry:
                    raise InvalidRequest(f"An earlier entry has the id {name}. Give this one a model_id.")
            except (BatchingError, ValidationError) as error:
                problem = explain_all(error) if isinstance(error, ValidationError) else error
                log.warning("user_config.models: %r is skipped: %s", given, problem)
        for name, (entry, task, tried) in list(self._wanted.items()):
            if entries.get(name) != entry:
                task.cancel()
                tried.set()
                del self._wanted[name]
        for name in self._unregistered.keys() - entries.keys():
            self._set(name, None)
        for name in (name for name in entries if name not in self._wanted):
            tried = asyncio.Event()
            self._wanted[name] = entries[name], asyncio.create_task(self._bring(name, entries[name], tried)), tried

    async def settled(self, name: str | None = None) -> None:
        """Waits for the first try at that model, or at all."""
        for each in [canonical(name)] if name else list(self._wanted):
            while each in self._wanted and each not in self._unregistered and not self._wanted[each][2].is_set():
                await self._wanted[each][2].wait()

    async def _bring(self, name: str, listed: Entry, tried: asyncio.Event) -> None:
        said = None
        while True:
            try:
                entry = await asyncio.to_thread(_obtain, listed, self.registry)
                if (base := self._wanted.get(entry.parent or "")) and not base[0].parent:
                    await base[2].wait()
                self._set(name, await asyncio.to_thread(self._checked, name, entry))
                log.info("%s is served from %s.", name, entry.model_dir)
                return
            except Exception as error:
                self._set(name, None)
                if said != (said := str(error)):
                    is_ours = isinstance(error, BatchingError)
                    log.warning("user_config.models: %s is skipped: %s", name, error, exc_info=not is_ours)
            finally:
                tried.set()
            await asyncio.sleep(RETRY_S)  # a store may have been out of reach, or an upload unfinished

    def _checked(self, name: str, entry: Entry) -> Entry:
        entry = entry.model_copy(update={"created": int(time.time()), "settings": located(entry.settings)})
        model = self._describe(name, Inheritance(self._lineage().entries | {name: entry}, self.registry))
        check_support(source := open_source(model.weights.path), model.settings)
        check_whole(source.path)
        Tokenizer(source)
        return entry

    def _set(self, name: str, entry: Entry | None) -> None:
        others = {each: old for each, old in self._unregistered.items() if each != name}
        self._unregistered = others | ({name: entry} if entry else {})
        self.offer = _ENTRIES.dump_json(self._unregistered, exclude_unset=True)


class Offered(Catalog):
    """A replica's models. Where it cannot see the ingress's files, it fetches those that it is asked for."""

    def __init__(self, registry: Path, flags: ModelSettings) -> None:
        super().__init__(registry, flags, None)
        self._offer = b"{}"
        self._fetches: dict[tuple[str | None, Path], asyncio.Task[Entry]] = {}

    def take(self, offer: bytes) -> None:
        if offer != self._offer:
            self._offer = offer
            self._place()

    async def fetch(self, name: str) -> None:
        """The model's files, and those of its parent."""
        entry = self._lineage().entries.get(name)
        for each in filter(None, map(self._unregistered.get, (name, (entry and entry.parent) or ""))):
            if not await asyncio.to_thread(each.model_dir.exists):
                key = each.source, each.model_dir
                if key not in self._fetches or self._fetches[key].done():
                    self._fetches[key] = asyncio.create_task(asyncio.to_thread(_obtain, each, self.registry))
                await asyncio.shield(self._fetches[key])
                self._place()

    def _place(self) -> None:
        entries = _ENTRIES.validate_json(self._offer)
        for name, entry in entries.items():
            if (task := self._fetches.get((entry.source, entry.model_dir))) and task.done() and not task.exception():
                entries[name] = entry.model_copy(update={"model_dir": task.result().model_dir})
        self._unregistered = entries
