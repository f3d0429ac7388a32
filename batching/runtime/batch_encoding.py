"""Encodes a step's plan as one int32 array, which reaches the device in one copy and backs its ForwardBatch.

The host works out all that it can, since each operation on the device would be a launch in every step.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from batching.ops.attention_metadata import TILE_TOKENS
from batching.runtime.batch_size import BatchSize
from batching.types.memory import Capacity
from batching.types.step import PAGE_TOKENS, ScheduledTokens, StepPlan

SPAN_WORDS = 5  # in a row of `ForwardBatch.recurrent_spans`
_ALIGNMENT_WORDS = 4  # Triton compiles anew for a pointer that is not a multiple of 16 bytes

_Views = Mapping[str, NDArray[np.int32]]


@lru_cache(maxsize=1024)
def layout(size: BatchSize) -> Mapping[str, slice]:
    """Where each of ForwardBatch's index tensors lies in the array, and where the updates of the page tables do."""
    most_new_pages = 2 * size.sequences + size.tokens // PAGE_TOKENS
    lengths = {
        "unpadded_tokens": 1,
        "rows": size.tokens,
        "positions": size.tokens,
        "token_indices": size.tokens,
        "is_decode": size.sequences,
        "logit_indices": size.sequences,
        "sample_rows": size.sequences,
        "sample_positions": size.sequences,
        "recurrent_spans": SPAN_WORDS * size.sequences,
        "new_page_indices": 2 * most_new_pages,  # in the flattened page tables, as int64, which torch scatters by
        "new_pages": most_new_pages,
        "prefill_tiles": 2 * size.prefill_tiles,
    }
    slices = {}
    start = 0
    for name, length in lengths.items():
        slices[name] = slice(start, start + length)
        start += -(-length // _ALIGNMENT_WORDS) * _ALIGNMENT_WORDS
    return slices


def encoded_length(size: BatchSize) -> int:
    *_, last = layout(size).values()
    return int(last.stop)


def encode_batch(
    plan: StepPlan,
    size: BatchSize,
    capacity: Capacity,
    table_width: int,
    state_slots: Mapping[int, int] | None,
) -> NDArray[np.int32]:
    """`state_slots` has each row's slot, if the model has recurrent layers.

    Padding computes position 0 of the spare row, whose page table holds the spare page.
    """
    array = np.zeros(encoded_length(size), np.int32)
    views = {name: array[where] for name, where in layout(size).items()}
    scheduled = plan.work
    count = len(scheduled)

    rows = np.array([work.row for work in scheduled], np.int32)
    starts = np.array([work.start for work in scheduled], np.int32)
    token_counts = np.array([work.tokens for work in scheduled], np.int32)
    draft_counts = np.array([len(work.draft) for work in scheduled], np.int32) if plan.speculates else 0
    lengths = token_counts + draft_counts
    offsets = lengths.cumsum() - lengths  # of each sequence's first token in the batch
    total = lengths.sum()

    views["unpadded_tokens"][0] = total
    views["rows"][:total] = rows.repeat(lengths)
    views["rows"][total:] = capacity.rows
    views["positions"][:total] = np.arange(total) + (starts - offsets).repeat(lengths)
    views["token_indices"][:] = views["rows"] * capacity.context_tokens + views["positions"]

    # A draft token attends as a decode does, which is sound as all keys and values are stored before any is read.
    decodes = int((token_counts == 1).sum())
    decode_tokens = int(lengths[:decodes].sum())
    views["is_decode"][:decode_tokens] = 1

    # Each of those tokens gives logits, and so does the last of each prefill chunk. Padding repeats the last row.
    logit_rows = decode_tokens + count - decodes
    logit_indices = views["logit_indices"]
    logit_indices[:decode_tokens] = np.arange(decode_tokens)
    logit_indices[decode_tokens:logit_rows] = (offsets + token_counts - 1)[decodes:]
    logit_indices[logit_rows:] = logit_indices[logit_rows - 1]
    views["sample_positions"][:logit_rows] = views["positions"][logit_indices[:logit_rows]] + 1
    # A draft token's row is sampled only once that token is accepted.
    first_logit_rows = list(plan.first_logit_rows) if plan.speculates else slice(count)
    views["sample_rows"][:] = -1
    views["sample_rows"][first_logit_rows] = [work.row if work.samples else -1 for work in scheduled]

    if state_slots is not None:
        spans = views["recurrent_spans"].reshape(-1, SPAN_WORDS)[:count]
        slots = [state_slots[work.row] for work in scheduled]
        for column, values in enumerate((offsets, token_counts, slots, starts, draft_counts)):
            spans[:, column] = values
    if size.prefill_tiles:
        _encode_prefill_tiles(views, scheduled, offsets.tolist())
    _encode_new_pages(views, scheduled, capacity, table_width)
    return array


def _encode_prefill_tiles(views: _Views, scheduled: Sequence[ScheduledTokens], offsets: Sequence[int]) -> None:
    """Cut each prefill chunk into the tiles of queries that the attention kernel takes."""
    tiles: list[int] = []
    for work, offset in zip(scheduled, offsets, strict=True):
        if work.tokens > 1:
            end = offset + work.tokens
            for first in range(offset, end, TILE_TOKENS):
                tiles += first, min(TILE_TOKENS, end - first)
    views["prefill_tiles"][: len(tiles)] = tiles


def _encode_new_pages(
    views: _Views, scheduled: Sequence[ScheduledTokens], capacity: Capacity, table_width: int
) -> None:
    """The entries that are left over write the spare page into the spare row."""
    indices = views["new_page_indices"].view(np.int64)
    pages = views["new_pages"]
    indices[:] = capacity.rows * table_width
    pages[:] = capacity.pages

    table_rows = capacity.rows + 1
    entry = 0
    for work in scheduled:
        for table, column, page in work.new_pages:
            indices[entry] = (table * table_rows + work.row) * table_width + column
            pages[entry] = page
            entry += 1
