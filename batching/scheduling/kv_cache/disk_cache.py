"""Pages and snapshots as files, in a folder that only the user can read."""

import asyncio
import errno
import logging
import os
import re
import struct
import tempfile
import time
import zlib
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from batching.errors import BatchingError

log = logging.getLogger(__name__)

_MAGIC, _VERSION = b"batching", 1
_HEADER = struct.Struct("<8sI33sI")  # those two, the key, and the contents' CRC-32
_MOST_UNWRITTEN_BYTES = 1 << 30
_LISTINGS_PER_LIMIT = 8  # one after each eighth of the limit is written
_ABANDONED_S = 600  # a younger draft may be another server's


class DiskCache:
    """The event loop owns the index. One thread makes all file operations, so they happen in order.

    Servers may share the folder. A file appears whole or not at all, any may be gone when it is wanted, and the folder
    is listed again now and then, so that the limit holds for all of them together.
    """

    def __init__(self, parent: Path, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._folder = parent / "prompts"
        self._warned: set[str] = set()
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # used longest ago first
        try:
            self._make_folder()
            self._sizes = self._list()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise BatchingError(f"Cannot use --cache-dir {parent}: {error}") from None
        self._bytes, self._unwritten_bytes = sum(self._sizes.values()), 0
        self._listing: Future[OrderedDict[bytes, int]] | None = None
        self._unlisted: dict[bytes, int] = {}  # put since the last listing began
        self._unlisted_bytes = 0
        self._thread = ThreadPoolExecutor(1, "disk")
        self._trim()

    def __contains__(self, key: bytes) -> bool:
        return key in self._sizes

    async def get(self, key: bytes) -> bytes | None:
        contents = await asyncio.wrap_future(self._thread.submit(self._read, key))
        if contents is None:
            self._remove(key)
        return contents

    async def put(self, key: bytes, contents: bytes) -> None:
        """Waits for the disk only if it has fallen far behind."""
        self._follow_folder()
        size_bytes = _HEADER.size + len(contents)
        self._bytes += size_bytes - self._sizes.pop(key, 0)
        self._sizes[key] = self._unlisted[key] = size_bytes
        self._unlisted_bytes += size_bytes
        self._trim()
        if key in self._sizes:
            written: Future[None] = self._thread.submit(self._write, key, contents)
            self._unwritten_bytes += len(contents)
            if self._unwritten_bytes > _MOST_UNWRITTEN_BYTES:
                await asyncio.wrap_future(written)
                self._unwritten_bytes = 0

    def touch(self, key: bytes) -> None:
        self._sizes.move_to_end(key)
        self._thread.submit(_touch, self._path(key))

    def close(self) -> None:
        self._thread.shutdown()

    def _follow_folder(self) -> None:
        """Takes over the last listing once it is done, and begins the next when that is due."""
        if self._listing and self._listing.done():
            with suppress(OSError):
                self._sizes = self._listing.result()
                self._sizes |= self._unlisted
                self._bytes = sum(self._sizes.values())
            self._listing = None
        if not self._listing and self._unlisted_bytes > self.limit_bytes // _LISTINGS_PER_LIMIT:
            self._listing = self._thread.submit(self._list)
            self._unlisted, self._unlisted_bytes = {}, 0

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.chmod(0o700)

    def _list(self) -> OrderedDict[bytes, int]:
        """It deletes abandoned drafts too."""
        found = []
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):  # another server was quicker
                if re.fullmatch(r"[0-9a-f]{66}\.kv", path.name):
                    status = path.stat()
                    found.append((status.st_mtime_ns, bytes.fromhex(path.stem), status.st_size))
                elif path.suffix == ".kv-draft" and path.stat().st_mtime < time.time() - _ABANDONED_S:
                    path.unlink()
        return OrderedDict((key, size_bytes) for _, key, size_bytes in sorted(found))

    def _trim(self) -> None:
        while self._bytes > self.limit_bytes:
            self._remove(next(iter(self._sizes)))

    def _remove(self, key: bytes) -> None:
        self._bytes -= self._sizes.pop(key, 0)
        self._unlisted.pop(key, None)
        self._thread.submit(self._path(key).unlink, missing_ok=True)

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{key.hex()}.kv"

    def _read(self, key: bytes) -> bytes | None:
        try:
            with self._path(key).open("rb") as file:
                header, contents = file.read(_HEADER.size), file.read()
        except FileNotFoundError:  # another server needed the room, or it could not be written
            return None
        except OSError:
            header = contents = b""
        if header == _HEADER.pack(_MAGIC, _VERSION, key, zlib.crc32(contents)):
            return contents
        self._warn_once("reading", f"{self._path(key)} is damaged or foreign, so its tokens are computed anew.")
        return None

    def _write(self, key: bytes, contents: bytes) -> None:
        try:
            if not self._folder.is_dir():  # the disk was full at the start, or the cache was cleared
                self._make_folder()
            # Readable by the user alone, and gone unless it was written whole.
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".kv-draft", delete=False) as draft:
                try:
                    draft.writelines((_HEADER.pack(_MAGIC, _VERSION, key, zlib.crc32(contents)), contents))
                    draft.close()
                    _touch(Path(draft.name))
                    Path(draft.name).replace(self._path(key))
                finally:
                    Path(draft.name).unlink(missing_ok=True)
        except OSError as error:
            self._warn_once("writing", f"The prompt cache cannot be written to {self._folder}: {error}")

    def _warn_once(self, topic: str, message: str) -> None:
        log.log(logging.DEBUG if topic in self._warned else logging.WARNING, "%s", message)
        self._warned.add(topic)


def _touch(path: Path) -> None:
    """The file system's own clock is too coarse to keep files in order of use."""
    now_ns = time.time_ns()
    os.utime(path, ns=(now_ns, now_ns))
