"""Matmuls of unquantized weights in torch, and the backend that dequantizes weights at load to use them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.matmul.base import Matmul, MatmulTarget
from batching.ops.quantized import QuantizedMatrix


def keeps_half_weights(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether fbgemm can multiply fp32 activations by fp16 weights: at one row, that is thrice as fast as fp32."""
    if device.type != "cpu" or dtype != torch.float32:
        return False
    is_vectorized = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_vectorized and "fbgemm" in torch.backends.quantized.supported_engines


def dense_matmul(weight: Tensor, target: MatmulTarget) -> Matmul:
    """`weight` is [outputs, inputs], on any device."""
    if weight.element_size() == 2 and keeps_half_weights(target.device, target.dtype):
        packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)
        multiply = torch.ops.quantized.linear_dynamic_fp16.default
        return lambda x: multiply(x, packed)
    kept = target.keep(weight.to(target.dtype))
    return lambda x: F.linear(x, kept)


class DequantizedMatmulBackend:
    """A DequantizedMatmulBackend dequantizes weights to 16 bits once, which trades memory for speed."""

    def __init__(self, target: MatmulTarget) -> None:
        self._target = target

    def unsupported_reason(self, parts: Sequence[QuantizedMatrix]) -> str | None:
        return None

    def build(self, parts: Sequence[QuantizedMatrix]) -> Matmul:
        slices = []
        for part in parts:
            for columns in part.column_slices():
                slices.append(part.dequantize(columns).half().T)
        return dense_matmul(torch.cat(slices), self._target)
