"""Offloaded pages and snapshots as files, in a folder that only the user can read."""

import asyncio
import errno
import logging
import os
import re
import struct
import time
import zlib
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from batching.atomic import TEMPORARY_SUFFIX, atomic_write
from batching.errors import BatchingError
from batching.logs import WarnOnce

log = logging.getLogger(__name__)

_MAGIC = b"batching"
_VERSION = 1
_HEADER = struct.Struct("<8sI33sI")  # the magic, the version, the key, and the contents' CRC-32
_ENTRY_NAME = re.compile(r"[0-9a-f]{66}\.kv")
_TEMPORARY_SUFFIXES = TEMPORARY_SUFFIX, ".kv-draft"  # a crash of an earlier release left the second
_ABANDONED_S = 600  # a younger temporary file may be another server's
_MAX_UNWRITTEN_BYTES = 1 << 30
_SCANS_PER_LIMIT = 8  # one after each eighth of the limit is written

_Index = OrderedDict[bytes, int]  # each file's size by its key, least recently used first


class DiskCache:
    """A DiskCache keeps one file for each key, and evicts the least recently used beyond its limit.

    The event loop owns the index. One thread makes all file operations, so they happen in order.

    Servers may share the folder. A file appears whole or not at all, any may be gone when it is wanted, and the folder
    is scanned again now and then, so that the limit holds for all of them together.
    """

    def __init__(self, parent: Path, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._folder = parent / "prompts"
        self._warn_once = WarnOnce(log)
        self._index = _Index()
        try:
            self._make_folder()
            self._index = self._scan_folder()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise BatchingError(f"Cannot use --cache-dir {parent}: {error}") from None
        self._total_bytes = sum(self._index.values())
        self._unwritten_bytes = 0
        self._scan: Future[_Index] | None = None
        self._put_since_scan: dict[bytes, int] = {}  # since the last scan began
        self._bytes_since_scan = 0
        self._thread = ThreadPoolExecutor(1, "disk")
        self._evict_to_limit()

    def __contains__(self, key: bytes) -> bool:
        return key in self._index

    async def get(self, key: bytes) -> bytes | None:
        contents = await asyncio.wrap_future(self._thread.submit(self._read, key))
        if contents is None:
            self._evict(key)
        return contents

    async def put(self, key: bytes, contents: bytes) -> None:
        """Waits for the disk only if it has fallen far behind."""
        self._refresh_index()
        size_bytes = _HEADER.size + len(contents)
        self._total_bytes += size_bytes - self._index.pop(key, 0)
        self._index[key] = size_bytes
        self._put_since_scan[key] = size_bytes
        self._bytes_since_scan += size_bytes
        self._evict_to_limit()
        if key not in self._index:  # it alone is over the limit
            return
        written: Future[None] = self._thread.submit(self._write, key, contents)
        self._unwritten_bytes += len(contents)
        if self._unwritten_bytes > _MAX_UNWRITTEN_BYTES:
            await asyncio.wrap_future(written)
            self._unwritten_bytes = 0

    def touch(self, key: bytes) -> None:
        """Makes it the last to be evicted."""
        self._index.move_to_end(key)
        self._thread.submit(_touch, self._path(key))

    def close(self) -> None:
        self._thread.shutdown()

    def _refresh_index(self) -> None:
        """Takes over the last scan once it is done, and begins the next when that is due."""
        if self._scan and self._scan.done():
            with suppress(OSError):
                self._index = self._scan.result()
                self._index.update(self._put_since_scan)
                self._total_bytes = sum(self._index.values())
            self._scan = None
        if not self._scan and self._bytes_since_scan > self.limit_bytes // _SCANS_PER_LIMIT:
            self._scan = self._thread.submit(self._scan_folder)
            self._put_since_scan = {}
            self._bytes_since_scan = 0

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.chmod(0o700)

    def _scan_folder(self) -> _Index:
        """It also deletes the temporary files that a crash has left."""
        stat_by_key: dict[bytes, os.stat_result] = {}
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):  # another server was quicker
                if _ENTRY_NAME.fullmatch(path.name):
                    stat_by_key[bytes.fromhex(path.stem)] = path.stat()
                elif path.suffix in _TEMPORARY_SUFFIXES and path.stat().st_mtime < time.time() - _ABANDONED_S:
                    path.unlink()
        oldest_first = sorted(stat_by_key, key=lambda key: (stat_by_key[key].st_mtime_ns, key))
        return _Index((key, stat_by_key[key].st_size) for key in oldest_first)

    def _evict_to_limit(self) -> None:
        while self._total_bytes > self.limit_bytes:
            self._evict(next(iter(self._index)))

    def _evict(self, key: bytes) -> None:
        self._total_bytes -= self._index.pop(key, 0)
        self._put_since_scan.pop(key, None)
        self._thread.submit(self._path(key).unlink, missing_ok=True)

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{key.hex()}.kv"

    def _read(self, key: bytes) -> bytes | None:
        path = self._path(key)
        try:
            with path.open("rb") as file:
                header = file.read(_HEADER.size)
                contents = file.read()
        except FileNotFoundError:  # another server needed the room, or it could not be written
            return None
        except OSError:
            header = contents = b""
        if header == _header(key, contents):
            return contents
        self._warn_once(f"{path} is damaged or foreign, so its tokens are computed anew.", topic="reading")
        return None

    def _write(self, key: bytes, contents: bytes) -> None:
        try:
            if not self._folder.is_dir():  # the disk was full at the start, or the cache was cleared
                self._make_folder()
            with atomic_write(self._path(key), durable=False) as temporary:
                with temporary.open("wb") as file:
                    file.write(_header(key, contents))
                    file.write(contents)
                _touch(temporary)
        except OSError as error:
            self._warn_once(f"The prompt cache cannot be written to {self._folder}: {error}", topic="writing")


def _header(key: bytes, contents: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, _VERSION, key, zlib.crc32(contents))


def _touch(path: Path) -> None:
    """The file system's own clock is too coarse to keep files in order of use."""
    now_ns = time.time_ns()
    os.utime(path, ns=(now_ns, now_ns))
