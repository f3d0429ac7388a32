"""The weight layout of our own matmul: bit planes, in the order in which tensor cores take them from registers.

A *unit* is 16 outputs and belongs to one warp, and a *step* is 128 inputs of one run. In each step, lane 4g + t holds
eight inputs out of every 32, for outputs g and g + 8. A unit is stored whole: its steps, then its *levels* (each
group's scale, and its zero point or minimum), then any block scales. A word of levels has output g in its low half and
g + 8 in its high half.

A width is split into a low and a high plane, each of 1, 2, 4 or 8 bits, so that no field crosses a word. Two adjacent
inputs sit at the same place in a word's two halves, where one mask turns both into fp16 or bf16.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.quantized import FP8, Quantized, Run, unpack

STEP = 128
UNIT = 16
MAX_RUNS = 3
_LOW_PLANE_BITS = {2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 8: 8}


@dataclass(frozen=True)
class Kind:
    """What a run's branch of the kernel is compiled for."""

    low: int  # the planes' widths
    high: int
    groups: int  # in a step
    level_bits: int  # 16 is fp16; fewer are integers, which block scales multiply
    zeros: bool
    minimums: bool
    fp8: bool
    low_bytes: int  # of a codebook's 16 values in 16 bits, the first lowest
    high_bytes: int
    offset: int  # added to those values
    short_step: bool  # whether the last step may lack inputs
    bf16: bool  # whether weights are dequantized to that, or to fp16; the layout is the same


def kind(run: Run, dtype: torch.dtype = torch.float16) -> Kind:
    low, fp8, minimums = _LOW_PLANE_BITS[run.bits], run.codebook == FP8, run.minimums is not None
    groups = 8 if run.group_size % 32 else 4
    level_bits = 16 if run.block_scales is None else 4 if groups == 8 and minimums else 8
    zeros = run.zeros is not None and not minimums and not run.codebook
    bf16 = dtype == torch.bfloat16
    tables = _byte_tables(run.codebook, bf16) if run.codebook and not fp8 else (0, 0, 0)
    # Only block scales rule it out for a whole format. Two kinds for another format would double its branches.
    short_step = run.block_scales is None or run.rows % STEP != 0
    return Kind(low, run.bits - low, groups, level_bits, zeros, minimums, fp8, *tables, short_step, bf16)


@cache
def _byte_tables(codebook: tuple[float, ...], bf16: bool) -> tuple[int, int, int]:
    """A byte that all values share costs no lookup. In fp16, an offset gives integers one high byte."""
    values = torch.tensor(codebook, dtype=torch.bfloat16 if bf16 else torch.float16, device="cpu")
    integers = values.view(torch.uint8)[::2].any() and set(codebook) <= set(range(-128, 128))
    offset = 1024 + 128 if integers and not bf16 else 0
    stored = bytes((values + offset).view(torch.uint8).tolist())
    return int.from_bytes(stored[::2], "little"), int.from_bytes(stored[1::2], "little"), offset


def objection(part: Quantized) -> str | None:
    if len(part.runs) > MAX_RUNS:
        return f"a matrix has {len(part.runs)} runs"
    for run in part.runs:
        if run.bits not in _LOW_PLANE_BITS or run.group_size % 16 or run.rows % 32:
            return f"a matrix has {run.rows} rows of {run.bits} bits in groups of {run.group_size}"
        if run.codebook and run.codebook != FP8 and run.bits != 4:
            return f"a matrix has a codebook of {len(run.codebook)} values"
        if kind(run).level_bits == 4 and run.minimums is not None and ((run.scales | run.minimums) >> 4).any():
            return "groups of 16 have scales and minimums of more than 4 bits"
    return None


def gain(part: Quantized) -> float:
    """A power of two that is taken out of all scales, to leave them high in fp16's range and no weight beyond it."""
    bounds = []
    for run in part.runs:
        floats = (run.scales, run.minimums) if run.block_scales is None else (run.block_scales, run.block_minimums)
        factor = 128 if run.block_scales is not None else 256 if run.codebook == FP8 else 1
        bounds += [each.float().abs().max() * factor for each in floats if each is not None]
    return 2.0 ** (math.frexp(max(float(torch.stack(bounds).max()), 2.0**-100))[1] - 6)


