"""Rows of a table of embeddings: reading them from the host's memory, and dequantizing them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from batching.ops.quantized import Run


@dataclass(frozen=True, slots=True, eq=False)
class HostTable:
    words: Tensor  # [rows, n] int32, pinned, so that the kernel can read it over the bus


def look_up(table: HostTable, rows: Tensor) -> Tensor:
    return table.words.index_select(0, rows.cpu()).to(rows.device)


@dataclass(frozen=True, slots=True, eq=False)
class RowLayout:
    """Where a row of int32 words holds each tensor of a `Run`, for one token."""

    form: Run  # with empty tensors
    places: Mapping[str, tuple[slice, torch.dtype, int]]  # by field: its words, and its numbers' type and count

    def as_run(self, rows: Tensor) -> Run:
        """Views, with a column for each row."""
        views: dict[str, Any] = {name: rows[:, at].view(kind)[:, :n].T for name, (at, kind, n) in self.places.items()}
        return replace(self.form, **views)

    def __call__(self, rows: Tensor) -> Tensor:
        return self.as_run(rows).dequantize().T


def pack_rows(run: Run) -> tuple[Tensor, RowLayout]:
    """A row for each of the run's outputs."""
    places, end = {}, 0
    for name, tensor in run.tensors.items():
        start, end = end, end + -(-len(tensor) * tensor.itemsize // 4)
        places[name] = slice(start, end), tensor.dtype, len(tensor)
    table = run.words.new_zeros(run.words.shape[1], end)
    layout = RowLayout(run.map(lambda tensor: torch.empty(0)), places)
    for view, tensor in zip(layout.as_run(table).tensors.values(), run.tensors.values(), strict=True):
        view.copy_(tensor)
    return table, layout


def dequantize_rows(rows: Tensor, layout: RowLayout, gain: float, dtype: torch.dtype) -> Tensor:
    """[tokens, words] to [tokens, hidden], times `gain`."""
    x = layout(rows)
    return (x if gain == 1 else x * gain).to(dtype).contiguous()
