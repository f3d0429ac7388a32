"""The CPU's matmul backend for EXL3, which packs a trellis at its stored size and calls matmul_trellis.c.

A panel of 32 outputs by a chunk of 32 inputs is four tiles. Its words hold the first halfword of each strand, then the
second, and so on. A word has a strand of the chunk's first tile in its low half, and of the second in its high half.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from batching.ops.cpu.calls import address, bind_kernel, new_output
from batching.ops.cpu.matmul import ActivationFormat, CpuMatmul, PackedMatrix
from batching.ops.matmul import trellis as shared
from batching.ops.matmul.base import ExpertMatmul, ExpertWeights, Matmul, MatmulTarget
from batching.ops.quantized import QuantizedMatrix
from batching.ops.reference.moe import Routes
from batching.ops.trellis import Trellis


class CpuTrellisBackend:
    """A CpuTrellisBackend builds the matmuls of EXL3 matrices."""

    def __init__(self, target: MatmulTarget) -> None:
        self._target = target

    def unsupported_reason(self, parts: Sequence[QuantizedMatrix]) -> str | None:
        return None

    def build(self, parts: Sequence[QuantizedMatrix]) -> Matmul:
        return self._build([[shared.trellis_of(part)] for part in parts], None)

    def unsupported_experts_reason(self, experts: ExpertWeights) -> str | None:
        return shared.unsupported_experts_reason(experts)

    def build_experts(self, experts: ExpertWeights) -> ExpertMatmul:
        bias = None if experts.bias is None else experts.bias.float().contiguous()
        return self._build(shared.projections_of(experts), bias)

    def _build(self, projections: Sequence[shared.Projection], bias: Tensor | None) -> Callable[..., Tensor]:
        *first_outputs, outputs = accumulate((projection[0].outputs for projection in projections), initial=0)
        packed = [
            _PackedProjection(projection, first_output, bias, self._target)
            for projection, first_output in zip(projections, first_outputs, strict=True)
        ]

        def multiply(x: Tensor, routes: Routes | None = None) -> Tensor:
            floats = x.float().contiguous()
            out = new_output(routes.experts.numel() if routes else len(x), outputs)
            for projection in packed:
                projection.multiply(floats, routes, out)
            return out.to(x.dtype)

        return multiply


class _PackedProjection:
    """A _PackedProjection is a matrix of each expert. Its scales are its own, so it shares no rotated input."""

    def __init__(
        self, projection: shared.Projection, first_output: int, bias: Tensor | None, target: MatmulTarget
    ) -> None:
        self._matmul = CpuMatmul([[_pack(trellis, target) for trellis in projection]], target.precise)
        self._input_scales = target.keep(torch.stack([trellis.input_scales for trellis in projection]))
        self._output_scales = target.keep(torch.stack([trellis.output_scales for trellis in projection]))
        self._segments = shared.segment_table(projection, first_output)
        self._bias = bias
        self._inputs = projection[0].inputs
        self._rotate_inputs = bind_kernel("rotate_inputs", integers=9)
        self._rotate_outputs = bind_kernel("rotate_outputs", integers=11)

    def multiply(self, x: Tensor, routes: Routes | None, out: Tensor) -> None:
        """Writes its own columns of `out`."""
        rows, inputs = x.shape
        assert inputs == self._inputs
        slots, outputs = out.shape
        experts = routes.experts.contiguous() if routes else None
        expert_count, stored_inputs = self._input_scales.shape

        rotated = new_output(slots, stored_inputs)
        sizes = expert_count, inputs, stored_inputs
        scales = address(self._input_scales)
        self._rotate_inputs(address(x), address(rotated), address(experts), rows, slots, scales, *sizes)

        sums = self._matmul(rotated, routes)

        tables = address(self._output_scales), address(self._segments), address(self._bias)
        counts = expert_count, self._segments.shape[1], sums.shape[1], outputs
        self._rotate_outputs(address(sums), address(out), address(experts), slots, *tables, *counts)


def _pack(trellis: Trellis, target: MatmulTarget) -> PackedMatrix:
    strands = shared.strands(trellis)
    output_tiles, input_tiles, _, halfwords = strands.shape
    # To [panel, chunk, halfword, the panel's tile, strand, the chunk's tile].
    in_panels = strands.reshape(output_tiles // 2, 2, input_tiles // 2, 2, 8, halfwords).permute(0, 2, 5, 1, 4, 3)
    words = target.keep(in_panels).contiguous()
    stored_outputs = len(trellis.output_scales)
    return PackedMatrix(
        kind="trellis",
        activation_format=ActivationFormat.IN_15_BITS,
        struct=torch.tensor([address(words), halfwords, trellis.codebook]),  # `Trellis` in matmul_trellis.c
        buffers=(words,),
        inputs=len(trellis.input_scales),
        outputs=stored_outputs,
        padded_outputs=stored_outputs,
        experts=1,
    )
