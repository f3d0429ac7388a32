"""The Triton kernels of the expert cache. ops/reference/expert_cache.py says what they do."""

import triton
import triton.language as tl
from torch import Tensor

from batching.ops.expert_records import LINE_WORDS
from batching.ops.reference.expert_cache import ALL_MISSES, DITHER, ExpertTable, HostRecords
from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch

_ALL_MISSES = tl.constexpr(ALL_MISSES)
_DITHER = tl.constexpr(DITHER)
_LINE_WORDS = tl.constexpr(LINE_WORDS)
_NEVER = tl.constexpr(1 << 62)
# Half a MiB is in flight, which covers the bus's latency several times and leaves most of the GPU to the matmuls.
_FETCH_PROGRAMS = 32
_FETCH_LINES = 64


@jit
def assign_experts_kernel(
    experts: tl.tensor,
    cached_starts: tl.tensor,
    last_used: tl.tensor,
    starts: tl.tensor,
    fetches: tl.tensor,
    fetch_count: tl.tensor,
    counts: tl.tensor,
    slot_count: int,
    staging_line: int,
    record_lines: int,
    fetch_share: int,
    streams: int,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One warp, which holds the whole table in its registers."""
    ids = tl.arange(0, BLOCK)
    live = ids < COUNT
    is_needed = ids < tl.where(tl.load(experts) >= 0, streams * COUNT, 0)
    for slot in range(tl.where(streams != 0, 0, slot_count)):
        is_needed |= ids == tl.load(experts + slot)
    places = tl.load(cached_starts + ids, live, -1)
    used = tl.load(last_used + ids, live, 0)
    clock = tl.max(used) + 1

    is_miss = is_needed & (places < 0)
    ranks = tl.cumsum(is_miss.to(tl.int32)) - 1
    misses = tl.sum(is_miss.to(tl.int32))
    hits = tl.sum(is_needed.to(tl.int32)) - misses
    fetched = (misses * fetch_share + (clock * _DITHER % _ALL_MISSES).to(tl.int32)) // _ALL_MISSES
    is_fetched = is_miss & (ranks < fetched)

    is_evictable = (places >= 0) & ~is_needed
    ages = tl.where(is_evictable, used * BLOCK + ids, _NEVER)  # all distinct
    admitted = tl.minimum(fetched, tl.sum(is_evictable.to(tl.int32)))
    for rank in range(admitted):
        is_oldest = ages == tl.min(ages)
        freed = tl.max(tl.where(is_oldest, places, -1))
        places = tl.where(is_miss & (ranks == rank), freed, tl.where(is_oldest, -1, places))
        ages = tl.where(is_oldest, _NEVER, ages)

    is_staged = is_fetched & (ranks >= admitted)
    tl.store(cached_starts + ids, places, live)
    tl.store(starts + ids, tl.where(is_staged, staging_line + (ranks - admitted) * record_lines, places), live)
    tl.store(fetches + ranks, ids, is_fetched)
    tl.store(fetch_count, fetched)
    if streams == 0:
        tl.store(last_used + ids, clock, is_needed)
        tl.store(counts, tl.load(counts) + hits)
        tl.store(counts + 1, tl.load(counts + 1) + fetched)
        tl.store(counts + 2, tl.load(counts + 2) + misses - fetched)


def assign_experts(
    experts: Tensor, table: ExpertTable, staging_line: int, record_lines: int, fetch_share: int, streams: bool
) -> None:
    count = len(table.starts)
    numbers = experts.numel(), staging_line, record_lines, fetch_share, int(streams)
    block = triton.next_power_of_2(count)
    launch(assign_experts_kernel, (1,), experts, *table, *numbers, COUNT=count, BLOCK=block, num_warps=1)


@jit
def fetch_experts_kernel(
    records: tl.tensor,
    pool: tl.tensor,
    starts: tl.tensor,
    fetches: tl.tensor,
    fetch_count: tl.tensor,
    record_lines: int,
    LINES: tl.constexpr,
) -> None:
    """Reads host memory over the bus. Unlike a memcpy's, its addresses and size may change from replay to replay."""
    chunks = tl.cdiv(record_lines, LINES)
    words = tl.arange(0, _LINE_WORDS)[None, :]
    for item in range(tl.program_id(0), tl.load(fetch_count) * chunks, tl.num_programs(0)):
        expert = tl.load(fetches + item // chunks)
        lines = item % chunks * LINES + tl.arange(0, LINES)[:, None]
        live = lines < record_lines
        chunk = tl.load(records + (expert * record_lines + lines).to(tl.int64) * _LINE_WORDS + words, live)
        tl.store(pool + (tl.load(starts + expert) + lines).to(tl.int64) * _LINE_WORDS + words, chunk, live)


def fetch_experts(records: HostRecords, table: ExpertTable, pool: Tensor) -> None:
    arguments = records.lines, pool, table.starts, table.fetches, table.fetch_count, records.lines.shape[1]
    launch(fetch_experts_kernel, (_FETCH_PROGRAMS,), *arguments, LINES=_FETCH_LINES)
