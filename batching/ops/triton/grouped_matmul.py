"""Grouped matmuls for MoE layers: sorts slots into tiles of one expert each, and multiplies by 16-bit experts.

A slot is a token paired with one of its experts. Quantized experts run in matmul.py, on the same tiles.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from batching.ops.expert_records import LINE_BYTES, CachedExperts
from batching.ops.matmul.base import ExpertMatmul, ExpertWeights, MatmulTarget
from batching.ops.matmul.records import add_dense_section
from batching.ops.reference.moe import Routes
from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch
from batching.ops.triton.tuning import tuned


class Tile(NamedTuple):
    """A Tile is a launch shape of a matmul."""

    tokens: int
    outputs: int
    stages: int
    programs: int = 3  # for each multiprocessor: inputs are split until a launch has so many

    @property
    def registers(self) -> int | None:
        """A thread's limit, under which three programs of four warps fit a multiprocessor, or two of eight.

        Without a limit the assembler spills a few words to reach a round number, except in the largest tile.
        """
        if self.tokens == 64:
            return None
        return 168 if self.outputs == 64 else 128


# Each default, and the shapes that are timed against it. One that differs only in its programs needs no compiling.
TILES = {
    Tile(8, 64, 4): (Tile(8, 64, 4, 6), Tile(8, 128, 3)),
    Tile(16, 64, 3): (Tile(16, 64, 3, 6), Tile(16, 128, 3, 2)),
    Tile(32, 128, 3): (Tile(32, 128, 3, 2), Tile(32, 64, 3)),
    Tile(64, 128, 3): (Tile(64, 128, 3, 1),),
}
_PERMUTE_BLOCK = tl.constexpr(1024)
_LINE_BITS = tl.constexpr(8 * LINE_BYTES)
MOST_PROGRAMS = max(tile.programs for default, others in TILES.items() for tile in (default, *others))


def tile_for(tokens: int) -> Tile:
    """The default for a batch of that size."""
    for tile in TILES:
        if tokens <= tile.tokens:
            return tile
    return max(TILES)


def candidates(default: Tile) -> tuple[Tile, ...]:
    return default, *TILES[default]


@jit
def sort_kernel(experts: tl.tensor, tiles: tl.tensor, slot_count: int, tile_slots: int, BLOCK: tl.constexpr) -> None:
    """One expert's tiles: its slots, then -1. Where they start follows from the count of earlier experts' slots.

    Slots without an expert are in no tile. The last program fills the tiles that they leave over with -1.
    """
    expert = tl.program_id(0)
    block = tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, slot_count, BLOCK):
        chosen = tl.load(experts + first + block, first + block < slot_count, -1)
        earlier += (chosen >= 0) & (chosen < expert)
    before = tl.sum(earlier)
    found = 0
    start = tl.minimum(before, before // tile_slots + expert) * tile_slots
    for first in range(0, slot_count, BLOCK):
        is_own = (tl.load(experts + first + block, first + block < slot_count, -1) == expert).to(tl.int32)
        tl.store(tiles + start + found + tl.cumsum(is_own) - 1, first + block, is_own == 1)
        found += tl.sum(is_own)
    covered = tl.where(expert == tl.num_programs(0) - 1, slot_count, before + found)
    end = tl.minimum(covered, covered // tile_slots + expert + 1) * tile_slots
    for first in range(start + found, end, BLOCK):
        tl.store(tiles + first + block, -1, first + block < end)


class Tiling(NamedTuple):
    """A Tiling assigns a step's slots to tiles, each of which has one expert."""

    tile: Tile
    tile_count: int
    slots: Tensor  # [tile_count, tile.tokens]; an empty one means that each slot is a tile


