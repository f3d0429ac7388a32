"""Batches of a realistic size, on which a load tunes the attention kernels' launch shapes."""

from dataclasses import replace

import torch
from torch import Tensor

from batching.layers.specs import Heads
from batching.ops.attention_metadata import TILE_TOKENS, AttentionMetadata
from batching.ops.kernels import Kernels
from batching.runtime.kv_cache import noise_cache
from batching.types.step import NO_WINDOW, PAGE_TOKENS

_CACHE_BYTES = 128 << 20
_CONTEXT_TOKENS = 1024
MOST_SEQUENCES = 64


def run_attention(kernels: Kernels, heads: Heads, has_sinks: bool, dtype: torch.dtype, cache_bits: int | None) -> None:
    """A decode step, then a prefill, on the default device. Each sequence has pages of its own."""
    context_bytes = 2 * _CONTEXT_TOKENS * heads.kv_count * heads.dim * dtype.itemsize
    sequences = max(1, min(MOST_SEQUENCES, _CACHE_BYTES // context_bytes))
    table = torch.randperm(sequences * _CONTEXT_TOKENS // PAGE_TOKENS, dtype=torch.int32).view(sequences, -1)
    cache = noise_cache(heads, table.numel(), dtype, cache_bits)
    sinks = torch.zeros(heads.count) if has_sinks else None

    for batch in (_decode_batch(table, heads), _prefill_batch(table, heads)):
        queries = torch.randn(len(batch.rows), heads.count, heads.dim, dtype=dtype)
        kernels.attend(queries, cache, replace(batch, score_cap=heads.score_cap), heads.dim**-0.5, sinks)


def _decode_batch(page_table: Tensor, heads: Heads) -> AttentionMetadata:
    rows = torch.arange(len(page_table), dtype=torch.int32)
    positions = torch.full_like(rows, _CONTEXT_TOKENS - 1)
    no_tiles = rows.new_zeros(0, 2)
    return AttentionMetadata(rows, positions, torch.ones_like(rows), no_tiles, page_table, heads.kv_count, NO_WINDOW)


def _prefill_batch(page_table: Tensor, heads: Heads) -> AttentionMetadata:
    positions = torch.arange(_CONTEXT_TOKENS, dtype=torch.int32)
    firsts = positions[::TILE_TOKENS]
    tiles = torch.stack((firsts, (_CONTEXT_TOKENS - firsts).clamp(max=TILE_TOKENS)), dim=1)
    no_decodes = positions.new_zeros(1)
    return AttentionMetadata(
        torch.zeros_like(positions), positions, no_decodes, tiles, page_table, heads.kv_count, NO_WINDOW
    )
