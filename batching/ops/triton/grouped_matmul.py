"""What matmuls of experts share: slots sorted into tiles of one expert each. Also the matmul of 16-bit experts."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from batching.ops.matmul.base import ExpertMatmul, ExpertWeights, Target
from batching.ops.reference.moe import Routes
from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch
from batching.ops.triton.tuning import tuned


class Tile(NamedTuple):
    """The shape of a matmul's launch."""

    tokens: int
    outputs: int
    stages: int
    programs: int = 3  # for each multiprocessor: inputs are split until a launch has so many

    @property
    def registers(self) -> int | None:
        """A thread's limit, under which three programs of four warps fit a multiprocessor, or two of eight.

        Without a limit the assembler spills a few words to reach a round number, except in the largest tile.
        """
        return None if self.tokens == 64 else 168 if self.outputs == 64 else 128


# Each default, and the shapes that are timed against it. One that differs only in its programs needs no compiling.
_TILES = {
    Tile(8, 64, 4): (Tile(8, 64, 4, 6), Tile(8, 128, 3)),
    Tile(16, 64, 3): (Tile(16, 64, 3, 6), Tile(16, 128, 3, 2)),
    Tile(32, 128, 3): (Tile(32, 128, 3, 2), Tile(32, 64, 3)),
    Tile(64, 128, 3): (Tile(64, 128, 3, 1),),
}
MOST_PROGRAMS = max(tile.programs for default, others in _TILES.items() for tile in (default, *others))


def tile_for(tokens: int) -> Tile:
    return next((tile for tile in _TILES if tokens <= tile.tokens), max(_TILES))


def candidates(default: Tile) -> tuple[Tile, ...]:
    return default, *_TILES[default]


