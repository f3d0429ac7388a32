"""The plain-torch reference of every quantized matmul. Weights stay packed, and are dequantized anew in each call."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from batching.ops.matmul.base import ExpertMatmul, ExpertWeights, Matmul, MatmulTarget
from batching.ops.matmul.looped import looped_experts
from batching.ops.quantized import QuantizedMatrix


def multiply(x: Tensor, parts: Sequence[QuantizedMatrix]) -> Tensor:
    results = []
    for part in parts:
        for columns in part.column_slices():
            results.append(x @ part.dequantize(columns).to(x.dtype))
    return torch.cat(results, dim=1)


def expert_matmul(experts: ExpertWeights) -> ExpertMatmul:
    """It reads the weights where they are, and copies none into the weight buffers."""

    def build_quantized(parts: Sequence[QuantizedMatrix]) -> Matmul:
        return partial(multiply, parts=parts)

    def build_dense(weight: Tensor) -> Matmul:
        return lambda x: x @ weight.to(x).T

    return looped_experts(experts, build_quantized, build_dense)


class ReferenceMatmulBackend:
    """A ReferenceMatmulBackend runs any quantized matrix on any device, slowly."""

    def __init__(self, target: MatmulTarget) -> None:
        self._keep = target.keep

    def unsupported_reason(self, parts: Sequence[QuantizedMatrix]) -> str | None:
        return None

    def build(self, parts: Sequence[QuantizedMatrix]) -> Matmul:
        kept = [part.copied(self._keep) for part in parts]
        return lambda x: multiply(x, kept)
