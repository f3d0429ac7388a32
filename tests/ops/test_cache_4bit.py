"""The 4-bit KV cache: its format beside ggml's Q4_0, and its kernels against their references."""

import dataclasses

import gguf
import pytest
import torch

from batching.layers.specs import Heads
from batching.ops.attention_metadata import LayerCache
from batching.ops.kernel_verifier import KernelVerifier
from batching.ops.kernels import REFERENCE_KERNELS, triton_kernels
from batching.ops.reference.cache_4bit import KEY_ZERO, VALUE_ZERO, hadamard, pack, unpack
from batching.ops.reference.rope import QKV, HeadNorms
from batching.runtime.kv_cache import allocate_pools, layer_cache, noise_cache
from batching.types.step import NO_WINDOW
from tests.support.attention import PADDING, mixed_step
from tests.support.direct import relative_error
from tests.support.dtypes import roundings


@pytest.mark.parametrize("dim", [64, 128])
def test_keys_with_outliers_keep_more_than_in_ggml_and_values_about_as_much(dim):
    torch.manual_seed(0)
    x = torch.randn(500, 4, dim)
    x[:, :, 5] += 20
    x = x.flatten(0, 1)
    rotated = hadamard(x)
    torch.testing.assert_close(hadamard(rotated), x)
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(rotated.flatten().numpy(), q4_0), q4_0)).view(x.shape)
    keys, values = (relative_error(unpack(pack(rotated, zero)), rotated) for zero in (KEY_ZERO, VALUE_ZERO))
    assert keys < 0.6 * relative_error(theirs, rotated) and values < 1.25 * relative_error(theirs, rotated)


@pytest.mark.parametrize("dim", [64, 80, 128, 256])
def test_it_takes_at_most_30_percent_and_what_the_estimate_says(dim):
    heads = Heads(4, 2, dim, 1, {})
    size_bytes = sum(pool.nbytes for pool in allocate_pools(heads, 1, 1, torch.float16, 4))
    assert size_bytes == 16 * heads.kv_token_bytes(2, 4) <= 0.3 * 16 * heads.kv_token_bytes(2, None)


def check_kernels(kernels, dtype, dim, pairs, window, tolerance):
    """Beside the references, and beside a cache that is not rounded. Unwritten slots have NaN peaks."""
    wide, batch = mixed_step(lambda *shape: torch.randn(shape, dtype=dtype), 1, dim, window)
    kept = slice(0, 3), slice(70, -PADDING)  # the decodes and the short prompt
    rows, positions = (torch.cat([each[part] for part in kept]) for each in (batch.rows, batch.positions))
    tiles = torch.tensor([[3, 5]], dtype=torch.int32)
    batch = dataclasses.replace(batch, rows=rows, positions=positions, prefill_tiles=tiles)
    packed = layer_cache(allocate_pools(Heads(3, 1, dim, 1, {}), 1, len(wide.keys), dtype, 4), 0)
    packed.write(torch.arange(len(wide.keys) * 16), *(hadamard(part.flatten(0, 2)) for part in wide[:2]))

    qkv = torch.randn(len(rows), 5, dim, dtype=dtype)
    qkv[1] = 0
    angles = torch.rand(len(rows), pairs) * 6
    given = QKV(*qkv.split([3, 1, 1], dim=1)), torch.stack((angles.cos(), angles.sin()), 1), HeadNorms()
    results = []
    for each, cache in ((REFERENCE_KERNELS, wide), (REFERENCE_KERNELS, packed), (kernels, packed)):
        cache = LayerCache(*(None if part is None else part.clone() for part in cache))
        results.append(each.attend(each.rope_store(*given, cache, batch), cache, batch, dim**-0.5, None))
    unrounded, expected, found = results
    assert max(map(relative_error, expected, unrounded)) < 0.2
    assert max(map(relative_error, found, expected)) < tolerance


SHAPES = [(64, 32, NO_WINDOW), (80, 12, 50)]  # a head's size, its rotary pairs, and the window


@pytest.mark.parametrize("shape", [*SHAPES, (256, 32, NO_WINDOW)], ids=str)
def test_the_c_kernels(shape, c_kernels):
    check_kernels(c_kernels, torch.float32, *shape, tolerance=1e-4)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_triton_kernels(shape, tuned_device, dtype):
    torch.manual_seed(0)
    with tuned_device.torch:
        check_kernels(triton_kernels(2), dtype, *shape, tolerance=roundings(5, dtype))


def test_the_verifier_sees_a_kernel_that_loses_the_fifth_bit():
    def forgetful(heads, rotation, norms, cache, batch):
        queries = REFERENCE_KERNELS.rope_store(heads, rotation, norms, cache, batch)
        cache.key_top_bits.view(-1, 4)[batch.write_rows] = 0
        return queries

    _, batch = mixed_step(torch.randn, 1, 32)
    heads = QKV(*torch.randn(3, len(batch.rows), 1, 32))
    verifier = KernelVerifier(dataclasses.replace(REFERENCE_KERNELS, rope_store=forgetful))
    cache = noise_cache(Heads(1, 1, 32, 1, {}), 78, torch.float32, 4)
    verifier.kernels.rope_store(heads, torch.rand(len(batch.rows), 2, 16), HeadNorms(), cache, batch)
    assert "differs from its reference" in verifier.failures["rope_store"]
