"""Where each token of a step sits: what the attention kernels need to find its pages."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from batching.types.step import PAGE_TOKENS

TILE_TOKENS = 128  # queries in one tile of the prefill kernel
PEAK_CODE = 127
_GATHER_TOKENS = 16384  # the reference copies out about this much context at a time


class LayerCache(NamedTuple):
    keys: Tensor  # [pages, kv_heads, PAGE_TOKENS, head_dim]
    values: Tensor
    # If those are int8: the magnitude that PEAK_CODE stands for, [pages, kv_heads, PAGE_TOKENS, 1] in float32.
    key_peaks: Tensor | None = None
    value_peaks: Tensor | None = None

    def read(self, rows: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
        """Keys, then values. This and `write` serve the references."""
        for part, peaks in ((self.keys, self.key_peaks), (self.values, self.value_peaks)):
            x = part.flatten(0, 2).index_select(0, rows)
            yield x if peaks is None else (x * (peaks.view(-1, 1).index_select(0, rows) / PEAK_CODE)).to(dtype)

    def write(self, rows: Tensor, keys: Tensor, values: Tensor) -> None:
        for part, peaks, x in ((self.keys, self.key_peaks, keys), (self.values, self.value_peaks, values)):
            if peaks is not None:
                peak = x.abs().amax(dim=1, keepdim=True).float()
                peaks.view(-1, 1).index_copy_(0, rows, peak)
                x = (x * (PEAK_CODE / peak.clamp(min=1e-30))).round_()
            part.flatten(0, 2).index_copy_(0, rows, x.to(part.dtype))


class QueryGroup(NamedTuple):
    """Tiles with equally many queries and contexts of similar length, which the reference attends to in one call."""

    tokens: Tensor  # [tiles, queries]
    cache_rows: Tensor  # [tiles * kv_heads * context], into a cache viewed as [-1, head_dim]
    visible: Tensor  # [tiles, 1, queries, context]


@dataclass(frozen=True)
class Batch:
    """Sequences that compute one token come first, then the chunks of prompts, then padding."""

    rows: Tensor  # [tokens]: the row of the page table
    positions: Tensor  # [tokens]
    decodes: Tensor  # [sequences]: 1 where token i is a sequence's only one
    tiles: Tensor  # [tiles, 2]: first token and count, for the other tokens; a count of 0 is padding
    page_table: Tensor  # [rows, pages]
    kv_heads: int
    window: int  # a query sees this many tokens, itself included; pages behind them may be gone
    horizons: Tensor | None = None  # [tokens]: the last position that each sees, if not its own; it is in this step

    # The rest serves the references. It is computed once a step, and shared by all layers.

    @cached_property
    def write_rows(self) -> Tensor:
        return self._cache_rows(self.rows, self.positions[:, None]).flatten()

    @cached_property
    def groups(self) -> list[QueryGroup]:
        positions: list[int] = self.positions.tolist()
        spans = [(token, count) for token, count in enumerate(self.decodes.tolist())] + self.tiles.tolist()
        alike = defaultdict(list)
        for first, count in spans:
            if count:
                alike[count, max(64, min(positions[first], self.window) + count).bit_length()].append(first)
        groups = []
        for (count, length_bits), firsts in alike.items():
            for chosen in torch.tensor(firsts, device=self.rows.device).split(max(1, _GATHER_TOKENS >> length_bits)):
                groups.append(self._group(chosen[:, None] + torch.arange(count, device=chosen.device)))
        return groups

    def _group(self, tokens: Tensor) -> QueryGroup:
        queries = self.positions[tokens]
        horizons = queries if self.horizons is None else self.horizons[tokens]
        oldest = (queries[:, :1] + 1 - self.window).clamp_(min=0)
        keys = oldest + torch.arange(int((horizons - oldest).max()) + 1, device=tokens.device)
        # Slots past a sequence's end may hold NaN, which survives a mask. Read its last slot again instead.
        cache_rows = self._cache_rows(self.rows[tokens[:, 0]], keys.minimum(horizons[:, -1:]))
        visible = (keys[:, None] <= horizons[:, :, None]) & (queries[:, :, None] - keys[:, None] < self.window)
        return QueryGroup(tokens, cache_rows.flatten(), visible[:, None])

    def _cache_rows(self, rows: Tensor, positions: Tensor) -> Tensor:
        """[n] and [n, slots] to [n, kv_heads, slots]."""
        pages = self.page_table[rows[:, None], positions // PAGE_TOKENS].long()
        heads = torch.arange(self.kv_heads, device=rows.device)[:, None]
        return (pages[:, None] * self.kv_heads + heads) * PAGE_TOKENS + (positions % PAGE_TOKENS)[:, None]
