"""Repacks matrices for the Triton matmul: one array of words, and a table that says what lies where.

A matrix of a grid type is one run in the layout of grids.py. Every other run is in that of planes.py, which also
defines units and steps. A run's *kind* is the set of constants that the kernel needs to dequantize it.

The table has a row for each expert and each BLOCK outputs. A row holds the first output, the count of outputs, the
count of steps and the fp32 global scale. Then, for each run: its kind's tag, its group shift, its count of inputs, and
its start and a unit's length, both in eights of words.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batching.ops.matmul import grids, planes
from batching.ops.matmul.base import grid_blocks
from batching.ops.matmul.planes import MAX_RUNS, STEP, UNIT
from batching.ops.quantized import GgmlBlocks, QuantizedMatrix, Run, concatenate

BLOCK = 128  # the outputs that share a row of the table
TABLE_WIDTH = 4 + 5 * MAX_RUNS
SLICE_WEIGHTS = 32 << 20  # are repacked at once, which bounds the temporary tensors

Kind = planes.PlaneKind | grids.GridKind


class Repacked(NamedTuple):
    """These are the weights of one fused matmul, as the kernel reads them."""

    words: Tensor
    table: Tensor  # [experts, blocks, TABLE_WIDTH] int32
    kinds: frozenset[Kind]


def tag(kind: Kind) -> int:
    """The number that stands for it in a table, whichever other kinds a kernel holds."""
    return zlib.crc32(repr(kind).encode()) >> 1


def unsupported_reason(part: QuantizedMatrix) -> str | None:
    return None if grid_blocks(part) else planes.unsupported_reason(part.unscaled)


def repack(
    projections: Sequence[Sequence[QuantizedMatrix]],
    experts: int,
    dtype: torch.dtype,
    allocate: Callable[[int], Tensor],
) -> Repacked:
    """`projections` are as in ExpertWeights, and an ordinary matrix counts as one expert. `allocate` gives words."""
    all_pieces = [piece.unscaled for pieces in projections for piece in pieces]
    words = allocate(sum(map(_word_count, all_pieces)))
    tables = []
    first_word = 0
    first_output = 0
    for pieces in projections:
        width = sum(piece.outputs for piece in pieces) // experts
        rows = []
        for _, alike in groupby(pieces, lambda piece: piece.layout):
            piece = concatenate(list(alike))  # so that a few large operations repack many experts
            rows.append(_repack_piece(piece, width, dtype, words, first_word, first_output))
            first_word += _word_count(piece.unscaled)
        tables.append(np.concatenate(rows))
        first_output += width
    table = torch.from_numpy(np.concatenate(tables, axis=1)).int()
    kinds = frozenset(_kind_of(run, dtype) for piece in all_pieces for run in _runs(piece))
    return Repacked(words, table, kinds)


def _repack_piece(
    piece: QuantizedMatrix, width: int, dtype: torch.dtype, words: Tensor, first_word: int, first_output: int
) -> NDArray[np.int64]:
    """Writes experts of `width` outputs each into `words` from `first_word` on, and returns their rows of the table."""
    expert_scales = 1 if piece.global_scales is None else piece.global_scales[::width, None].cpu().numpy()
    piece = piece.unscaled
    blocks = grid_blocks(piece)
    global_scale = grids.global_scale(blocks) if blocks else planes.global_scale(piece)
    steps = sum(math.ceil(_inputs(run) / STEP) for run in _runs(piece))
    units = math.ceil(piece.outputs / UNIT)
    block_starts = np.arange(0, width, BLOCK)
    expert_starts = np.arange(0, piece.outputs, width)
    first_units = (expert_starts[:, None] + block_starts) // UNIT

    # Each column is a number, or an array that broadcasts to [experts, blocks].
    columns: list[Any] = [
        first_output + block_starts,
        np.minimum(BLOCK, width - block_starts),
        steps,
        np.asarray(global_scale * expert_scales, np.float32).view(np.int32),
    ]
    for run in _runs(piece):
        unit_words = _unit_words(run)
        columns += [
            tag(_kind_of(run, dtype)),
            planes.group_shift(run) if isinstance(run, Run) else 0,
            _inputs(run),
            (first_word + first_units * unit_words) // 8,
            unit_words // 8,
        ]
        end_word = first_word + units * unit_words
        _write_units(words[first_word:end_word].view(units, unit_words), run, global_scale)
        first_word = end_word
    columns += [0] * (TABLE_WIDTH - len(columns))
    return np.stack(np.broadcast_arrays(*columns), axis=2)


def _write_units(units: Tensor, run: Run | GgmlBlocks, global_scale: float) -> None:
    slice_units = max(1, SLICE_WEIGHTS // (UNIT * _inputs(run)))
    for first in range(0, len(units), slice_units):
        end = first + slice_units
        sliced = run.columns(slice(first * UNIT, end * UNIT))
        if isinstance(sliced, Run):
            sections = planes.repack(sliced, global_scale)
        else:
            sections = grids.repack(sliced, global_scale)
        torch.cat(sections, 1, out=units[first:end])


def _runs(part: QuantizedMatrix) -> Sequence[Run | GgmlBlocks]:
    blocks = grid_blocks(part)
    return [blocks] if blocks else part.runs


def _word_count(piece: QuantizedMatrix) -> int:
    return math.ceil(piece.outputs / UNIT) * sum(map(_unit_words, _runs(piece)))


def _inputs(run: Run | GgmlBlocks) -> int:
    return run.rows if isinstance(run, Run) else run.inputs


def _kind_of(run: Run | GgmlBlocks, dtype: torch.dtype) -> Kind:
    return planes.kind_of(run, dtype) if isinstance(run, Run) else grids.kind_of(run, dtype)


def _unit_words(run: Run | GgmlBlocks) -> int:
    return planes.unit_words(run) if isinstance(run, Run) else grids.unit_words(run)
