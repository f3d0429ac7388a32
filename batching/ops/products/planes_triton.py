"""Our own quantized product: one launch for matrices that share an input, whatever their runs. See planes.py."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from batching.ops.jit import jit
from batching.ops.launch import launch
from batching.ops.products import planes
from batching.ops.products.base import Product, Target
from batching.ops.quantized import Quantized

_TABLE_WIDTH = tl.constexpr(planes.TABLE_WIDTH)
_MAX_SPLITS = 8


@jit
def _columns(table: tl.tensor) -> tl.tuple:
    """[lanes, n] as n tensors. Few wide loads, taken apart here, compile several times faster than many narrow ones."""
    if table.shape[1] == 2:
        columns = tl.split(table)
    else:
        left, right = tl.split(tl.permute(tl.reshape(table, (table.shape[0], 2, table.shape[1] // 2)), (0, 2, 1)))
        columns = _columns(left) + _columns(right)
    return columns


@jit
def _load_plane(units: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Each lane's 2 * WIDTH words."""
    lane, word = tl.arange(0, units.shape[0])[:, None] % 32, tl.arange(0, 2 * WIDTH)[None, :]
    return _columns(tl.load(units[:, None] + word // 4 * 128 + lane * min(4, 2 * WIDTH) + word % 4))


@jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@jit
def _pair(low: tl.tuple, high: tl.tuple, scales: tl.tuple, zeros: tl.tuple, PAIR: tl.constexpr) -> tl.tensor:
    """One of a lane's 32 pairs of weights: 16 of its lower output, then 16 of its upper."""
    LOW: tl.constexpr = len(low) // 2
    HIGH: tl.constexpr = len(high) // 2
    # A field stays where it lies in its byte. The exponent makes that place the units, so fp16 reads BASE + field.
    PLACE: tl.constexpr = PAIR * LOW % 8
    BASE: tl.constexpr = 1 << (10 - PLACE)
    both = low[PAIR * LOW // 16] >> (PAIR * LOW % 16 - PLACE)
    both = both & (0x10001 * ((1 << LOW) - 1) << PLACE) | 0x10001 * ((25 - PLACE) << 10)
    if HIGH > 0:
        DOWN: tl.constexpr = PAIR * HIGH % 16 - PLACE - LOW
        word = high[PAIR * HIGH // 16]
        both |= (word >> DOWN if DOWN >= 0 else word << -DOWN) & (0x10001 * ((1 << HIGH) - 1) << (PLACE + LOW))

    QUARTER: tl.constexpr = PAIR % 16 // 4
    scale = _as_half(scales[QUARTER] >> (PAIR // 16 * 16))
    if len(zeros) == 0:
        zero = tl.full(scale.shape, BASE + (1 << (LOW + HIGH - 1)), tl.float16)
    else:
        zero = _as_half(zeros[QUARTER] >> (PAIR // 16 * 16)) + tl.full((), BASE, tl.float16)
    return (tl.join(_as_half(both), _as_half(both >> 16)) - zero[:, None]) * scale[:, None]


@jit
def _pairs(
    low: tl.tuple, high: tl.tuple, scales: tl.tuple, zeros: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """Joined pairs. Each join adds an axis, so the pair's lowest bit comes first."""
    if COUNT == 1:
        joined = _pair(low, high, scales, zeros, FIRST)
    else:
        joined = tl.join(
            _pairs(low, high, scales, zeros, FIRST, COUNT // 2),
            _pairs(low, high, scales, zeros, FIRST + COUNT // 2, COUNT // 2),
        )
    return joined


@jit
def _accumulate(
    total: tl.tensor,
    x: tl.tensor,
    live_tokens: tl.tensor,
    run_inputs: tl.tensor,
    weights: tl.tensor,
    first_unit: tl.tensor,
    group_shift: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    KIND: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> tl.tensor:
    """Add steps `begin` to `end` of one run to `total`, which is [outputs, tokens]."""
    BITS: tl.constexpr = KIND // 2
    UNITS: tl.constexpr = total.shape[0] // 16
    LOW: tl.constexpr = 8 if BITS == 8 else 4 if BITS >= 4 else 2
    lanes = first_unit * 32 + tl.arange(0, 32 * UNITS)
    levels = weights + tl.cdiv(run_inputs, 128) * 512 * BITS + lanes[:, None] // 4
    for step in range(begin, end):
        units = weights + (step * 8 + lanes // 32) * 64 * BITS
        low = _load_plane(units, LOW)
        high = _load_plane(units + 64 * LOW, BITS - LOW) if BITS > LOW else ()
        groups = levels + ((step * 4 + tl.arange(0, 4)[None, :]) >> group_shift) * 64 * (1 + KIND % 2)
        scales = _columns(tl.load(groups))
        zeros = _columns(tl.load(groups + 64)) if KIND % 2 else ()

        # Two chained products, not one: Triton then gives each warp its own unit, and no weight changes lanes.
        for half in tl.static_range(2):
            lower = _pairs(low, high, scales, zeros, 8 * half, 8)
            upper = _pairs(low, high, scales, zeros, 8 * half + 16, 8)
            # [unit, g, t, input in pair, three bits of the pair, upper]
            w = tl.reshape(tl.join(lower, upper), (UNITS, 8, 4, 2, 2, 2, 2, 2))
            w = tl.permute(w, (0, 7, 1, 6, 5, 4, 2, 3)) if ADJACENT == 2 else tl.permute(w, (0, 7, 1, 6, 5, 2, 4, 3))
            inputs = step * 128 + half * 64 + tl.arange(0, 64)
            given = tl.load(x[:, None] + inputs[None, :], live_tokens[:, None] & (inputs < run_inputs)[None, :], 0.0)
            total = tl.dot(tl.reshape(w, (16 * UNITS, 64)), tl.trans(given.to(tl.float16)), total)
    return total


@jit
def product_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    token_count: int,
    input_32s: int,
    output_count: int,
    KINDS: tl.constexpr,
    ADJACENT: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """TOKENS tokens, OUTPUTS outputs of one block, and one split of the inputs."""
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    block, first_output = tl.program_id(1) * OUTPUTS // 128, tl.program_id(1) * OUTPUTS % 128
    split, splits = tl.program_id(2), tl.num_programs(2)
    table += block * _TABLE_WIDTH
    steps = tl.load(table + 2)
    begin, end = split * steps // splits, (split + 1) * steps // splits

    total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    run, first_32 = table + 3, 0
    while end > 0:
        kind, group_shift = tl.load(run), tl.load(run + 1)
        # The rounding changes nothing, but proves the alignment that wide loads need.
        run_inputs, first_word = tl.load(run + 2) // 32 * 32, tl.load(run + 3) // 64 * 64
        run_steps = tl.cdiv(run_inputs, 128)
        for index in tl.static_range(len(KINDS)):
            if kind == KINDS[index]:
                total = _accumulate(
                    total,
                    x + (tokens.to(tl.int64) * input_32s + first_32) * 32,
                    tokens < token_count,
                    run_inputs,
                    weights + first_word,
                    first_output // 16,
                    group_shift,
                    tl.maximum(begin, 0),
                    tl.minimum(end, run_steps),
                    KINDS[index],
                    ADJACENT,
                )
        run, first_32, begin, end = run + 4, first_32 + run_inputs // 32, begin - run_steps, end - run_steps

    outputs = first_output + tl.arange(0, OUTPUTS)
    live = (outputs < tl.load(table + 1))[:, None] & (tokens < token_count)[None, :]
    at = tokens.to(tl.int64)[None, :] * output_count + tl.load(table) + outputs[:, None]
    if splits > 1:
        # The last split to arrive adds them all, in a fixed order, so results do not vary from run to run.
        arrivals += tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        tl.store(partials + split * token_count * output_count + at, total, live)
        tl.debug_barrier()
        if tl.atomic_add(arrivals, 1, sem="acq_rel") != splits - 1:
            return
        tl.store(arrivals, 0)
        total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
        for part in range(splits):
            total += tl.load(partials + part * token_count * output_count + at, live, 0.0, cache_modifier=".cg")
    tl.store(out + at, total, live)


class _Tile(NamedTuple):
    tokens: int
    outputs: int
    stages: int


_TILES = _Tile(16, 64, 4), _Tile(32, 128, 3), _Tile(64, 128, 3)


class PlaneProducts:
    def __init__(self, target: Target) -> None:
        self._target = target
        # Before 3.8, Triton gives a lane four neighbouring inputs, except on Hopper. A wrong guess costs only speed.
        old_triton = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8)
        self._adjacent = 4 if old_triton and target.capability[0] != 9 else 2
        self._wanted_programs = 3 * target.processors
        # The kernel holds a branch for each kind in the model, so all its matrices share a few compiled variants.
        self._kinds: tuple[int, ...] = ()
        self._arrivals = target.keep(torch.zeros(self._wanted_programs, dtype=torch.int32))

    def objection(self, parts: Sequence[Quantized]) -> str | None:
        for part in parts:
            if len(part.runs) > planes.MAX_RUNS:
                return f"a matrix has {len(part.runs)} runs"
            for run in part.runs:
                if not run.plain:
                    return "the weights have minimums, block scales or a codebook"
                if run.bits not in planes.LOW_PLANE_BITS or run.group_size % 32 or run.rows % 32:
                    return f"a matrix has {run.rows} rows of {run.bits} bits in groups of {run.group_size}"
        return None

    def build(self, parts: Sequence[Quantized]) -> Product:
        self._kinds = tuple(sorted({*self._kinds, *(planes.kind(run) for part in parts for run in part.runs)}))
        weights, table = map(self._target.keep, planes.repack(parts, self._adjacent))
        outputs = sum(part.outputs for part in parts)
        return lambda x: self._multiply(x, weights, table, outputs)

    def _multiply(self, x: Tensor, weights: Tensor, table: Tensor, outputs: int) -> Tensor:
        tokens, inputs = x.shape
        tile = next((tile for tile in _TILES if tokens <= tile.tokens), _TILES[-1])
        grid = triton.cdiv(tokens, tile.tokens), len(table) * planes.BLOCK // tile.outputs
        splits = max(1, min(_MAX_SPLITS, inputs // planes.STEP, self._wanted_programs // (grid[0] * grid[1])))
        out = x.new_empty(tokens, outputs)
        partials = x.new_empty(splits * out.numel() if splits > 1 else 1, dtype=torch.float32)
        launch(
            product_kernel,
            (*grid, splits),
            *(x, weights, table, out, partials, self._arrivals, tokens, inputs // 32, outputs),
            KINDS=self._kinds,
            ADJACENT=self._adjacent,
            TOKENS=tile.tokens,
            OUTPUTS=tile.outputs,
            num_warps=tile.outputs // 16,
            num_stages=tile.stages,
        )
        return out
