"""--load-in-4bit and --load-in-8bit: a 16-bit checkpoint whose matrices are rounded on the device as they load."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from batching.checkpoint.base import Checkpoint
from batching.checkpoint.quant import ggml
from batching.checkpoint.quant.packing import output_slices
from batching.layers.specs import EMBEDDINGS, LAYER_EMBEDDINGS, LM_HEAD
from batching.logs import WarnOnce
from batching.ops.cpu.calls import bind_kernel
from batching.ops.cpu.library import unavailable_reason
from batching.ops.cpu.pages import ask_for_huge_pages
from batching.ops.cpu.strips import FLOAT_TYPES
from batching.ops.ggml import Q4_ZERO, block_size
from batching.ops.quantized import Matrix

log = logging.getLogger(__name__)

_GROUP_SIZE = 32
_MIN_SCALE = 2.0**-24  # that float16 holds
_ALWAYS_8_BITS = EMBEDDINGS, LAYER_EMBEDDINGS, LM_HEAD


def _to_8_bits(groups: Tensor) -> Tensor:
    """From [outputs, groups, 32] to the blocks of Q8_0."""
    scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=_MIN_SCALE).half()
    values = (groups / scales).round_().clamp_(-128, 127).char()
    return torch.cat([scales.view(torch.uint8), values.view(torch.uint8)], -1)


def _to_4_bits(groups: Tensor) -> Tensor:
    """Sixteen steps span each group and zero. The scale is then fitted to the chosen steps by least squares."""
    low = groups.amin(-1, keepdim=True).clamp(max=0)
    high = groups.amax(-1, keepdim=True).clamp(min=0)
    step = ((high - low) / 15).clamp(min=_MIN_SCALE)
    zeros = (-low / step).round_()
    fields = (groups / step).round_().add_(zeros).clamp_(0, 15)
    values = fields - zeros
    scales = (values * groups).sum(-1, keepdim=True) / values.square().sum(-1, keepdim=True).clamp(min=1)
    first, second = fields.byte().chunk(2, -1)
    return torch.cat([scales.half().view(torch.uint8), zeros.byte(), first | second << 4], -1)


_QUANTIZERS = {4: (Q4_ZERO, _to_4_bits), 8: ("Q8_0", _to_8_bits)}


def quantize(weight: Tensor, bits: int, device: torch.device, in_c: bool) -> Matrix:
    """`in_c` allows the CPU's kernel, which takes one pass where torch takes a dozen."""
    type_name, reference = _QUANTIZERS[bits]
    outputs, inputs = weight.shape
    row_bytes = inputs // _GROUP_SIZE * block_size(type_name)[1]
    rows = torch.empty(outputs, row_bytes, dtype=torch.uint8, device=device)
    if in_c and rows.is_cpu and weight.dtype in FLOAT_TYPES and not unavailable_reason():
        ask_for_huge_pages(rows)
        weight = weight.contiguous()
        dtype_index = list(FLOAT_TYPES).index(weight.dtype)
        stride_bytes = inputs * weight.itemsize
        bind_kernel("quantize", 7)(weight.data_ptr(), rows.data_ptr(), dtype_index, outputs, inputs, stride_bytes, bits)
    else:
        groups = weight.unflatten(1, (-1, _GROUP_SIZE))
        for chosen in output_slices(outputs, inputs):
            rows[chosen] = reference(groups[chosen].to(device).float()).flatten(1)
    return ggml.decode(type_name, rows, inputs, device)


class RoundedCheckpoint:
    """A RoundedCheckpoint quantizes the matrices of a 16-bit checkpoint, by rounding to nearest."""

    def __init__(self, unquantized: Checkpoint, bits: int, in_c: bool = True) -> None:
        self._unquantized = unquantized
        self._bits = bits
        self._in_c = in_c
        self._warn_once = WarnOnce(log)
        self.formats = frozenset({"rounded"})

    def __contains__(self, name: str) -> bool:
        return name in self._unquantized

    def read(self, name: str, *shape: int) -> Tensor:
        return self._unquantized.read(name, *shape)

    def matrix(self, name: str, inputs: int, outputs: int) -> Callable[[torch.device], Matrix]:
        decode = self._unquantized.matrix(name, inputs, outputs)
        return lambda device: self._quantize(name, decode(device), device)

    def experts(self, name: str, count: int, inputs: int, outputs: int) -> Callable[[torch.device], list[Matrix]]:
        decode = self._unquantized.experts(name, count, inputs, outputs)
        return lambda device: [self._quantize(name, piece, device) for piece in decode(device)]

    def _quantize(self, name: str, weight: Matrix, device: torch.device) -> Matrix:
        if not isinstance(weight, Tensor):  # a draft's files may mix both
            return weight
        inputs = weight.shape[1]
        if inputs % _GROUP_SIZE:
            message = f"Matrices of {inputs} inputs, such as {name}, are not quantized: groups hold {_GROUP_SIZE}."
            self._warn_once(message, topic=inputs)
            return weight
        bits = 8 if name in _ALWAYS_8_BITS else self._bits
        return quantize(weight, bits, device, self._in_c)
