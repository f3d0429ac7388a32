"""Each Triton kernel against its twin, and the twin of attention against a formula."""

import math

import pytest
import torch

from batching.ops.batch import Batch, LayerCache
from batching.ops.kernels import TWINS, triton_kernels
from batching.ops.rope import HeadNorm
from batching.records import NO_WINDOW
from tests.support.direct import relative_error

# Position of the first token, and count: three decodes, a chunk of two tiles, a chunk that starts a prompt.
SEQUENCES = [(0, 1), (127, 1), (200, 1), (70, 67), (0, 5)]
PADDING = 3


@pytest.fixture(autouse=True)
def on_device(tuned_device):
    torch.manual_seed(0)
    with tuned_device.torch:
        yield


def noise(*shape):
    return torch.randn(shape, dtype=torch.float16)


def mixed_step(kv_heads, head_dim):
    """Pages in random order, with NaN in every slot that no token has reached."""
    table = torch.randperm(6 * 13, dtype=torch.int32).view(6, 13)
    cache = LayerCache(*torch.full((2, 6 * 13, kv_heads, 16, head_dim), math.nan, dtype=torch.float16))
    rows, positions = [], []
    for row, (start, count) in enumerate([*SEQUENCES, (0, 0)]):
        rows, positions = rows + [row] * count, positions + list(range(start, start + count))
        filled = torch.arange(start + count)
        for part in cache:
            part[table[row, filled // 16], :, filled % 16] = noise(start + count, kv_heads, head_dim)
    numbers = [rows + [5] * PADDING, positions + [0] * PADDING, [1, 1, 1, 0, 0, 0], [[3, 64], [67, 3], [70, 5], [0, 0]]]
    return cache, Batch(*(torch.tensor(each, dtype=torch.int32) for each in numbers), table, kv_heads)


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("width", [256, 1100])
def test_norm_and_activation(width, ordered):
    kernels, order = triton_kernels(8), torch.randperm(width, dtype=torch.int32) if ordered else None
    x, weight, residual = noise(3, width), noise(width), noise(3, width) * 100
    own_residual = residual.clone()
    found = kernels.add_norm(x, own_residual, weight, 1e-5, order)
    assert relative_error(found, TWINS.add_norm(x, residual, weight, 1e-5, order)) < 1e-3
    assert torch.equal(own_residual, residual)
    gate_up = noise(3, 2 * width) * 3
    assert relative_error(kernels.activate(gate_up, order), TWINS.activate(gate_up, order)) < 1e-3


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "normed"), [(4, 2, 64, False), (3, 1, 80, True)])
def test_rope_with_the_cache_write(heads, kv_heads, head_dim, normed):
    cache, batch = mixed_step(kv_heads, head_dim)
    own_cache, tokens = LayerCache(*(part.clone() for part in cache)), len(batch.rows)
    qkv, rotation = noise(tokens, (heads + 2 * kv_heads) * head_dim), torch.randn(tokens, 2, head_dim // 2)
    qkv[-PADDING:], rotation[-PADDING:] = qkv[0], rotation[0]  # padding all writes one slot
    norm = HeadNorm(noise(head_dim), noise(head_dim), 1e-6) if normed else None
    found = triton_kernels(8).rope_store(qkv, rotation, norm, own_cache, batch)
    assert relative_error(found, TWINS.rope_store(qkv, rotation, norm, cache, batch)) < 1e-3
    torch.testing.assert_close(own_cache, cache, equal_nan=True, atol=0.01, rtol=0.01)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "processors"),
    [(4, 2, 64, NO_WINDOW, 1), (4, 2, 64, NO_WINDOW, 18), (3, 1, 80, 50, 24), (18, 1, 16, 1, 6), (1, 1, 256, 70, 6)],
)
def test_attention_in_a_mixed_step(heads, kv_heads, head_dim, window, processors):
    cache, batch = mixed_step(kv_heads, head_dim)
    queries, expected = noise(len(batch.rows), heads, head_dim) * 2, []
    for token in range(len(queries) - PADDING):
        end = int(batch.positions[token]) + 1
        seen = torch.arange(max(0, end - window), end)
        pages = batch.page_table[batch.rows[token], seen // 16]
        keys, values = (part[pages, :, seen % 16].float().repeat_interleave(heads // kv_heads, 1) for part in cache)
        weights = (torch.einsum("hd,shd->hs", queries[token].float(), keys) / math.sqrt(head_dim)).softmax(1)
        expected.append(torch.einsum("hs,shd->hd", weights, values).flatten())
    for kernels in (TWINS, triton_kernels(processors)):
        found = kernels.attend(queries, cache, batch, window)[:-PADDING]
        assert max(map(relative_error, found, expected)) < 3e-3
