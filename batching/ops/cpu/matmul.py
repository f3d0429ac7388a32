"""Calls matmul.c, for one layer's projections or for those of all its experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from batching.ops.cpu.calls import address, bind_kernel, new_output, symbol_address
from batching.ops.reference.moe import Routes


class ActivationFormat(IntEnum):
    """An ActivationFormat says what the driver quantizes a kernel's activations to. The values are matmul.c's."""

    FLOATS = 1
    IN_8_BITS = 2
    IN_15_BITS = 4


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    """A PackedMatrix is a matrix, or a stack of experts' matrices, laid out for one of the C kernels."""

    kind: str  # its kernel is multiply_<kind>
    activation_format: ActivationFormat
    struct: Tensor  # what the kernel takes as its `matrix`
    buffers: Sequence[Tensor]  # what that points to
    inputs: int
    outputs: int  # of one expert
    padded_outputs: int
    experts: int

    def projection_structs(self) -> Tensor:
        """[experts, 5]: a `Projection` of matmul.c for each."""
        kernel = symbol_address(f"multiply_{self.kind}")
        first_outputs = [expert * self.padded_outputs for expert in range(self.experts)]
        matrix = self.struct.data_ptr()
        return torch.tensor([[kernel, matrix, self.activation_format, first, self.outputs] for first in first_outputs])


class CpuMatmul:
    """A CpuMatmul multiplies by projections that share their input. Each is a list of pieces of whole experts."""

    def __init__(
        self,
        projections: Sequence[Sequence[PackedMatrix]],
        precise: bool,
        orders: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> None:
        """`orders` is [experts, inputs] in int32, and `bias` [experts, outputs] in float32."""
        self._inputs = projections[0][0].inputs
        self._outputs = sum(pieces[0].outputs for pieces in projections)
        by_projection = [torch.cat([piece.projection_structs() for piece in pieces]) for pieces in projections]
        table = torch.stack(by_projection, dim=1)
        activation_terms = 2 if precise else 1
        sizes = self._inputs, self._outputs, len(table), len(projections), activation_terms
        self._weights_struct = torch.tensor([*sizes, address(table), address(orders), address(bias)])
        self._kept_alive = projections, table, orders, bias
        self._multiply = bind_kernel("multiply", integers=6)

    def __call__(self, x: Tensor, routes: Routes | None = None) -> Tensor:
        rows, inputs = x.shape
        assert inputs == self._inputs
        experts = routes.experts.contiguous() if routes else None
        slots = rows if experts is None else experts.numel()
        floats = x.float().contiguous()
        out = new_output(slots, self._outputs)
        weights = self._weights_struct.data_ptr()
        self._multiply(weights, floats.data_ptr(), out.data_ptr(), address(experts), rows, slots)
        return out.to(x.dtype)


class CpuEmbeddingTable:
    """A CpuEmbeddingTable holds embeddings in a matmul's layout, so that a tied LM head needs no second copy."""

    def __init__(self, matrix: PackedMatrix, precise: bool) -> None:
        self.matmul = CpuMatmul([[matrix]], precise)
        self._matrix = matrix
        self._reader = symbol_address(f"read_{matrix.kind}")
        self._look_up = bind_kernel("look_up", integers=7)

    def rows(self, tokens: Tensor) -> Tensor:
        """The embeddings of these token ids, in float32."""
        matrix = self._matrix
        tokens = tokens.int().contiguous()
        out = new_output(len(tokens), matrix.inputs)
        source = self._reader, matrix.struct.data_ptr(), matrix.inputs, matrix.outputs
        self._look_up(*source, tokens.data_ptr(), out.data_ptr(), len(tokens))
        return out
