"""The model's own logprobs, before temperature, bias and penalties. They run eagerly, on the rows that ask."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from batching.runtime.device import Device
from batching.types.request import Logprobs
from batching.types.step import ScheduledTokens


class Scores:
    """Making one launches its work, and `read` may follow once the step has been waited for."""

    def __init__(self, logits: Tensor, chosen: Tensor, alternatives: int, device: Device) -> None:
        logprobs = logits.log_softmax(dim=1, dtype=torch.float32).clamp_(min=-9999)  # JSON has no infinity
        top = logprobs.topk(min(alternatives, logits.shape[1]))
        own = logprobs.gather(1, chosen[:, None].long().clamp(min=0))
        likelier = (logprobs > own).sum(dim=1, dtype=torch.int32)
        self._fetched = [device.fetch(each) for each in (own, top.indices, top.values, likelier)]

    def read(self) -> list[Logprobs]:
        rows = zip(*(each.tolist() for each in self._fetched), strict=True)
        return [
            Logprobs(chosen, tuple(zip(tokens, values, strict=True)), likelier + 1)
            for (chosen,), tokens, values, likelier in rows
        ]


class PendingLogprobs:
    """Of the tokens that a step has sampled."""

    def __init__(self, work: Sequence[ScheduledTokens], logits: Tensor, sampled: Tensor, device: Device) -> None:
        self._wanted = {index: each.top_logprobs for index, each in enumerate(work) if each.top_logprobs is not None}
        if self._wanted:
            rows = device.stage(np.array(list(self._wanted))).to(device.torch, non_blocking=True)
            self._scores = Scores(logits[rows], sampled[rows], max(self._wanted.values()), device)

    def read(self) -> dict[int, Logprobs]:
        """By index of the Work."""
        rows = zip(self._wanted.items(), self._scores.read() if self._wanted else (), strict=True)
        return {index: Logprobs(each.chosen, each.top[:count], each.rank) for (index, count), each in rows}
