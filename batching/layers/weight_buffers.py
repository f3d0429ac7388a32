"""Holds a model's weights in a few flat slabs, apart from the allocator's churn during a load."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from batching.ops.cpu.pages import ask_for_huge_pages

_ALIGNMENT_BYTES = 256
_MAX_SLAB_BYTES = 1 << 30


class WeightBuffers:
    """WeightBuffers give out views into their slabs, and move the slabs to host memory while the model sleeps."""

    def __init__(self, device: torch.device, expected_bytes: int) -> None:
        self._device = device
        self._remaining_bytes = expected_bytes  # that no slab has been made for yet
        self._min_slab_bytes = expected_bytes // 256
        self._tails: list[Tensor] = []  # the unused part of each slab
        self.slabs: list[Tensor] = []
        self.host_copy: list[Tensor] = []

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.slabs))

    def sleep(self, to_host: Callable[[Tensor], Tensor]) -> None:
        """Every view stays valid across a sleep, though its address changes."""
        if not self.host_copy:
            self.host_copy = [to_host(slab) for slab in self.slabs]
        for slab in self.slabs:
            slab.untyped_storage().resize_(0)

    def wake(self) -> None:
        for slab, copy in zip(self.slabs, self.host_copy, strict=True):
            slab.untyped_storage().resize_(len(slab))
            slab.copy_(copy, non_blocking=True)

    def keep(self, tensor: Tensor) -> Tensor:
        """Returns a copy that lies in a slab."""
        return self.allocate(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def allocate(self, size_bytes: int) -> Tensor:
        aligned_bytes = math.ceil(size_bytes / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        index = self._find_tail(aligned_bytes)
        tail = self._tails[index]
        self._tails[index] = tail[aligned_bytes:]
        return tail[:size_bytes]

    def _find_tail(self, size: int) -> int:
        """The index of the tightest fit, which is a new slab if no tail has room."""
        self._tails.sort(key=len)
        for index, tail in enumerate(self._tails):
            if len(tail) >= size:
                return index
        slab = torch.empty(self._slab_bytes(size), dtype=torch.uint8, device=self._device)
        ask_for_huge_pages(slab)
        self.slabs.append(slab)
        self._tails.append(slab)
        self._remaining_bytes -= len(slab)
        return len(self._tails) - 1

    def _slab_bytes(self, size: int) -> int:
        """Tails are wasted. So slabs shrink towards the end, and a tensor that would be one of only a few is alone."""
        wanted = max(self._min_slab_bytes, min(64 * size, self._remaining_bytes // 4))
        count = min(wanted, _MAX_SLAB_BYTES) // size
        return size * (count if count >= 16 else 1)
