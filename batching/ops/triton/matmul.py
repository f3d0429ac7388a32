"""Our own quantized matmul: one launch for matrices that share an input, whatever their formats.

Weights are dequantized in registers. A small batch is split along the inputs, as split_k.py describes.
ops/matmul/repack.py describes the table that the kernel reads, and planes.py there defines units and steps.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from batching.ops.expert_records import CachedExperts, RecordWriter
from batching.ops.matmul import grids, planes, repack
from batching.ops.matmul.base import ExpertMatmul, ExpertWeights, Matmul, MatmulTarget, grid_blocks, same_order
from batching.ops.matmul.records import add_repacked_section
from batching.ops.quantized import QuantizedMatrix
from batching.ops.reference.moe import Routes
from batching.ops.triton import dequantize_grids, dequantize_planes
from batching.ops.triton.grouped_matmul import (
    Tile,
    Tiler,
    candidates,
    find_record,
    find_tile,
    matmul_16,
    permute_inputs,
    tile_for,
)
from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch
from batching.ops.triton.packed_words import INTERPRETED
from batching.ops.triton.split_k import Splitter, add_partials, arrives_last, own_parts
from batching.ops.triton.tuning import tuned

_TABLE_WIDTH = tl.constexpr(repack.TABLE_WIDTH)
_AFFORDABLE_KERNELS = 8


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _kind(kinds: Any, index: int) -> repack.Kind:
    """A kernel's arguments must be plain tuples, and Triton 3.6 cannot hand those on."""
    is_grid = kinds[index][1]
    values = kinds[index][2:]
    return grids.GridKind(*values) if is_grid else planes.PlaneKind(*values)


def _as_argument(kinds: frozenset[repack.Kind]) -> Hashable:
    """The kernel's KINDS. For each kind: its tag, whether it is a grid's, and its fields."""
    rows = [(repack.tag(kind), isinstance(kind, grids.GridKind), *astuple(kind)) for kind in kinds]
    return tuple(sorted(rows))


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
    """Adds the steps from `begin` to `end` that one run has to `total`, which is [outputs, tokens]."""
    steps = tl.cdiv(run_inputs, 128)
    for step in range(tl.maximum(begin, 0), tl.minimum(end, steps)):
        if IS_GRID:  # its group shift is 0
            halves = dequantize_grids.dequantize_step(units, step, steps, grid_words, group_shift, KIND)
        else:
            halves = dequantize_planes.dequantize_step(units, step, steps, group_shift, KIND)
        # Two chained matmuls, not one: Triton then gives each warp its own unit, and no weight changes lanes.
        for half in tl.static_range(2):
            if IS_GRID:
                activations = dequantize_grids.load_inputs(x, live_tokens, step, half)
            else:
                inputs = step * 128 + half * 64 + tl.arange(0, 64)
                live = live_tokens[:, None]
                if KIND.short_step:
                    live &= (inputs < run_inputs)[None, :]
                activations = tl.trans(tl.load(x[:, None] + inputs[None, :], live, 0.0))
            if INTERPRETED and KIND.bf16:
                activations = activations.to(tl.float32)
            # fp32 inputs are multiplied in tf32, which has their range and fp16's precision.
            total = tl.dot(halves[half].to(activations.dtype), activations, total)
    return total


