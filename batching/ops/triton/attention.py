"""Paged attention in Triton: one kernel for decode, and one for the tiles of prefill.

Decode is split along the KV cache, as in Flash-Decoding: a long context is cut into *splits*, one to a program.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from batching.ops.attention_metadata import PEAK_CODE, TILE_TOKENS, AttentionMetadata, LayerCache
from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch
from batching.ops.triton.tuning import tuned
from batching.types.step import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)
_PEAK_CODE = tl.constexpr(PEAK_CODE)
_NO_SINK = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))
_MAX_SPLITS = tl.constexpr(64)
_LEAST_SPLIT_KEYS = tl.constexpr(64)  # a shorter split saves less than its merge costs
_ROWS_AT_ONCE = tl.constexpr(128)
_MOST_WAVES = 4


class DecodeShape(NamedTuple):
    """A DecodeShape is a launch shape of the decode kernel."""

    keys: int  # in a tile
    stages: int
    waves: int  # a step's contexts are cut into about this many programs for each multiprocessor


class PrefillShape(NamedTuple):
    """A PrefillShape is a launch shape of the prefill kernel."""

    queries: int
    keys: int
    stages: int
    warps: int


# By the most bytes in a head. All fit in 99 KB of shared memory. A tile's address comes from the page table, which
# takes stages of its own: it needs five for two tiles to be in flight.
_DECODE_SHAPES = {
    256: (DecodeShape(32, 5, 4), DecodeShape(32, 5, 2), DecodeShape(64, 5, 2)),
    512: (DecodeShape(32, 5, 2), DecodeShape(32, 5, 1), DecodeShape(32, 5, 4)),
    1024: (DecodeShape(16, 5, 2), DecodeShape(16, 5, 1)),
    2048: (DecodeShape(16, 2, 2),),
}
_PREFILL_SHAPES = {
    256: (PrefillShape(128, 32, 5, 8), PrefillShape(128, 64, 5, 8)),
    512: (PrefillShape(32, 32, 5, 4), PrefillShape(64, 32, 3, 8)),
    1024: (PrefillShape(32, 16, 2, 8),),
    2048: (PrefillShape(16, 16, 2, 8),),
}


@jit
def _online_softmax(
    q: tl.tensor,
    q_positions: tl.tensor,
    horizons: tl.tensor,
    cache: tl.tuple,
    pages: tl.tensor,
    kv_head: tl.tensor,
    oldest: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    sinks: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Online softmax over positions `begin` to `end`: the values' weighted mean, and the log2 of the total weight.

    Positions before `oldest` are not read. `sinks` has each query's score for nothing, or _NO_SINK.
    """
    keys = cache[0]
    values = cache[1]
    dims = tl.arange(0, q.shape[1])[None, :]
    max_score = sinks
    total = (sinks > _NO_SINK).to(tl.float32)
    acc = tl.zeros(q.shape, tl.float32)
    for start in range(begin, end, KEYS):
        positions = start + tl.arange(0, KEYS)
        in_context = (positions >= oldest) & (positions < end)  # any other slot may hold NaN
        page = tl.load(pages + positions // _PAGE, in_context, 0).to(tl.int64)
        slots = (page * KV_HEADS + kv_head) * _PAGE + positions % _PAGE
        at = (slots * DIM)[:, None] + dims
        written = in_context[:, None] & (dims < DIM)
        visible = (positions[None, :] <= horizons[:, None]) & (q_positions[:, None] - positions[None, :] < window)
        scores = tl.dot(q, tl.trans(tl.load(keys + at, written, 0.0).to(q.dtype))) * scale
        if cache[2] is not None:
            scores *= (tl.load(cache[2] + slots, in_context, 0.0) * (1 / _PEAK_CODE))[None, :]
        scores = tl.where(visible, scores, -float("inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(max_score - new_max)
        max_score = new_max
        total = total * rescale + tl.sum(weights, 1)
        if cache[3] is not None:
            weights *= tl.load(cache[3] + slots, in_context, 0.0)[None, :]
        acc = tl.dot(weights.to(q.dtype), tl.load(values + at, written, 0.0).to(q.dtype), acc * rescale[:, None])
    if cache[3] is not None:  # only now, or small weights would vanish in 16 bits
        acc *= 1 / _PEAK_CODE
    total = tl.maximum(total, 1e-30)
    return acc / total[:, None], max_score + tl.log2(total)


@jit
def _context_lengths(sequences: tl.tuple, tokens: tl.tensor, live: tl.tensor) -> tl.tensor:
    """How many keys each of these tokens sees, or 0 if it does not decode."""
    decodes, positions, count, window = sequences
    live &= tokens < count
    return tl.load(decodes + tokens, live, 0) * tl.minimum(tl.load(positions + tokens, live, 0) + 1, window)


@jit
def _split_count(lengths: tl.tensor, slots_per_key: tl.tensor) -> tl.tensor:
    """A context's share of the slots, or 0 if it stays whole."""
    fair = (lengths.to(tl.float32) * slots_per_key).to(tl.int32)
    splits = tl.minimum(tl.minimum(fair, lengths // _LEAST_SPLIT_KEYS), _MAX_SPLITS)
    return tl.where(splits > 1, splits, 0)


@jit
def _find_work(sequences: tl.tuple, slot: tl.tensor, split_slots: tl.tensor) -> tl.tuple:
    """This slot's token, which split of its context it takes, and of how many. 0 splits means no work.

    A CUDA graph fixes the grid, so every program derives the same plan from the lengths. The first `split_slots` slots
    go to the long contexts, in proportion to their lengths. Each later one has a context that stays whole.
    """
    count = sequences[2]
    members = tl.arange(0, _ROWS_AT_ONCE)
    totals = tl.zeros((_ROWS_AT_ONCE,), tl.int32)
    for first in range(0, count, _ROWS_AT_ONCE):
        totals += _context_lengths(sequences, first + members, members >= 0)
    # The half keeps a whole share from being rounded down, and cannot make the shares add up to one more.
    slots_per_key = (split_slots + 0.5) / tl.maximum(tl.sum(totals), 1)

    token = slot - split_slots
    length = _context_lengths(sequences, token, token >= 0)
    split = 0
    splits = ((length > 0) & (_split_count(length, slots_per_key) == 0)).to(tl.int32)
    if slot < split_slots:
        taken = 0
        found = 0
        for first in range(0, count, _ROWS_AT_ONCE):
            shares = _split_count(_context_lengths(sequences, first + members, members >= 0), slots_per_key)
            places = slot - taken - tl.cumsum(shares) + shares
            packed = (first + members) << 16 | places << 8 | shares  # so that one reduction finds all three
            found += tl.sum(tl.where((places >= 0) & (places < shares), packed, 0))
            taken += tl.sum(shares)
        token = found >> 16
        split = found >> 8 & 255
        splits = found & 255
    return token, split, splits


@jit
def _merge_splits(
    partials: tl.tensor, weights: tl.tensor, splits: tl.tensor, out: tl.tensor, GROUP: tl.constexpr, DIM: tl.constexpr
) -> None:
    """Averages the splits' results, [splits, GROUP, DIM], by the log2 of their weights. The order is fixed."""
    MEMBERS: tl.constexpr = triton.next_power_of_2(GROUP)
    DIMS: tl.constexpr = triton.next_power_of_2(DIM)
    AT_ONCE: tl.constexpr = max(1, min(8, 4096 // (MEMBERS * DIMS)))
    members = tl.arange(0, MEMBERS)[:, None]
    dims = tl.arange(0, DIMS)[None, :]
    live = (members < GROUP) & (dims < DIM)
    max_score = tl.full((MEMBERS, 1), _NO_SINK, tl.float32)
    total = tl.zeros((MEMBERS, 1), tl.float32)
    acc = tl.zeros((MEMBERS, DIMS), tl.float32)
    for first in range(0, splits, AT_ONCE):
        for offset in tl.static_range(AT_ONCE):  # unrolled, so that their loads overlap
            at = (first + offset) * GROUP + members
            exists = (at < splits * GROUP) & (members < GROUP)
            # Other multiprocessors wrote these, so the loads bypass this one's cache.
            weight = tl.load(weights + at, exists, -float("inf"), cache_modifier=".cg")
            part = tl.load(partials + at * DIM + dims, exists & (dims < DIM), 0.0, cache_modifier=".cg")
            new_max = tl.maximum(max_score, weight)
            share = tl.exp2(weight - new_max)
            rescale = tl.exp2(max_score - new_max)
            max_score = new_max
            total = total * rescale + share
            acc = acc * rescale + part * share
    tl.store(out + members * DIM + dims, acc / tl.maximum(total, 1e-30), live)


@jit
def decode_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_peaks: tl.tensor,
    value_peaks: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    out: tl.tensor,
    table_width: int,
    window: int,
    scale: tl.tensor,
    sinks: tl.tensor,
    decodes: tl.tensor,
    partials: tl.tensor,  # [KV_HEADS, split_slots, GROUP, DIM]
    partial_weights: tl.tensor,
    arrivals: tl.tensor,  # [KV_HEADS, split_slots]: zeros, which it leaves so
    split_slots: int,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One token, the query heads of one KV head, and one split of the context. The last split to end merges them."""
    kv_head = tl.program_id(0)
    slot = tl.program_id(1)
    sequences = decodes, positions, tl.num_programs(1) - split_slots, window
    token, split, splits = _find_work(sequences, slot, split_slots)
    if splits == 0:
        return
    members = tl.arange(0, triton.next_power_of_2(max(GROUP, 16)))
    dims = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    first_head = (token * KV_HEADS + kv_head) * GROUP
    live = (members < GROUP)[:, None] & (dims < DIM)
    q = tl.load(queries + (first_head + members)[:, None] * DIM + dims, live, 0.0)

    position = tl.load(positions + token)
    oldest = tl.maximum(position + 1 - window, 0)
    origin = oldest // KEYS * KEYS
    tiles = tl.cdiv(position + 1 - origin, KEYS)  # whole tiles: only the last split ends inside one
    begin = origin + tiles * split // splits * KEYS
    end = tl.minimum(origin + tiles * (split + 1) // splits * KEYS, position + 1)
    pages = page_table + tl.load(rows + token) * table_width
    at = tl.zeros_like(members) + position
    sink_scores = tl.full(members.shape, _NO_SINK, tl.float32)
    if sinks is not None:
        own = members < tl.where(split == 0, GROUP, 0)
        sink_scores = tl.where(own, tl.load(sinks + kv_head * GROUP + members, own, 0.0) * _LOG2_E, sink_scores)
    acc, weight = _online_softmax(
        q,
        at,
        at,
        (keys, values, key_peaks, value_peaks),
        pages,
        kv_head,
        oldest,
        begin,
        end,
        window,
        scale,
        sink_scores,
        KV_HEADS,
        DIM,
        KEYS,
    )
    out += first_head * DIM
    if splits == 1:
        tl.store(out + members[:, None] * DIM + dims, acc, live)
        return
    first_partial = kv_head * split_slots + slot - split
    partials = partials + first_partial * GROUP * DIM
    partial_weights = partial_weights + first_partial * GROUP
    tl.store(partials + (split * GROUP + members)[:, None] * DIM + dims, acc, live)
    tl.store(partial_weights + split * GROUP + members, weight, members < GROUP)
    tl.debug_barrier()  # every warp's stores come before the arrival
    if tl.atomic_add(arrivals + first_partial, 1, sem="acq_rel") == splits - 1:
        tl.store(arrivals + first_partial, 0)
        _merge_splits(partials, partial_weights, splits, out, GROUP, DIM)


@jit
def prefill_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_peaks: tl.tensor,
    value_peaks: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    out: tl.tensor,
    table_width: int,
    window: int,
    scale: tl.tensor,
    sinks: tl.tensor,
    tiles: tl.tensor,
    horizons: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One query head and one tile of a prefill, or for wide heads a part of one."""
    # Heads that share keys run together, and late tiles, which have the most work, start first.
    head = tl.program_id(0)
    tile = tl.num_programs(1) - 1 - tl.program_id(1)
    skipped = tl.program_id(2) * TILE
    first = tl.load(tiles + 2 * tile) + skipped
    count = tl.minimum(tl.load(tiles + 2 * tile + 1) - skipped, TILE)
    if count <= 0:
        return
    members = tl.arange(0, TILE)
    dims = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    at = ((first + members).to(tl.int64) * GROUP * KV_HEADS + head)[:, None] * DIM + dims
    live = (members < count)[:, None] & (dims < DIM)
    q = tl.load(queries + at, live, 0.0)

    position = tl.load(positions + first)
    oldest = tl.maximum(position + 1 - window, 0)
    last_seen = tl.load(horizons + first + members, members < count, 0)
    begin = oldest // KEYS * KEYS
    end = tl.load(horizons + first + count - 1) + 1
    kv_head = head // GROUP
    sink_scores = tl.zeros((TILE,), tl.float32) + (_NO_SINK if sinks is None else tl.load(sinks + head) * _LOG2_E)
    pages = page_table + tl.load(rows + first) * table_width
    acc, _ = _online_softmax(
        q,
        position + members,
        last_seen,
        (keys, values, key_peaks, value_peaks),
        pages,
        kv_head,
        oldest,
        begin,
        end,
        window,
        scale,
        sink_scores,
        KV_HEADS,
        DIM,
        KEYS,
    )
    tl.store(out + at, acc, live)


class PagedAttention:
    """A PagedAttention is `attend` for one GPU.

    It owns the counters through which the splits of a context find out which of them is the last to end.
    """

    def __init__(self, processors: int) -> None:
        self._processors = processors
        self._arrivals: Tensor | None = None

    def __call__(
        self, queries: Tensor, cache: LayerCache, batch: AttentionMetadata, scale: float, sinks: Tensor | None
    ) -> Tensor:
        _, heads, head_dim = queries.shape
        kv_heads = batch.kv_heads
        out = torch.empty_like(queries)
        shared_args = (
            queries,
            *cache,
            batch.rows,
            batch.positions,
            batch.page_table,
            out,
            batch.page_table.shape[1],
            batch.window,
            scale * math.log2(math.e),  # the kernels use exp2
            sinks,
        )
        sizes: dict[str, Any] = {"GROUP": heads // kv_heads, "KV_HEADS": kv_heads, "DIM": head_dim}
        if self._arrivals is None:  # in the load's first call, and so outside any CUDA graph
            self._arrivals = batch.rows.new_zeros(_MOST_WAVES * self._processors)

        def decode(shape: DecodeShape) -> Tensor:
            split_slots = shape.waves * self._processors // kv_heads
            partials = queries.new_empty(max(1, split_slots * heads), head_dim, dtype=torch.float32)
            partial_weights = partials.new_empty(len(partials))
            launch(
                decode_kernel,
                (kv_heads, split_slots + len(batch.is_decode)),
                *shared_args,
                batch.is_decode,
                partials,
                partial_weights,
                self._arrivals,
                split_slots,
                **sizes,
                KEYS=shape.keys,
                num_stages=shape.stages,
            )
            return out

        def prefill(shape: PrefillShape) -> Tensor:
            horizons = batch.positions if batch.horizons is None else batch.horizons  # one compiled kernel serves both
            launch(
                prefill_kernel,
                (heads, len(batch.prefill_tiles), TILE_TOKENS // shape.queries),
                *shared_args,
                batch.prefill_tiles,
                horizons,
                **sizes,
                KEYS=shape.keys,
                TILE=shape.queries,
                num_stages=shape.stages,
                num_warps=shape.warps,
            )
            return out

        head_bytes = max(256, triton.next_power_of_2(head_dim) * queries.element_size())
        key = heads, kv_heads, head_dim, queries.dtype, cache.keys.dtype, sinks is not None
        tuned(queries.device, ("decode", *key), _DECODE_SHAPES[head_bytes], decode)
        if len(batch.prefill_tiles):
            tuned(queries.device, ("prefill", *key), _PREFILL_SHAPES[head_bytes], prefill)
        return out.flatten(1)
