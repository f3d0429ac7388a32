"""The sampler's state for each running sequence: its tokens, sampling parameters, seed and penalties."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batching.ops.reference.sampling import IN_PROMPT, IN_REPLY, SamplerState, SamplingControls
from batching.runtime.device import Device
from batching.settings import Sampling
from batching.types.memory import Capacity
from batching.types.step import Admission


class SequenceStates:
    """SequenceStates hold each sequence's sampling state on the device. They never move, so graphs can use them."""

    def __init__(self, capacity: Capacity, vocabulary: int, device: Device) -> None:
        self._device = device
        rows = capacity.rows + 1  # the last is for padding
        with device.torch:
            self.state = SamplerState(
                tokens=torch.zeros(rows, capacity.context_tokens, dtype=torch.int32),
                controls=torch.zeros(rows, len(SamplingControls._fields), dtype=torch.float32),
                seeds=torch.zeros(rows, 2, dtype=torch.int32),
                offsets=torch.zeros(rows, vocabulary, dtype=torch.float32),
                seen=torch.zeros(rows, vocabulary, dtype=torch.int8),
            )

    def admit(self, admission: Admission) -> None:
        state = self.state
        row = admission.row
        request = admission.request
        tokens = np.array(admission.tokens, np.int32)
        suppressed = list(request.model.suppressed_tokens) if request.model else []
        controls = _controls(request.sampling, state.seen.shape[1], suppresses=bool(suppressed))
        self._write(state.tokens[row], tokens)
        state.tokens[row, len(tokens) :] = 0  # or a draft model that fails would propose the last sequence's tokens
        self._write(state.controls[row], np.array(controls, np.float32))
        self._write(state.seeds[row], np.array([request.seed], np.uint64).view(np.int32))
        if controls.adjusted:
            self._write_penalties(admission, tokens, suppressed)

    def _write_penalties(self, admission: Admission, tokens: NDArray[np.int32], suppressed: list[int]) -> None:
        """After a preemption, `tokens` include the reply so far."""
        sampling = admission.request.sampling
        vocabulary = self.state.seen.shape[1]
        replied, counts = np.unique(tokens[len(admission.request.prompt) :], return_counts=True)

        offsets = np.zeros(vocabulary, np.float32)
        offsets[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        # One subtraction at a time and in the kernel's order, so that a preemption changes no bit.
        offsets[replied] -= np.float32(sampling.frequency_penalty)
        offsets[replied] -= np.float32(sampling.presence_penalty)
        for count in range(1, counts.max(initial=0) if sampling.frequency_penalty else 0):
            offsets[replied[counts > count]] -= np.float32(sampling.frequency_penalty)
        offsets[suppressed] = -np.inf
        self._write(self.state.offsets[admission.row], offsets)

        seen = np.zeros(vocabulary, np.int8)
        seen[tokens] = IN_PROMPT
        seen[replied] = IN_REPLY
        self._write(self.state.seen[admission.row], seen)

    def _write(self, target: Tensor, values: NDArray[Any]) -> None:
        target[: len(values)].copy_(self._device.stage(values), non_blocking=True)


def _controls(sampling: Sampling, vocabulary: int, suppresses: bool) -> SamplingControls:
    """The kernel leaves out what the logits processors do for this sequence."""
    controls = SamplingControls(
        temperature=0 if sampling.is_greedy else sampling.temperature,
        top_k=sampling.top_k if 0 < sampling.top_k < vocabulary else 0,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        top_a=sampling.top_a,
        repetition=1 if sampling.needs_extra_samplers else sampling.repetition_penalty,
        presence=sampling.presence_penalty,
        frequency=sampling.frequency_penalty,
        adjusted=suppresses or bool(sampling.logit_bias) or not sampling.is_plain,
    )
    return controls._replace(top_k=0, top_p=1, min_p=0, top_a=0) if sampling.has_extra_truncation else controls
