"""Matmuls of 16-bit weights, and the widening of quantized ones to them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.matmul.base import Matmul, Target
from batching.ops.quantized import Quantized


def _keeps_half_weights(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether fbgemm can multiply fp32 activations by fp16 weights: at one row, that is thrice as fast as fp32."""
    vectorized = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    available = vectorized and "fbgemm" in torch.backends.quantized.supported_engines
    return device.type == "cpu" and dtype == torch.float32 and available


def dense_matmul(weight: Tensor, target: Target) -> Matmul:
    """`weight` is [outputs, inputs], on any device."""
    if weight.element_size() == 2 and _keeps_half_weights(target.device, target.dtype):
        packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)
        multiply = torch.ops.quantized.linear_dynamic_fp16.default
        return lambda x: multiply(x, packed)
    kept = target.keep(weight.to(target.dtype))
    return lambda x: F.linear(x, kept)


class DequantizedMatmulBackend:
    def __init__(self, target: Target) -> None:
        self._target = target

    def objection(self, parts: Sequence[Quantized]) -> str | None:
        return None

    def build(self, parts: Sequence[Quantized]) -> Matmul:
        pieces = [part.dequantize(columns).half().T for part in parts for columns in part.column_slices()]
        return dense_matmul(torch.cat(pieces), self._target)
