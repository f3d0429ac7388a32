"""Latent attention's kernels against their references. tests/models has those against transformers."""

import pytest
import torch

from batching.layers.specs import Heads
from batching.ops.attention_metadata import AttentionMetadata, LayerCache
from batching.ops.kernels import REFERENCE_KERNELS, triton_kernels
from batching.ops.reference.latent_attention import LatentQKV
from batching.runtime.kv_cache import noise_cache
from batching.types.step import NO_WINDOW
from tests.support.attention import treat_rows_alike
from tests.support.direct import relative_error
from tests.support.dtypes import compiles_kernels, roundings

# Heads, the rotary part, the latent, whether RoPE's pairs are neighbours, and the cache's bits.
FORMS = [(3, 16, 48, False, 8), (36, 32, 32, True, None)]
PUBLISHED_FORMS = [(20, 64, 512, True, None), (128, 64, 512, True, 8)]


def check_kernels(kernels, form, dtype, tolerance):
    """Position 130 of one sequence is both a decode and the last token of a prefill."""
    count, dim, latent, interleaved, cache_bits = form
    cache = noise_cache(Heads(count, 1, dim, 1, {}, latent=latent), 9, dtype, cache_bits)
    numbers = [0] * 4, [130, 128, 129, 130], [1, 0], [[1, 3]], [list(range(8, -1, -1))]
    tensors = (torch.tensor(each, dtype=torch.int32) for each in numbers)
    batch = AttentionMetadata(*tensors, 1, NO_WINDOW, latent=latent)

    def noise(*shape, dtype=dtype):
        return torch.randn(3, *shape, dtype=dtype)[[2, 0, 1, 2]]

    latents, keys = noise(latent + dim).split([latent, dim], dim=1)
    projected = LatentQKV(noise(count, 16 + dim)[:, :, 16:], noise(count, latent), keys, latents)
    given = projected, noise(2, dim // 2, dtype=torch.float32), interleaved, torch.rand(latent) * 2, 1e-6
    results = []
    for each in (kernels, REFERENCE_KERNELS):
        own_cache = LayerCache(*(None if part is None else part.clone() for part in cache))
        queries = each.latent_store(*given, own_cache, batch)
        results.append(each.attend(queries, own_cache, batch, 2 * latent**-0.5, None))
    found, expected = results
    assert max(map(relative_error, found, expected)) < tolerance
    assert found[0].equal(found[3])


@pytest.mark.parametrize("form", FORMS + PUBLISHED_FORMS, ids=str)
def test_the_c_kernels(form, c_kernels):
    check_kernels(c_kernels, form, torch.float32, 1e-4)


@pytest.mark.parametrize("form", FORMS + PUBLISHED_FORMS * compiles_kernels(), ids=str)
def test_the_triton_kernels(form, tuned_device, dtype, monkeypatch):
    treat_rows_alike(monkeypatch)
    torch.manual_seed(0)
    with tuned_device.torch:
        check_kernels(triton_kernels(8), form, dtype, roundings(5, dtype))
