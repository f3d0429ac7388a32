"""Reads parts of a file on Hugging Face without downloading it."""

import io
from typing import Any, BinaryIO

_RANGE_BYTES = 1 << 22  # a large vocabulary takes about three
_TIMEOUT_S = 30
_PARTIAL_CONTENT = 206


def open_hub_file(repository: str, revision: str | None, name: str) -> BinaryIO:
    from huggingface_hub import hf_hub_url

    return io.BufferedReader(_RangeReader(hf_hub_url(repository, name, revision=revision)), _RANGE_BYTES)


class _RangeReader(io.RawIOBase):
    """A _RangeReader makes an HTTP range request for each read.

    The library's HfFileSystem needs routes that mirrors lack, and reads a whole file from one that ignores ranges.
    """

    def __init__(self, url: str) -> None:
        from huggingface_hub import get_hf_file_metadata

        self._url = url
        self._size_bytes = get_hf_file_metadata(url).size or 0
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size_bytes}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        end = min(self._position + len(buffer), self._size_bytes)
        if end <= self._position:
            return 0
        headers = build_hf_headers() | {"Range": f"bytes={self._position}-{end - 1}"}
        with get_session().stream("GET", self._url, headers=headers, timeout=_TIMEOUT_S) as response:
            if response.status_code != _PARTIAL_CONTENT:
                raise OSError(f"a request for a part of it got status {response.status_code}")
            data = response.read()
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
