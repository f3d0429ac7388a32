"""Split-K: a small batch divides a matmul's inputs among programs, to fill the GPU.

Each part of the inputs is summed from zero, and the parts are then added in order. A batch-invariant matmul always has
the same parts: a small batch gives each a program, and in a large one a single program takes them in turn.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from batching.ops.matmul.base import MatmulTarget
from batching.ops.triton.grouped_matmul import MOST_PROGRAMS, Tile
from batching.ops.triton.jit import jit

_MAX_PARTS = 8
_LONE_TOKEN_TILE = Tile(8, 64, 4)  # batch-invariant parts are those that suit one token in this tile


class Split(NamedTuple):
    """A Split says how one launch divides its inputs."""

    parts: int
    programs: int  # the grid's third dimension: as many as the parts, or 1

    def new_partials(self, out: Tensor) -> Tensor:
        return out.new_empty(self.programs * out.numel() if self.programs > 1 else 1, dtype=torch.float32)


class Splitter:
    """A Splitter chooses the splits of matmuls that never run at the same time, and holds their counters."""

    def __init__(self, target: MatmulTarget) -> None:
        self._processors = target.processors
        self._batch_invariant = target.batch_invariant
        # One counter for each tile of a launch that is split, which has at least two programs for each.
        self.arrivals = target.keep(torch.zeros(MOST_PROGRAMS * target.processors // 2, dtype=torch.int32))

    def split(self, tile: Tile, slot_tiles: int, outputs: int, steps: int, slots_per_token: int = 1) -> Split:
        """For a launch with that many tiles of slots, whose inputs take that many steps."""
        parts = self._parts_that_fill(tile, slot_tiles, outputs, steps)
        if not self._batch_invariant:
            return Split(parts, parts)
        fixed_parts = self._parts_that_fill(_LONE_TOKEN_TILE, slots_per_token, outputs, steps)
        return Split(fixed_parts, fixed_parts if parts > 1 else 1)

    def _parts_that_fill(self, tile: Tile, slot_tiles: int, outputs: int, steps: int) -> int:
        tiles: int = slot_tiles * triton.cdiv(outputs, tile.outputs)
        return max(1, min(_MAX_PARTS, steps, tile.programs * self._processors // tiles))


@jit
def own_parts(parts: tl.tensor) -> tl.tuple:
    """The first of this program's parts, and the one after its last."""
    count = parts // tl.num_programs(2)
    return tl.program_id(2) * count, (tl.program_id(2) + 1) * count


@jit
def arrives_last(
    total: tl.tensor, partials: tl.tensor, size: tl.tensor, live: tl.tensor, arrivals: tl.tensor
) -> tl.tensor:
    """Stores this program's sum, and tells whether the tile's others have. `size` is that of the whole output."""
    arrivals += tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(partials + tl.program_id(2) * size, total, live)
    tl.debug_barrier()
    is_last = tl.atomic_add(arrivals, 1, sem="acq_rel") == tl.num_programs(2) - 1
    tl.store(arrivals, 0, is_last)
    return is_last


@jit
def add_partials(partials: tl.tensor, size: tl.tensor, live: tl.tensor) -> tl.tensor:
    """In a fixed order, so that the result does not depend on which program came last."""
    total = tl.zeros(partials.shape, tl.float32)
    for part in range(tl.num_programs(2)):
        total += tl.load(partials + part * size, live, 0.0, cache_modifier=".cg")
    return total
