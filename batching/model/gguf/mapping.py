"""Maps one tensor of a GGUF file at a time, so that loading it is a single pass over its bytes."""

import mmap
import os
import weakref
from contextlib import suppress

import numpy as np
import psutil
import torch
from torch import Tensor

from batching.errors import ModelError
from batching.ops.cpu.pages import page_in
from batching.registry.gguf.header import Stored


def map_bytes(stored: Stored) -> Tensor:
    """A private view, which is unmapped with its last tensor. Nothing that outlives the load may keep it."""
    skipped = stored.offset % mmap.ALLOCATIONGRANULARITY
    try:
        with stored.path.open("rb") as file:
            file_bytes = os.fstat(file.fileno()).st_size
            if file_bytes < stored.offset + stored.size_bytes:
                raise ModelError(f"{stored.path} was cut short while it was being read. Download it again.")
            length, offset = skipped + stored.size_bytes, stored.offset - skipped
            mapping = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=offset)
    except OSError as error:
        raise ModelError(f"Cannot read {stored.path}: {error}") from None
    weakref.finalize(mapping, _spare_the_unread, stored, file_bytes).atexit = False
    return page_in(torch.from_numpy(np.frombuffer(mapping, np.uint8, offset=skipped)))


def _spare_the_unread(done: Stored, file_bytes: int) -> None:
    """If the page cache will not hold the file beside its copy, Linux would evict the very parts that come next."""
    unread_bytes = file_bytes - done.offset
    if hasattr(os, "posix_fadvise") and psutil.virtual_memory().available < file_bytes + unread_bytes:
        with suppress(OSError), done.path.open("rb") as file:
            os.posix_fadvise(file.fileno(), done.offset, done.size_bytes, os.POSIX_FADV_DONTNEED)
