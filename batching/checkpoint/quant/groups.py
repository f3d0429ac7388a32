"""How a matrix's inputs fall into the groups that share a scale. The memory estimate needs this without torch."""

import math
from typing import NamedTuple


class Exl2Group(NamedTuple):
    """An Exl2Group is a range of rows of packed words, all of one bit width."""

    bits: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        """In inputs."""
        return (self.stop - self.start) * 32 // self.bits


def exl2_groups(q_groups: list[int], word_rows: int) -> list[Exl2Group]:
    """`q_groups` lists each group's bits and its first row, which is unsigned but stored as an int16."""
    widths = q_groups[::2]
    starts = [start & 0xFFFF for start in q_groups[1::2]]
    stops = [*starts[1:], word_rows]
    return [Exl2Group(*fields) for fields in zip(widths, starts, stops, strict=True)]


def power_of_two_group_size(inputs: int, groups: int) -> int:
    """The smallest power of two with which that many groups cover the inputs."""
    return 1 << (math.ceil(inputs / groups) - 1).bit_length()
