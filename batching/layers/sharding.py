"""The record in which a block's spec states how tensor parallelism shards it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from batching.errors import ModelError

T = TypeVar("T")


class OutputShard(NamedTuple):
    """An OutputShard is the part of a module's outputs that one rank keeps."""

    total: int
    kept: list[int]


@dataclass(slots=True)
class ShardPlan:
    """A ShardPlan records which part of each module one rank holds.

    A block's first projections are column-parallel: each rank computes some of their outputs. Its last projection is
    row-parallel: each rank has only some of its inputs, and so computes a partial sum.
    """

    ranks: int
    rank: int = 0
    column_parallel: dict[str, OutputShard] = field(default_factory=dict)  # by module
    row_parallel: dict[str, bool] = field(default_factory=dict)  # by module: whether an all-reduce follows at once
    _shared: dict[Any, Any] = field(default_factory=dict)

    def divide(self, count: int, things: str) -> int:
        """Returns one rank's share of `count`. `things` names them in the error."""
        if count % self.ranks:
            raise ModelError(f"--tensor-parallel {self.ranks} cannot divide its {count} {things} evenly.")
        return count // self.ranks

    def split_outputs(self, module: str, *sizes: int) -> None:
        """The rank keeps an equal part of each of `sizes`, which lie side by side in the module's outputs."""
        kept: list[int] = []
        offset = 0
        for size in sizes:
            start = offset + size * self.rank // self.ranks
            stop = offset + size * (self.rank + 1) // self.ranks
            kept.extend(range(start, stop))
            offset += size
        self.column_parallel[module] = OutputShard(offset, kept)

    def keep_outputs(self, module: str, total: int, kept: range) -> None:
        self.column_parallel[module] = OutputShard(total, list(kept))

    def fuse_outputs(self, module: str, *parts: str) -> None:
        """For a module whose outputs are those of `parts` side by side, each of which is already split."""
        kept: list[int] = []
        offset = 0
        for part in parts:
            shard = self.column_parallel[part]
            kept += [offset + output for output in shard.kept]
            offset += shard.total
        self.column_parallel[module] = OutputShard(offset, kept)

    def split_inputs(self, module: str, *, all_reduce: bool) -> None:
        self.row_parallel[module] = all_reduce

    def shared(self, whole: T, sharded: T) -> T:
        """Returns the first `sharded` that was given for `whole`, so that blocks which shared an object still do."""
        first: T = self._shared.setdefault(whole, sharded)
        return first
