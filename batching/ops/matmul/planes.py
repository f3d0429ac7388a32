"""The weight layout of our Triton matmul: bit planes, in the order in which tensor cores take them from registers.

A *unit* is 16 outputs and belongs to one warp, and a *step* is 128 inputs of one run. As in PTX's description of `mma`,
a warp's lanes are numbered 4g + t. In each step, that lane holds eight inputs out of every 32, for outputs g and g + 8.

A *plane* holds some of the bits of every weight. A bit width is split into a low and a high plane, each of 1, 2, 4 or 8
bits, so that no field crosses a word. Two adjacent inputs sit at the same place in a word's two halves, where one mask
turns both into fp16 or bf16.

A unit is stored whole: its steps, then its *qparams* (each group's scale, and its zero point or minimum), then any
block scales. A word of qparams has output g in its low half and g + 8 in its high half.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.quantized import FP8, QuantizedMatrix, Run, unpack

STEP = 128
UNIT = 16
MAX_RUNS = 3
_LOW_PLANE_BITS = {2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 8: 8}  # by bit width
_FP8_FACTOR = 256  # the kernel reads FP8's four bits of exponent as fp16's lowest, which divides by this
_LARGEST_INTEGER_SCALE = 128


@dataclass(frozen=True)
class PlaneKind:
    """A PlaneKind holds the constants that the kernel's branch for a run is compiled with."""

    low: int  # the planes' widths
    high: int
    groups: int  # in a step
    qparam_bits: int  # 16 is fp16; fewer are FP8 scales, or integers that block scales multiply
    zeros: bool
    minimums: bool
    fp8: bool
    fp8_scales: bool
    low_bytes: int  # these three are a _ByteTables
    high_bytes: int
    offset: int
    short_step: bool  # whether the last step may lack inputs
    bf16: bool  # whether weights are dequantized to that, or to fp16; the layout is the same


class _ByteTables(NamedTuple):
    """These are a codebook's 16 values as 16-bit floats, in two integers of 16 bytes, the first value lowest."""

    low_bytes: int = 0
    high_bytes: int = 0
    offset: int = 0  # added to the values


def kind_of(run: Run, dtype: torch.dtype = torch.float16) -> PlaneKind:
    low = _LOW_PLANE_BITS[run.bits]
    groups = 8 if run.group_size % 32 else 4
    has_minimums = run.minimums is not None
    is_fp8 = run.codebook == FP8
    is_bf16 = dtype == torch.bfloat16
    if run.block_scales is None and not run.fp8_scales:
        qparam_bits = 16
    elif groups == 8 and has_minimums:
        qparam_bits = 4
    else:
        qparam_bits = 8
    tables = _byte_tables(run.codebook, is_bf16) if run.codebook and not is_fp8 else _ByteTables()
    return PlaneKind(
        low=low,
        high=run.bits - low,
        groups=groups,
        qparam_bits=qparam_bits,
        zeros=run.zeros is not None and not has_minimums and not run.codebook,
        minimums=has_minimums,
        fp8=is_fp8,
        fp8_scales=run.fp8_scales,
        low_bytes=tables.low_bytes,
        high_bytes=tables.high_bytes,
        offset=tables.offset,
        # Only block scales rule it out for a whole format. Two kinds for another format would double its branches.
        short_step=run.block_scales is None or run.rows % STEP != 0,
        bf16=is_bf16,
    )


@cache
def _byte_tables(codebook: tuple[float, ...], bf16: bool) -> _ByteTables:
    """A byte that all values share costs no lookup. In fp16, an offset gives integers one high byte."""
    values = torch.tensor(codebook, dtype=torch.bfloat16 if bf16 else torch.float16, device="cpu")
    uses_low_bytes = bool(values.view(torch.uint8)[::2].any())
    are_integers = set(codebook) <= set(range(-128, 128))
    offset = 1024 + 128 if uses_low_bytes and are_integers and not bf16 else 0
    stored = bytes((values + offset).view(torch.uint8).tolist())
    return _ByteTables(int.from_bytes(stored[::2], "little"), int.from_bytes(stored[1::2], "little"), offset)


def unsupported_reason(part: QuantizedMatrix) -> str | None:
    if len(part.runs) > MAX_RUNS:
        return f"a matrix has {len(part.runs)} runs"
    for run in part.runs:
        if run.bits not in _LOW_PLANE_BITS or run.group_size % 16 or run.rows % 32:
            return f"a matrix has {run.rows} rows of {run.bits} bits in groups of {run.group_size}"
        if run.codebook and run.codebook != FP8 and run.bits != 4:
            return f"a matrix has a codebook of {len(run.codebook)} values"
        if kind_of(run).qparam_bits == 4 and run.minimums is not None and ((run.scales | run.minimums) >> 4).any():
            return "groups of 16 have scales and minimums of more than 4 bits"
    return None


def global_scale(part: QuantizedMatrix) -> float:
    """A power of two that is taken out of all scales, to leave them high in fp16's range and no weight beyond it."""
    if part.runs[0].fp8_scales:
        return _FP8_FACTOR
    bounds = []
    for run in part.runs:
        floats: tuple[Tensor, Tensor | None]
        if run.block_scales is None:
            floats = run.scales, run.minimums
            factor = _FP8_FACTOR if run.codebook == FP8 else 1
        else:
            floats = run.block_scales, run.block_minimums
            factor = _LARGEST_INTEGER_SCALE
        bounds += [each.float().abs().max() * factor for each in floats if each is not None]
    largest = max(float(torch.stack(bounds).max()), 2.0**-100)
    _, exponent = math.frexp(largest)
    return 2.0 ** (exponent - 6)