def group_shift(run: Run) -> int:
    """fp16 levels are stored for groups of (STEP / groups) << shift inputs; another group size repeats them."""
    if run.block_scales is not None:
        return 0
    size = run.group_size if run.group_size < run.rows else 1 << 24
    return ((size & -size) * kind(run).groups // STEP).bit_length() - 1


def _stored_groups(run: Run) -> range:
    """Their first inputs."""
    return range(0, -(-run.rows // STEP) * STEP, STEP // kind(run).groups << group_shift(run))


def unit_words(run: Run) -> int:
    form, blocks = kind(run), 0 if run.block_scales is None else len(run.block_scales)
    levels = (len(_stored_groups(run)) * form.level_bits // 16 + blocks) * (1 + form.zeros + form.minimums)
    return -(-run.rows // STEP) * 64 * run.bits + 8 * levels


def repack_run(run: Run, gain: float) -> list[Tensor]:
    """The parts of each unit, [units, words]."""
    form, fields = kind(run), unpack(run.words, run.bits)
    fields = F.pad(fields, (0, -fields.shape[1] % UNIT, 0, -len(fields) % STEP))
    steps, units = len(fields) // STEP, fields.shape[1] // UNIT
    # [step, 32 inputs, stripe, t, input, unit, upper, g] to [unit, step, g, t, 32 inputs, upper, stripe, input]
    fields = fields.view(steps, 4, 4, 4, 2, units, 2, 8).permute(5, 0, 7, 3, 1, 6, 2, 4)
    fields = fields.reshape(units, steps, 32, 64)
    planes = [_words(fields & (1 << form.low) - 1, form.low, paired=not form.high_bytes)]
    if form.high:
        planes.append(_words(fields >> form.low, form.high))
    # Four words a lane make one load, and a warp's loads lie side by side.
    words = torch.cat([chunk.flatten(2) for plane in planes for chunk in plane.split(4, dim=3)], dim=2).flatten(1)

    def by_lane(first: Tensor, second: Tensor | None, together: int = 1) -> Tensor:
        """[groups, outputs] to [unit, groups / together, g, (group, first or second, upper)]."""
        both = first[:, None] if second is None else torch.stack((first, second), dim=1)
        both = F.pad(both, (0, -both.shape[2] % UNIT)).view(-1, together * both.shape[1], units, 2, 8)
        return both.permute(2, 0, 4, 1, 3).flatten(3).contiguous()

    def halves(scales: Tensor, minimums: Tensor | None, zeros: Tensor | None = None) -> Tensor:
        """What is to be subtracted is stored negative."""
        second = -minimums.float() / gain if minimums is not None else None if zeros is None else -zeros.float()
        # The kernel reads FP8's four bits of exponent as fp16's lowest, which divides by 256.
        return by_lane(scales.float() * ((256 if form.fp8 else 1) / gain), second).half().view(torch.int32).flatten(1)

    starts = _stored_groups(run)
    groups = torch.arange(0, starts.stop, starts.step, device=words.device).clamp(max=run.rows - 1) // run.group_size
    scales, minimums = run.scales[groups], None if run.minimums is None else run.minimums[groups]
    if run.block_scales is None:
        return [words, halves(scales, minimums, run.zeros[groups] if form.zeros and run.zeros is not None else None)]
    small = by_lane(scales, minimums, form.groups).view(torch.uint8) ^ (128 if form.level_bits == 8 else 0)
    return [words, _words(small, form.level_bits).flatten(1), halves(run.block_scales, run.block_minimums)]


def _words(fields: Tensor, bits: int, paired: bool = True) -> Tensor:
    """Packs the last axis. If `paired`, even fields fill a word's low half and odd ones its high half."""
    if paired:
        fields = fields.unflatten(-1, (-1, 16 // bits, 2)).transpose(-1, -2).flatten(-3)
    packed, *rest = torch.unflatten(fields, -1, (-1, 8 // bits)).unbind(-1)
    for place, more in enumerate(rest, 1):
        packed = packed.add(more, alpha=1 << place * bits)
    return packed.contiguous().view(torch.int32)
