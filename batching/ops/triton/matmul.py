"""Our own quantized matmul: one launch for matrices that share an input, whatever their runs. See repack.py."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from batching.ops.matmul import grids, planes, repack
from batching.ops.matmul.base import ExpertMatmul, ExpertWeights, Matmul, Target, grid_blocks
from batching.ops.quantized import Quantized
from batching.ops.reference.moe import Routes
from batching.ops.triton import dequantize_grids
from batching.ops.triton.dequantize_planes import unpack_step
from batching.ops.triton.grouped_matmul import (
    MOST_PROGRAMS,
    Tile,
    Tiler,
    arrange,
    candidates,
    find_tile,
    matmul_16,
    tile_for,
)
from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch
from batching.ops.triton.packed_words import INTERPRETED
from batching.ops.triton.tuning import tuned

_TABLE_WIDTH = tl.constexpr(repack.TABLE_WIDTH)
_MAX_SPLITS = 8
_AFFORDABLE_KERNELS = 8


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _kind(kinds: Any, index: int) -> repack.Kind:
    """A kernel's arguments must be plain tuples, and Triton 3.6 cannot hand those on."""
    is_grid, values = kinds[index][1], kinds[index][2:]
    return grids.GridKind(*values) if is_grid else planes.Kind(*values)


def _as_argument(kind: repack.Kind) -> tuple[int, ...]:
    return repack.tag(kind), isinstance(kind, grids.GridKind), *astuple(kind)


