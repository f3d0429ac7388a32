"""What a family of matmuls provides."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from batching.ops.ggml import GRID_TYPES
from batching.ops.quantized import Blocks, Matrix, Quantized
from batching.ops.reference.moe import Routes

# [tokens, inputs], with inputs in the weights' stored order, to a contiguous [tokens, outputs].
Matmul = Callable[[Tensor], Tensor]
# [tokens, inputs] or [slots, inputs], with inputs in their natural order, to [slots, outputs].
# A slot whose expert is -1 is skipped, and its outputs are undefined.
ExpertMatmul = Callable[[Tensor, Routes], Tensor]


@dataclass(frozen=True, slots=True)
class Target:
    """Where matmuls will run."""

    device: torch.device
    dtype: torch.dtype
    processors: int
    capability: tuple[int, int]
    keep: Callable[[Tensor], Tensor]  # copies a tensor into the model's weight buffers
    precise: bool = False  # activations may not be rounded to 8 bits
    untouched: Callable[[int], Tensor] | None = None  # gives bytes in those buffers without writing to them

    def allocate(self, size_bytes: int) -> Tensor:
        """Room in those buffers, for a caller that writes every byte of it."""
        return self.untouched(size_bytes) if self.untouched else self.reserve(torch.uint8, size_bytes)

    def reserve(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Room in those buffers, to be filled in place."""
        return self.keep(torch.zeros((), dtype=dtype, device=self.device).expand(shape))


def outputs_of(matrix: Matrix) -> int:
    return len(matrix) if isinstance(matrix, Tensor) else matrix.outputs


@dataclass(frozen=True, slots=True)
class ExpertWeights:
    """Projections that share their input, each in pieces of whole experts."""

    projections: Sequence[Sequence[Matrix]]
    count: int
    bias: Tensor | None  # [count, outputs], on the device

    @property
    def widths(self) -> list[int]:
        """One expert's outputs, by projection."""
        return [sum(map(outputs_of, pieces)) // self.count for pieces in self.projections]

    @property
    def layout(self) -> Hashable:
        """Equal for experts that the same kernels serve."""
        forms = [
            frozenset(
                piece.shape[1] if isinstance(piece, Tensor) else (piece.layout, piece.order is None) for piece in pieces
            )
            for pieces in self.projections
        ]
        return *forms, *self.widths, self.count, self.bias is None

    def apart(self) -> list[tuple[Matrix, ...]]:
        """Views of each expert's matrices."""
        views = [
            [
                piece[first : first + width]
                if isinstance(piece, Tensor)
                else piece.columns(slice(first, first + width))
                for piece in pieces
                for first in range(0, outputs_of(piece), width)
            ]
            for pieces, width in zip(self.projections, self.widths, strict=True)
        ]
        return list(zip(*views, strict=True))


class MatmulBackend(Protocol):
    """Made once for a model, from a Target."""

    def objection(self, parts: Sequence[Quantized]) -> str | None:
        """Why these kernels cannot run these matrices, if so."""

    def build(self, parts: Sequence[Quantized]) -> Matmul:
        """One matmul for matrices that share their input and its order; their outputs lie side by side."""


@runtime_checkable
class GroupedMatmulBackend(Protocol):
    """Matmuls that also multiply by all of a step's experts at once, and read nothing on the host."""

    def objection_to_experts(self, experts: ExpertWeights) -> str | None: ...

    def build_experts(self, experts: ExpertWeights) -> ExpertMatmul: ...


def grid_blocks(part: Quantized) -> Blocks | None:
    """Its blocks, if they are of a grid type. The `runs` of such a matrix are several times its size."""
    return part.blocks if part.blocks and part.blocks.type_name in GRID_TYPES else None


def beyond_gptq(parts: Sequence[Quantized], dtype: torch.dtype) -> str | None:
    """The objection of a library that takes integers, zero points and scales of `dtype`."""
    if any(map(grid_blocks, parts)):
        return "the weights are indices into a grid"
    for run in (run for part in parts for run in part.runs):
        if not run.plain:
            return "the weights have minimums, block scales or a codebook"
        if run.group_size % 32:
            return f"the weights are in groups of {run.group_size}"
        if run.scales.dtype != dtype:
            scales = run.scales.float()
            if not (scales.to(dtype) - scales).norm() <= 0.004 * scales.norm():  # bf16's rounding passes
                return f"the scales do not fit {str(dtype).removeprefix('torch.')}"
    return None


def side_by_side(matmuls: Sequence[Matmul]) -> Matmul:
    if len(matmuls) == 1:
        return matmuls[0]
    return lambda x: torch.cat([matmul(x) for matmul in matmuls], dim=1)
