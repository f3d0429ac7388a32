"""Calls matmul.c, for one layer's projections or for those of all its experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from batching.ops.cpu.calls import address, function, room, symbol_address
from batching.ops.reference.moe import Routes


class InputForm(IntEnum):
    """The form in which a kernel takes its activations."""

    FLOATS = 1
    IN_8_BITS = 2
    IN_15_BITS = 4


@dataclass(frozen=True, slots=True)
class HostMatrix:
    """A matrix, or a stack of experts' matrices, laid out for one of the C kernels."""

    kind: str  # its kernel is multiply_<kind>
    form: InputForm
    description: Tensor  # the struct that the kernel takes
    buffers: Sequence[Tensor]  # what that points to
    inputs: int
    outputs: int  # of one expert
    padded_outputs: int
    experts: int

    def projections(self) -> Tensor:
        """[experts, 5]: the C driver's description of each."""
        kernel = symbol_address(f"multiply_{self.kind}")
        rows = torch.tensor([kernel, self.description.data_ptr(), self.form, 0, self.outputs]).repeat(self.experts, 1)
        rows[:, 3] = torch.arange(self.experts) * self.padded_outputs
        return rows


class CpuMatmul:
    """Multiplies by projections that share their input. Each is a list of pieces, which hold whole experts."""

    def __init__(
        self,
        projections: Sequence[Sequence[HostMatrix]],
        precise: bool,
        orders: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> None:
        """`orders` is [experts, inputs] in int32, and `bias` [experts, outputs] in float32."""
        table = torch.stack([torch.cat([piece.projections() for piece in pieces]) for pieces in projections], dim=1)
        self._inputs = projections[0][0].inputs
        self._outputs = sum(pieces[0].outputs for pieces in projections)
        terms = 2 if precise else 1
        sizes = self._inputs, self._outputs, len(table), len(projections), terms
        self._description = torch.tensor([*sizes, *map(address, (table, orders, bias))])
        self._buffers = projections, table, orders, bias
        self._multiply = function("multiply", 6)

    def __call__(self, x: Tensor, routes: Routes | None = None) -> Tensor:
        rows, inputs = x.shape
        assert inputs == self._inputs
        experts = routes.experts.contiguous() if routes else None
        slots = rows if experts is None else experts.numel()
        wide, out = x.float().contiguous(), room(slots, self._outputs)
        self._multiply(self._description.data_ptr(), wide.data_ptr(), out.data_ptr(), address(experts), rows, slots)
        return out.to(x.dtype)


class CpuTable:
    """A table of embeddings in a matmul's layout, so that a tied head needs no second copy of it."""

    def __init__(self, matrix: HostMatrix, precise: bool) -> None:
        self.matmul = CpuMatmul([[matrix]], precise)
        self._matrix, self._reader = matrix, symbol_address(f"read_{matrix.kind}")
        self._look_up = function("look_up", 7)

    def rows(self, tokens: Tensor) -> Tensor:
        matrix, tokens = self._matrix, tokens.int().contiguous()
        out = room(len(tokens), matrix.inputs)
        source = self._reader, matrix.description.data_ptr(), matrix.inputs, matrix.outputs
        self._look_up(*source, tokens.data_ptr(), out.data_ptr(), len(tokens))
        return out
