"""The matmul backend of a CPU, which runs the C kernels in ops/cpu."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from batching.ops.cpu import runs, strips
from batching.ops.cpu.matmul import CpuEmbeddingTable, CpuMatmul, PackedMatrix
from batching.ops.matmul.base import ExpertMatmul, ExpertWeights, Matmul, MatmulTarget, outputs_of, same_order
from batching.ops.quantized import Matrix, QuantizedMatrix


class CpuMatmulBackend:
    """A CpuMatmulBackend builds matmuls of quantized and of unquantized weights, each held at its stored size."""

    def __init__(self, target: MatmulTarget) -> None:
        self._target = target

    def unsupported_reason(self, parts: Sequence[Matrix]) -> str | None:
        for part in parts:
            if reason := _unsupported_reason(part):
                return reason
        return None

    def build(self, parts: Sequence[Matrix]) -> Matmul:
        projections = [[self._pack(part, outputs_of(part))] for part in parts]
        return CpuMatmul(projections, self._target.precise)

    def build_table(self, matrix: Matrix) -> CpuEmbeddingTable | None:
        """None unless single outputs can be read from its layout, which is so of floats and of ggml's blocks."""
        is_in_runs = isinstance(matrix, QuantizedMatrix) and not matrix.blocks
        if is_in_runs or _unsupported_reason(matrix):
            return None
        return CpuEmbeddingTable(self._pack(matrix, outputs_of(matrix)), self._target.precise)

    def unsupported_experts_reason(self, experts: ExpertWeights) -> str | None:
        return self.unsupported_reason(list(chain(*experts.projections)))

    def build_experts(self, experts: ExpertWeights) -> ExpertMatmul:
        bias = None if experts.bias is None else experts.bias.float().contiguous()
        orders, *other_orders = experts.input_orders()
        if not all(same_order(orders, other) for other in other_orders):
            return self._build_unfused(experts, bias)
        projections = []
        for pieces, width in zip(experts.projections, experts.widths, strict=True):
            projections.append([self._pack(piece, width) for piece in pieces])
        if orders is not None:
            orders = self._target.keep(orders)
        return CpuMatmul(projections, self._target.precise, orders, bias)

    def _build_unfused(self, experts: ExpertWeights, bias: Tensor | None) -> ExpertMatmul:
        """Activations are quantized in one order, so projections that differ in theirs cannot share a call."""
        biases = [None] * len(experts.projections) if bias is None else bias.split(experts.widths, dim=1)
        matmuls = [
            self.build_experts(ExpertWeights([pieces], experts.count, own_bias))
            for pieces, own_bias in zip(experts.projections, biases, strict=True)
        ]
        return lambda x, routes: torch.cat([matmul(x, routes) for matmul in matmuls], dim=1)

    def _pack(self, matrix: Matrix, expert_outputs: int) -> PackedMatrix:
        if isinstance(matrix, Tensor):
            return strips.pack_floats(matrix, expert_outputs, self._target)
        if matrix.blocks:
            return strips.pack_blocks(matrix.blocks, expert_outputs, self._target)
        return runs.pack_runs(matrix, expert_outputs, self._target)


def _unsupported_reason(matrix: Matrix) -> str | None:
    if isinstance(matrix, QuantizedMatrix):
        return None if matrix.blocks else runs.unsupported_reason(matrix)
    if matrix.dtype not in strips.FLOAT_TYPES or matrix.shape[1] % 8:
        return f"a matrix has {matrix.shape[1]} inputs in {matrix.dtype}"
    return None
