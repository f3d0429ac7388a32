"""The weight layout of our own product: bit planes, in the order in which tensor cores take them from registers.

A *unit* is 16 outputs and belongs to one warp, and a *step* is 128 inputs of one run. In each step, lane 4g + t holds
eight inputs out of every 32, for outputs g and g + 8. A unit is stored whole: its steps, then its *levels* (each
group's scale, and its zero point or minimum), then any block scales. A word of levels has output g in its low half and
g + 8 in its high half.

A width is split into a low and a high plane, each of 1, 2, 4 or 8 bits, so that no field crosses a word. Two adjacent
inputs sit at the same place in a word's two halves, where one mask turns both into fp16.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.quantized import FP8, Quantized, Run, unpack

BLOCK = STEP = 128  # a block is the outputs that share a row of the table
UNIT = 16
MAX_RUNS = 3
TABLE_WIDTH = 4 + 5 * MAX_RUNS
_LOW_PLANE_BITS = {2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 8: 8}
_SLICE_WEIGHTS = 32 << 20


@dataclass(frozen=True, order=True)
class Kind:
    """What a run's branch of the kernel is compiled for."""

    low: int  # the planes' widths
    high: int
    groups: int  # in a step
    level_bits: int  # 16 is fp16; fewer are integers, which block scales multiply
    zeros: bool
    minimums: bool
    fp8: bool
    low_bytes: int  # of a codebook's 16 values in fp16, the first lowest
    high_bytes: int
    offset: int  # added to those values

    @property
    def tag(self) -> int:
        """Its name in a table, whichever other kinds a kernel holds."""
        return zlib.crc32(repr(self).encode()) >> 1


def kind(run: Run) -> Kind:
    low, fp8, minimums = _LOW_PLANE_BITS[run.bits], run.codebook == FP8, run.minimums is not None
    groups = 8 if run.group_size % 32 else 4
    level_bits = 16 if run.block_scales is None else 4 if groups == 8 and minimums else 8
    zeros = run.zeros is not None and not minimums and not run.codebook
    tables = _byte_tables(run.codebook) if run.codebook and not fp8 else (0, 0, 0)
    return Kind(low, run.bits - low, groups, level_bits, zeros, minimums, fp8, *tables)


@cache
def _byte_tables(codebook: tuple[float, ...]) -> tuple[int, int, int]:
    """A byte that all values share costs no lookup. An offset gives integers one high byte."""
    values = np.array(codebook, np.float16)
    offset = 1024 + 128 if values.view(np.uint8)[::2].any() and set(codebook) <= set(range(-128, 128)) else 0
    stored = (values + offset).astype("<f2").tobytes()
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


def repack(
    projections: Sequence[Sequence[Quantized]], count: int, reserve: Callable[[int], Tensor]
) -> tuple[Tensor, Tensor, frozenset[Kind]]:
    """All words, a table of [experts, blocks, TABLE_WIDTH], and the kinds. An ordinary matrix is one expert.

    A row holds the first output, the count of outputs, the count of steps and the fp32 gain. Then, for each run: its
    kind's tag, group shift and count of inputs, and its start and a unit's length, both in eights of words.
    """
    runs = [run for pieces in projections for piece in pieces for run in piece.runs]
    words = reserve(sum(-(-run.words.shape[1] // UNIT) * _unit_words(run) for run in runs))
    tables, first_word, first_output = [], 0, 0
    for pieces in projections:
        width, rows = sum(piece.outputs for piece in pieces) // count, []
        for _, alike in groupby(pieces, lambda piece: piece.layout):
            piece = _joined(list(alike))
            gain, units = _gain(piece), -(-piece.outputs // UNIT)
            starts = np.arange(0, width, BLOCK)
            first_units = (np.arange(0, piece.outputs, width)[:, None] + starts) // UNIT
            steps = sum(-(-run.rows // STEP) for run in piece.runs)
            row: list[Any] = [
                first_output + starts,
                np.minimum(BLOCK, width - starts),
                steps,
                np.float32(gain).view(np.int32),
            ]
            for run in piece.runs:
                length = _unit_words(run)
                row += [kind(run).tag, _group_shift(run), run.rows]
                row += [(first_word + first_units * length) // 8, length // 8]
                place = words[first_word : (first_word := first_word + units * length)].view(units, length)
                for first in range(0, units, most := max(1, _SLICE_WEIGHTS // (UNIT * run.rows))):
                    columns = slice(first * UNIT, (first + most) * UNIT)
                    torch.cat(_repack_run(run.columns(columns), gain), 1, out=place[first : first + most])
            rows.append(np.stack(np.broadcast_arrays(*row, *[0] * (TABLE_WIDTH - len(row))), axis=2))
        tables.append(np.concatenate(rows))
        first_output += width
    return words, torch.from_numpy(np.concatenate(tables, axis=1)).int(), frozenset(map(kind, runs))


def _joined(pieces: list[Quantized]) -> Quantized:
    """Side by side, so that a few large operations repack many experts."""
    if len(pieces) == 1:
        return pieces[0]
    runs = []
    for alike in zip(*(piece.runs for piece in pieces), strict=True):
        joined = {name: torch.cat([getattr(run, name) for run in alike], dim=1) for name in alike[0].tensors}
        runs.append(replace(alike[0], **joined))
    return Quantized(tuple(runs), None)


def _gain(part: Quantized) -> float:
    """A power of two that is taken out of all scales, to leave them high in fp16's range and no weight beyond it."""
    bounds = []
    for run in part.runs:
        floats = (run.scales, run.minimums) if run.block_scales is None else (run.block_scales, run.block_minimums)
        factor = 128 if run.block_scales is not None else 256 if run.codebook == FP8 else 1
        bounds += [each.float().abs().max() * factor for each in floats if each is not None]
    return 2.0 ** (math.frexp(max(float(torch.stack(bounds).max()), 2.0**-100))[1] - 6)


def _group_shift(run: Run) -> int:
    """fp16 levels are stored for groups of (STEP / groups) << shift inputs; another group size repeats them."""
    if run.block_scales is not None:
        return 0
    size = run.group_size if run.group_size < run.rows else 1 << 24
    return ((size & -size) * kind(run).groups // STEP).bit_length() - 1


def _stored_groups(run: Run) -> range:
    """Their first inputs."""
    return range(0, -(-run.rows // STEP) * STEP, STEP // kind(run).groups << _group_shift(run))


def _unit_words(run: Run) -> int:
    form, blocks = kind(run), 0 if run.block_scales is None else len(run.block_scales)
    levels = (len(_stored_groups(run)) * form.level_bits // 16 + blocks) * (1 + form.zeros + form.minimums)
    return -(-run.rows // STEP) * 64 * run.bits + 8 * levels


def _repack_run(run: Run, gain: float) -> list[Tensor]:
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
