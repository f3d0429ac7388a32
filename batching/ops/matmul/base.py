"""The interface of a matmul backend, which is one implementation of the matmuls, and the helpers that they share."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from batching.ops.expert_records import RecordWriter
from batching.ops.ggml import GRID_TYPES
from batching.ops.quantized import GgmlBlocks, Matrix, QuantizedMatrix

# [tokens, inputs], with inputs in the weights' stored order, to a contiguous [tokens, outputs].
Matmul = Callable[[Tensor], Tensor]
# [tokens, inputs] or [slots, inputs], with inputs in their natural order, to [slots, outputs].
# A slot is a token paired with one of its experts. One whose expert is -1 is skipped, and its outputs are undefined.
# Its arguments are the input and the Routes, and for experts in host memory also the CachedExperts.
ExpertMatmul = Callable[..., Tensor]

_SCALE_TOLERANCE = 0.004  # bf16's rounding passes


@dataclass(frozen=True, slots=True)
class MatmulTarget:
    """A MatmulTarget is the device and dtype that matmuls are built for, with the model's weight buffers there."""

    device: torch.device
    dtype: torch.dtype
    processors: int  # a GPU's multiprocessors
    capability: tuple[int, int]
    keep: Callable[[Tensor], Tensor]  # copies a tensor into the weight buffers
    precise: bool = False  # activations may not be rounded to 8 bits
    allocator: Callable[[int], Tensor] | None = None  # gives bytes in those buffers without writing to them
    batch_invariant: bool = False  # a token's sums must have one order in every batch

    def empty_bytes(self, size_bytes: int) -> Tensor:
        """Memory in the weight buffers, for a caller that writes every byte of it."""
        if self.allocator:
            return self.allocator(size_bytes)
        return self.zeros(torch.uint8, size_bytes)

    def zeros(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """A tensor in the weight buffers, to be filled in place."""
        return self.keep(torch.zeros((), dtype=dtype, device=self.device).expand(shape))


def inputs_of(matrix: Matrix) -> int:
    return matrix.shape[1] if isinstance(matrix, Tensor) else matrix.inputs


def outputs_of(matrix: Matrix) -> int:
    return len(matrix) if isinstance(matrix, Tensor) else matrix.outputs


@dataclass(frozen=True, slots=True)
class ExpertWeights:
    """ExpertWeights are an MoE layer's projections that share their input, such as gate and up.

    Each projection is a list of pieces. A piece is a matrix that stacks the outputs of one or more whole experts.
    """

    projections: Sequence[Sequence[Matrix]]
    count: int  # of experts
    bias: Tensor | None  # [count, outputs], on the device
    records: RecordWriter | None = None  # takes the weights in place of the device, if they stay in host memory

    @property
    def widths(self) -> list[int]:
        """One expert's outputs, by projection."""
        return [sum(map(outputs_of, pieces)) // self.count for pieces in self.projections]

    @property
    def layout(self) -> Hashable:
        """Equal for experts that the same kernels serve."""
        layouts = [frozenset(map(_piece_layout, pieces)) for pieces in self.projections]
        return *layouts, *self.widths, self.count, self.bias is None, self.records is None

    def by_expert(self) -> list[tuple[Matrix, ...]]:
        """Views of each expert's matrices, one for each projection."""
        by_projection = []
        for pieces, width in zip(self.projections, self.widths, strict=True):
            by_projection.append([view for piece in pieces for view in _split_outputs(piece, width)])
        return list(zip(*by_projection, strict=True))

    def input_orders(self) -> list[Tensor | None]:
        """By projection, each expert's order of inputs as [count, inputs]; None if all have the natural order."""
        return [_input_orders(pieces, width) for pieces, width in zip(self.projections, self.widths, strict=True)]


def _piece_layout(piece: Matrix) -> Hashable:
    if isinstance(piece, Tensor):
        return inputs_of(piece)
    return piece.layout, piece.order is None


def _split_outputs(piece: Matrix, width: int) -> Sequence[Matrix]:
    slices = [slice(first, first + width) for first in range(0, outputs_of(piece), width)]
    return [piece[each] if isinstance(piece, Tensor) else piece.columns(each) for each in slices]


def _input_orders(pieces: Sequence[Matrix], width: int) -> Tensor | None:
    orders = [piece.order if isinstance(piece, QuantizedMatrix) else None for piece in pieces]
    permuted = [order for order in orders if order is not None]
    if not permuted:
        return None
    natural = torch.arange(len(permuted[0]), dtype=torch.int32, device=permuted[0].device)
    rows = []
    for piece, order in zip(pieces, orders, strict=True):
        experts = outputs_of(piece) // width
        rows.append((natural if order is None else order).expand(experts, -1))
    return torch.cat(rows)


def same_order(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.equal(second)


class MatmulBackend(Protocol):
    """A MatmulBackend builds one model's matmuls with one library of kernels. It is made from a Target."""

    def unsupported_reason(self, parts: Sequence[QuantizedMatrix]) -> str | None:
        """Why these kernels cannot run these matrices, if so."""

    def build(self, parts: Sequence[QuantizedMatrix]) -> Matmul:
        """One fused matmul for matrices that share their input and its order. Their outputs are concatenated."""


@runtime_checkable
class GroupedMatmulBackend(Protocol):
    """A GroupedMatmulBackend also multiplies by all of a step's experts at once, and reads nothing on the host."""

    def unsupported_experts_reason(self, experts: ExpertWeights) -> str | None: ...

    def build_experts(self, experts: ExpertWeights) -> ExpertMatmul: ...


def grid_blocks(part: QuantizedMatrix) -> GgmlBlocks | None:
    """Its blocks, if they are of a grid type. The `runs` of such a matrix are several times its size."""
    if part.blocks and part.blocks.type_name in GRID_TYPES:
        return part.blocks
    return None


def not_gptq_reason(parts: Sequence[QuantizedMatrix], dtype: torch.dtype) -> str | None:
    """Why a library that takes only integers, zero points and scales of `dtype` cannot run these matrices, if so."""
    if any(map(grid_blocks, parts)):
        return "the weights are indices into a grid"
    for part in parts:
        for run in part.runs:
            if not run.is_gptq_like:
                return "the weights have minimums, block scales or a codebook"
            if run.group_size % 32:
                return f"the weights are in groups of {run.group_size}"
            if not _scales_fit(run.scales, dtype):
                return f"the scales do not fit {str(dtype).removeprefix('torch.')}"
    return None


def _scales_fit(scales: Tensor, dtype: torch.dtype) -> bool:
    if scales.dtype == dtype:
        return True
    exact = scales.float()
    return bool((exact.to(dtype) - exact).norm() <= _SCALE_TOLERANCE * exact.norm())


def concatenate_matmuls(matmuls: Sequence[Matmul]) -> Matmul:
    """One matmul that runs each of these on its input, and concatenates their outputs."""
    if len(matmuls) == 1:
        return matmuls[0]
    return lambda x: torch.cat([matmul(x) for matmul in matmuls], dim=1)
