"""Entries that are an adapter on another entry, their parent."""

import hashlib
import time
from pathlib import Path

from batching.errors import ModelError, RegistryError
from batching.records import ModelInfo
from batching.registry.adapters import check_base
from batching.registry.describe import describe_model
from batching.registry.paths import expand, resolve
from batching.registry.store import Entry, editing, owners
from batching.settings import ModelSettings


def flattened(entry: Entry, entries: dict[str, Entry], registry: Path) -> Entry:
    """An adapter's entry becomes its parent's with --lora. One with --lora gets a parent, if its base has a name."""
    if entry.parent:
        parent = owners(entries).get(entry.parent, "")
        if not (base := entries.get(parent)) or base.parent:
            return entry
        settings = ModelSettings.layered(ModelSettings(lora=str(entry.path(registry))), entry.settings, base.settings)
        inherited = {"model_dir": base.model_dir, "ollama": entry.ollama.over(base.ollama), "settings": settings}
        owner = base.owner if entry.owner is None else entry.owner
        return entry.model_copy(update=inherited | {"parent": parent, "owner": owner})
    if not entry.settings.lora:
        return entry
    plain = (name for name, each in entries.items() if not each.settings.lora and each.owner in (None, entry.owner))
    twins = (name for name in plain if entries[name].model_dir == entry.model_dir)
    settings = entry.settings.model_copy(update={"lora": str(registry.parent / expand(entry.settings.lora))})
    return entry.model_copy(update={"settings": settings, "parent": next(twins, None)})


def describe_entry(name: str, flat: Entry, registry: Path, *flags: ModelSettings) -> ModelInfo:
    if flat.parent and not flat.settings.lora:
        raise ModelError(f"The parent of {name}, {flat.parent}, is not in {registry}, or is an adapter itself.")
    model = describe_model(name, flat.path(registry), flat.created, *flags, flat.settings, imported=flat.ollama)
    if model.adapter:
        check_base(name, model.adapter.path.parent, model.weights.path, flat.base_fingerprint)
    return model


def save_adapter(registry: Path, name: str, adapter: Entry, unregistered_base: Entry | None) -> None:
    with editing(registry) as entries:
        parent = str(adapter.parent)
        if base := unregistered_base:
            known = entries.get(owners(entries).get(parent, ""))
            if known and (known.path(registry), known.settings) != (base.path(registry), base.settings):
                parent += "-" + hashlib.sha256(repr((base.model_dir, base.settings)).encode()).hexdigest()[:6]
            if parent not in owners(entries):
                entries[parent] = base
        if name in entries and entries[name].path(registry) != adapter.path(registry):
            raise RegistryError(f"{name} is registered already, for {entries[name].path(registry)}.")
        adapter = adapter.model_copy(update={"parent": parent, "created": int(time.time())})
        describe_entry(name, flattened(entries.setdefault(name, adapter), entries, registry), registry)


def own_files(entry: Entry, registry: Path) -> list[Path]:
    """Its weights or adapter, and the adapter that --lora adds."""
    lora = entry.settings.lora
    return [entry.path(registry), *([resolve(registry.parent / expand(lora))] if lora else [])]


def without_folder(entries: dict[str, Entry], registry: Path, folder: Path) -> dict[str, Entry]:
    """The entries that have none of their own files under `folder`."""
    folder = folder.resolve()
    return {
        name: entry
        for name, entry in entries.items()
        if not any(path.is_relative_to(folder) for path in own_files(entry, registry))
    }