@jit
def _accumulate(
    total: tl.tensor,
    x: tl.tensor,
    live_tokens: tl.tensor,
    run_inputs: tl.tensor,
    units: tl.tensor,
    group_shift: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    grid_words: tl.tensor,
    IS_GRID: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    """Add the steps from `begin` to `end` that one run has to `total`, which is [outputs, tokens]."""
    steps = tl.cdiv(run_inputs, 128)
    for step in range(tl.maximum(begin, 0), tl.minimum(end, steps)):
        if IS_GRID:  # its group shift is 0
            halves = dequantize_grids.dequantize_step(units, step, steps, grid_words, group_shift, KIND)
        else:
            halves = unpack_step(units, step, steps, group_shift, KIND)
        # Two chained matmuls, not one: Triton then gives each warp its own unit, and no weight changes lanes.
        for half in tl.static_range(2):
            if IS_GRID:
                given = dequantize_grids.load_inputs(x, live_tokens, step, half)
            else:
                inputs = step * 128 + half * 64 + tl.arange(0, 64)
                live = live_tokens[:, None]
                if KIND.short_step:
                    live &= (inputs < run_inputs)[None, :]
                given = tl.trans(tl.load(x[:, None] + inputs[None, :], live, 0.0))
            if INTERPRETED and KIND.bf16:
                given = given.to(tl.float32)
            # fp32 inputs are multiplied in tf32, which has their range and fp16's precision.
            total = tl.dot(halves[half].to(given.dtype), given, total)
    return total


@jit
def matmul_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    grid_words: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    slot_count: int,
    input_32s: int,
    output_count: int,
    bias: tl.tensor,
    experts: tl.tensor,
    tiles: tl.tensor,
    tiled: int,
    row_slots: int,
    KINDS: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """TOKENS slots, OUTPUTS outputs of one block, and one split of the inputs. Without experts, a slot is a token."""
    if experts is None:
        expert, slots, piece = 0, tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1)
        rows, live_slots = slots, slots < slot_count
    else:
        expert, slots, piece = find_tile(experts, tiles, tiled, TOKENS)
        if expert < 0:
            return
        rows, live_slots = slots // row_slots, slots >= 0
    table += (expert * tl.num_programs(1) + piece) * OUTPUTS // 128 * _TABLE_WIDTH
    first_output, block_outputs, steps = piece * OUTPUTS % 128, tl.load(table + 1), tl.load(table + 2)
    if first_output >= block_outputs:
        return
    split, splits = tl.program_id(2), tl.num_programs(2)
    begin, end = split * steps // splits, (split + 1) * steps // splits
    # Warps past the block's end repeat its last unit.
    units = tl.minimum(first_output // 16 + tl.arange(0, 2 * OUTPUTS) // 32, (block_outputs - 1) // 16)

    total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    run, first_32 = table + 4, 0
    while end > 0:
        tag, group_shift = tl.load(run), tl.load(run + 1)
        run_inputs = tl.load(run + 2) // 32 * 32  # this changes nothing, but proves the alignment that wide loads need
        for index in tl.static_range(len(KINDS)):
            if tag == KINDS[index][0]:
                total = _accumulate(
                    total,
                    x + (rows.to(tl.int64) * input_32s + first_32) * 32,
                    live_slots,
                    run_inputs,
                    weights + (tl.load(run + 3) + units * tl.load(run + 4)).to(tl.int64) * 8,
                    group_shift,
                    begin,
                    end,
                    grid_words,
                    KINDS[index][1],
                    _kind(KINDS, index),
                )
        run_steps = tl.cdiv(run_inputs, 128)
        run, first_32, begin, end = run + 5, first_32 + run_inputs // 32, begin - run_steps, end - run_steps

    outputs = first_output + tl.arange(0, OUTPUTS)[:, None]
    live, columns = (outputs < block_outputs) & live_slots[None, :], tl.load(table) + outputs
    at = slots.to(tl.int64)[None, :] * output_count + columns
    if splits > 1:
        # The last split to arrive adds them all, in a fixed order, so results do not vary from run to run.
        arrivals += tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        tl.store(partials + split * slot_count * output_count + at, total, live)
        tl.debug_barrier()
        if tl.atomic_add(arrivals, 1, sem="acq_rel") != splits - 1:
            return
        tl.store(arrivals, 0)
        total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
        for part in range(splits):
            total += tl.load(partials + part * slot_count * output_count + at, live, 0.0, cache_modifier=".cg")
    total *= tl.load(table + 3).to(tl.float32, bitcast=True)
    if bias is not None:
        total += tl.load(bias + expert * output_count + columns, outputs < block_outputs, 0.0)
    tl.store(out + at, total, live)


def _orders(pieces: Sequence[Quantized], width: int) -> Tensor:
    """[experts, inputs], or empty if all take their inputs in natural order."""
    orders = [piece.order for piece in pieces if piece.order is not None]
    if not orders:
        return torch.empty(0)
    natural = torch.arange(pieces[0].inputs, dtype=torch.int32, device=orders[0].device)
    return torch.cat(
        [(natural if each.order is None else each.order).expand(each.outputs // width, -1) for each in pieces]
    )


class _Branches:
    """Decides which kinds of run each kernel holds.

    A kernel for just one matrix's kinds needs the fewest registers. But a model can mix kinds in so many ways that one
    kernel for them all compiles sooner.
    """

    def __init__(self) -> None:
        self._held: dict[frozenset[repack.Kind], Hashable] = {}

    def add(self, kinds: frozenset[repack.Kind]) -> None:
        if kinds not in self._held:
            mixes = [*self._held, kinds]
            every = kinds.union(*mixes)
            # Compile time grows about so with the branches in a kernel.
            apart = sum(len(mix) ** 1.4 for mix in mixes) <= max(len(every) ** 1.4, _AFFORDABLE_KERNELS)
            self._held = {mix: tuple(sorted(map(_as_argument, mix if apart else every))) for mix in mixes}

    def __getitem__(self, kinds: frozenset[repack.Kind]) -> Hashable:
        return self._held[kinds]


class TritonMatmulBackend:
    def __init__(self, target: Target) -> None:
        self._target = target
        # One for each tile of a launch that is split, which has at least two programs for each.
        self._arrivals = target.keep(torch.zeros(MOST_PROGRAMS * target.processors // 2, dtype=torch.int32))
        self._tiler = Tiler()
        self._grid_words: Tensor | None = None  # only for a model that has a grid type
        self._branches = _Branches(), _Branches()  # of ordinary matrices, and of experts

    def objection(self, parts: Sequence[Quantized]) -> str | None:
        if self._target.capability < (8, 0) and (self._target.dtype == torch.bfloat16 or any(map(grid_blocks, parts))):
            return "bfloat16 or a grid type needs a GPU of compute capability 8.0"
        return next(filter(None, map(repack.objection, parts)), None)

    def build(self, parts: Sequence[Quantized]) -> Matmul:
        return self._matmul([[part] for part in parts], 1, None, None)

    def objection_to_experts(self, experts: ExpertWeights) -> str | None:
        for pieces, width in zip(experts.projections, experts.widths, strict=True):
            parts = [piece for piece in pieces if isinstance(piece, Quantized)]
            if parts and len(parts) < len(pieces):
                return "only some experts are quantized"
            if parts and width % planes.UNIT:
                return f"an expert has {width} outputs"
            if objection := self.objection(parts):
                return objection
        return None

    def build_experts(self, experts: ExpertWeights) -> ExpertMatmul:
        count, widths = experts.count, experts.widths
        dense = [[piece for piece in pieces if isinstance(piece, Tensor)] for pieces in experts.projections]
        parts = [[piece for piece in pieces if isinstance(piece, Quantized)] for pieces in experts.projections]
        if all(dense):
            return matmul_16(dense, experts, self._target, self._tiler)
        first, *rest = (_orders(pieces, width) for pieces, width in zip(parts, widths, strict=True))
        if all(parts) and all(len(each) == len(first) and each.equal(first) for each in rest):
            return self._matmul(parts, count, experts.bias, self._target.keep(first) if len(first) else None)
        biases = [None] * len(widths) if experts.bias is None else map(self._target.keep, experts.bias.split(widths, 1))
        apart = [
            self.build_experts(ExpertWeights([each], count, bias))
            for each, bias in zip(experts.projections, biases, strict=True)
        ]
        return lambda x, routes: torch.cat([matmul(x, routes) for matmul in apart], dim=1)

    def _matmul(
        self, projections: Sequence[Sequence[Quantized]], count: int, bias: Tensor | None, orders: Tensor | None
    ) -> Callable[..., Tensor]:
        target = self._target
        weights, table, kinds = repack.repack(projections, count, target.dtype, partial(target.reserve, torch.int32))
        table, branches = target.keep(table), self._branches[count > 1]
        branches.add(kinds)
        if self._grid_words is None and any(isinstance(kind, grids.GridKind) for kind in kinds):
            self._grid_words = target.keep(grids.lookup_table())
        outputs = sum(piece.outputs for pieces in projections for piece in pieces) // count
        key = "quantized matmul", tuple(sorted(map(repack.tag, kinds))), projections[0][0].inputs, outputs, count

        def multiply(x: Tensor, routes: Routes | None = None) -> Tensor:
            slots, inputs = routes.experts.numel() if routes else len(x), x.shape[1]
            grouping: tuple[Tensor | int | None, ...] = None, None, 0, 1
            if routes:
                default, tiles, tiled = self._tiler(x, routes, count)
                x = x if orders is None else arrange(x, routes, orders)
                grouping = routes.experts, tiled, len(tiled), slots // len(x)
            else:
                default = tile_for(slots)
                tiles = triton.cdiv(slots, default.tokens)

            def run(tile: Tile) -> Tensor:
                grid = tiles, table.shape[1] * repack.BLOCK // tile.outputs
                wanted_splits = tile.programs * target.processors // (grid[0] * grid[1])
                splits = max(1, min(_MAX_SPLITS, inputs // planes.STEP, wanted_splits))
                out = x.new_empty(slots, outputs)
                partials = x.new_empty(splits * out.numel() if splits > 1 else 1, dtype=torch.float32)
                launch(
                    matmul_kernel,
                    (*grid, splits),
                    *(x, weights, table, self._grid_words, out, partials, self._arrivals),
                    *(slots, inputs // 32, outputs, bias, *grouping),
                    KINDS=branches[kinds],
                    TOKENS=tile.tokens,
                    OUTPUTS=tile.outputs,
                    maxnreg=tile.registers,
                    num_warps=tile.outputs // 16,
                    num_stages=tile.stages - (x.dtype == torch.float32),  # its inputs take twice the shared memory
                )
                return out

            return tuned(x.device, (key, x.dtype), candidates(default), run)

        return multiply
