"""The half of a runner that comes after the logits."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batching.errors import BatchingError
from batching.ops.kernels import Kernels
from batching.runtime.device import Device
from batching.runtime.graphs import Graphs
from batching.runtime.readout import Readout
from batching.runtime.sampling.logits_processors import LogitsProcessors, Steered
from batching.runtime.sampling.logprobs import PendingLogprobs
from batching.runtime.sampling.rows import Rows
from batching.types.memory import Capacity
from batching.types.step import NO_TOKEN, ScheduledTokens, StepPlan, StepResult


@dataclass(frozen=True, slots=True)
class _Sampled:
    plan: StepPlan
    tokens: Tensor
    logprobs: PendingLogprobs
    readout: Readout | None
    steered: Steered
    forward_failures: dict[int, BatchingError]
    marks: tuple[Any, Any]


class SamplingRunner:
    """A subclass's `forward` calls `_begin`, and fills `_sequences` rows of `logits`, `_sampled_rows` and `_places`."""

    def __init__(
        self, vocabulary: int, dtype: torch.dtype, capacity: Capacity, kernels: Kernels, device: Device, graphs: bool
    ) -> None:
        self.capacity = capacity
        self.asynchronous = device.tuned
        self.kernels = kernels
        self.graphs = Graphs(device, enabled=graphs)
        self.rows = Rows(capacity, vocabulary, device)
        with device.torch:
            self.logits = torch.empty(capacity.logit_rows, vocabulary, dtype=dtype)
            self._sampled_rows, self._places, self._tokens = (
                torch.zeros(capacity.logit_rows, dtype=torch.int32) for _ in range(3)
            )
        self._processors = LogitsProcessors(self.logits, self.rows.state, device)
        self._device, self._sequences, self._began = device, 0, None
        self._in_flight: deque[_Sampled] = deque()
        self._forward_failures: dict[int, BatchingError] = {}  # of the latest forward pass, by index of the Work

    def sample(self, plan: StepPlan) -> None:
        count, device = self._sequences, self._device
        steered = self._processors.apply(plan, self._catch_up)
        self._launch_sampler()
        steered.restore(self.logits)
        logprobs = PendingLogprobs(plan.work, self.logits, self._tokens, device)
        readout = self._read_out(plan) if plan.reads_states else None
        tokens = device.fetch(self._tokens[:count])
        marks = self._began, device.mark()
        self._in_flight.append(_Sampled(plan, tokens, logprobs, readout, steered, self._forward_failures, marks))

    def collect(self) -> StepResult:
        step = self._in_flight.popleft()
        elapsed_s = self._device.wait_between(*step.marks)
        step.steered.follow(sampled := step.tokens.tolist())
        tokens: list[tuple[int, ...]]
        tokens = [(token,) if work.samples else () for work, token in zip(step.plan.work, sampled, strict=False)]
        if step.plan.stepwise:
            _add_accepted(tokens, step.plan.work, sampled[len(tokens) :])
        for index in step.forward_failures:  # even for a chunk that samples nothing
            tokens[index] = (NO_TOKEN,)
        failures = step.steered.failures | step.forward_failures
        scores, vectors = step.readout.read() if step.readout else ({}, {})
        return StepResult(tuple(tokens), step.logprobs.read(), elapsed_s, scores, vectors, failures)

    def close(self) -> None:
        self._device.drop_graphs()
        vars(self).clear()  # whoever still refers to this runner holds no memory through it

    def _begin(self, plan: StepPlan) -> None:
        self._began = self._device.mark()
        for admission in plan.admissions:
            self.rows.admit(admission)

    def _catch_up(self) -> None:
        """The next forward pass is already launched, so the device stays busy while the host makes its masks."""
        for step in self._in_flight:
            if step.steered.followers:
                self._device.wait_between(*step.marks)
                step.steered.follow(step.tokens.tolist())

    def _read_out(self, plan: StepPlan) -> Readout:
        raise NotImplementedError

    def _launch_sampler(self) -> None:
        self.graphs.run(self._sequences, partial(self._sample, self._sequences))

    def _sample(self, count: int) -> None:
        rows, places = self._sampled_rows[:count], self._places[:count]
        self.kernels.sample(self.logits[:count], rows, places, self.rows.state, self._tokens)


def _add_accepted(tokens: list[tuple[int, ...]], work: Sequence[ScheduledTokens], after_guesses: list[int]) -> None:
    """What was sampled after a guess counts if that guess, and each one before it, is what was sampled there."""
    for index, each in enumerate(work):
        for guess, following in zip(each.draft, after_guesses, strict=False):
            if tokens[index][-1] != guess:
                break
            tokens[index] += (following,)
        del after_guesses[: len(each.draft)]
