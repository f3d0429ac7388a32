"""Gemma 2's cap on attention scores, against transformers' own attention."""

import dataclasses
from types import SimpleNamespace

import torch

from batching.ops.attention_metadata import AttentionMetadata, LayerCache
from batching.ops.kernels import REFERENCE_KERNELS, triton_kernels
from batching.types.step import NO_WINDOW
from tests.support.direct import relative_error
from tests.support.dtypes import roundings

CAP, SCALE = 3.0, 0.5


def check_cap(kernels, dtype, tolerance):
    """Token 0 is the decode of position 47, and the others prefill the positions from 42 on."""
    from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward

    cache, queries = LayerCache(*torch.randn(2, 3, 2, 16, 32, dtype=dtype)), torch.randn(6, 4, 32, dtype=dtype)
    numbers = [0] * 6, [47, *range(42, 47)], [1, 0], [[1, 5]], [[0, 1, 2]]
    batch = AttentionMetadata(*(torch.tensor(each, dtype=torch.int32) for each in numbers), 2, NO_WINDOW, score_cap=CAP)
    keys, values = (part.transpose(0, 1).flatten(1, 2).float()[None] for part in cache[:2])
    mask = torch.where(torch.arange(48) <= batch.positions[:, None], 0, -torch.inf)
    module = SimpleNamespace(num_key_value_groups=2, training=False)
    by_head = queries.transpose(0, 1).float()[None]
    expected = eager_attention_forward(module, by_head, keys, values, mask, scaling=SCALE, softcap=CAP)[0][0].flatten(1)
    assert max(map(relative_error, kernels.attend(queries, cache, batch, SCALE, None), expected)) < tolerance
    uncapped = REFERENCE_KERNELS.attend(queries, cache, dataclasses.replace(batch, score_cap=0), SCALE, None)
    assert relative_error(uncapped, expected) > 0.3


def test_the_reference_and_c(c_kernels):
    for kernels in (REFERENCE_KERNELS, c_kernels):
        check_cap(kernels, torch.float32, 1e-5)


def test_triton(tuned_device, dtype):
    torch.manual_seed(0)
    with tuned_device.torch:
        check_cap(triton_kernels(2), dtype, roundings(3, dtype))
