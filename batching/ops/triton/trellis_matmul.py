"""The Triton matmul of EXL3: two launches for matrices that share an input, whatever their widths and codebooks.

The first scales and rotates the input, once for each matrix. The second decodes the trellis in registers, multiplies,
and rotates and scales its sums. ops/matmul/repack_trellis.py describes the tables that they read.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from batching.ops.expert_records import LINE_WORDS, CachedExperts, RecordWriter
from batching.ops.matmul import repack_trellis
from batching.ops.matmul import trellis as shared
from batching.ops.matmul.base import ExpertMatmul, ExpertWeights, Matmul, MatmulTarget
from batching.ops.quantized import QuantizedMatrix
from batching.ops.reference.moe import Routes
from batching.ops.trellis import BLOCK, BLOCK_TILES
from batching.ops.triton.dequantize_trellis import dequantize_step
from batching.ops.triton.grouped_matmul import Tile, Tiler, find_tile, tile_for
from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch
from batching.ops.triton.packed_words import INTERPRETED
from batching.ops.triton.split_k import Splitter, add_partials, arrives_last, own_parts
from batching.ops.triton.tuning import tuned

_LINE_WORDS = tl.constexpr(LINE_WORDS)
_NORMALIZER = tl.constexpr(BLOCK**-0.5)
_ROTATED_BLOCKS = tl.constexpr(4)  # of one program
_PROGRAMS = 2, 4  # for each multiprocessor: the default, and what is timed against it


@jit
def _hadamard(x: tl.tensor) -> tl.tensor:
    """The transform of each column of [128, n], not normalized. Each sum has two terms, so their order is no matter."""
    COLUMNS: tl.constexpr = x.shape[1]
    is_first = tl.arange(0, 2)[None, :, None, None] == 0
    for bit in tl.static_range(7):
        pairs = tl.reshape(x, (64 >> bit, 2, 1 << bit, COLUMNS))
        sums = tl.sum(pairs, 1, keep_dims=True)
        differences = tl.sum(tl.where(is_first, pairs, -pairs), 1, keep_dims=True)
        x = tl.reshape(tl.where(is_first, sums, differences), (128, COLUMNS))
    return x


@jit
def _find_matrix(weights: tl.tensor, matrix: tl.tensor, record_starts: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """Its first word, from its row of the table."""
    line = tl.load(matrix)
    if record_starts is not None:
        line += tl.load(record_starts + expert)
    return weights + line.to(tl.int64) * _LINE_WORDS


@jit
def rotate_inputs_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    matrices: tl.tensor,
    record_starts: tl.tensor,
    experts: tl.tensor,
    rotated: tl.tensor,
    slots_per_row: int,
    inputs: int,
    steps: int,
) -> None:
    """A few blocks of one slot's input, for one projection. `rotated` is [projections, slots, stored inputs]."""
    slot = tl.program_id(0).to(tl.int64)
    projection = tl.program_id(2)
    if experts is None:
        expert = 0
    else:
        expert = tl.load(experts + slot)
        if expert < 0:
            return
    matrix = matrices + (expert * tl.num_programs(2) + projection) * 4
    scales = _find_matrix(weights, matrix, record_starts, expert).to(tl.pointer_type(tl.float16))

    blocks = (tl.program_id(1) * _ROTATED_BLOCKS + tl.arange(0, _ROTATED_BLOCKS))[None, :]
    places = tl.arange(0, 128)[:, None]
    columns = blocks * 128 + places
    values = tl.load(x + slot // slots_per_row * inputs + columns, columns < inputs, 0.0).to(tl.float32)
    values *= tl.load(scales + columns, columns < inputs, 0.0).to(tl.float32)
    values = _hadamard(values) * (_NORMALIZER / tl.load(matrix + 3).to(tl.float32, bitcast=True))

    # Lane t decodes tile t of each four. Tensor cores expect its input 8r + 2p + e at 32r + 8p + 2t + e.
    in_matmul = places & 65 | (places & 14) << 2 | (places & 48) >> 3
    rotated += ((projection * tl.num_programs(0) + slot) * steps + blocks) * 128
    tl.store(rotated + in_matmul, values, blocks < steps)


@jit
def _sum_part(
    operands: tl.tuple, begin: tl.tensor, end: tl.tensor, KINDS: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tensor:
    """The sum of the steps from `begin` to `end`, as [128, TOKENS]."""
    x, live_slots, first_unit, units, steps, kind = operands
    BF16: tl.constexpr = x.dtype.element_ty == tl.bfloat16
    total = tl.zeros((128, TOKENS), tl.float32)
    for index in tl.static_range(len(KINDS)):
        if kind == index:
            starts = first_unit + (units * steps).to(tl.int64) * (32 * KINDS[index][0])
            for step in range(begin, end):
                halves = dequantize_step(starts + step * (32 * KINDS[index][0]), KINDS[index][0], KINDS[index][1], BF16)
                # Two chained matmuls, as in matmul.py.
                for half in tl.static_range(2):
                    inputs = step * 128 + half * 64 + tl.arange(0, 64)
                    activations = tl.trans(tl.load(x[:, None] + inputs[None, :], live_slots[:, None], 0.0))
                    if INTERPRETED and BF16:
                        activations = activations.to(tl.float32)
                    total = tl.dot(halves[half].to(activations.dtype), activations, total)
    return total


@jit
def trellis_matmul_kernel(
    rotated: tl.tensor,
    weights: tl.tensor,
    matrices: tl.tensor,
    segments: tl.tensor,
    record_starts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    slot_count: int,
    projection_count: int,
    steps: int,
    output_count: int,
    parts: int,
    experts: tl.tensor,
    tiles: tl.tensor,
    tiled: int,
    KINDS: tl.constexpr,
    TOKENS: tl.constexpr,
    BATCH_INVARIANT: tl.constexpr,
) -> None:
    """TOKENS slots, the block of one segment, and its parts of the inputs. Without experts, a slot is a token."""
    if experts is None:
        expert = 0
        slots = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
        piece = tl.program_id(1)
        live_slots = slots < slot_count
    else:
        expert, slots, piece = find_tile(experts, tiles, tiled, TOKENS)
        if expert < 0:
            return
        live_slots = slots >= 0
    slots = slots.to(tl.int64)
    segment = segments + (expert * tl.num_programs(1) + piece) * 4
    block = tl.load(segment) // 128
    projection = tl.load(segment + 3)
    matrix = matrices + (expert * projection_count + projection) * 4
    output_scales = _find_matrix(weights, matrix, record_starts, expert) + steps * 64
    first_unit = output_scales + tl.load(matrix + 2) // 128 * 64

    x = rotated + (projection * slot_count + slots) * steps * 128
    operands = x, live_slots, first_unit, block * 8 + tl.arange(0, 256) // 32, steps, tl.load(matrix + 1)
    if BATCH_INVARIANT:
        total = tl.zeros((128, TOKENS), tl.float32)
        first_part, end_part = own_parts(parts)
        for part in range(first_part, end_part):
            total += _sum_part(operands, part * steps // parts, (part + 1) * steps // parts, KINDS, TOKENS)
    else:
        part = tl.program_id(2)
        total = _sum_part(operands, part * steps // parts, (part + 1) * steps // parts, KINDS, TOKENS)

    places = tl.arange(0, 128)[:, None]
    if tl.num_programs(2) > 1:
        own_partials = partials + (slots[None, :] * tl.num_programs(1) + piece) * 128 + places
        size = slot_count * tl.num_programs(1) * 128
        if not arrives_last(total, own_partials, size, live_slots[None, :], arrivals):
            return
        total = add_partials(own_partials, size, live_slots[None, :])

    scales = tl.load(output_scales.to(tl.pointer_type(tl.float16)) + block * 128 + places).to(tl.float32)
    scales *= _NORMALIZER * tl.load(matrix + 3).to(tl.float32, bitcast=True)
    offsets = places - tl.load(segment) % 128
    is_kept = (offsets >= 0) & (offsets < tl.load(segment + 2))
    columns = tl.load(segment + 1) + offsets
    if bias is None:
        total = _hadamard(total) * scales
    else:
        own_bias = tl.load(bias + expert * output_count + columns, is_kept, 0.0)
        total = tl.fma(_hadamard(total), scales, own_bias.to(tl.float32))
    tl.store(out + slots[None, :] * output_count + columns, total, is_kept & live_slots[None, :])


class TritonTrellisBackend:
    """A TritonTrellisBackend runs EXL3 on a GPU, and groups the experts of MoE layers."""

    def __init__(self, target: MatmulTarget) -> None:
        self._target = target
        self._splitter = Splitter(target)
        self._tiler = Tiler()

    def unsupported_reason(self, parts: Sequence[QuantizedMatrix]) -> str | None:
        if self._target.dtype == torch.bfloat16 and self._target.capability < (8, 0):
            return "bfloat16 needs a GPU of compute capability 8.0"
        return None

    def build(self, parts: Sequence[QuantizedMatrix]) -> Matmul:
        return self._build([[shared.trellis_of(part)] for part in parts], None, None)

    def unsupported_experts_reason(self, experts: ExpertWeights) -> str | None:
        return self.unsupported_reason([]) or shared.unsupported_experts_reason(experts)

    def build_experts(self, experts: ExpertWeights) -> ExpertMatmul:
        return self._build(shared.projections_of(experts), experts.bias, experts.records)

    def _build(
        self, projections: Sequence[shared.Projection], bias: Tensor | None, records: RecordWriter | None
    ) -> Callable[..., Tensor]:
        target = self._target
        temporary = partial(torch.empty, dtype=torch.int32, device=target.device)
        repacked = repack_trellis.repack(projections, temporary if records else partial(target.zeros, torch.int32))
        resident = None if records else repacked.words
        matrices = target.keep(repack_trellis.add_to_records(records, repacked) if records else repacked.matrices)
        segments = target.keep(repacked.segments)
        expert_count, projection_count, _ = matrices.shape
        segment_count = segments.shape[1]
        inputs = projections[0][0].inputs
        steps = triton.cdiv(inputs, BLOCK)
        outputs = sum(projection[0].outputs for projection in projections)
        plain_kinds = tuple(map(tuple, repacked.kinds))  # a kernel's arguments must be
        tuning_key = "trellis matmul", plain_kinds, inputs, outputs, expert_count, target.batch_invariant

        def multiply(x: Tensor, routes: Routes | None = None, cached: CachedExperts | None = None) -> Tensor:
            weights, record_starts = cached or (resident, None)
            routing_args: tuple[Tensor | int | None, ...]  # the kernel's experts, tiles and tiled
            if routes:
                slot_count = routes.experts.numel()
                slots_per_token = routes.experts.shape[1]
                usual_tile, slot_tiles, sorted_slots = self._tiler(x, routes, expert_count)
                routing_args = routes.experts, sorted_slots, len(sorted_slots)
            else:
                slot_count = len(x)
                slots_per_token = 1
                usual_tile = tile_for(slot_count)
                slot_tiles = triton.cdiv(slot_count, usual_tile.tokens)
                routing_args = None, None, 0

            rotated = x.new_empty(projection_count, slot_count, steps * BLOCK)
            grid = slot_count, triton.cdiv(steps, _ROTATED_BLOCKS.value), projection_count
            sources = x, weights, matrices, record_starts, routing_args[0]
            launch(rotate_inputs_kernel, grid, *sources, rotated, slot_count // len(x), inputs, steps)

            def run(tile: Tile) -> Tensor:
                split = self._splitter.split(tile, slot_tiles, segment_count * BLOCK, steps, slots_per_token)
                partial_sums = split.programs * slot_count * segment_count * BLOCK if split.programs > 1 else 1
                out = x.new_empty(slot_count, outputs)
                launch(
                    trellis_matmul_kernel,
                    (slot_tiles, segment_count, split.programs),
                    rotated,
                    weights,
                    matrices,
                    segments,
                    record_starts,
                    bias,
                    out,
                    x.new_empty(partial_sums, dtype=torch.float32),
                    self._splitter.arrivals,
                    slot_count,
                    projection_count,
                    steps,
                    outputs,
                    split.parts,
                    *routing_args,
                    KINDS=plain_kinds,
                    TOKENS=tile.tokens,
                    BATCH_INVARIANT=target.batch_invariant,
                    maxnreg=tile.registers,
                    num_warps=BLOCK_TILES,
                    num_stages=tile.stages,
                )
                return out

            # A program has a whole block of outputs, to rotate them. float32 inputs take twice the shared memory.
            stages = 2 if x.dtype == torch.float32 else 3
            tiles = tuple(Tile(usual_tile.tokens, BLOCK, stages, programs) for programs in _PROGRAMS)
            return tuned(x.device, (tuning_key, x.dtype), tiles, run)

        return multiply
