"""What create_model.py does to the registry, and what it says."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from batching.checkpoint.source import open_source
from batching.cli.fit import describe_fit
from batching.errors import ModelError, RegistryError, UnknownModel
from batching.registry import hub, s3
from batching.registry.downloads import Check, Downloads
from batching.registry.entry_index import EntryIndex
from batching.registry.fingerprint import fingerprint
from batching.registry.importers.scan import Found
from batching.registry.ownership import EVERYONE, audience
from batching.registry.paths import expand, resolve
from batching.registry.store import Entry, editing, entry_names, read_registry
from batching.registry.support import check_config, check_support
from batching.server.preflight import check_servable, flatten_candidate
from batching.settings import ModelSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Registrar:
    """A Registrar changes and shows one registry, and tells what fits on one machine."""

    registry: Path
    device: str | None
    memory_limit_gib: float | None
    gpu_split: tuple[float, ...] = ()

    def obtain(self, source: str, settings: ModelSettings) -> dict[str, object]:
        """The fields of an entry that say where its files are."""
        if source.startswith("s3://"):
            fetch: Callable[[str, Downloads, Check], Path] = s3.fetch
        elif hub.is_remote(source):
            fetch = hub.fetch
        else:
            return {"model_dir": resolve(expand(source)), "source": None}
        path = fetch(source, Downloads(self.registry), lambda config: check_config(config, settings))
        print(f"The files of {source} are in {path}")
        return {"model_dir": path, "source": source}

    def save(self, name: str, change: Callable[[Entry | None], Entry], owner: str | None, rebase: bool) -> None:
        """Without an `owner` it keeps its own. `rebase` lets its adapter run on the weights that its base has now."""
        with editing(self.registry) as entries:
            before = entries.get(name)
            if owner is None:
                entries[name] = EntryIndex(entries, self.registry).with_owner_kept(name, change(before))
            else:
                entries[name] = change(before).model_copy(update={"owner": owner})
                self._check_owner(name, entries)
            if rebase:
                entries[name] = self._rebased(name, entries)
            report = self.examine(name, entries[name])
        print(f"{'Updated' if before else 'Registered'} {name} in {self.registry}\n{report}")
        if before:
            self._delete_unused_download(before)

    def add_new(self, found: Found) -> None:
        """An entry is never replaced. One that follows a program's store moves on when the store drops its files."""
        added = skipped = 0
        for name, read in found:
            try:
                report = self._add_found(name, read())
            except ModelError as error:
                print(f"Skipped {name}: {error}")
                skipped += 1
            else:
                print(f"Registered {name}\n{report}")
                added += 1
        print(f"{added} registered in {self.registry}, and {skipped} skipped.")

    def remove(self, name: str) -> None:
        with editing(self.registry) as entries:
            entry_name = self.entry_name(name)
            entry = entries[entry_name]
            is_alias = name != entry_name
            lost = (name,) if is_alias else (name, *entry.aliases)
            if children := [child for child, each in entries.items() if each.parent in lost]:
                raise RegistryError(f"{name} is the parent of {', '.join(children)}. Remove its adapters first.")
            if is_alias:
                aliases = tuple(alias for alias in entry.aliases if alias != name)
                entries[entry_name] = entry.model_copy(update={"aliases": aliases})
            else:
                del entries[name]
        print(f"Removed {name}, an alias of {entry_name}" if is_alias else f"Removed {name}")
        self._delete_unused_download(entry)

    def list(self) -> None:
        entries = read_registry(self.registry)
        index = EntryIndex(entries, self.registry)
        labels = {name: _label(name, entries[name]) for name in sorted(entries)}
        width = max(map(len, labels.values()), default=0)
        for name, label in labels.items():
            path = entries[name].path(self.registry)
            owner = index.owner(name)
            missing = "" if os.path.exists(path) else "  (missing)"  # noqa: PTH110 - it never raises
            private = "" if owner is None else f"  (private to {audience(owner)})"
            print(f"{label:{width}}  {path}{missing}{private}")
        if not entries:
            print(f"{self.registry} has no models. Add one with --model-dir, or try --scan.")

    def show(self, name: str) -> None:
        name = self.entry_name(name)
        entry = read_registry(self.registry)[name]
        print(name, entry.model_dump_json(indent=2, exclude_unset=True, exclude_none=True))
        try:
            print(self.examine(name, entry))
        except ModelError as error:
            print(f"It cannot be served: {error}")

    def entry_name(self, name: str) -> str:
        """Of the entry that answers to this name or alias."""
        names = entry_names(read_registry(self.registry))
        if name not in names:
            raise UnknownModel(f"{name} is not in {self.registry}. --list shows what is; --model-dir adds a model.")
        return names[name]

    def examine(self, name: str, entry: Entry) -> str:
        """Raises for a model that could not be served."""
        entry = flatten_candidate(name, entry, self.registry)
        model = check_servable(name, entry, self.registry)
        is_native = check_support(open_source(model.weights.path), model.settings)
        lines = [describe_fit(model, self.device, self.memory_limit_gib, self.gpu_split)]
        if adapter := model.adapter:
            lines.append(f"Its adapter has rank {adapter.rank}, on {len(adapter.parts)} projections.")
        if entry.owner is not None:
            lines.append(f"It is private to {audience(entry.owner)}. --update {name} --share opens it to every key.")
        if imported := [field for field, value in entry.ollama if value]:
            lines.append(f"From Ollama: {', '.join(imported)}.")
        if entry.ollama.template and not model.settings.template:
            lines.append("Chats use the model's own template; --template ollama chooses the imported one.")
        if model.pooling:
            lines.append(f"It is an embedding model, with {model.pooling} pooling.")
        elif not is_native:
            lines.append("It is of no native family, so transformers runs it, more slowly.")
        if entry.ollama.hints:
            lines.append(f"Not needed here: {', '.join(entry.ollama.hints)}.")
        if unused := ", ".join(entry.ollama.unsupported_params):
            log.warning("%s: Ollama's %s cannot be applied, as this server has no such setting.", name, unused)
        return "\n".join(lines)

    def _add_found(self, name: str, entry: Entry) -> str:
        with editing(self.registry) as entries:
            entry_name = entry_names(entries).get(name)
            if entry_name is not None:
                before = entries[entry_name]
                old_path = before.path(self.registry)
                follows_same_store = entry_name == name and before.source and before.source == entry.source
                if not follows_same_store or old_path.exists():
                    raise ModelError(f"That name is registered already, for {old_path}.")
                entry = before.model_copy(update={"model_dir": entry.model_dir, "ollama": entry.ollama})
            entries[name] = entry.model_copy(update={"created": entry.created or int(time.time())})
            return self.examine(name, entry)

    def _check_owner(self, name: str, entries: dict[str, Entry]) -> None:
        entry = entries[name]
        wanted_owner = None if entry.owner == EVERYONE else entry.owner
        owner = EntryIndex(entries, self.registry).owner(name)
        if owner != wanted_owner:
            raise RegistryError(
                f"{name} would be private to {audience(owner)}, as its parent is private. Share {entry.parent} first, "
                "or give both one owner."
            )

    def _rebased(self, name: str, entries: dict[str, Entry]) -> Entry:
        flat = EntryIndex(entries, self.registry).flattened(name)
        if not flat.settings.lora:
            raise RegistryError(f"--rebase is for an adapter, and {name} has none.")
        return entries[name].model_copy(update={"base_fingerprint": fingerprint(flat.path(self.registry))})

    def _delete_unused_download(self, entry: Entry) -> None:
        downloads = Downloads(self.registry)
        download = downloads.holding(entry.path(self.registry))
        if download is None:
            return
        with editing(self.registry) as entries:  # so that no entry starts to use it meanwhile
            in_use = [each.path(self.registry) for each in entries.values()]
            in_use += [expand(each.settings.template) for each in entries.values() if each.settings.template]
            if download not in map(downloads.holding, in_use):
                downloads.delete(download)
                print(f"Deleted the download in {download}")


def _label(name: str, entry: Entry) -> str:
    return f"{name} ({', '.join(entry.aliases)})" if entry.aliases else name
