"""The key file: named tenants, each with the hash of its key."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from batching.errors import BatchingError, RegistryError
from batching.registry.json_file import JsonFile, locked, read_edited, stamp_of, write_whole
from batching.registry.paths import expand
from batching.registry.store import canonical
from batching.settings import Record, ServerSettings, listed
from batching.types.caller import Caller

log = logging.getLogger(__name__)

VERSION = 1
KEY_VARIABLE = "BATCHING_API_KEY"
NAME_PATTERN = r"^\w[\w.@-]*$"


class Tenant(Record, extra="forbid"):
    sha256: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, pattern="^[0-9a-fA-F]{64}$")]
    admin: bool = False
    models: Annotated[tuple[Annotated[str, AfterValidator(canonical)], ...] | None, BeforeValidator(listed)] = None


class _Contents(Record, extra="forbid"):
    version: int
    tenants: dict[Annotated[str, Field(pattern=NAME_PATTERN)], Tenant]


def hashed(key: str) -> str:
    """Stored keys are 256 random bits, so a salt or a slow hash would add nothing."""
    return hashlib.sha256(key.encode()).hexdigest()


def read_tenants(path: Path) -> dict[str, Tenant]:
    if not read_edited(path).strip():
        return {}
    file, holders = JsonFile(path), dict[str, str]()
    tenants = file.as_record(_Contents, VERSION, "key file").tenants
    for name, tenant in tenants.items():
        if (holder := holders.setdefault(tenant.sha256, name)) != name:
            raise file.fault(["tenants", name], f"{name} has the same key as {holder}.")
    return tenants


@contextmanager
def editing_tenants(path: Path) -> Iterator[dict[str, Tenant]]:
    with locked(path) as target:
        tenants = read_tenants(target) if target.exists() else {}
        yield tenants
        write_whole(target, _Contents(version=VERSION, tenants=tenants).model_dump_json(indent=2, exclude_unset=True))


def uses_keys(settings: ServerSettings) -> bool:
    """Whether requests need a key. It reads no file."""
    return bool(settings.api_key or settings.key_file or KEY_VARIABLE in os.environ)


class Keyring:
    """A keyring holds the keys that a server accepts now."""

    def __init__(self, settings: ServerSettings) -> None:
        keys = [*settings.api_key, *([os.environ[KEY_VARIABLE]] if KEY_VARIABLE in os.environ else [])]
        # An empty one is mostly a shell variable that was not set, and must not leave the server open.
        if not all(re.fullmatch(r"[!-~]+", key.strip()) for key in keys):
            raise BatchingError(f"A key in --api-key or {KEY_VARIABLE} is empty, or is not ASCII without spaces.")
        self._admins = {hashed(key.strip()): Caller() for key in keys}
        self._path = expand(settings.key_file).absolute() if settings.key_file else None
        self.is_in_use = uses_keys(settings)
        if self.is_in_use and settings.no_auth:
            raise BatchingError(f"--no-auth cannot go with --api-key, --key-file or {KEY_VARIABLE}. Leave one out.")
        self._stamp, self._tenants = (stamp_of(self._path), _callers(self._path)) if self._path else ((), {})
        self._problem: str | None = None

    def holder(self, key: str) -> Caller | None:
        self._refresh()
        digest = hashed(key)
        return self._admins.get(digest) or self._tenants.get(digest)

    def locks_tenants_out(self) -> bool:
        self._refresh()
        return self._problem is not None

    def _refresh(self) -> None:
        """A read that failed is tried again although the file is the same, as the cause may have passed."""
        if not self._path:
            return
        stamp = stamp_of(self._path)
        if stamp == self._stamp and not self._problem:
            return
        self._stamp = stamp
        try:
            self._tenants, self._problem = _callers(self._path), None
        except RegistryError as error:  # keeping the old ones would keep a key that was meant to go
            if str(error) != self._problem:
                log.error("No tenant's key works until the key file is mended. %s", error)
            self._tenants, self._problem = {}, str(error)


def _callers(path: Path) -> dict[str, Caller]:
    return {
        each.sha256: Caller(name, each.admin, None if each.models is None else frozenset(each.models))
        for name, each in read_tenants(path).items()
    }
