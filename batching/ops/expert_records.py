"""The form in which routed experts move between host memory and a GPU.

An expert's *record* is all its weights, in one piece and in the layout of its matmuls. Records are counted in *lines*
of 256 bytes, so that an int32 can address any GPU's memory.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

LINE_WORDS = 64
LINE_BYTES = 4 * LINE_WORDS
_PART_ALIGNMENT_BYTES = 32


class CachedExperts(NamedTuple):
    """CachedExperts tell a matmul where one layer's records lie on the device, as a page table does for attention."""

    pool: Tensor  # [lines, LINE_WORDS] int32
    starts: Tensor  # [experts] int32: each record's first line; only those of the step's experts are defined


class RecordWriter:
    """A RecordWriter collects the weights of one layer's matmuls, which each add a section to every expert's record."""

    def __init__(self, count: int) -> None:
        self.lines = 0  # of one record
        self.sections: list[object] = []  # how each is read, for those that the CPU can read too
        self._parts: list[list[tuple[int, Tensor]]] = [[] for _ in range(count)]  # by expert: first byte, and bytes

    def add_section(self, parts_by_expert: Sequence[Sequence[Tensor]]) -> list[list[int]]:
        """Returns the first byte of each part within its record. The section is as long as its longest expert's."""
        first_byte = self.lines * LINE_BYTES
        offsets: list[list[int]] = []
        for kept, parts in zip(self._parts, parts_by_expert, strict=True):
            end = first_byte
            offsets.append([])
            for part in parts:
                offsets[-1].append(end)
                kept.append((end, part.contiguous().flatten().view(torch.uint8)))
                end += math.ceil(part.nbytes / _PART_ALIGNMENT_BYTES) * _PART_ALIGNMENT_BYTES
            self.lines = max(self.lines, math.ceil(end / LINE_BYTES))
        return offsets

    def take_sections(self) -> list[object]:
        """Those that were described since the last call."""
        taken, self.sections = self.sections, []
        return taken

    def write(self, records: Tensor, experts: Sequence[int]) -> None:
        """Fills `records`, which is [len(experts), lines, LINE_WORDS] on any device."""
        for record, expert in zip(records.flatten(1).view(torch.uint8), experts, strict=True):
            for first_byte, part in self._parts[expert]:
                record[first_byte : first_byte + len(part)].copy_(part)

    def sample(self, chosen: Tensor) -> CachedExperts:
        """A cache of just the `chosen` experts, on their device and with the sections so far."""
        experts = chosen.unique()
        records = experts.new_zeros(len(experts), self.lines, LINE_WORDS)
        self.write(records, experts.tolist())
        starts = experts.new_zeros(len(self._parts))
        starts[experts] = self.lines * torch.arange(len(experts), dtype=torch.int32, device=experts.device)
        return CachedExperts(records.flatten(0, 1), starts)