@jit
def sort_kernel(experts: tl.tensor, tiles: tl.tensor, slot_count: int, tile_slots: int, BLOCK: tl.constexpr) -> None:
    """One expert's tiles: its slots, then -1. Where they start follows from the count of earlier experts' slots.

    Slots without an expert are in no tile. The last program fills the tiles that they leave over with -1.
    """
    expert, block = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, slot_count, BLOCK):
        chosen = tl.load(experts + first + block, first + block < slot_count, -1)
        earlier += (chosen >= 0) & (chosen < expert)
    before, found = tl.sum(earlier), 0
    start = tl.minimum(before, before // tile_slots + expert) * tile_slots
    for first in range(0, slot_count, BLOCK):
        mine = (tl.load(experts + first + block, first + block < slot_count, -1) == expert).to(tl.int32)
        tl.store(tiles + start + found + tl.cumsum(mine) - 1, first + block, mine == 1)
        found += tl.sum(mine)
    covered = tl.where(expert == tl.num_programs(0) - 1, slot_count, before + found)
    end = tl.minimum(covered, covered // tile_slots + expert + 1) * tile_slots
    for first in range(start + found, end, BLOCK):
        tl.store(tiles + first + block, -1, first + block < end)


class Tiling(NamedTuple):
    tile: Tile
    tiles: int
    slots: Tensor  # [tiles, tile.tokens]; an empty one means that each slot is a tile


class Tiler:
    """Sorts once a layer: a matmul that takes tokens leaves its tiles for the one that takes its results."""

    def __init__(self) -> None:
        self._left: tuple[Routes, Tiling] | None = None

    def __call__(self, x: Tensor, routes: Routes, experts: int) -> Tiling:
        slots, left, self._left = routes.experts.numel(), self._left, None
        if len(x) == slots and left and left[0] is routes:
            return left[1]
        tile = tile_for(3 * slots // (2 * experts))  # half again the mean, as experts are not chosen evenly
        if len(routes.experts) == 1 or 4 * slots <= experts:  # hardly two slots share an expert
            return Tiling(tile, slots, routes.experts[:0])
        count = min(slots, slots // tile.tokens + experts)
        tiling = Tiling(tile, count, routes.experts.new_empty(count, tile.tokens))
        launch(sort_kernel, (experts,), routes.experts, tiling.slots, slots, tile.tokens, BLOCK=2048, num_warps=8)
        self._left = (routes, tiling) if len(x) < slots else None
        return tiling


@jit
def find_tile(experts: tl.tensor, tiles: tl.tensor, tiled: tl.tensor, TOKENS: tl.constexpr) -> tl.tuple:
    """This program's expert (-1 for an empty tile), slots (-1 for none) and number within the tile."""
    # Programs that run at the same time share a tile, whose inputs then stay in the cache.
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tile, places = program // tl.num_programs(1), tl.arange(0, TOKENS)
    first, slots = tile, tl.where(places == 0, tile, -1)
    if tiled:
        first, slots = tl.load(tiles + tile * TOKENS), tl.load(tiles + tile * TOKENS + places)
    return tl.load(experts + first, first >= 0, -1), slots, program % tl.num_programs(1)


@jit
def arrange_kernel(
    x: tl.tensor, experts: tl.tensor, orders: tl.tensor, out: tl.tensor, row_slots: int, inputs: int
) -> None:
    slot, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    expert = tl.load(experts + slot)
    if expert < 0:
        return
    live = columns < inputs
    order = tl.load(orders + expert * inputs + columns, live, 0)
    tl.store(out + slot * inputs + columns, tl.load(x + slot // row_slots * inputs + order), live)


def arrange(x: Tensor, routes: Routes, orders: Tensor) -> Tensor:
    """Each slot's input, in its expert's order."""
    slots, inputs = routes.experts.numel(), x.shape[1]
    out = x.new_empty(slots, inputs)
    launch(arrange_kernel, (slots, triton.cdiv(inputs, 1024)), x, routes.experts, orders, out, slots // len(x), inputs)
    return out


@jit
def matmul_16_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    tiles: tl.tensor,
    tiled: int,
    row_slots: int,
    SHAPE: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    expert, slots, piece = find_tile(experts, tiles, tiled, TOKENS)
    if expert < 0:
        return
    STEP: tl.constexpr = 1024 * 64 // OUTPUTS * 2 // x.dtype.element_ty.primitive_bitwidth
    slots, outputs = slots.to(tl.int64), piece * OUTPUTS + tl.arange(0, OUTPUTS)
    rows = expert.to(tl.int64) * SHAPE[0] + tl.minimum(outputs, SHAPE[0] - 1)
    x, weights = x + (slots // row_slots)[:, None] * SHAPE[1], weights + rows[:, None] * SHAPE[1]
    total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for first in range(0, SHAPE[1], STEP):
        inputs = first + tl.arange(0, STEP)[None, :]
        given = tl.load(x + inputs, (slots >= 0)[:, None] & (inputs < SHAPE[1]), 0.0)
        total = tl.dot(tl.load(weights + inputs, inputs < SHAPE[1], 0.0), tl.trans(given), total)
    if bias is not None:
        total += tl.load(bias + rows)[:, None]
    tl.store(out + slots[None, :] * SHAPE[0] + outputs[:, None], total, (outputs < SHAPE[0])[:, None] & (slots >= 0))


def matmul_16(projections: list[list[Tensor]], experts: ExpertWeights, target: Target, tiler: Tiler) -> ExpertMatmul:
    count, widths, bias = experts.count, experts.widths, experts.bias
    shape = sum(widths), projections[0][0].shape[1]
    weights = target.reserve(target.dtype, count, *shape)
    for pieces, stack, width in zip(projections, weights.split(widths, dim=1), widths, strict=True):
        for piece, place in zip(pieces, stack.split([len(piece) // width for piece in pieces]), strict=True):
            place.copy_(piece.unflatten(0, (-1, width)))

    def multiply(x: Tensor, routes: Routes) -> Tensor:
        default, tiles, slots = tiler(x, routes, count)

        def run(tile: Tile) -> Tensor:
            out = x.new_empty(routes.experts.numel(), shape[0])
            launch(
                matmul_16_kernel,
                (tiles, triton.cdiv(shape[0], tile.outputs)),
                *(x, weights, bias, out, routes.experts, slots, len(slots), len(out) // len(x)),
                SHAPE=shape,
                TOKENS=tile.tokens,
                OUTPUTS=tile.outputs,
                num_stages=tile.stages,
            )
            return out

        unsplit = tuple(dict.fromkeys(tile._replace(programs=1) for tile in candidates(default)))
        return tuned(x.device, ("16-bit experts", shape, count, x.dtype), unsplit, run)

    return multiply
