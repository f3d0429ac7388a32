"""Tells cheaply whether files have changed. Every request asks, as a model is served from its files as they are."""

import hashlib
import time
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

_SETTLED_S = 2  # a change sooner after another may leave a folder's date as it is


def stamp_of(path: Path) -> tuple[int, ...]:
    """A value that changes when the file does, even if its mtime is put back. It is empty for a missing file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ()
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size


def files_stamp(paths: Iterable[Path]) -> int:
    """A number that changes when one of the files is written, replaced, added or removed."""
    stamps = sorted((path.name, stamp_of(path)) for path in paths)
    digest = hashlib.sha256(repr(stamps).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def list_folder(folder: Path, pattern: str = "*") -> tuple[Path, ...]:
    """What a folder holds, sorted, or nothing if it is missing. It is listed again only after it has changed."""
    stamp = stamp_of(folder)
    if not stamp:
        return ()
    _, modified_ns, changed_ns, _ = stamp
    age_s = time.time() - max(modified_ns, changed_ns) / 1e9
    return _cached_listing(folder, pattern, stamp) if age_s > _SETTLED_S else _listing(folder, pattern)


def _listing(folder: Path, pattern: str) -> tuple[Path, ...]:
    return tuple(sorted(folder.glob(pattern)))


@lru_cache(maxsize=1024)
def _cached_listing(folder: Path, pattern: str, stamp: tuple[int, ...]) -> tuple[Path, ...]:
    return _listing(folder, pattern)
