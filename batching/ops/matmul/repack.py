"""Lays matrices out for the Triton matmul: one array of words, and a table that says what lies where.

A matrix of a grid type is one run in the layout of grids.py. Every other run is in that of planes.py.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batching.ops.matmul import grids, planes
from batching.ops.matmul.base import grid_blocks
from batching.ops.matmul.planes import MAX_RUNS, STEP, UNIT
from batching.ops.quantized import Blocks, Quantized, Run

BLOCK = 128  # the outputs that share a row of the table
TABLE_WIDTH = 4 + 5 * MAX_RUNS
_SLICE_WEIGHTS = 32 << 20

Kind = planes.Kind | grids.GridKind


def tag(kind: Kind) -> int:
    """Its name in a table, whichever other kinds a kernel holds."""
    return zlib.crc32(repr(kind).encode()) >> 1


def objection(part: Quantized) -> str | None:
    return None if grid_blocks(part) else planes.objection(part)


def repack(
    projections: Sequence[Sequence[Quantized]], count: int, dtype: torch.dtype, reserve: Callable[[int], Tensor]
) -> tuple[Tensor, Tensor, frozenset[Kind]]:
    """All words, a table of [experts, blocks, TABLE_WIDTH], and the kinds. An ordinary matrix is one expert.

    A row holds the first output, the count of outputs, the count of steps and the fp32 gain. Then, for each run: its
    kind's tag, group shift and count of inputs, and its start and a unit's length, both in eights of words.
    """
    every = [(piece, run) for pieces in projections for piece in pieces for run in _runs(piece)]
    words = reserve(sum(-(-piece.outputs // UNIT) * _unit_words(run) for piece, run in every))
    tables, first_word, first_output = [], 0, 0
    for pieces in projections:
        width, rows = sum(piece.outputs for piece in pieces) // count, []
        for _, alike in groupby(pieces, lambda piece: piece.layout):
            piece = _joined(list(alike))
            blocks, units = grid_blocks(piece), -(-piece.outputs // UNIT)
            gain = grids.gain(blocks) if blocks else planes.gain(piece)
            starts = np.arange(0, width, BLOCK)
            first_units = (np.arange(0, piece.outputs, width)[:, None] + starts) // UNIT
            steps = sum(-(-_inputs(run) // STEP) for run in _runs(piece))
            row: list[Any] = [
                first_output + starts,
                np.minimum(BLOCK, width - starts),
                steps,
                np.float32(gain).view(np.int32),
            ]
            for run in _runs(piece):
                length = _unit_words(run)
                row += [tag(_kind(run, dtype)), planes.group_shift(run) if isinstance(run, Run) else 0, _inputs(run)]
                row += [(first_word + first_units * length) // 8, length // 8]
                _fill(words[first_word : first_word + units * length].view(units, length), run, gain)
                first_word += units * length
            rows.append(np.stack(np.broadcast_arrays(*row, *[0] * (TABLE_WIDTH - len(row))), axis=2))
        tables.append(np.concatenate(rows))
        first_output += width
    table = torch.from_numpy(np.concatenate(tables, axis=1)).int()
    return words, table, frozenset(_kind(run, dtype) for _, run in every)


def _runs(part: Quantized) -> Sequence[Run | Blocks]:
    blocks = grid_blocks(part)
    return [blocks] if blocks else part.runs


def _inputs(run: Run | Blocks) -> int:
    return run.rows if isinstance(run, Run) else run.inputs


def _kind(run: Run | Blocks, dtype: torch.dtype) -> Kind:
    return planes.kind(run, dtype) if isinstance(run, Run) else grids.kind(run, dtype)


def _unit_words(run: Run | Blocks) -> int:
    return planes.unit_words(run) if isinstance(run, Run) else grids.unit_words(run)


def _fill(units: Tensor, run: Run | Blocks, gain: float) -> None:
    """In slices, which bound the temporary tensors."""
    most = max(1, _SLICE_WEIGHTS // (UNIT * _inputs(run)))
    for first in range(0, len(units), most):
        chosen = run.columns(slice(first * UNIT, (first + most) * UNIT))
        parts = planes.repack_run(chosen, gain) if isinstance(chosen, Run) else grids.repack(chosen, gain)
        torch.cat(parts, 1, out=units[first : first + most])


def _joined(pieces: list[Quantized]) -> Quantized:
    """Side by side, so that a few large operations repack many experts."""
    if len(pieces) == 1:
        return pieces[0]
    stored = [blocks for blocks in map(grid_blocks, pieces) if blocks]
    if stored:
        return Quantized(replace(stored[0], data=torch.cat([blocks.data for blocks in stored])), None)
    runs = []
    for alike in zip(*(piece.runs for piece in pieces), strict=True):
        joined = {name: torch.cat([getattr(run, name) for run in alike], dim=1) for name in alike[0].tensors}
        runs.append(replace(alike[0], **joined))
    return Quantized(tuple(runs), None)
