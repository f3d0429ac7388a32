"""Pages and snapshots as files, in a folder that only the user can read."""

import asyncio
import logging
import os
import re
import struct
import tempfile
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


class DiskCache:
    """The event loop owns the index. One thread makes all file operations, so they happen in order."""

    def __init__(self, parent: Path, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._folder = parent / "prompts"
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.chmod(0o700)
            for draft in self._folder.glob("*.kv-draft"):
                draft.unlink(missing_ok=True)
            found = [(path.stat(), path.stem) for path in self._folder.glob("*.kv")]
        except OSError as error:
            raise BatchingError(f"Cannot use --cache-dir {parent}: {error}") from None
        self._sizes = OrderedDict(
            (bytes.fromhex(stem), status.st_size)
            for status, stem in sorted(found, key=lambda each: each[0].st_mtime_ns)
            if re.fullmatch("[0-9a-f]{66}", stem)
        )
        self._bytes, self._unwritten_bytes = sum(self._sizes.values()), 0
        self._thread = ThreadPoolExecutor(1, "disk")
        self._warned: set[str] = set()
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
        self._sizes[key] = _HEADER.size + len(contents)
        self._bytes += self._sizes[key]
        self._trim()
        if key in self._sizes:
            written: Future[None] = self._thread.submit(self._write, key, contents)
            self._unwritten_bytes += len(contents)
            if self._unwritten_bytes > _MOST_UNWRITTEN_BYTES:
                await asyncio.wrap_future(written)
                self._unwritten_bytes = 0

    def touch(self, key: bytes) -> None:
        self._sizes.move_to_end(key)
        self._thread.submit(os.utime, self._path(key))

    def close(self) -> None:
        self._thread.shutdown()

    def _trim(self) -> None:
        while self._bytes > self.limit_bytes:
            self._remove(next(iter(self._sizes)))

    def _remove(self, key: bytes) -> None:
        self._bytes -= self._sizes.pop(key, 0)
        self._thread.submit(self._path(key).unlink, missing_ok=True)

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{key.hex()}.kv"

    def _read(self, key: bytes) -> bytes | None:
        with suppress(OSError), self._path(key).open("rb") as file:
            header, contents = file.read(_HEADER.size), file.read()
            if header == _HEADER.pack(_MAGIC, _VERSION, key, zlib.crc32(contents)):
                return contents
        self._warn_once(
            "reading", f"{self._path(key)} is missing, damaged or foreign, so its tokens are computed anew."
        )
        return None

    def _write(self, key: bytes, contents: bytes) -> None:
        try:
            # Readable by the user alone, and gone unless it was written whole.
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".kv-draft", delete=False) as draft:
                try:
                    draft.writelines((_HEADER.pack(_MAGIC, _VERSION, key, zlib.crc32(contents)), contents))
                    draft.close()
                    Path(draft.name).replace(self._path(key))
                finally:
                    Path(draft.name).unlink(missing_ok=True)
        except OSError as error:
            self._warn_once("writing", f"The prompt cache cannot be written to {self._folder}: {error}")

    def _warn_once(self, topic: str, message: str) -> None:
        log.log(logging.DEBUG if topic in self._warned else logging.WARNING, "%s", message)
        self._warned.add(topic)
