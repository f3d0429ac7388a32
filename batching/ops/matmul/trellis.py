"""What the CPU's and the GPU's matmuls of EXL3 share.

Each eighth of a tile's ring is a *strand*: the 32 weights of outputs g and g + 8. Both kernels give a strand to one
lane, which then finds every state at a constant shift, with one more halfword from the end of the strand before.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from batching.ops.matmul.base import ExpertWeights
from batching.ops.quantized import Matrix, QuantizedMatrix
from batching.ops.trellis import Segment, Trellis

Projection = Sequence[Trellis]  # one for each expert; an ordinary matrix counts as one expert


def is_trellis(matrix: Matrix) -> bool:
    return isinstance(matrix, QuantizedMatrix) and matrix.trellis is not None


def trellis_of(matrix: Matrix) -> Trellis:
    assert isinstance(matrix, QuantizedMatrix) and matrix.trellis
    return matrix.trellis


def projections_of(experts: ExpertWeights) -> list[Projection]:
    return [list(map(trellis_of, matrices)) for matrices in zip(*experts.by_expert(), strict=True)]


def unsupported_experts_reason(experts: ExpertWeights) -> str | None:
    if not all(is_trellis(piece) for pieces in experts.projections for piece in pieces):
        return "only some experts are in EXL3"
    for projection in projections_of(experts):
        if len({len(trellis.tiles) for trellis in projection}) > 1:
            return "EXL3's experts differ in their counts of blocks"
    return None


def strands(trellis: Trellis) -> Tensor:
    """[output tiles, input tiles, 8 strands, 2 * bits] int16."""
    return torch.unflatten(trellis.halfwords(), 2, (8, -1))


def segment_table(projection: Projection, first_output: int) -> Tensor:
    """[experts, segments, 3] int32 on the host, padded with empty segments. The outputs count from `first_output`."""
    by_kept = {trellis.kept: trellis for trellis in projection}  # which most experts have in common
    segments = {kept: list(trellis.segments()) for kept, trellis in by_kept.items()}
    most = max(map(len, segments.values()))
    tables = {}
    for kept, own in segments.items():
        padded = own + [Segment(0, 0, 0)] * (most - len(own))
        tables[kept] = torch.tensor(padded, dtype=torch.int32, device="cpu")
        tables[kept][:, 1] += first_output
    return torch.stack([tables[trellis.kept] for trellis in projection])
