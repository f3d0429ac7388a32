"""Draft verification, the step of speculative decoding that accepts or rejects draft tokens.

It samples in rounds. The first is that of any step. Each further round samples after the next draft token of each
sequence, if that token equals the one just sampled. A draw depends only on the logits, the seed, the position and the
penalties so far, so the reply is the one that steps without drafts would have given.
"""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from batching.runtime.device import Device
from batching.types.step import MODEL_DRAFT, StepPlan

_NOT_SAMPLED = -2


class DraftVerifier:
    """A DraftVerifier compares draft tokens with sampled ones on the device, so the host waits for no round."""

    def __init__(self, sequence_tokens: Tensor, sample_rows: Tensor, sampled: Tensor, device: Device) -> None:
        self._sequence_tokens = sequence_tokens
        self._sample_rows = sample_rows
        self._sampled = sampled
        self._device = device
        # For each row of the logits: the draft token that it comes after, and its sequence's row, or -1 for no draft.
        self._drafts = torch.zeros_like(sampled)
        self._rows = torch.full_like(sampled, -1)

    def stage(self, plan: StepPlan) -> Tensor:
        """Puts the host's draft tokens behind their sequences, as the draft model has its own.

        Returns the draft token of each row of the logits, on its way to the host.
        """
        rows = np.full(len(self._rows), -1, np.int32)
        places = []
        for work, first_row in zip(plan.work, plan.first_logit_rows, strict=True):
            rows[first_row + 1 : first_row + 1 + len(work.draft)] = work.row
            start = work.row * self._sequence_tokens.shape[1] + work.start
            places += [(first_row + number, start + number, token) for number, token in enumerate(work.draft, 1)]
        self._rows.copy_(self._device.stage(rows), non_blocking=True)
        self._sampled.fill_(_NOT_SAMPLED)

        logit_rows, indices, given = self._device.upload(np.array(places, np.int64).reshape(-1, 3)).T
        tokens = self._sequence_tokens.view(-1)
        drafts = torch.where(given == MODEL_DRAFT, tokens[indices], given.int())
        tokens.index_copy_(0, indices, drafts)
        self._drafts.index_copy_(0, logit_rows, drafts)
        return self._device.fetch(self._drafts)

    def reject(self, logit_row: int) -> None:
        """Rejects the draft token that this row comes after, whatever is sampled."""
        self._rows[logit_row].fill_(-1)

    def choose_next_round(self, count: int) -> None:
        """Of the first `count` rows, those whose draft token has just been sampled. This runs inside a graph."""
        sample_rows = self._sample_rows[:count]
        is_accepted = (sample_rows.roll(1) >= 0) & (self._sampled[:count].roll(1) == self._drafts[:count])
        sample_rows.copy_(torch.where(is_accepted, self._rows[:count], -1))


def verified_tokens(plan: StepPlan, sampled: Sequence[int]) -> list[tuple[int, ...]]:
    """Each sequence's new tokens: the draft tokens that it has accepted, and the one sampled after those."""
    tokens = []
    for work, first_row in zip(plan.work, plan.first_logit_rows, strict=True):
        own = sampled[first_row : first_row + 1 + len(work.draft)] if work.samples else ()
        tokens.append(tuple(takewhile(lambda token: token != _NOT_SAMPLED, own)))
    return tokens