def group_shift(run: Run) -> int:
    """fp16 qparams are stored for groups of (STEP / groups) << shift inputs; another group size repeats them."""
    if run.block_scales is not None:
        return 0
    group_size = run.group_size if run.group_size < run.rows else 1 << 24  # a lone group may be of any size
    power_of_two = group_size & -group_size  # the largest that divides it
    return (power_of_two * kind_of(run).groups // STEP).bit_length() - 1


def _stored_group_starts(run: Run) -> range:
    """The first input of each group that has qparams stored."""
    stored_group_size = (STEP // kind_of(run).groups) << group_shift(run)
    return range(0, math.ceil(run.rows / STEP) * STEP, stored_group_size)


def unit_words(run: Run) -> int:
    """The size of one unit."""
    kind = kind_of(run)
    weight_words = math.ceil(run.rows / STEP) * STEP * UNIT * run.bits // 32
    blocks = 0 if run.block_scales is None else len(run.block_scales)
    scale_halves = len(_stored_group_starts(run)) * kind.qparam_bits // 16 + blocks  # of one output
    qparam_halves = scale_halves * (1 + kind.zeros + kind.minimums)
    return weight_words + UNIT * qparam_halves // 2


def repack(run: Run, global_scale: float) -> list[Tensor]:
    """The sections of each unit, in order. Each is [units, words]."""
    kind = kind_of(run)
    weights = _pack_planes(run, kind)

    starts = _stored_group_starts(run)
    first_inputs = torch.arange(0, starts.stop, starts.step, device=weights.device)
    groups = first_inputs.clamp(max=run.rows - 1) // run.group_size
    scales = run.scales[groups]
    minimums = None if run.minimums is None else run.minimums[groups]
    if kind.fp8_scales:
        as_bytes = scales.to(torch.float8_e4m3fn).view(torch.uint8)
        return [weights, _pack_words(_by_lane(as_bytes, None, kind.groups), 8).flatten(1)]
    if run.block_scales is None:
        zeros = run.zeros[groups] if kind.zeros and run.zeros is not None else None
        return [weights, _pack_fp16_qparams(scales, minimums, zeros, kind, global_scale)]

    integers = _by_lane(scales, minimums, kind.groups).view(torch.uint8)
    if kind.qparam_bits == 8:
        integers = integers ^ 128  # from signed bytes to unsigned ones
    block_qparams = _pack_fp16_qparams(run.block_scales, run.block_minimums, None, kind, global_scale)
    return [weights, _pack_words(integers, kind.qparam_bits).flatten(1), block_qparams]


def _pack_planes(run: Run, kind: PlaneKind) -> Tensor:
    fields = unpack(run.words, run.bits)
    fields = F.pad(fields, (0, -fields.shape[1] % UNIT, 0, -len(fields) % STEP))
    steps = len(fields) // STEP
    units = fields.shape[1] // UNIT
    # `upper` says whether an output is g + 8, and `input` is one of a pair.
    # [step, 32 inputs, pair, t, input, unit, upper, g] to [unit, step, g, t, 32 inputs, upper, pair, input]
    fields = fields.view(steps, 4, 4, 4, 2, units, 2, 8).permute(5, 0, 7, 3, 1, 6, 2, 4)
    fields = fields.reshape(units, steps, 32, 64)
    low_mask = (1 << kind.low) - 1
    planes = [_pack_words(fields & low_mask, kind.low, paired=not kind.high_bytes)]
    if kind.high:
        planes.append(_pack_words(fields >> kind.low, kind.high))
    # Four words a lane make one load, and a warp's loads lie side by side.
    loads = [load.flatten(2) for plane in planes for load in plane.split(4, dim=3)]
    return torch.cat(loads, dim=2).flatten(1)


def _pack_fp16_qparams(
    scales: Tensor, minimums: Tensor | None, zeros: Tensor | None, kind: PlaneKind, global_scale: float
) -> Tensor:
    """What is to be subtracted is stored negative."""
    addends = None
    if minimums is not None:
        addends = -minimums.float() / global_scale
    elif zeros is not None:
        addends = -zeros.float()
    factor = (_FP8_FACTOR if kind.fp8 else 1) / global_scale
    return _by_lane(scales.float() * factor, addends).half().view(torch.int32).flatten(1)


def _by_lane(first: Tensor, second: Tensor | None, together: int = 1) -> Tensor:
    """[groups, outputs] to [unit, groups / together, g, (group, first or second, upper)]."""
    both = first[:, None] if second is None else torch.stack((first, second), dim=1)
    both = F.pad(both, (0, -both.shape[2] % UNIT))
    units = both.shape[2] // UNIT
    both = both.view(-1, together * both.shape[1], units, 2, 8)
    return both.permute(2, 0, 4, 1, 3).flatten(3).contiguous()


def _pack_words(fields: Tensor, bits: int, paired: bool = True) -> Tensor:
    """Packs the last axis. If `paired`, even fields fill a word's low half and odd ones its high half."""
    if paired:
        fields = fields.unflatten(-1, (-1, 16 // bits, 2)).transpose(-1, -2).flatten(-3)
    packed, *higher_fields = torch.unflatten(fields, -1, (-1, 8 // bits)).unbind(-1)
    for place, field in enumerate(higher_fields, 1):
        packed = packed.add(field, alpha=1 << (place * bits))
    return packed.contiguous().view(torch.int32)
