import math

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from batching.ops.kernels import REFERENCE_KERNELS, triton_kernels
from batching.ops.reference.sampling import IN_PROMPT
from batching.types.step import NO_TOKEN
from tests.support.sampling import PLAIN, draw, state_for


def top_a(ids, scores):
    shares = scores.softmax(1)
    return scores.masked_fill(shares < 0.9 * shares.max() ** 2, -math.inf)


@pytest.mark.parametrize(
    ("changes", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.5}, [TemperatureLogitsWarper(0.5)]),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_p": 0.6}, [TopPLogitsWarper(0.6)]),
        ({"top_p": 0.0}, [TopKLogitsWarper(1)]),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)]),
        ({"top_a": 0.9}, [top_a]),
        (
            {"temperature": 2, "top_k": 8, "top_p": 0.7},
            [TemperatureLogitsWarper(2.0), TopKLogitsWarper(8), TopPLogitsWarper(0.7)],
        ),
        ({"repetition": 3, "adjusted": True}, [RepetitionPenaltyLogitsProcessor(3.0)]),
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(changes, warpers):
    logits, prompt = torch.randn(1, 16, generator=torch.Generator().manual_seed(1)), torch.arange(8)[None]
    expected = logits.clone()
    for warper in warpers:
        expected = warper(prompt, expected)
    expected, count = expected.softmax(1)[0], 1500
    state = state_for([PLAIN._replace(**changes)] * count, 16)
    state.seen[:, :8] = IN_PROMPT
    found = torch.tensor(draw(REFERENCE_KERNELS, logits.expand(count, -1), state)).bincount(minlength=16) / count
    assert torch.equal(found[expected == 0], expected[expected == 0])
    assert ((found - expected).abs() <= 4 * (expected * (1 - expected) / count).sqrt()).all()


def test_the_kernel_makes_the_references_draws_and_leaves_the_same_state(tuned_device, dtype):
    changes = [
        {"temperature": 0},
        {"temperature": 0, "repetition": 1.5, "presence": 0.7, "frequency": 0.4, "adjusted": True},
        {},
        {"temperature": 1e-5, "top_p": 0.5},
        {"temperature": 3, "top_k": 1},
        {"temperature": 3, "top_k": 50},
        {"temperature": 3, "top_p": 0.05},
        {"top_p": 0.0},
        {"temperature": 2, "top_k": 900, "top_p": 0.5, "min_p": 0.05, "presence": -2, "adjusted": True},
        {"temperature": 0.7, "top_a": 1.0},
        {"min_p": 1.0},
    ]
    with tuned_device.torch:
        torch.manual_seed(0)
        controls = [PLAIN._replace(**each) for each in changes]
        ours, theirs = state_for(controls, 5000), state_for(controls, 5000)
        logits = (torch.randn(len(changes) + 1, 5000) * 16).round().to(dtype) / 8  # full of ties
        logits[:, 7] = -math.inf
        rows = [*reversed(range(len(changes))), -1]
        for position in range(4):
            assert draw(triton_kernels(8), logits, ours, rows, position) == draw(
                REFERENCE_KERNELS, logits, theirs, rows, position
            )
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("vocabulary", [33, 5000])
@pytest.mark.parametrize("limit", [{"top_k": 1}, {"min_p": 0.5}])
def test_a_penalty_is_written_only_once_every_warp_has_read_the_score(limit, vocabulary, tuned_device, dtype):
    """Only compiled code has warps. The penalty puts the one token that the filter keeps below its threshold."""
    with tuned_device.torch:
        logits = torch.zeros(1, vocabulary, dtype=dtype)
        logits[0, 0] = 12
        state = state_for([PLAIN._replace(presence=1, adjusted=True, **limit)], vocabulary)
        assert draw(triton_kernels(8), logits, state) == [0]
        assert state.offsets[0].tolist() == [-1] + [0] * (vocabulary - 1)


@pytest.mark.parametrize("spread", ["even", "in one group", "all tied", "mostly masked"])
def test_the_shortlist_holds_all_that_a_filter_keeps(spread, tuned_device):
    limits = [{"top_k": 20}, {"top_k": 140, "top_p": 0.8}, {"top_k": 3000}, {"top_p": 0.3}, {"min_p": 0.6}]
    with tuned_device.torch:
        torch.manual_seed(0)
        logits = torch.randn(len(limits), 5000).half() * (spread != "all tied")
        if spread == "in one group":
            logits[:, -8:] += 5
        if spread == "mostly masked":
            logits[:, 10:-3] = -math.inf
        states = [state_for([PLAIN._replace(temperature=2, **limit) for limit in limits], 5000) for _ in range(2)]
        assert draw(triton_kernels(8), logits, states[0]) == draw(REFERENCE_KERNELS, logits, states[1])


@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_logits_that_are_not_finite_give_no_token(broken, tuned_device):
    with tuned_device.torch:
        logits = torch.zeros(3, 100)
        logits[:2, 50], logits[2, 9] = broken, 99
        for kernels in (REFERENCE_KERNELS, triton_kernels(8)):
            state = state_for([PLAIN._replace(temperature=0), PLAIN._replace(top_k=5, top_p=0.5), PLAIN], 100)
            assert draw(kernels, logits, state) == [NO_TOKEN, NO_TOKEN, 9]
