"""The plain-torch reference of every quantized matmul. Weights stay packed, and are unpacked anew in each call."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from batching.ops.matmul.base import ExpertMatmul, ExpertWeights, Matmul, Target
from batching.ops.matmul.looped import looped, natural
from batching.ops.quantized import Quantized


def multiply(x: Tensor, parts: Sequence[Quantized]) -> Tensor:
    pieces = [x @ part.dequantize(columns).to(x.dtype) for part in parts for columns in part.column_slices()]
    return torch.cat(pieces, dim=1)


def of_experts(experts: ExpertWeights) -> ExpertMatmul:
    """It keeps the pieces where they are."""
    each = [
        natural(matrices, lambda parts: partial(multiply, parts=parts), lambda weight: lambda x: x @ weight.to(x).T)
        for matrices in experts.apart()
    ]
    return looped(each, experts.bias)


class ReferenceMatmulBackend:
    def __init__(self, target: Target) -> None:
        self._keep = target.keep

    def objection(self, parts: Sequence[Quantized]) -> str | None:
        return None

    def build(self, parts: Sequence[Quantized]) -> Matmul:
        kept = [part.copied(self._keep) for part in parts]
        return lambda x: multiply(x, kept)
