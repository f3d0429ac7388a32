"""Steps of a realistic size, on which a load times the launch shapes of attention."""

import torch

from batching.layers.specs import Heads
from batching.ops.batch import PEAK_CODE, TILE_TOKENS, Batch, LayerCache
from batching.ops.kernels import Kernels
from batching.types.step import NO_WINDOW, PAGE_TOKENS

_CACHE_BYTES = 128 << 20
_CONTEXT_TOKENS, _MOST_SEQUENCES = 1024, 64


def attend_at_size(kernels: Kernels, heads: Heads, has_sinks: bool, dtype: torch.dtype, cache_8bit: bool) -> None:
    """A step of decodes, then one with a prompt, on the default device. Each sequence has pages of its own."""
    context_bytes = 2 * _CONTEXT_TOKENS * heads.kv_count * heads.dim * dtype.itemsize
    sequences = max(1, min(_MOST_SEQUENCES, _CACHE_BYTES // context_bytes))
    table = torch.randperm(sequences * _CONTEXT_TOKENS // PAGE_TOKENS, dtype=torch.int32).view(sequences, -1)
    slots = table.numel(), heads.kv_count, PAGE_TOKENS
    if cache_8bit:
        keys, values = torch.randint(-PEAK_CODE, PEAK_CODE, (2, *slots, heads.dim), dtype=torch.int8)
        cache = LayerCache(keys, values, torch.ones(*slots, 1), torch.ones(*slots, 1))
    else:
        cache = LayerCache(*(torch.randn(*slots, heads.dim, dtype=dtype) for _ in range(2)))
    sinks = torch.zeros(heads.count) if has_sinks else None

    rows = torch.arange(sequences, dtype=torch.int32)
    ends = torch.full_like(rows, _CONTEXT_TOKENS - 1)
    decodes = Batch(rows, ends, torch.ones_like(rows), rows.new_zeros(0, 2), table, heads.kv_count, NO_WINDOW)
    positions = torch.arange(_CONTEXT_TOKENS, dtype=torch.int32)
    firsts = positions[::TILE_TOKENS]
    tiles = torch.stack((firsts, (_CONTEXT_TOKENS - firsts).clamp(max=TILE_TOKENS)), dim=1)
    prompt = Batch(torch.zeros_like(positions), positions, rows.new_zeros(1), tiles, table, heads.kv_count, NO_WINDOW)
    for batch in (decodes, prompt):
        queries = torch.randn(len(batch.rows), heads.count, heads.dim, dtype=dtype)
        kernels.attend(queries, cache, batch, heads.dim**-0.5, sinks)
