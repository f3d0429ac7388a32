"""Experts in plain torch: one matmul for each expert that was chosen. The choice is read on the host."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from batching.ops.matmul.base import ExpertMatmul, Matmul, side_by_side
from batching.ops.quantized import Matrix, Quantized
from batching.ops.reference.moe import Routes


def natural(
    matrices: Sequence[Matrix], quantized: Callable[[Sequence[Quantized]], Matmul], dense: Callable[[Tensor], Matmul]
) -> Matmul:
    """One matmul for an expert's matrices, which takes its input in natural order."""
    tensors = [matrix for matrix in matrices if isinstance(matrix, Tensor)]
    parts = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
    if not parts:
        return dense(torch.cat(tensors) if tensors[1:] else tensors[0])
    if not tensors and all(part.order is None for part in parts):
        return quantized(parts)
    if len(matrices) > 1:
        return side_by_side([natural([matrix], quantized, dense) for matrix in matrices])
    matmul, order = quantized(parts), parts[0].order
    return lambda x: matmul(x[:, order])


def looped(matmuls: Sequence[Matmul], bias: Tensor | None) -> ExpertMatmul:
    def multiply(x: Tensor, routes: Routes) -> Tensor:
        experts, slots = routes.experts.flatten().sort()
        total = len(slots)
        # Slots without an expert come first. If all are such, expert 0 runs on one, to give the result its width.
        skipped = min(int((experts < 0).sum()), total - 1)
        experts, slots = experts[skipped:].clamp(min=0), slots[skipped:]
        chosen, counts = experts.unique_consecutive(return_counts=True)
        shares = x[slots // (total // len(x))].split(counts.tolist())
        found = torch.cat([matmuls[expert](share) for expert, share in zip(chosen.tolist(), shares, strict=True)])
        out = found.new_zeros(total, found.shape[1])
        return out.index_copy_(0, slots, found if bias is None else found + bias[experts])

    return multiply
