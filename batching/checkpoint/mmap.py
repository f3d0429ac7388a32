"""Gives one stored tensor's bytes at a time, mapped if that is safe, so that loading it is a single pass over them.

Touching a mapped page that has been cut off its file ends the process (SIGBUS), and `cp` cuts a file before it writes.
So a tensor is mapped only under a lease, which makes such a writer wait.
"""

import mmap
import os
import signal
import sys
import weakref
from contextlib import suppress
from typing import BinaryIO

import numpy as np
import psutil
import torch
from torch import Tensor

from batching.checkpoint.file_range import FileRange
from batching.errors import ModelError
from batching.ops.cpu.pages import ask_for_huge_pages, page_in


def read_bytes(stored: FileRange) -> Tensor:
    data = ask_for_huge_pages(torch.empty(stored.size_bytes, dtype=torch.uint8))
    stored.read_into(data.numpy().data)
    return data


def map_bytes(stored: FileRange, spares_page_cache: bool = False) -> Tensor:
    """A private view, which is unmapped with its last tensor, or else a copy.

    Nothing that outlives the load may keep it. `spares_page_cache` suits a file that is read once, in order.
    """
    skipped = stored.offset % mmap.ALLOCATIONGRANULARITY
    try:
        with stored.path.open("rb") as file:
            is_leased = take_read_lease(file)
            file_bytes = os.fstat(file.fileno()).st_size
            if not is_leased or file_bytes < stored.offset + stored.size_bytes:
                data = read_bytes(stored)  # which raises if the file is cut short
                if spares_page_cache:
                    _evict_from_page_cache(stored, file_bytes)
                return data
            length = skipped + stored.size_bytes
            mapping = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=stored.offset - skipped)
    except OSError as error:
        raise ModelError(f"Cannot read {stored.path}: {error}") from None
    if spares_page_cache:
        weakref.finalize(mapping, _evict_from_page_cache, stored, file_bytes).atexit = False
    return page_in(torch.from_numpy(np.frombuffer(mapping, np.uint8, offset=skipped)))


def take_read_lease(file: BinaryIO) -> bool:
    """Whether writers must now wait until the file is closed and unmapped, or for Linux's lease-break-time of 45 s.

    Linux refuses for another user's file, for one that a writer has open or waits for, and on some file systems.
    """
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        # This signal announces a writer. SIGIO, the default, would end the process.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    return True


def _evict_from_page_cache(done: FileRange, file_bytes: int) -> None:
    """Drops a tensor that has been read, if the page cache will not hold the file beside its copy.

    Linux would otherwise evict the very parts that come next.
    """
    unread_bytes = file_bytes - done.offset
    if hasattr(os, "posix_fadvise") and psutil.virtual_memory().available < file_bytes + unread_bytes:
        with suppress(OSError), done.path.open("rb") as file:
            os.posix_fadvise(file.fileno(), done.offset, done.size_bytes, os.POSIX_FADV_DONTNEED)
