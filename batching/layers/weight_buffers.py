"""A model's weights are views into a few flat buffers, apart from the allocator's churn during a load."""

from collections.abc import Callable

import torch
from torch import Tensor

from batching.ops.cpu.pages import ask_for_huge_pages

_ALIGNMENT_BYTES = 256
_MAX_SLAB_BYTES = 1 << 30


class WeightBuffers:
    def __init__(self, device: torch.device, expected_bytes: int) -> None:
        self._device = device
        self._missing_bytes = expected_bytes
        self._least_slab_bytes = expected_bytes // 256
        self._unused: list[Tensor] = []  # the tail of each slab
        self._slabs: list[Tensor] = []
        self.host_copy: list[Tensor] = []

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self._slabs))

    def sleep(self, to_host: Callable[[Tensor], Tensor]) -> None:
        """Every view stays valid across a sleep, though its address changes."""
        self.host_copy = self.host_copy or [to_host(slab) for slab in self._slabs]
        for slab in self._slabs:
            slab.untyped_storage().resize_(0)

    def wake(self) -> None:
        for slab, copy in zip(self._slabs, self.host_copy, strict=True):
            slab.untyped_storage().resize_(len(slab))
            slab.copy_(copy, non_blocking=True)

    def keep(self, tensor: Tensor) -> Tensor:
        return self.allocate(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def allocate(self, size_bytes: int) -> Tensor:
        size = -(-size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        self._unused.sort(key=len)  # the tightest fit
        slab = next((index for index, tail in enumerate(self._unused) if len(tail) >= size), -1)
        if slab < 0:
            self._unused.append(torch.empty(self._slab_bytes(size), dtype=torch.uint8, device=self._device))
            self._slabs.append(self._unused[-1])
            ask_for_huge_pages(self._unused[-1])
            self._missing_bytes -= len(self._unused[-1])
        place, self._unused[slab] = self._unused[slab][:size_bytes], self._unused[slab][size:]
        return place

    def _slab_bytes(self, size: int) -> int:
        """Tails are lost. So slabs shrink towards the end, and a tensor that would be one of only a few is alone."""
        wanted = max(self._least_slab_bytes, min(64 * size, self._missing_bytes // 4))
        count = min(wanted, _MAX_SLAB_BYTES) // size
        return size * (count if count >= 16 else 1)
