"""Draft verification, the step of speculative decoding that accepts or rejects draft tokens (rejection sampling).

The model samples after every draft token as it would without a draft. A draw depends only on the logits, the seed and
the position, so accepting the draft tokens that equal those draws leaves the reply as it would have been.
"""

from collections.abc import Sequence

from batching.types.step import ScheduledTokens


def verify_draft_tokens(scheduled: Sequence[ScheduledTokens], sampled: Sequence[int]) -> list[tuple[int, ...]]:
    """Each sequence's new tokens: the draft tokens that it accepts, and the one sampled after those.

    `sampled` has a token for each sequence, and then one for each draft token.
    """
    outputs = []
    offset = len(scheduled)
    for index, work in enumerate(scheduled):
        tokens = [sampled[index]] if work.samples else []
        for number, draft_token in enumerate(work.draft):
            if draft_token != tokens[-1]:
                break
            tokens.append(sampled[offset + number])
        offset += len(work.draft)
        outputs.append(tuple(tokens))
    return outputs
