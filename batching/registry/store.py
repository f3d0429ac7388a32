"""The registry file."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ConfigDict

from batching.errors import RegistryError
from batching.registry.edited import EditedJson, locked, write_whole
from batching.registry.ollama.imported import Imported
from batching.registry.paths import expand, resolve
from batching.settings import ModelSettings, Record, listed

VERSION = 1


def canonical(name: str) -> str:
    return name.removesuffix(":latest")


def checked_name(text: str) -> str:
    if not re.fullmatch(r"[^\s:]+(:[^\s:]+)?", text):
        raise RegistryError(f"{text!r} is not name[:tag], without spaces")
    return canonical(text)


class Entry(Record):
    model_config = ConfigDict(extra="forbid")

    model_dir: Path
    parent: Annotated[str, AfterValidator(canonical)] | None = None  # if so, `model_dir` holds an adapter for it
    base_fingerprint: str | None = None  # of weights that its adapter may run on, besides those it was trained on
    source: str | None = None  # where it was downloaded from, or which program's store has it
    created: int = 0  # Unix seconds
    aliases: Annotated[tuple[Annotated[str, AfterValidator(canonical)], ...], BeforeValidator(listed)] = ()
    owner: str | None = None  # see ownership.py
    settings: ModelSettings = ModelSettings()
    ollama: Imported = Imported()

    def path(self, registry: Path) -> Path:
        return resolve(registry.parent / expand(self.model_dir))


class _Contents(Record):
    model_config = ConfigDict(extra="forbid")

    version: int
    models: dict[str, Entry]


def owners(entries: dict[str, Entry]) -> dict[str, str]:
    """The name of the entry that answers to each name and alias."""
    return {each: name for name, entry in entries.items() for each in (name, *entry.aliases)}


def read_registry(path: Path) -> dict[str, Entry]:
    if not os.path.lexists(path):
        return {}
    file = EditedJson(path)
    entries = file.as_record(_Contents, VERSION, "registry").models
    if clash := _clash(entries):
        raise file.fault(["models", clash[0]], clash[1])
    return {canonical(name): entry for name, entry in entries.items()}


@contextmanager
def editing(path: Path) -> Iterator[dict[str, Entry]]:
    """The entries, to change under a lock."""
    with locked(path) as target:
        entries = read_registry(target)
        yield entries
        if clash := _clash(entries):
            raise RegistryError(f"{clash[1]} Choose another name, or free this one with --remove.")
        write_whole(target, _Contents(version=VERSION, models=entries).model_dump_json(indent=2, exclude_unset=True))


def _clash(entries: dict[str, Entry]) -> tuple[str, str] | None:
    taken: dict[str, str] = {}
    for name, entry in entries.items():
        for each in (canonical(name), *entry.aliases):
            if taken.setdefault(each, name) != name:
                return name, f"{each!r} cannot name both {taken[each]} and {name}."
    return None
