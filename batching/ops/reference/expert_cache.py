"""The bookkeeping and the copies of a GPU's LRU cache of experts. Both read a step's routes on the device."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from batching.ops.expert_records import LINE_WORDS

ALL_MISSES = 256  # a share of a step's misses is counted in 256ths
DITHER = 157  # about 256 over the golden ratio, so that its multiples spread evenly


@dataclass(frozen=True, slots=True, eq=False)
class HostRecords:
    """HostRecords are one layer's experts in host memory. A kernel can read them only if they are pinned."""

    lines: Tensor  # [experts, lines, LINE_WORDS] int32


class ExpertTable(NamedTuple):
    """An ExpertTable is one layer's part of the cache's state. Its starts are lines of the pool."""

    cached_starts: Tensor  # [experts] int32; -1 for one that is not cached
    last_used: Tensor  # [experts] int64, by a clock that counts the layer's steps
    # For the current step:
    starts: Tensor  # [experts] int32; -1 for one that the device will not have
    fetches: Tensor  # [experts] int32: those to be fetched come first
    fetch_count: Tensor  # [1] int32
    # Shared by all layers, where an expert counts once a step:
    counts: Tensor  # [3] int64: hits, misses that were fetched, and those left to the CPU

    @classmethod
    def filled(cls, experts: int, slots: int, first_line: int, record_lines: int, counts: Tensor) -> "ExpertTable":
        """For a cache whose slots begin at `first_line`, and hold the first experts."""
        ids = torch.arange(experts, dtype=torch.int32, device=counts.device)
        cached_starts = torch.where(ids < slots, first_line + ids * record_lines, -1)
        last_used = torch.zeros_like(ids, dtype=torch.int64)
        return cls(cached_starts, last_used, cached_starts.clone(), torch.zeros_like(ids), ids.new_zeros(1), counts)


def assign_experts(
    experts: Tensor, table: ExpertTable, staging_line: int, record_lines: int, fetch_share: int, streams: bool
) -> None:
    """Gives a place to each of the routed `experts`, [tokens, top_k], and lists those to be fetched.

    Of the misses, `fetch_share` are fetched, and the rest get no place. A fetched one evicts the least recently used
    expert that the step does not need. If there is none, it goes to the staging buffer, which is good for one step.

    A step that `streams` takes every expert, unless it is all padding. It leaves the cache and the counts as they are.
    """
    is_needed = torch.zeros_like(table.cached_starts, dtype=torch.bool)
    is_needed[experts[experts >= 0]] = True
    if streams:
        is_needed[:] = experts[0, 0] >= 0
    is_cached = table.cached_starts >= 0
    misses = (is_needed & ~is_cached).nonzero()[:, 0]
    clock = int(table.last_used.max()) + 1
    fetched = misses[: (len(misses) * fetch_share + clock * DITHER % ALL_MISSES) // ALL_MISSES]

    evictable = (is_cached & ~is_needed).nonzero()[:, 0]
    evicted = evictable[table.last_used[evictable].argsort(stable=True)][: len(fetched)]
    admitted = fetched[: len(evicted)]
    staged = fetched[len(evicted) :]
    table.cached_starts[admitted] = table.cached_starts[evicted]
    table.cached_starts[evicted] = -1

    table.starts.copy_(table.cached_starts)
    table.starts[staged] = staging_line + record_lines * torch.arange(len(staged), device=staged.device).int()
    table.fetches[: len(fetched)] = fetched
    table.fetch_count.fill_(len(fetched))
    if not streams:
        table.last_used[is_needed] = clock
        hits = int((is_needed & is_cached).sum())
        table.counts.add_(table.counts.new_tensor([hits, len(fetched), len(misses) - len(fetched)]))


def fetch_experts(records: HostRecords, table: ExpertTable, pool: Tensor) -> None:
    """Copies the listed experts to their places in `pool`, which is [lines, LINE_WORDS]."""
    starts = table.starts.tolist()
    for expert in table.fetches[: int(table.fetch_count)].tolist():
        record = records.lines[expert]
        pool[starts[expert] : starts[expert] + len(record)].copy_(record, non_blocking=True)


def example_cache(records: Tensor) -> tuple[ExpertTable, Tensor]:
    """For checks: the table and the pool of a quarter of these experts, whose staging buffer begins at line 0."""
    experts, record_lines, _ = records.shape
    slots = experts // 4
    counts = torch.zeros(3, dtype=torch.int64)
    table = ExpertTable.filled(experts, slots, (experts - slots) * record_lines, record_lines, counts)
    pool = torch.zeros(experts * record_lines, LINE_WORDS, dtype=torch.int32)
    pool[(experts - slots) * record_lines :].copy_(records[:slots].flatten(0, 1))
    return table, pool
