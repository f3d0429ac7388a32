"""Accepted draft tokens leave a recurrent state as decoding them one by one does."""

import torch

from batching.ops.kernels import REFERENCE_KERNELS, triton_kernels
from batching.ops.reference.gated_delta_net import Decay, DraftJournal

LAYERS, TOKENS, KEY_HEADS, KEY_DIM, HEADS, VALUE_DIM = 2, 9, 1, 24, 2, 16
CHANNELS = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
# Two decodes with drafts, a prefill chunk, and padding.
SPANS = [[0, 1, 2, 9, 4], [5, 1, 0, 1, 1], [7, 2, 1, 5, 0], [0, 0, 3, 0, 0]]
ACCEPTED = [2, 0, 0, 0]


def drafted_and_decoded(kernels, dtype):
    """The states of both ways, and the journal."""
    torch.manual_seed(0)
    x, gates = torch.randn(LAYERS, TOKENS, CHANNELS, dtype=dtype), torch.randn(LAYERS, TOKENS, 2 * HEADS, dtype=dtype)
    taps, decay = torch.randn(4, CHANNELS), Decay(-torch.rand(HEADS), torch.randn(HEADS))
    drafted = torch.randn(LAYERS, 4, 3, CHANNELS, dtype=dtype), torch.randn(LAYERS, 4, HEADS, KEY_DIM, VALUE_DIM)
    drafted[0][:, 0, :2] = 0  # before its sequence's start
    decoded = tuple(part.clone() for part in drafted)
    shapes = (KEY_HEADS, KEY_DIM), (HEADS, VALUE_DIM), (HEADS,)
    journal = DraftJournal(torch.zeros_like(x), *(torch.zeros(LAYERS, TOKENS, *shape) for shape in shapes))

    def step(pools, spans, has_prefill):
        spans = torch.tensor(spans, dtype=torch.int32)
        for layer, (recent, states) in enumerate(zip(*pools, strict=True)):
            own = DraftJournal(*(part[layer] for part in journal))
            qkv = kernels.convolve(x[layer].clone(), taps, recent, spans, own)
            kernels.delta_rule(qkv, gates[layer].clone(), decay, states, spans, has_prefill, own)
        return spans

    spans = step(drafted, SPANS, True)
    kernels.accept_drafts(*drafted, journal, spans, torch.tensor(ACCEPTED, dtype=torch.int32))
    step(decoded, [[*span[:4], 0] for span in SPANS], True)
    for token in (1, 2):
        step(decoded, [[token, 1, 2, 9 + token, 0]], False)
    return drafted, decoded, tuple(journal)


def check(kernels, dtype, tolerance):
    drafted, decoded, journal = drafted_and_decoded(kernels, dtype)
    torch.testing.assert_close(drafted, decoded, atol=0, rtol=0)
    expected = drafted_and_decoded(REFERENCE_KERNELS, dtype)
    torch.testing.assert_close(expected[0], expected[1], atol=1e-5, rtol=0)
    torch.testing.assert_close((drafted, journal), (expected[0], expected[2]), atol=tolerance, rtol=0)


def test_in_c(c_kernels):
    check(c_kernels, torch.float32, 1e-5)


def test_in_triton(tuned_device):
    with tuned_device.torch:
        check(triton_kernels(8), torch.float16, 0.02)
