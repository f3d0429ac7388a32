"""Rows of a table that stays in the host's memory."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True, eq=False)
class HostTable:
    words: Tensor  # [rows, n] int32, pinned, so that the kernel can read it over the bus


def look_up(table: HostTable, rows: Tensor) -> Tensor:
    return table.words.index_select(0, rows.cpu()).to(rows.device)
