"""The model's own logprobs, before temperature, bias and penalties. They run eagerly, on the rows that ask."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from batching.runtime.device import Device
from batching.types.request import Logprobs
from batching.types.step import ScheduledTokens

_LOWEST_LOGPROB = -9999  # JSON has no infinity


class PendingLogprobs:
    """PendingLogprobs score one token for each row of logits, beside the likeliest alternatives.

    Making them launches the work. They may be read once the step has been waited for.
    """

    def __init__(self, logits: Tensor, tokens: Tensor, alternatives: int, device: Device) -> None:
        logprobs = logits.log_softmax(dim=1, dtype=torch.float32).clamp_(min=_LOWEST_LOGPROB)
        top = logprobs.topk(min(alternatives, logits.shape[1]))
        chosen = logprobs.gather(1, tokens[:, None].long().clamp(min=0))
        likelier_counts = (logprobs > chosen).sum(dim=1, dtype=torch.int32)
        self._columns = [device.fetch(column) for column in (chosen, top.indices, top.values, likelier_counts)]

    def read(self) -> list[Logprobs]:
        columns = [column.tolist() for column in self._columns]
        return [
            Logprobs(chosen, tuple(zip(top_tokens, top_logprobs, strict=True)), likelier_count + 1)
            for (chosen,), top_tokens, top_logprobs, likelier_count in zip(*columns, strict=True)
        ]


class SampledLogprobs:
    """SampledLogprobs are the pending logprobs of a step's sampled tokens, for the sequences that ask for them."""

    def __init__(self, scheduled: Sequence[ScheduledTokens], logits: Tensor, sampled: Tensor, device: Device) -> None:
        self._alternatives = {
            index: work.top_logprobs for index, work in enumerate(scheduled) if work.top_logprobs is not None
        }
        self._pending: PendingLogprobs | None = None
        if self._alternatives:
            indices = device.upload(np.array(list(self._alternatives)))
            self._pending = PendingLogprobs(logits[indices], sampled[indices], max(self._alternatives.values()), device)

    def read(self) -> dict[int, Logprobs]:
        """By the index in the step's plan."""
        if not self._pending:
            return {}
        return {
            index: Logprobs(logprobs.chosen, logprobs.top[:count], logprobs.rank)
            for (index, count), logprobs in zip(self._alternatives.items(), self._pending.read(), strict=True)
        }
