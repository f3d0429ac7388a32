"""The kernels of Mamba2 and of LFM2, against references that tests/models holds to transformers."""

import math

import pytest
import torch

from batching.layers.specs import Activation
from batching.ops.kernels import REFERENCE_KERNELS, triton_kernels
from batching.ops.reference.gated_delta_net import DraftJournal
from batching.ops.reference.mamba2 import StateSpace
from tests.support.direct import relative_error
from tests.support.dtypes import compiles_kernels, roundings

# A decode with drafts, a prefill that goes on, one that starts in another's slot, and padding.
SPANS = [[0, 1, 2, 9, 2], [3, 35, 0, 16, 0], [38, 2, 1, 0, 0], [0, 0, 3, 0, 0]]
TOKENS = 40
REAL_SHAPE = 2, 128, 4, 64  # groups, state_dim, heads, head_dim


def run_all(kernels, dtype, groups, state_dim, heads, head_dim):
    """A layer's kernels in their order, and then one draft token is accepted."""
    torch.manual_seed(0)
    inner = heads * head_dim
    channels = inner + 2 * groups * state_dim
    gate, xbc, dt = torch.randn(TOKENS, inner + channels + heads, dtype=dtype).split([inner, channels, heads], dim=1)
    recent, states = torch.randn(4, 3, channels, dtype=dtype), torch.randn(4, heads, state_dim, head_dim)
    recent[1], states[1] = math.nan, math.nan
    shapes = (groups, state_dim), (heads, head_dim), (heads,)
    journal = DraftJournal(torch.zeros(4, channels, dtype=dtype), *(torch.zeros(4, *shape) for shape in shapes))
    space = StateSpace(-torch.rand(heads), torch.randn(heads), torch.randn(heads))
    taps, bias = torch.randn(4, channels) / 2, torch.randn(channels)
    spans = torch.tensor(SPANS, dtype=torch.int32)

    plain = kernels.convolve(xbc, taps[:3].clone(), recent[:, 1:].clone(), spans, None, None, False)
    xbc = kernels.convolve(xbc, taps, recent, spans, journal, bias, True)
    scanned = kernels.selective_scan(xbc, dt, space, states, spans, True, journal)
    normed = kernels.gated_group_norm(scanned, gate, torch.randn(inner), groups, 1e-5)
    accepted = torch.tensor([1, 0, 0, 0], dtype=torch.int32)
    kernels.accept_drafts(recent[None], states[None], DraftJournal(*(part[None] for part in journal)), spans, accepted)
    products = [kernels.activate(gate, normed, Activation(kind), None) for kind in ("identity", "relu2")]
    return plain, xbc, scanned, normed, *products, recent, *states, *journal


def largest_error(kernels, dtype, shape):
    return max(map(relative_error, run_all(kernels, dtype, *shape), run_all(REFERENCE_KERNELS, dtype, *shape)))


@pytest.mark.parametrize("shape", [REAL_SHAPE, (1, 24, 2, 80)])
def test_in_c(shape, c_kernels):
    assert largest_error(c_kernels, torch.float32, shape) < 2e-5


@pytest.mark.parametrize("deterministic", [False, True] if compiles_kernels() else [False])
def test_in_triton(deterministic, tuned_device, dtype):
    shape = REAL_SHAPE if compiles_kernels() else (1, 24, 2, 16)
    with tuned_device.torch:
        assert largest_error(triton_kernels(8, deterministic), dtype, shape) < roundings(10, dtype)
