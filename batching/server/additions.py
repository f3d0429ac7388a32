"""Models and aliases that a program adds to its running server."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from batching.errors import RegistryError
from batching.memory.device_probe import probe_devices
from batching.memory.fit import estimate_fit
from batching.registry import hub
from batching.registry.adapters import locate_adapter
from batching.registry.catalog import Catalog
from batching.registry.draft_models import locate_draft_model
from batching.registry.paths import expand, resolve
from batching.registry.store import Entry, checked_name, editing
from batching.registry.support import check_config
from batching.server.preflight import check_servable, flatten_candidate
from batching.settings import ModelSettings, ServerSettings, listed
from batching.text.template import resolve_template_choice


def located(settings: ModelSettings) -> ModelSettings:
    """With the template, the adapter and the draft model named so that they are found from any folder."""
    changes = {}
    if settings.template:
        changes["template"] = resolve_template_choice(settings.template)
    if settings.lora:
        changes["lora"] = locate_adapter(settings.lora)
    if settings.draft_model:
        changes["draft_model"] = locate_draft_model(settings.draft_model)
    return settings.model_copy(update=changes)


@dataclass(frozen=True, slots=True)
class Additions:
    """Additions carries out `Server.add_model` and `Server.add_alias`. Its methods block."""

    catalog: Catalog
    registry: Path
    machine: ServerSettings

    def add_model(self, name: str, source: str, aliases: Sequence[str], settings: ModelSettings, save: bool) -> None:
        name = checked_name(name)
        aliases = tuple(map(checked_name, listed(aliases)))
        check = partial(check_config, settings=settings)
        path = resolve(hub.download(source, check) if hub.is_remote(source) else expand(source))
        entry = Entry(model_dir=path, created=int(time.time()), aliases=aliases, settings=located(settings))
        flat = flatten_candidate(name, entry, self.registry)
        estimate_fit(check_servable(name, flat, self.registry), probe_devices(self.machine))  # raises if it cannot fit
        self.catalog.check_aliases(aliases)
        entry = self.catalog.with_owner_kept(name, entry)
        if save:
            with editing(self.registry) as entries:
                kept = entries[name].aliases if name in entries else ()
                entries[name] = entry.model_copy(update={"aliases": tuple(dict.fromkeys(kept + aliases))})
        self.catalog.add(name, entry, is_registered=save)

    def add_alias(self, alias: str, name: str, save: bool) -> None:
        alias = checked_name(alias)
        name = self.catalog.entry_name(name)
        self.catalog.check_aliases([alias])
        if save:
            with editing(self.registry) as entries:
                if name not in entries:
                    raise RegistryError(f"{name} is not in {self.registry}, so its alias cannot be saved there.")
                aliases = tuple(dict.fromkeys([*entries[name].aliases, alias]))
                entries[name] = entries[name].model_copy(update={"aliases": aliases})
        self.catalog.add_alias(alias, name)
