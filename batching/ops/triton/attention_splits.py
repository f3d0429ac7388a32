"""Flash-Decoding: shares the programs of a launch among the contexts of its decodes, and merges what they find."""

import triton
import triton.language as tl

from batching.ops.triton.attention_softmax import sink_scores, start_softmax
from batching.ops.triton.jit import jit

_MAX_SPLITS = tl.constexpr(64)
_LEAST_SPLIT_KEYS = tl.constexpr(64)  # a shorter split saves less than its merge costs
_ROWS_AT_ONCE = tl.constexpr(128)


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
def find_work(sequences: tl.tuple, slot: tl.tensor, split_slots: tl.tensor) -> tl.tuple:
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
def is_last_to_end(arrivals: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """Counts a split as done, once its results are stored. The last one sets the counter back to zero."""
    tl.debug_barrier()  # every warp's stores come before the arrival
    is_last = tl.atomic_add(arrivals, 1, sem="acq_rel") == splits - 1
    tl.store(arrivals, 0, is_last)
    return is_last


@jit
def merge(merged: tl.tuple, part: tl.tensor, weight: tl.tensor) -> tl.tuple:
    """Adds a result of `online_softmax` to a running (highest weight, total, sum), with a column for each query."""
    max_score, total, acc = merged
    new_max = tl.maximum(max_score, weight)
    share = tl.exp2(weight - new_max)
    rescale = tl.exp2(max_score - new_max)
    return new_max, total * rescale + share, acc * rescale + part * share


@jit
def merged_mean(merged: tl.tuple) -> tl.tensor:
    return merged[2] / tl.maximum(merged[1], 1e-30)


@jit
def merge_stored(
    partials: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    sinks: tl.tensor,
    first_head: tl.tensor,
    out: tl.tensor,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Merges any sinks and then the partial results, [count, GROUP, DIM], in that order."""
    MEMBERS: tl.constexpr = triton.next_power_of_2(GROUP)
    DIMS: tl.constexpr = triton.next_power_of_2(DIM)
    AT_ONCE: tl.constexpr = max(1, min(8, 4096 // (MEMBERS * DIMS)))
    members = tl.arange(0, MEMBERS)[:, None]
    dims = tl.arange(0, DIMS)[None, :]
    merged = start_softmax(sink_scores(sinks, first_head + members, members < GROUP), DIMS)
    for first in range(0, count, AT_ONCE):
        for offset in tl.static_range(AT_ONCE):  # unrolled, so that their loads overlap
            at = (first + offset) * GROUP + members
            exists = (at < count * GROUP) & (members < GROUP)
            # Other multiprocessors wrote these, so the loads bypass this one's cache.
            weight = tl.load(weights + at, exists, -float("inf"), cache_modifier=".cg")
            part = tl.load(partials + at * DIM + dims, exists & (dims < DIM), 0.0, cache_modifier=".cg")
            merged = merge(merged, part, weight)
    tl.store(out + members * DIM + dims, merged_mean(merged), (members < GROUP) & (dims < DIM))
