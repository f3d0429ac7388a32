"""What the attention kernels take: a layer's KV cache, and the metadata that finds each token's pages in it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from batching.types.step import PAGE_TOKENS

TILE_TOKENS = 128  # queries in one tile of the prefill kernel
PEAK_CODE = 127  # in an 8-bit KV cache, the code of a vector's largest magnitude
_GATHER_TOKENS = 16384  # the reference copies out about this much context at a time


class LayerCache(NamedTuple):
    """A LayerCache is one attention layer's paged KV cache."""

    keys: Tensor  # [pages, kv_heads, PAGE_TOKENS, head_dim]
    values: Tensor
    # If those are int8: the magnitude that PEAK_CODE stands for, [pages, kv_heads, PAGE_TOKENS, 1] in float32.
    key_peaks: Tensor | None = None
    value_peaks: Tensor | None = None

    def read(self, rows: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
        """Keys, then values. This and `write` serve the references."""
        for part, peaks in ((self.keys, self.key_peaks), (self.values, self.value_peaks)):
            x = part.flatten(0, 2).index_select(0, rows)
            if peaks is not None:
                scales = peaks.view(-1, 1).index_select(0, rows) / PEAK_CODE
                x = (x * scales).to(dtype)
            yield x

    def write(self, rows: Tensor, keys: Tensor, values: Tensor) -> None:
        for part, peaks, x in ((self.keys, self.key_peaks, keys), (self.values, self.value_peaks, values)):
            if peaks is not None:
                peak = x.abs().amax(dim=1, keepdim=True).float()
                peaks.view(-1, 1).index_copy_(0, rows, peak)
                x = (x * (PEAK_CODE / peak.clamp(min=1e-30))).round_()
            part.flatten(0, 2).index_copy_(0, rows, x.to(part.dtype))


class QueryGroup(NamedTuple):
    """A QueryGroup holds tiles with equally many queries and similar contexts, which the reference takes at once."""

    tokens: Tensor  # [tiles, queries]
    cache_rows: Tensor  # [tiles * kv_heads * context], into a cache viewed as [-1, head_dim]
    visible: Tensor  # [tiles, 1, queries, context]


@dataclass(frozen=True)
class AttentionMetadata:
    """AttentionMetadata is the view of a ForwardBatch that the kernels of one kind of layer take.

    Decodes come first, then prefill chunks, then padding.
    """

    rows: Tensor  # [tokens]: the row of the page table
    positions: Tensor  # [tokens]
    is_decode: Tensor  # [sequences]: 1 where token i is a sequence's only one
    prefill_tiles: Tensor  # [tiles, 2]: first token and count, for prefill; a count of 0 is padding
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
        decode_tiles = list(enumerate(self.is_decode.tolist()))
        firsts_by_shape = defaultdict(list)
        for first, count in decode_tiles + self.prefill_tiles.tolist():
            if count:
                context = min(positions[first], self.window) + count
                firsts_by_shape[count, max(64, context).bit_length()].append(first)
        groups = []
        device = self.rows.device
        for (count, context_bits), firsts in firsts_by_shape.items():
            tiles_per_group = max(1, _GATHER_TOKENS >> context_bits)
            for group_firsts in torch.tensor(firsts, device=device).split(tiles_per_group):
                groups.append(self._group(group_firsts[:, None] + torch.arange(count, device=device)))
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
