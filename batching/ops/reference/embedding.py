"""Rows of a table of embeddings: reading them from the host's memory, and dequantizing them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.ops.quantized import Run


@dataclass(frozen=True, slots=True, eq=False)
class HostEmbeddingTable:
    """A HostEmbeddingTable keeps embeddings in the host's memory, from where a GPU reads single rows."""

    words: Tensor  # [rows, n] int32, pinned, so that the kernel can read it over the bus


def look_up(table: HostEmbeddingTable, rows: Tensor) -> Tensor:
    return table.words.index_select(0, rows.cpu()).to(rows.device)


class _Section(NamedTuple):
    """A _Section is the part of a row that holds one tensor's numbers."""

    words: slice
    dtype: torch.dtype
    numbers: int


@dataclass(frozen=True, slots=True, eq=False)
class RowLayout:
    """A RowLayout says where a row of int32 words holds each tensor of a `Run`, for one token."""

    template: Run  # with empty tensors
    sections: Mapping[str, _Section]  # by the run's attribute

    def as_run(self, rows: Tensor) -> Run:
        """Views, with a column for each row."""
        views: dict[str, Any] = {}
        for name, section in self.sections.items():
            padded = rows[:, section.words].view(section.dtype)
            views[name] = padded[:, : section.numbers].T
        return replace(self.template, **views)

    def __call__(self, rows: Tensor) -> Tensor:
        """Dequantizes rows to float32."""
        return self.as_run(rows).dequantize().T


def pack_rows(run: Run) -> tuple[Tensor, RowLayout]:
    """A table with a row for each of the run's outputs, and the layout of those rows."""
    sections = {}
    row_words = 0
    for name, tensor in run.tensors.items():
        words = math.ceil(len(tensor) * tensor.itemsize / 4)
        sections[name] = _Section(slice(row_words, row_words + words), tensor.dtype, len(tensor))
        row_words += words
    table = run.words.new_zeros(run.words.shape[1], row_words)
    layout = RowLayout(run.map(lambda tensor: torch.empty(0)), sections)
    views = layout.as_run(table).tensors
    for name, tensor in run.tensors.items():
        views[name].copy_(tensor)
    return table, layout


def dequantize_rows(rows: Tensor, layout: RowLayout, scale: float, dtype: torch.dtype) -> Tensor:
    """[tokens, words] to [tokens, hidden], times `scale`."""
    x = layout(rows)
    if scale != 1:
        x = x * scale
    return x.to(dtype).contiguous()