class Tiler:
    """A Tiler sorts slots once a layer: the gate and up matmul leaves its tiling for the down matmul."""

    def __init__(self) -> None:
        self._saved: tuple[Routes, Tiling] | None = None

    def __call__(self, x: Tensor, routes: Routes, experts: int) -> Tiling:
        slot_count = routes.experts.numel()
        has_row_per_slot = len(x) == slot_count
        saved = self._saved
        self._saved = None
        if saved and has_row_per_slot:
            saved_routes, saved_tiling = saved
            if saved_routes is routes:
                return saved_tiling

        tile = tile_for(3 * slot_count // (2 * experts))  # half again the mean, as experts are not chosen evenly
        if len(routes.experts) == 1 or 4 * slot_count <= experts:  # hardly two slots share an expert
            return Tiling(tile, slot_count, routes.experts[:0])
        tile_count = min(slot_count, slot_count // tile.tokens + experts)
        tiling = Tiling(tile, tile_count, routes.experts.new_empty(tile_count, tile.tokens))
        launch(sort_kernel, (experts,), routes.experts, tiling.slots, slot_count, tile.tokens, BLOCK=2048, num_warps=8)
        if not has_row_per_slot:
            self._saved = routes, tiling
        return tiling


@jit
def find_tile(experts: tl.tensor, tiles: tl.tensor, tiled: tl.tensor, TOKENS: tl.constexpr) -> tl.tuple:
    """This program's expert (-1 for an empty tile), slots (-1 for none) and number within the tile."""
    # Programs that run at the same time share a tile, whose inputs then stay in the cache.
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tile = program // tl.num_programs(1)
    places = tl.arange(0, TOKENS)
    first = tile
    slots = tl.where(places == 0, tile, -1)
    if tiled:
        first = tl.load(tiles + tile * TOKENS)
        slots = tl.load(tiles + tile * TOKENS + places)
    return tl.load(experts + first, first >= 0, -1), slots, program % tl.num_programs(1)


@jit
def find_record(weights: tl.tensor, record_starts: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """Where the expert's weights are counted from. With `record_starts`, `weights` is the pool of an expert cache."""
    if record_starts is not None:
        line = tl.load(record_starts + expert).to(tl.int64)
        weights += line * (_LINE_BITS // weights.dtype.element_ty.primitive_bitwidth)
    return weights


@jit
def permute_inputs_kernel(
    x: tl.tensor, experts: tl.tensor, orders: tl.tensor, out: tl.tensor, slots_per_row: int, inputs: int
) -> None:
    slot = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _PERMUTE_BLOCK + tl.arange(0, _PERMUTE_BLOCK)
    expert = tl.load(experts + slot)
    if expert < 0:
        return
    live = columns < inputs
    order = tl.load(orders + expert * inputs + columns, live, 0)
    tl.store(out + slot * inputs + columns, tl.load(x + slot // slots_per_row * inputs + order), live)


def permute_inputs(x: Tensor, routes: Routes, orders: Tensor) -> Tensor:
    """Each slot's input, in its expert's order."""
    slot_count = routes.experts.numel()
    rows, inputs = x.shape
    out = x.new_empty(slot_count, inputs)
    grid = slot_count, triton.cdiv(inputs, _PERMUTE_BLOCK.value)
    launch(permute_inputs_kernel, grid, x, routes.experts, orders, out, slot_count // rows, inputs)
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
    slots_per_row: int,
    record_starts: tl.tensor,
    SHAPE: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    expert, slots, piece = find_tile(experts, tiles, tiled, TOKENS)
    if expert < 0:
        return
    STEP: tl.constexpr = 1024 * 64 // OUTPUTS * 2 // x.dtype.element_ty.primitive_bitwidth
    slots = slots.to(tl.int64)
    outputs = piece * OUTPUTS + tl.arange(0, OUTPUTS)
    rows = expert.to(tl.int64) * SHAPE[0] + tl.minimum(outputs, SHAPE[0] - 1)
    x = x + (slots // slots_per_row)[:, None] * SHAPE[1]
    own_rows = rows if record_starts is None else rows - expert * SHAPE[0]
    weights = find_record(weights, record_starts, expert) + own_rows[:, None] * SHAPE[1]
    total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for first in range(0, SHAPE[1], STEP):
        inputs = first + tl.arange(0, STEP)[None, :]
        activations = tl.load(x + inputs, (slots >= 0)[:, None] & (inputs < SHAPE[1]), 0.0)
        total = tl.dot(tl.load(weights + inputs, inputs < SHAPE[1], 0.0), tl.trans(activations), total)
    if bias is not None:
        total += tl.load(bias + rows)[:, None]
    tl.store(out + slots[None, :] * SHAPE[0] + outputs[:, None], total, (outputs < SHAPE[0])[:, None] & (slots >= 0))


def _stack(projections: list[list[Tensor]], experts: ExpertWeights, target: MatmulTarget) -> Tensor:
    """[experts, outputs, inputs], in the weight buffers."""
    widths = experts.widths
    weights = target.zeros(target.dtype, experts.count, sum(widths), projections[0][0].shape[1])
    for pieces, stack, width in zip(projections, weights.split(widths, dim=1), widths, strict=True):
        destinations = stack.split([len(piece) // width for piece in pieces])
        for piece, destination in zip(pieces, destinations, strict=True):
            destination.copy_(piece.unflatten(0, (-1, width)))
    return weights


def matmul_16(
    projections: list[list[Tensor]], experts: ExpertWeights, target: MatmulTarget, tiler: Tiler
) -> ExpertMatmul:
    """The grouped matmul of unquantized experts."""
    # The closure must not keep `experts` alive, which holds the checkpoint's matrices.
    expert_count = experts.count
    bias = experts.bias
    outputs = sum(experts.widths)
    inputs = projections[0][0].shape[1]
    section = add_dense_section(experts, target.dtype) if experts.records else None
    resident = None if section else _stack(projections, experts, target)

    def multiply(x: Tensor, routes: Routes, cached: CachedExperts | None = None) -> Tensor:
        weights, record_starts = resident, None
        if section and cached:
            weights, record_starts = section.view(cached.pool), cached.starts
        tiling = tiler(x, routes, expert_count)
        slot_count = routes.experts.numel()

        def run(tile: Tile) -> Tensor:
            out = x.new_empty(slot_count, outputs)
            launch(
                matmul_16_kernel,
                (tiling.tile_count, triton.cdiv(outputs, tile.outputs)),
                x,
                weights,
                bias,
                out,
                routes.experts,
                tiling.slots,
                len(tiling.slots),
                slot_count // len(x),
                record_starts,
                SHAPE=(outputs, inputs),
                TOKENS=tile.tokens,
                OUTPUTS=tile.outputs,
                num_stages=tile.stages,
            )
            return out

        # This kernel never splits its inputs, so tiles that differ only in their programs are the same to it.
        unsplit = dict.fromkeys(tile._replace(programs=1) for tile in candidates(tiling.tile))
        return tuned(x.device, ("16-bit experts", (outputs, inputs), expert_count, x.dtype), tuple(unsplit), run)

    return multiply
