"""What a prefill can yield besides a token: prompt logprobs, and pooled embeddings."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from batching.runtime.device import Device
from batching.runtime.sampling.logprobs import PendingLogprobs
from batching.types.model import Pooling
from batching.types.request import Logprobs
from batching.types.step import ScheduledTokens

_SLICE_TOKENS = 64  # a step's logits for all tokens would take gigabytes
_POOLERS: dict[Pooling, Callable[[Tensor], Tensor]] = {
    "first": lambda states: states[0].float(),
    "mean": lambda states: states.float().mean(dim=0),
    "last": lambda states: states[-1].float(),
}


class PromptOutputs:
    """PromptOutputs are computed from a step's final hidden states, and keyed by the index in its plan.

    Making them launches the work. They may be read once the step has been waited for.
    """

    def __init__(
        self,
        scheduled: Sequence[ScheduledTokens],
        hidden_states: Tensor,
        lm_head: Callable[[Tensor], Tensor],
        device: Device,
    ) -> None:
        self._logprobs: dict[int, list[PendingLogprobs]] = {}
        self._embeddings: dict[int, Tensor] = {}
        offset = 0
        for index, work in enumerate(scheduled):
            states = hidden_states[offset : offset + work.tokens]
            offset += work.tokens + len(work.draft)
            if work.pooling:
                self._embeddings[index] = device.fetch(_POOLERS[work.pooling](states))
            if work.prompt_logprob_tokens:
                self._logprobs[index] = _launch_prompt_logprobs(work, states, lm_head, device)

    def read_logprobs(self) -> dict[int, tuple[Logprobs, ...]]:
        return {
            index: tuple(logprobs for pending in slices for logprobs in pending.read())
            for index, slices in self._logprobs.items()
        }

    def read_embeddings(self) -> dict[int, bytes]:
        return {index: embedding.numpy().tobytes() for index, embedding in self._embeddings.items()}


def _launch_prompt_logprobs(
    work: ScheduledTokens, states: Tensor, lm_head: Callable[[Tensor], Tensor], device: Device
) -> list[PendingLogprobs]:
    next_tokens = device.upload(np.array(work.prompt_logprob_tokens))
    state_slices = states[: len(next_tokens)].split(_SLICE_TOKENS)
    return [
        PendingLogprobs(lm_head(state_slice), token_slice, work.prompt_top_logprobs, device)
        for state_slice, token_slice in zip(state_slices, next_tokens.split(_SLICE_TOKENS), strict=True)
    ]
