"""What a step yields besides tokens: logprobs of prompts, and pooled vectors. Both come from its final states."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
from torch import Tensor

from batching.runtime.device import Device
from batching.runtime.sampling.logprobs import Scores
from batching.types.model import Pooling
from batching.types.request import Logprobs
from batching.types.step import ScheduledTokens

_SLICE_TOKENS = 64  # a step's logits for all tokens would take gigabytes
_POOLS: dict[Pooling, Callable[[Tensor], Tensor]] = {
    "first": lambda states: states[0].float(),
    "mean": lambda states: states.float().mean(dim=0),
    "last": lambda states: states[-1].float(),
}


class Readout:
    """Making one launches its work, and `read` may follow once the step has been waited for."""

    def __init__(
        self, work: Sequence[ScheduledTokens], states: Tensor, head: Callable[[Tensor], Tensor], device: Device
    ) -> None:
        self._scores: dict[int, list[Scores]] = {}
        self._vectors: dict[int, Tensor] = {}
        for index, (each, end) in enumerate(zip(work, accumulate(each.tokens for each in work), strict=True)):
            own = states[end - each.tokens : end]
            if each.pooling:
                self._vectors[index] = device.fetch(_POOLS[each.pooling](own))
            if each.scored:
                tokens = device.stage(np.array(each.scored)).to(device.torch, non_blocking=True)
                slices = zip(own[: len(tokens)].split(_SLICE_TOKENS), tokens.split(_SLICE_TOKENS), strict=True)
                self._scores[index] = [
                    Scores(head(part), chosen, each.scored_alternatives, device) for part, chosen in slices
                ]

    def read(self) -> tuple[dict[int, tuple[Logprobs, ...]], dict[int, bytes]]:
        """By index of the Work."""
        scores = {index: tuple(each for part in parts for each in part.read()) for index, parts in self._scores.items()}
        return scores, {index: vector.numpy().tobytes() for index, vector in self._vectors.items()}
