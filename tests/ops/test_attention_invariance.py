"""A token's attention has the same bits however a step presents it."""

import pytest
import torch

from batching.layers.specs import Heads
from batching.ops.attention_metadata import TILE_TOKENS, AttentionMetadata
from batching.ops.kernels import REFERENCE_KERNELS, triton_kernels
from batching.runtime.kv_cache import noise_cache
from batching.types.step import NO_WINDOW, PAGE_TOKENS
from tests.support.attention import treat_rows_alike
from tests.support.direct import relative_error
from tests.support.dtypes import compiles_kernels, roundings

PAGES = 32
# Query heads, KV heads, their size, window, sinks, the cache's bits and the cap on scores.
FORMS = [(3, 1, 48, NO_WINDOW, False, None, 0.0), (2, 1, 32, 200, True, 4, 5.0)]
MORE_FORMS = [(8, 2, 128, NO_WINDOW, True, 8, 0.0), (2, 2, 64, 300, False, None, 0.0)]


def check_invariance(attend, form, dtype, last):
    """The last three tokens of row 0 are computed in each of the ways."""
    count, kv_count, dim, window, has_sinks, cache_bits, cap = form
    cache = noise_cache(Heads(count, kv_count, dim, 1, {}), PAGES, dtype, cache_bits)
    table = torch.randint(PAGES, (2, last // PAGE_TOKENS + 2), dtype=torch.int32)
    queries = torch.randn(2, last + PAGE_TOKENS, count, dim, dtype=dtype) * 2
    sinks = torch.randn(count) * 3 if has_sinks else None

    def step(decodes, chunk=range(0), attend=attend):
        """`decodes` are (row, position), and the chunk is row 0's."""
        tokens = [*decodes, *((0, position) for position in chunk)]
        rows, positions = torch.tensor(tokens, dtype=torch.int32).T.contiguous()
        tiles = [(first, min(TILE_TOKENS, len(tokens) - first)) for first in range(len(decodes), len(tokens), 128)]
        is_decode = torch.tensor([1] * len(decodes) + [0], dtype=torch.int32)[: len(tokens)]
        tiles = torch.tensor(tiles, dtype=torch.int32).view(-1, 2)
        batch = AttentionMetadata(rows, positions, is_decode, tiles, table, kv_count, window, score_cap=cap)
        return dict(zip(tokens, attend(queries[rows, positions], cache, batch, dim**-0.5, sinks), strict=True))

    watched = [(0, position) for position in range(last - 2, last + 1)]
    drafts = step([(1, 40), *watched])
    expected = step(watched, attend=REFERENCE_KERNELS.attend)
    assert max(relative_error(drafts[token], expected[token]) for token in watched) < max(1e-5, roundings(3, dtype))
    for found in (step(watched[-1:]), step([], range(last - 2, last)), step([(1, 3)], range(last - 11, last + 6))):
        assert all(found[token].equal(drafts[token]) for token in watched if token in found)


@pytest.mark.parametrize("form", FORMS + MORE_FORMS, ids=str)
def test_in_c(form, c_kernels):
    for last in range(400, 420):
        check_invariance(c_kernels.attend, form, torch.float32, last)


@pytest.mark.parametrize("form", FORMS + MORE_FORMS * compiles_kernels(), ids=str)
def test_in_triton(form, tuned_device, dtype, monkeypatch):
    """Token 384 begins a stripe. With two strands, so short a context comes back to the first."""
    from batching.ops.triton import attention_invariant

    if not compiles_kernels():
        monkeypatch.setattr(attention_invariant, "STRANDS", 2)
    treat_rows_alike(monkeypatch)
    torch.manual_seed(0)
    with tuned_device.torch:
        attend = triton_kernels(2 * form[1], deterministic=True).attend
        check_invariance(attend, form, dtype, 4225 if compiles_kernels() else 385)
