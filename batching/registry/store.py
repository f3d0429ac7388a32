"""The registry file."""

import json
import os
from pathlib import Path

from filelock import FileLock
from pydantic import ConfigDict, ValidationError

from batching.errors import RegistryError
from batching.settings import ModelSettings, Record, explain_all

VERSION = 1


class Entry(Record):
    model_config = ConfigDict(extra="forbid")

    model_dir: Path
    created: int = 0  # Unix seconds
    settings: ModelSettings = ModelSettings()


class _Contents(Record):
    model_config = ConfigDict(extra="forbid")

    version: int
    models: dict[str, Entry]


def canonical(name: str) -> str:
    return name.removesuffix(":latest")


def read_registry(path: Path) -> dict[str, Entry]:
    try:
        stored = json.loads(path.read_bytes())
        if isinstance(stored, dict) and str(stored.get("version", VERSION)) != str(VERSION):
            raise RegistryError(
                f"{path} has format version {stored['version']}, and this release reads version {VERSION}. Upgrade."
            )
        return {canonical(name): entry for name, entry in _Contents.model_validate(stored).models.items()}
    except FileNotFoundError:
        return {}
    except ValidationError as error:
        raise RegistryError(f"{path} is not a valid registry: {explain_all(error)}") from None
    except (OSError, ValueError) as error:
        raise RegistryError(f"Cannot read {path}: {error}") from None


def register(path: Path, name: str, entry: Entry) -> None:
    """Add or replace an entry. A reader, or a crash, sees the whole old file or the whole new one."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path = path.resolve()  # replace a link's target, not the link
        with FileLock(f"{path}.lock"):
            contents = _Contents(version=VERSION, models=read_registry(path) | {canonical(name): entry})
            draft = path.with_name(f"{path.name}.new")
            with draft.open("w", encoding="utf-8") as file:
                file.write(contents.model_dump_json(indent=2, exclude_unset=True) + "\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise RegistryError(f"Cannot write {path}: {error}") from None
