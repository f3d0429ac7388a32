"""Who may use a model.

An owner is a tenant's name, ADMINS, or None for a model that is open to all. Admins may use every model.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from batching.checkpoint.safetensors.source import read_json
from batching.errors import ModelError
from batching.registry.paths import resolve

ADMINS = ""  # the tenant of --api-key, and of everyone while no keys are set
EVERYONE = "*"  # as an entry's `owner`, where leaving it out would make the entry its job's tenant's

_JOB_PREFIX = "ftjob-"


def narrowest(owners: Iterable[str | None]) -> str | None:
    """The owner of something that is made of these owners' parts."""
    tenants = set(owners) - {None}
    if len(tenants) > 1:
        return ADMINS
    return next(iter(tenants), None)


def job_folder(path: Path) -> Path | None:
    """The folder of the fine-tuning job in which `path` lies, under whichever registry."""
    target = path.resolve() if os.path.isfile(path) else resolve(path)  # noqa: PTH113
    for depth, part in enumerate(target.parts, 1):
        if part.startswith(_JOB_PREFIX):
            return Path(*target.parts[:depth])
    return None


def owner_of_files(path: Path) -> str | None:
    """What a job made is its tenant's. While the job's record cannot be read, it is the admins'."""
    folder = job_folder(path)
    if folder is None:
        return None
    try:
        tenant = read_json(folder / "job.json").get("tenant")
    except ModelError:
        return ADMINS
    return tenant if isinstance(tenant, str) else ADMINS


def audience(owner: str | None) -> str:
    if owner is None:
        return "everyone"
    return "admins" if owner == ADMINS else f"{owner} and admins"
