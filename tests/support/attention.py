"""A step of decode and prefill, as the attention kernels take it."""

import math

import torch

from batching.ops.attention_metadata import AttentionMetadata, LayerCache
from batching.types.step import NO_WINDOW

# Position of the first token, and count: three decodes, a chunk of two tiles, a chunk that starts a prompt.
SEQUENCES = [(0, 1), (127, 1), (200, 1), (70, 67), (0, 5)]
PADDING = 3


def mixed_step(noise, kv_heads, head_dim, window=NO_WINDOW):
    """Pages in random order, with NaN in every slot that no token has reached or that is behind the window."""
    table = torch.randperm(6 * 13, dtype=torch.int32).view(6, 13)
    cache = LayerCache(*torch.full((2, 6 * 13, kv_heads, 16, head_dim), math.nan, dtype=noise(0).dtype))
    rows, positions = [], []
    for row, (start, count) in enumerate([*SEQUENCES, (0, 0)]):
        rows, positions = rows + [row] * count, positions + list(range(start, start + count))
        filled = torch.arange(max(0, start + 1 - window), start + count)
        for part in cache[:2]:
            part[table[row, filled // 16], :, filled % 16] = noise(len(filled), kv_heads, head_dim)
    numbers = [rows + [5] * PADDING, positions + [0] * PADDING, [1, 1, 1, 0, 0, 0], [[3, 64], [67, 3], [70, 5], [0, 0]]]
    return cache, AttentionMetadata(
        *(torch.tensor(each, dtype=torch.int32) for each in numbers), table, kv_heads, window
    )


def treat_rows_alike(monkeypatch):
    """The interpreter's `dot` is BLAS's, whose last bits depend on a row's place. A tensor core's do not."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(self, a, b, start, *precision):
        product = a.data.astype("float64") @ b.data.astype("float64")
        return TensorHandle(product.astype(start.data.dtype) + start.data, start.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
