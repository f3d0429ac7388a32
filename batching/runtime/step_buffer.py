"""The one array that tells the device what a step does, and the padded sizes that let steps share graphs."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from batching.ops.batch import TILE_TOKENS
from batching.types.memory import Capacity
from batching.types.step import MOST_STEPWISE_TOKENS, PAGE_TOKENS, ScheduledTokens, StepPlan

_DECODE_SIZES = 1, 2, 4, 8, 16, 24, 32, 48, 64, *range(96, 513, 32)
_MIXED_TOKENS = 16, 32, *range(64, 513, 64), *range(640, 2049, 128)
_MIXED_SEQUENCES = 8, 32, 64, 128, 256
_MOST_COMMON_TOKENS = 512

SPAN_WORDS = 5

Array = TypeVar("Array", Tensor, NDArray[np.int32])


class Fields(NamedTuple, Generic[Array]):
    real_tokens: Array  # one number: the later tokens are padding
    # For each token:
    token_rows: Array
    positions: Array
    token_places: Array  # in the rows' flattened tokens
    guesses: Array  # in a stepwise step: a draft's token, or -1 where the row holds the token
    # For each sequence, and then for each token of a draft, which has logits of its own:
    decodes: Array
    last_tokens: Array
    sampled_rows: Array  # -1 where nothing is sampled
    places: Array  # the position of what is sampled
    spans: Array  # SPAN_WORDS each, as `convolve` takes them
    # For each page that a step can take:
    new_page_places: Array  # in the flattened page tables; two words each, as torch scatters by int64
    new_pages: Array
    # Two for each tile:
    tiles: Array


@dataclass(frozen=True, slots=True)
class Shape:
    tokens: int
    sequences: int
    tiles: int
    stepwise: bool = False

    @classmethod
    def exact(cls, plan: StepPlan) -> "Shape":
        if plan.stepwise:
            tokens = sum(each.tokens + len(each.draft) for each in plan.work)
            return cls(tokens, tokens, 0, stepwise=True)
        chunks = [each.tokens for each in plan.work if each.tokens > 1]
        tiles = sum(-(-tokens // TILE_TOKENS) for tokens in chunks)
        return cls(len(plan.work) - len(chunks) + sum(chunks), len(plan.work), tiles)

    def padded(self, capacity: Capacity) -> "Shape":
        if not self.tiles:
            size = _round_up(self.sequences, _DECODE_SIZES, capacity.logit_rows if self.stepwise else capacity.rows)
            return Shape(size, size, 0, self.stepwise)
        tokens = _round_up(self.tokens, _MIXED_TOKENS, capacity.step_tokens)
        sequences = _round_up(self.sequences, _MIXED_SEQUENCES, min(tokens, capacity.rows))
        return Shape(tokens, sequences, tokens // TILE_TOKENS + sequences)

    @classmethod
    def largest(cls, capacity: Capacity) -> "Shape":
        return cls(capacity.step_tokens, capacity.rows, 1).padded(capacity)

    @classmethod
    def every(cls, capacity: Capacity) -> list["Shape"]:
        """All that padded steps can take, with the common ones first."""
        decodes = {cls(count, count, 0).padded(capacity) for count in range(1, capacity.rows + 1)}
        most_drafted = min(capacity.logit_rows, MOST_STEPWISE_TOKENS) if capacity.speculates else 0
        drafts = {cls(count, count, 0, stepwise=True).padded(capacity) for count in range(2, most_drafted + 1)}
        mixed = {
            cls(tokens, min(sequences, tokens), 1).padded(capacity)
            for tokens in (*_MIXED_TOKENS, *range(512, capacity.step_tokens, 512), capacity.step_tokens)
            for sequences in (*_MIXED_SEQUENCES, *range(512, capacity.rows, 512), capacity.rows)
        }
        return sorted(decodes | drafts | mixed, key=lambda shape: (not shape.is_common, *astuple(shape)))

    @property
    def is_common(self) -> bool:
        """Decodes alone, or a short prompt beside a few of them."""
        if self.tiles:
            return self.tokens <= _MOST_COMMON_TOKENS and self.sequences <= _MIXED_SEQUENCES[0]
        return not self.stepwise

    @classmethod
    def most_words(cls, capacity: Capacity) -> int:
        return max(cls.largest(capacity).words, cls(capacity.logit_rows, capacity.logit_rows, 0).words)

    @property
    def words(self) -> int:
        return sum(map(_aligned, self._lengths))

    def split(self, array: Array) -> Fields[Array]:
        starts = accumulate(map(_aligned, self._lengths), initial=0)
        return Fields(*(array[start : start + length] for start, length in zip(starts, self._lengths, strict=False)))

    @property
    def _lengths(self) -> list[int]:
        pages = 2 * self.sequences + self.tokens // PAGE_TOKENS
        by_sequence = [self.sequences] * 4 + [SPAN_WORDS * self.sequences]
        return [1, *[self.tokens] * 4, *by_sequence, 2 * pages, pages, 2 * self.tiles]


def encode(
    work: tuple[ScheduledTokens, ...],
    shape: Shape,
    capacity: Capacity,
    table_width: int,
    state_of: Mapping[int, int] | None,
) -> NDArray[np.int32]:
    """All that the host can work out, since each operation on the device would be a launch in every step.

    Padding computes position 0 of the spare row, whose page table holds the spare page. `state_of` has each row's slot,
    if the model has recurrent layers.
    """
    array, spare_row, spare_page = np.zeros(shape.words, np.int32), capacity.rows, capacity.pages
    fields, count = shape.split(array), len(work)
    new_page_places = fields.new_page_places.view(np.int64)
    fields.token_rows[:], fields.sampled_rows[:] = spare_row, -1
    new_page_places[:], fields.new_pages[:] = spare_row * table_width, spare_page

    rows = np.array([each.row for each in work], np.int32)
    counts = np.array([each.tokens for each in work], np.int32)
    fields.sampled_rows[:count] = [each.row if each.samples else -1 for each in work]
    fields.places[:count] = [each.start + each.tokens for each in work]
    guessed = np.array([len(each.draft) for each in work], np.int32) if shape.stepwise else 0
    lengths = counts + guessed
    ends, total = lengths.cumsum() - guessed, lengths.sum()
    fields.real_tokens[0] = total
    fields.last_tokens[:count] = ends - 1
    fields.token_rows[:total] = rows.repeat(lengths)
    fields.positions[:total] = np.arange(total) + (fields.places[:count] - ends).repeat(lengths)
    fields.token_places[:] = fields.token_rows * capacity.context_tokens + fields.positions
    if state_of is not None:
        spans = fields.spans.reshape(-1, SPAN_WORDS)[:count].T
        spans[0], spans[1], spans[2] = ends - counts, counts, [state_of[each.row] for each in work]
        spans[3], spans[4] = fields.places[:count] - counts, guessed
    if shape.stepwise:
        _add_drafts(fields, work)
    else:
        fields.decodes[:count] = counts == 1

    taken = [(each.row, *new_page) for each in work for new_page in each.new_pages]
    for index, (row, table, place, page) in enumerate(taken):
        new_page_places[index] = (table * (spare_row + 1) + row) * table_width + place
        fields.new_pages[index] = page

    tiles: list[int] = []
    for index, each in enumerate(work if shape.tiles else ()):
        if each.tokens > 1:
            for first in range(ends[index] - each.tokens, ends[index], TILE_TOKENS):
                tiles += first, min(TILE_TOKENS, ends[index] - first)
    fields.tiles[: len(tiles)] = tiles
    return array


def _add_drafts(fields: Fields[NDArray[np.int32]], work: tuple[ScheduledTokens, ...]) -> None:
    """Every token attends as a sequence's only one does. That is sound, as all are stored before any is read."""
    guesses = [token for each in work for token in (-1,) * each.tokens + each.draft]
    fields.guesses[: len(guesses)], fields.decodes[: len(guesses)] = guesses, 1
    drafted = np.flatnonzero(fields.guesses[: len(guesses)] >= 0)
    own = slice(len(work), len(work) + len(drafted))
    fields.last_tokens[own], fields.sampled_rows[own] = drafted, fields.token_rows[drafted]
    fields.places[own] = fields.positions[drafted] + 1


def _round_up(count: int, sizes: tuple[int, ...], most: int) -> int:
    return min(most, sizes[bisect_left(sizes, count)] if count <= sizes[-1] else -(-count // 512) * 512)


def _aligned(words: int) -> int:
    """Triton compiles anew for a pointer that is not a multiple of 16 bytes."""
    return -(-words // 4) * 4
