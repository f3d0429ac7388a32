"""An MoE matmul in plain torch: a loop with one matmul for each expert that was chosen. It reads routes on the host."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from batching.ops.matmul.base import ExpertMatmul, ExpertWeights, Matmul, concatenate_matmuls
from batching.ops.quantized import Matrix, QuantizedMatrix
from batching.ops.reference.moe import Routes

_BuildQuantized = Callable[[Sequence[QuantizedMatrix]], Matmul]
_BuildDense = Callable[[Tensor], Matmul]


def looped_experts(experts: ExpertWeights, build_quantized: _BuildQuantized, build_dense: _BuildDense) -> ExpertMatmul:
    matmuls = [_one_expert(matrices, build_quantized, build_dense) for matrices in experts.by_expert()]
    bias = experts.bias  # the closure must not keep the checkpoint's matrices alive
    return lambda x, routes: multiply_in_a_loop(x, routes, lambda expert, rows: matmuls[expert](rows), bias)


def multiply_in_a_loop(
    x: Tensor, routes: Routes, multiply_one: Callable[[int, Tensor], Tensor], bias: Tensor | None
) -> Tensor:
    """`multiply_one` takes an expert, and the rows that go to it."""
    slot_experts, slots = routes.experts.flatten().sort()
    slot_count = len(slots)
    # Slots without an expert come first. If all are such, expert 0 runs on one, to give the result its width.
    skipped = min(int((slot_experts < 0).sum()), slot_count - 1)
    slot_experts = slot_experts[skipped:].clamp(min=0)
    slots = slots[skipped:]

    chosen, counts = slot_experts.unique_consecutive(return_counts=True)
    slots_per_row = slot_count // len(x)
    inputs = x[slots // slots_per_row].split(counts.tolist())
    results = torch.cat([multiply_one(expert, rows) for expert, rows in zip(chosen.tolist(), inputs, strict=True)])
    out = results.new_zeros(slot_count, results.shape[1])
    if bias is not None:
        results = results + bias[slot_experts]
    return out.index_copy_(0, slots, results)


def _one_expert(matrices: Sequence[Matrix], build_quantized: _BuildQuantized, build_dense: _BuildDense) -> Matmul:
    """One matmul for an expert's matrices, which takes its input in natural order."""
    dense = [matrix for matrix in matrices if isinstance(matrix, Tensor)]
    quantized = [matrix for matrix in matrices if isinstance(matrix, QuantizedMatrix)]
    if not quantized:
        return build_dense(torch.cat(dense) if len(dense) > 1 else dense[0])
    if not dense and all(matrix.order is None for matrix in quantized):
        return build_quantized(quantized)
    if len(matrices) > 1:
        return concatenate_matmuls([_one_expert([matrix], build_quantized, build_dense) for matrix in matrices])
    matmul = build_quantized(quantized)
    order = quantized[0].order
    return lambda x: matmul(x[:, order])
