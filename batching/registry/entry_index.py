"""What an entry inherits: an adapter's weights and settings from its parent, and any entry's owner."""

import hashlib
import time
from pathlib import Path

from batching.errors import ModelError, RegistryError
from batching.registry.adapters import check_base
from batching.registry.describe import describe_model
from batching.registry.draft_models import with_draft_model_from
from batching.registry.ownership import ADMINS, EVERYONE, job_folder, narrowest, owner_of_files
from batching.registry.paths import expand, resolve
from batching.registry.store import Entry, editing, entry_names
from batching.settings import ModelSettings
from batching.types.model import ModelInfo


class EntryIndex:
    """An EntryIndex is an index of entries, so that no question about one takes a pass over the others."""

    def __init__(self, entries: dict[str, Entry], registry: Path) -> None:
        self.entries = entries
        self._registry = registry
        self.names = entry_names(entries)
        self._bases: dict[tuple[Path, str | None], str] = {}  # the first entry without an adapter, by files and owner
        for name, entry in entries.items():
            if not entry.settings.lora:
                self._bases.setdefault((entry.model_dir, entry.owner), name)

    def owner(self, name: str) -> str | None:
        """An adapter is never open to more tenants than its parent, whose weights and system prompt it uses."""
        entry = self.entries[name]
        own = _own_owner(entry, self._registry)
        if not entry.parent:
            return own
        parent = self._parent(entry)
        if parent is None:  # it may have been private
            return ADMINS if own is None else own
        return narrowest([own, self.owner(parent)])

    def flattened(self, name: str) -> Entry:
        """An adapter's entry becomes its parent's with --lora. One with --lora gets a parent if its base has a name."""
        entry = self.entries[name]
        owner = self.owner(name)
        changes: dict[str, object] = {"owner": owner}
        parent = self._parent(entry)
        if parent is not None:
            base = self.entries[parent]
            lora = ModelSettings(lora=str(entry.path(self._registry)))
            changes["settings"] = ModelSettings.layered(lora, entry.settings, base.settings)
            changes |= {"parent": parent, "model_dir": base.model_dir, "ollama": entry.ollama.over(base.ollama)}
        elif entry.settings.lora and not entry.parent:
            folder = self._registry.parent / expand(entry.settings.lora)
            changes["settings"] = entry.settings.model_copy(update={"lora": str(folder)})
            changes["parent"] = self._named_base(entry.model_dir, owner)
        return entry.model_copy(update=changes)

    def with_owner_kept(self, name: str, entry: Entry) -> Entry:
        """`entry`, fit to take that name: it is open to nobody to whom the name, or its own files, were closed."""
        before_name = self.names.get(name)
        before = self.entries.get(before_name or name)
        if entry.owner is None and before and _jobs(before, self._registry) == _jobs(entry, self._registry):
            entry = _with_owner(entry, before.owner)
        if entry.owner is None:
            entry = _with_owner(entry, _own_owner(entry, self._registry))
        if before_name is None:
            return entry
        parent = self._parent(entry)
        parent_owner = None if parent is None else self.owner(parent)
        owner = narrowest([_own_owner(entry, self._registry), parent_owner])
        kept = narrowest([owner, self.owner(before_name)])
        return entry if kept == owner else _with_owner(entry, kept)

    def _parent(self, entry: Entry) -> str | None:
        """None too if the parent is missing, or is an adapter itself."""
        parent = self.names.get(entry.parent) if entry.parent else None
        return None if parent is None or self.entries[parent].parent else parent

    def _named_base(self, model_dir: Path, owner: str | None) -> str | None:
        """Only a name that this owner may see."""
        candidates = (self._bases.get((model_dir, stated)) for stated in (None, EVERYONE, owner))
        return next((name for name in candidates if name and self.owner(name) in (None, owner)), None)


def describe_entry(name: str, flat: Entry, registry: Path, *flags: ModelSettings) -> ModelInfo:
    if flat.parent and not flat.settings.lora:
        raise ModelError(f"The parent of {name}, {flat.parent}, is not in {registry}, or is an adapter itself.")
    settings = with_draft_model_from(registry.parent, flat.settings)
    model = describe_model(name, flat.path(registry), flat.created, *flags, settings, imported=flat.ollama)
    if model.adapter:
        check_base(name, model.adapter.path.parent, model.weights.path, flat.base_fingerprint)
    return model


def save_adapter(registry: Path, name: str, adapter: Entry, unregistered_base: Entry | None) -> None:
    with editing(registry) as entries:
        parent = str(adapter.parent)
        if unregistered_base:
            parent = _register_base(entries, registry, parent, unregistered_base)
        if name in entries and entries[name].path(registry) != adapter.path(registry):
            raise RegistryError(f"{name} is registered already, for {entries[name].path(registry)}.")
        entries.setdefault(name, adapter.model_copy(update={"parent": parent, "created": int(time.time())}))
        describe_entry(name, EntryIndex(entries, registry).flattened(name), registry)


def _register_base(entries: dict[str, Entry], registry: Path, name: str, base: Entry) -> str:
    """Returns its name, which gets a suffix if another model has it."""
    names = entry_names(entries)
    if name in names:
        namesake = entries[names[name]]
        if namesake.path(registry) != base.path(registry) or namesake.settings != base.settings:
            name += "-" + hashlib.sha256(repr((base.model_dir, base.settings)).encode()).hexdigest()[:6]
    if name not in names:
        entries[name] = base
    return name


def without_folder(entries: dict[str, Entry], registry: Path, folder: Path) -> dict[str, Entry]:
    """The entries that have none of their own files under `folder`."""
    folder = folder.resolve()
    return {
        name: entry
        for name, entry in entries.items()
        if not any(path.is_relative_to(folder) for path in _own_files(entry, registry))
    }


def _own_files(entry: Entry, registry: Path) -> list[Path]:
    """Its weights or adapter, and the adapter that --lora adds."""
    paths = [entry.path(registry)]
    if entry.settings.lora:
        paths.append(resolve(registry.parent / expand(entry.settings.lora)))
    return paths


def _own_owner(entry: Entry, registry: Path) -> str | None:
    """The entry's owner without regard to its parent's."""
    if entry.owner is None:
        return narrowest(map(owner_of_files, _own_files(entry, registry)))
    return None if entry.owner == EVERYONE else entry.owner


def _jobs(entry: Entry, registry: Path) -> set[Path | None]:
    return set(map(job_folder, _own_files(entry, registry))) - {None}


def _with_owner(entry: Entry, owner: str | None) -> Entry:
    return entry if owner is None else entry.model_copy(update={"owner": owner})
