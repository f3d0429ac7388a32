"""Writes that only the server's user can read, and that a crash or a full disk leaves whole."""

import asyncio
import errno
import logging
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from batching.types.backend import T

log = logging.getLogger(__name__)

DRAFT_SUFFIX = ".new"
_OLD_SUFFIX = ".old"
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


async def run_to_end(work: Callable[[], T]) -> T:
    """On a thread. A cancelled task waits for it, so that nothing is written after the task has ended."""
    running = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        with suppress(Exception):
            await running
        raise


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explain_disk(error: OSError) -> str:
    """Without the path, which is none of a tenant's business."""
    problem = "is full" if is_disk_full(error) else "cannot be used"
    return f"The server's disk for files and jobs {problem}: {error.strerror or type(error).__name__}."


def append(path: Path, content: bytes) -> None:
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)


def remove(path: Path) -> None:
    """A file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def size_of(path: Path) -> int:
    """A server that holds the store may be removing files meanwhile."""
    size_bytes = 0
    for each in _tree(path):
        with suppress(FileNotFoundError):
            size_bytes += each.stat().st_size if each.is_file() else 0
    return size_bytes


def make_private(path: Path) -> None:
    """With all that lies in it."""
    for each in _tree(path):
        try:
            mode = each.stat().st_mode
            if mode & _OTHERS and (each == path or not each.is_symlink()):
                each.chmod(stat.S_IMODE(mode) & ~_OTHERS)
        except FileNotFoundError:
            pass
        except OSError as error:
            if each == path:
                log.warning("Other users may be able to read %s, whose mode cannot be changed: %s", path, error)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives the path of a draft, a file or a folder, which takes the place of `path` once it is on the disk."""
    draft = path.with_name(path.name + DRAFT_SUFFIX)
    remove(draft)
    try:
        yield draft
        publish(draft, path)
    finally:
        remove(draft)


def publish(draft: Path, path: Path) -> None:
    make_private(draft)
    for each in _tree(draft):
        _sync(each)
    if path.is_dir():  # a rename cannot replace a folder
        old = path.with_name(path.name + _OLD_SUFFIX)
        remove(old)
        path.rename(old)
        try:
            draft.rename(path)
        finally:
            _settle(old)
    else:
        draft.replace(path)
    _sync(path.parent)


def recover(folder: Path) -> None:
    """Clears up after the writes that a crash has cut short."""
    for old in folder.glob(f"*{_OLD_SUFFIX}"):
        _settle(old)
    for draft in folder.glob(f"*{DRAFT_SUFFIX}"):
        remove(draft)


def _settle(old: Path) -> None:
    """The old version goes only if the new one has taken its place."""
    path = old.with_suffix("")
    if path.exists():
        remove(old)
    else:
        old.rename(path)


def _sync(path: Path) -> None:
    if not path.is_dir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # not every file system can sync a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _tree(path: Path) -> Iterator[Path]:
    yield path
    for folder, folders, files in os.walk(path):
        yield from (Path(folder, name) for name in (*folders, *files))
