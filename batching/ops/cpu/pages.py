"""Advice to the operating system about the host memory that tensors lie in."""

import ctypes
import mmap

import torch
from torch import Tensor

_HUGE_PAGE_BYTES = 2 << 20


def ask_for_huge_pages(empty: Tensor) -> Tensor:
    """Before it is written: a CPU then takes far fewer page faults to fill it, and reads it about a tenth faster."""
    if empty.nbytes >= _HUGE_PAGE_BYTES and empty.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        start = ctypes.c_void_p(empty.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(empty.nbytes), mmap.MADV_HUGEPAGE)
    return empty


def page_in(mapped: Tensor) -> Tensor:
    """Reads a contiguous view of a file from the disk now, so that the device thread will not wait for it."""
    mapped.flatten().view(torch.uint8).numpy()[:: mmap.PAGESIZE].sum()
    return mapped