@jit
def _sum_part(
    operands: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    KINDS: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    """The sum of the steps from `begin` to `end`, through all the runs that they are in."""
    x, rows, input_32s, live_slots, weights, run, units, grid_words = operands
    total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    first_32 = 0
    while end > 0:
        tag = tl.load(run)
        group_shift = tl.load(run + 1)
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
        run = run + 5
        first_32 = first_32 + run_inputs // 32
        begin = begin - run_steps
        end = end - run_steps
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
    parts: int,
    bias: tl.tensor,
    experts: tl.tensor,
    tiles: tl.tensor,
    tiled: int,
    slots_per_row: int,
    record_starts: tl.tensor,
    KINDS: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BATCH_INVARIANT: tl.constexpr,
) -> None:
    """TOKENS slots, OUTPUTS outputs of one block, and its parts of the inputs. Without experts, a slot is a token."""
    if experts is None:
        expert = 0
        slots = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
        piece = tl.program_id(1)
        rows = slots
        live_slots = slots < slot_count
    else:
        expert, slots, piece = find_tile(experts, tiles, tiled, TOKENS)
        if expert < 0:
            return
        rows = slots // slots_per_row
        live_slots = slots >= 0
        weights = find_record(weights, record_starts, expert)
    table += (expert * tl.num_programs(1) + piece) * OUTPUTS // 128 * _TABLE_WIDTH
    first_output = piece * OUTPUTS % 128
    block_outputs = tl.load(table + 1)
    steps = tl.load(table + 2)
    if first_output >= block_outputs:
        return
    # Warps past the block's end repeat its last unit.
    units = tl.minimum(first_output // 16 + tl.arange(0, 2 * OUTPUTS) // 32, (block_outputs - 1) // 16)

    operands = x, rows, input_32s, live_slots, weights, table + 4, units, grid_words
    if BATCH_INVARIANT:
        total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
        first_part, end_part = own_parts(parts)
        for part in range(first_part, end_part):
            total += _sum_part(operands, part * steps // parts, (part + 1) * steps // parts, KINDS, TOKENS, OUTPUTS)
    else:
        part = tl.program_id(2)
        total = _sum_part(operands, part * steps // parts, (part + 1) * steps // parts, KINDS, TOKENS, OUTPUTS)

    outputs = first_output + tl.arange(0, OUTPUTS)[:, None]
    live = (outputs < block_outputs) & live_slots[None, :]
    columns = tl.load(table) + outputs
    at = slots.to(tl.int64)[None, :] * output_count + columns
    if tl.num_programs(2) > 1:
        if not arrives_last(total, partials + at, slot_count * output_count, live, arrivals):
            return
        total = add_partials(partials + at, slot_count * output_count, live)
    gain = tl.load(table + 3).to(tl.float32, bitcast=True)
    if bias is None:
        total *= gain
    else:
        own_bias = tl.load(bias + expert * output_count + columns, outputs < block_outputs, 0.0)
        total = tl.fma(total, gain, own_bias.to(tl.float32))
    tl.store(out + at, total, live)


class _KernelVariants:
    """_KernelVariants decide which kinds of run each compiled kernel has a branch for.

    A kernel for just one matmul's kinds needs the fewest registers. But a model can mix kinds in so many ways that one
    kernel for them all compiles sooner.
    """

    def __init__(self) -> None:
        self._arguments: dict[frozenset[repack.Kind], Hashable] = {}

    def add(self, kinds: frozenset[repack.Kind]) -> None:
        if kinds in self._arguments:
            return
        mixes = [*self._arguments, kinds]
        all_kinds = kinds.union(*mixes)
        separate_cost = sum(map(_compile_cost, mixes))
        if separate_cost <= max(_compile_cost(all_kinds), _AFFORDABLE_KERNELS):
            self._arguments = {mix: _as_argument(mix) for mix in mixes}
        else:
            self._arguments = dict.fromkeys(mixes, _as_argument(all_kinds))

    def argument_for(self, kinds: frozenset[repack.Kind]) -> Hashable:
        """The kernel's KINDS for a matmul that has these. It can change while matmuls are added."""
        return self._arguments[kinds]


def _compile_cost(kinds: frozenset[repack.Kind]) -> float:
    """Roughly, in kernels of one branch."""
    return math.pow(len(kinds), 1.4)


class TritonMatmulBackend:
    """A TritonMatmulBackend runs every quantized format on a GPU, and groups the experts of MoE layers."""

    def __init__(self, target: MatmulTarget) -> None:
        self._target = target
        self._splitter = Splitter(target)
        self._tiler = Tiler()
        self._grid_words: Tensor | None = None  # only for a model that has a grid type
        self._linear_variants = _KernelVariants()
        self._expert_variants = _KernelVariants()

    def unsupported_reason(self, parts: Sequence[QuantizedMatrix]) -> str | None:
        needs_sm_80 = self._target.dtype == torch.bfloat16 or any(map(grid_blocks, parts))
        if needs_sm_80 and self._target.capability < (8, 0):
            return "bfloat16 or a grid type needs a GPU of compute capability 8.0"
        for part in parts:
            if reason := repack.unsupported_reason(part):
                return reason
        return None

    def build(self, parts: Sequence[QuantizedMatrix]) -> Matmul:
        return self._build_quantized([[part] for part in parts], expert_count=1, bias=None, orders=None)

    def unsupported_experts_reason(self, experts: ExpertWeights) -> str | None:
        for pieces, width in zip(experts.projections, experts.widths, strict=True):
            quantized = [piece for piece in pieces if isinstance(piece, QuantizedMatrix)]
            if quantized and len(quantized) < len(pieces):
                return "only some experts are quantized"
            if quantized and width % planes.UNIT:
                return f"an expert has {width} outputs"
            if reason := self.unsupported_reason(quantized):
                return reason
        return None

    def build_experts(self, experts: ExpertWeights) -> ExpertMatmul:
        dense = [[piece for piece in pieces if isinstance(piece, Tensor)] for pieces in experts.projections]
        if all(dense):
            return matmul_16(dense, experts, self._target, self._tiler)
        quantized = [
            [piece for piece in pieces if isinstance(piece, QuantizedMatrix)] for pieces in experts.projections
        ]
        orders, *other_orders = experts.input_orders()
        if not all(quantized) or not all(same_order(orders, other) for other in other_orders):
            return self._build_unfused(experts)
        if orders is not None:
            orders = self._target.keep(orders)
        return self._build_quantized(quantized, experts.count, experts.bias, orders, experts.records)

    def _build_unfused(self, experts: ExpertWeights) -> ExpertMatmul:
        """A launch for each projection, as only some are quantized, or as their orders of inputs differ."""
        widths = experts.widths
        biases = [None] * len(widths) if experts.bias is None else map(self._target.keep, experts.bias.split(widths, 1))
        matmuls = [
            self.build_experts(ExpertWeights([pieces], experts.count, bias, experts.records))
            for pieces, bias in zip(experts.projections, biases, strict=True)
        ]
        return lambda *arguments: torch.cat([matmul(*arguments) for matmul in matmuls], dim=1)

    def _build_quantized(
        self,
        projections: Sequence[Sequence[QuantizedMatrix]],
        expert_count: int,
        bias: Tensor | None,
        orders: Tensor | None,
        records: RecordWriter | None = None,
    ) -> Callable[..., Tensor]:
        target = self._target
        temporary = partial(torch.zeros, dtype=torch.int32, device=target.device)
        allocate = temporary if records else partial(target.zeros, torch.int32)
        words, table, kinds = repack.repack(projections, expert_count, target.dtype, allocate)
        if records:
            table = add_repacked_section(records, words, table, kinds)
        resident = None if records else words
        table = target.keep(table)
        variants = self._expert_variants if expert_count > 1 else self._linear_variants
        variants.add(kinds)
        if self._grid_words is None and any(isinstance(kind, grids.GridKind) for kind in kinds):
            self._grid_words = target.keep(grids.lookup_table())
        inputs = projections[0][0].inputs
        outputs = sum(piece.outputs for pieces in projections for piece in pieces) // expert_count
        padded_outputs = table.shape[1] * repack.BLOCK
        name = "batch-invariant quantized matmul" if target.batch_invariant else "quantized matmul"
        tuning_key = name, tuple(sorted(map(repack.tag, kinds))), inputs, outputs, expert_count

        def multiply(x: Tensor, routes: Routes | None = None, cached: CachedExperts | None = None) -> Tensor:
            weights, record_starts = cached or (resident, None)
            routing_args: tuple[Tensor | int | None, ...]  # the kernel's experts, tiles, tiled and slots_per_row
            if routes:
                slot_count = routes.experts.numel()
                slots_per_token = routes.experts.shape[1]
                default_tile, slot_tiles, sorted_slots = self._tiler(x, routes, expert_count)
                if orders is not None:
                    x = permute_inputs(x, routes, orders)
                routing_args = routes.experts, sorted_slots, len(sorted_slots), slot_count // len(x)
            else:
                slot_count = len(x)
                slots_per_token = 1
                default_tile = tile_for(slot_count)
                slot_tiles = triton.cdiv(slot_count, default_tile.tokens)
                routing_args = None, None, 0, 1

            def run(tile: Tile) -> Tensor:
                split = self._splitter.split(tile, slot_tiles, padded_outputs, inputs // planes.STEP, slots_per_token)
                out = x.new_empty(slot_count, outputs)
                # float32 inputs take twice the shared memory.
                stages = tile.stages - 1 if x.dtype == torch.float32 else tile.stages
                launch(
                    matmul_kernel,
                    (slot_tiles, padded_outputs // tile.outputs, split.programs),
                    x,
                    weights,
                    table,
                    self._grid_words,
                    out,
                    split.new_partials(out),
                    self._splitter.arrivals,
                    slot_count,
                    inputs // 32,
                    outputs,
                    split.parts,
                    bias,
                    *routing_args,
                    record_starts,
                    KINDS=variants.argument_for(kinds),
                    TOKENS=tile.tokens,
                    OUTPUTS=tile.outputs,
                    BATCH_INVARIANT=target.batch_invariant,
                    maxnreg=tile.registers,
                    num_warps=tile.outputs // planes.UNIT,
                    num_stages=stages,
                )
                return out

            return tuned(x.device, (tuning_key, x.dtype), candidates(default_tile), run)

        return multiply
