"""Turns the experts' weights of a grouped matmul into a section of their records (see ops/expert_records.py)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from batching.ops.expert_records import RecordWriter
from batching.ops.matmul.base import ExpertWeights
from batching.ops.matmul.planes import UNIT
from batching.ops.matmul.repack import TABLE_WIDTH, Kind

# Columns of the table that repack.py describes.
_OUTPUTS = 1
_RUN_STARTS = range(7, TABLE_WIDTH, 5)  # each lies between its run's count of inputs and the length of a unit
_TABLE_UNIT_WORDS = 8


class DenseSection(NamedTuple):
    """A DenseSection is an unquantized matrix, [outputs, inputs], in each record."""

    first_byte: int
    outputs: int
    inputs: int
    dtype: torch.dtype

    def view(self, lines: Tensor) -> Tensor:
        """The matrix of the record that begins at the first of these lines."""
        numbers = lines.flatten().view(torch.uint8)[self.first_byte :].view(self.dtype)
        return numbers[: self.outputs * self.inputs].view(self.outputs, self.inputs)


class RepackedSection(NamedTuple):
    """A RepackedSection holds weights in the layout of the Triton matmul."""

    table: Tensor  # on the host; its starts count from the beginning of a record
    kinds: frozenset[Kind]

    @property
    def has_several_runs(self) -> bool:
        return bool(self.table[:, :, _RUN_STARTS[1] + 1].any())

    @property
    def inputs(self) -> int:
        return sum(int(self.table[0, 0, column - 1]) for column in _RUN_STARTS)

    @property
    def outputs(self) -> int:
        return int(self.table[0, :, _OUTPUTS].sum())


def add_dense_section(experts: ExpertWeights, dtype: torch.dtype) -> DenseSection:
    """For experts that have records, and no quantized projection."""
    records = experts.records
    assert records
    fused = []
    for matrices in experts.by_expert():
        fused.append(torch.cat([matrix for matrix in matrices if isinstance(matrix, Tensor)]).to(dtype))
    offsets = records.add_section([[matrix] for matrix in fused])
    outputs, inputs = fused[0].shape
    section = DenseSection(offsets[0][0], outputs, inputs, dtype)
    records.sections.append(section)
    return section


def add_repacked_section(records: RecordWriter, words: Tensor, table: Tensor, kinds: frozenset[Kind]) -> Tensor:
    """Returns the table that reads one expert's words from its record."""
    rows_by_expert = table.tolist()
    spans_by_expert = [_spans(rows) for rows in rows_by_expert]
    units = words.view(-1, _TABLE_UNIT_WORDS)
    offsets = records.add_section([[units[span.start : span.stop] for span in spans] for spans in spans_by_expert])

    for rows, spans, first_bytes in zip(rows_by_expert, spans_by_expert, offsets, strict=True):
        for row, column in _runs(rows):
            index = next(index for index, span in enumerate(spans) if row[column] in span)
            row[column] += first_bytes[index] // (4 * _TABLE_UNIT_WORDS) - spans[index].start
    relative = torch.tensor(rows_by_expert, dtype=torch.int32, device="cpu")
    records.sections.append(RepackedSection(relative, kinds))
    return relative


def _runs(rows: list[list[int]]) -> list[tuple[list[int], int]]:
    """Each run of each of one expert's rows, as the row and the column of its start."""
    return [(row, column) for row in rows for column in _RUN_STARTS if row[column + 1]]


def _spans(rows: list[list[int]]) -> list[range]:
    """The stretches of words that one expert's rows point to, in the table's unit."""
    pieces = [(row[column], math.ceil(row[_OUTPUTS] / UNIT) * row[column + 1]) for row, column in _runs(rows)]
    spans: list[range] = []
    for start, length in sorted(pieces):
        first = spans.pop().start if spans and spans[-1].stop == start else start
        spans.append(range(first, start + length))
    return spans
