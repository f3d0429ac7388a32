"""Which draft tokens are accepted."""

import pytest
import torch

from batching.runtime.device import Device
from batching.runtime.sampling.draft_verification import DraftVerifier, verified_tokens
from batching.types.step import MODEL_DRAFT, ScheduledTokens, StepPlan


def verify(scheduled, draws, rejected_row=None):
    """`draws` has the token that each row of the logits would give. A draft model has left 5 and 6 in every row."""
    plan = StepPlan((), tuple(scheduled), speculates=True)
    tokens = torch.tensor([[0, 5, 6]] * len(scheduled), dtype=torch.int32)
    sample_rows, sampled = torch.full((2, len(draws)), -1, dtype=torch.int32)
    verifier = DraftVerifier(tokens, sample_rows, sampled, Device())
    verifier.stage(plan)
    if rejected_row:
        verifier.reject(rejected_row)
    for work, first_row in zip(scheduled, plan.first_logit_rows, strict=True):
        sample_rows[first_row] = work.row if work.samples else -1
    for _ in range(3):
        sampled.copy_(torch.where(sample_rows >= 0, torch.tensor(draws), sampled))
        verifier.choose_next_round(len(draws))
    return verified_tokens(plan, sampled.tolist())


def decode(row, *draft):
    return ScheduledTokens(row, 0, 1, samples=True, draft=draft)


@pytest.mark.parametrize("draft", [(5, 6), (MODEL_DRAFT, MODEL_DRAFT)])
@pytest.mark.parametrize(("draws", "expected"), [([4, 6, 7], (4,)), ([5, 9, 7], (5, 9)), ([5, 6, 7], (5, 6, 7))])
def test_draft_tokens_are_accepted_up_to_the_first_that_was_not_sampled(draft, draws, expected):
    assert verify([decode(0, *draft)], draws) == [expected]


def test_each_sequence_has_its_own_rows_of_the_logits():
    scheduled = [decode(0, 1, 2), decode(1), decode(2, 3), ScheduledTokens(3, 0, 2, samples=False)]
    assert verify(scheduled, [9, 2, 70, 8, 3, 4, 71]) == [(9,), (8,), (3, 4), ()]


def test_a_draft_token_after_which_there_is_no_mask_is_rejected():
    assert verify([decode(0, 5, 6)], [5, 6, 7], rejected_row=2) == [(5, 6)]
