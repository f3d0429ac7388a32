"""Which draft tokens are accepted."""

import pytest

from batching.runtime.sampling.draft_verification import verify_draft_tokens
from batching.types.step import ScheduledTokens


def decode(*draft):
    return ScheduledTokens(0, 0, 1, samples=True, draft=draft)


@pytest.mark.parametrize(
    ("sampled", "expected"),
    [([5, 6, 7], (5, 6, 7)), ([5, 9, 7], (5, 9)), ([9, 6, 7], (9,))],
    ids=["all", "the first", "none, though the second matches"],
)
def test_draft_tokens_are_accepted_up_to_the_first_that_was_not_sampled(sampled, expected):
    assert verify_draft_tokens([decode(5, 6)], sampled) == [expected]


def test_a_rejection_does_not_shift_the_next_sequences_tokens():
    scheduled = [decode(5, 6), ScheduledTokens(1, 0, 1, samples=False), decode(), decode(3)]
    assert verify_draft_tokens(scheduled, [9, 0, 2, 3, 70, 71, 4, 0]) == [(9,), (), (2,), (3, 4)]
