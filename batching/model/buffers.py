"""A model's weights are views into a few flat buffers, apart from the allocator's churn during a load."""

import torch
from torch import Tensor

_ALIGNMENT_BYTES = 256
_MAX_SLAB_BYTES = 256 << 20


class WeightBuffers:
    def __init__(self, device: torch.device, expected_bytes: int) -> None:
        self._device = device
        self._slab_bytes = min(_MAX_SLAB_BYTES, expected_bytes // 8)
        self._unused: list[Tensor] = []  # the tail of each slab

    def keep(self, tensor: Tensor) -> Tensor:
        size = -(-tensor.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        slab = next((index for index, tail in enumerate(self._unused) if len(tail) >= size), -1)
        if slab < 0:
            # A whole number of such tensors: layers repeat, so little of a slab is left over.
            slab_bytes = max(1, self._slab_bytes // size) * size
            self._unused.append(torch.empty(slab_bytes, dtype=torch.uint8, device=self._device))
        place, self._unused[slab] = self._unused[slab][: tensor.nbytes], self._unused[slab][size:]
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)
