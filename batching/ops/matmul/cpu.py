"""Matmuls on a CPU, by the C kernels in ops/cpu."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from batching.ops.cpu import runs, strips
from batching.ops.cpu.matmul import CpuMatmul, CpuTable, HostMatrix
from batching.ops.matmul.base import ExpertMatmul, ExpertWeights, Matmul, Target, outputs_of
from batching.ops.quantized import Matrix, Quantized


class CpuMatmulBackend:
    """Builds a model's matmuls, for quantized weights and for plain ones, each held at its stored size."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def objection(self, parts: Sequence[Matrix]) -> str | None:
        return next(filter(None, map(_objection, parts)), None)

    def build(self, parts: Sequence[Matrix]) -> Matmul:
        return CpuMatmul([[self._lay_out(part, outputs_of(part))] for part in parts], self._target.precise)

    def build_table(self, matrix: Matrix) -> CpuTable | None:
        """None unless single outputs can be read from its layout."""
        if _objection(matrix) or (isinstance(matrix, Quantized) and not matrix.blocks):
            return None
        return CpuTable(self._lay_out(matrix, outputs_of(matrix)), self._target.precise)

    def objection_to_experts(self, experts: ExpertWeights) -> str | None:
        return self.objection(list(chain(*experts.projections)))

    def build_experts(self, experts: ExpertWeights) -> ExpertMatmul:
        projections = list(zip(experts.projections, experts.widths, strict=True))
        bias = None if experts.bias is None else experts.bias.float().contiguous()
        orders, *others = (_orders(pieces, width) for pieces, width in projections)
        if all(map(orders.equal, others)):
            laid_out = [[self._lay_out(piece, width) for piece in pieces] for pieces, width in projections]
            return CpuMatmul(laid_out, self._target.precise, self._target.keep(orders) if len(orders) else None, bias)

        # Activations are rounded in one order, so projections that differ in theirs cannot share a call.
        biases = [None] * len(projections) if bias is None else bias.split(experts.widths, dim=1)
        apart = [
            self.build_experts(ExpertWeights([pieces], experts.count, own_bias))
            for pieces, own_bias in zip(experts.projections, biases, strict=True)
        ]
        return lambda x, routes: torch.cat([matmul(x, routes) for matmul in apart], dim=1)

    def _lay_out(self, matrix: Matrix, outputs: int) -> HostMatrix:
        if isinstance(matrix, Tensor):
            return strips.of_floats(matrix, outputs, self._target)
        if matrix.blocks:
            return strips.of_blocks(matrix.blocks, outputs, self._target)
        return runs.of_runs(matrix, outputs, self._target)


def _objection(matrix: Matrix) -> str | None:
    if isinstance(matrix, Quantized):
        return None if matrix.blocks else runs.objection(matrix)
    if matrix.dtype not in strips.FLOAT_TYPES or matrix.shape[1] % 8:
        return f"a matrix has {matrix.shape[1]} inputs in {matrix.dtype}"
    return None


def _orders(pieces: Sequence[Matrix], width: int) -> Tensor:
    """[experts, inputs], or empty if all take their inputs in natural order."""
    own = [piece.order if isinstance(piece, Quantized) else None for piece in pieces]
    inputs = max(0 if order is None else len(order) for order in own)
    if not inputs:
        return torch.empty(0, dtype=torch.int32)
    natural = torch.arange(inputs, dtype=torch.int32)
    of_pieces = torch.stack([natural if order is None else order for order in own])
    return of_pieces.repeat_interleave(torch.tensor([outputs_of(piece) // width for piece in pieces]), dim=0)
