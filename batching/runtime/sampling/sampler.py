"""The part of a step that comes after the logits."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batching.errors import BatchingError
from batching.layers.forward_batch import ForwardBatch
from batching.ops.kernels import Kernels
from batching.runtime.cuda_graphs import GraphCache
from batching.runtime.device import Device
from batching.runtime.prompt_outputs import PromptOutputs
from batching.runtime.sampling.draft_verification import verify_draft_tokens
from batching.runtime.sampling.logits_processors import LogitsProcessors, ProcessedStep
from batching.runtime.sampling.logprobs import SampledLogprobs
from batching.runtime.sampling.sequence_states import SequenceStates
from batching.types.memory import Capacity
from batching.types.step import NO_TOKEN, StepPlan, StepResult


@dataclass(frozen=True, slots=True)
class _InFlightStep:
    """An InFlightStep has been launched. Its results may be read once its `end` event has been waited for."""

    plan: StepPlan
    tokens: Tensor
    logprobs: SampledLogprobs
    prompt_outputs: PromptOutputs | None
    processed: ProcessedStep
    forward_failures: Mapping[int, BatchingError]
    start: Any
    end: Any

    def new_tokens(self) -> list[tuple[int, ...]]:
        """Each sequence's: any draft tokens that it accepts, and the one sampled after them."""
        sampled = self.tokens.tolist()
        if not self.plan.verifies_drafts:
            return [(token,) if work.samples else () for work, token in zip(self.plan.work, sampled, strict=False)]
        tokens = verify_draft_tokens(self.plan.work, sampled)
        for index, count in self.processed.masked_draft_tokens.items():
            tokens[index] = tokens[index][: count + 1]
        return tokens


class Sampler:
    """A Sampler turns a runner's logits into a StepResult, and keeps every running sequence's tokens on the device.

    For each step a runner calls `begin_step`, fills the three input buffers, and calls `sample` and later `collect`.
    """

    def __init__(
        self,
        vocabulary: int,
        dtype: torch.dtype,
        capacity: Capacity,
        kernels: Kernels,
        device: Device,
        graphs: GraphCache,
    ) -> None:
        self._kernels = kernels
        self._device = device
        self._graphs = graphs
        self.rows = SequenceStates(capacity, vocabulary, device)
        with device.torch:
            # The inputs stay in one place, so that all batches with equally many rows share the sampler's graph.
            self.logits = torch.empty(capacity.logit_rows, vocabulary, dtype=dtype)
            self.sample_rows = torch.zeros(capacity.logit_rows, dtype=torch.int32)  # as ForwardBatch has them
            self.sample_positions = torch.zeros(capacity.logit_rows, dtype=torch.int32)
            self._sampled = torch.zeros(capacity.logit_rows, dtype=torch.int32)
        self._processors = LogitsProcessors(self.logits, self.rows.state, device)
        self._in_flight: deque[_InFlightStep] = deque()
        self._step_start: Any = None

    def begin_step(self, plan: StepPlan) -> None:
        """Start the step's clock, and copy the newly admitted sequences to the device."""
        self._step_start = self._device.record_event()
        for admission in plan.admissions:
            self.rows.admit(admission)

    def set_logits(self, logits: Tensor, batch: ForwardBatch) -> None:
        """Fill the inputs. This runs inside the graph of the forward pass."""
        count = len(batch.sample_rows)
        self.logits[:count] = logits
        self.sample_rows[:count] = batch.sample_rows
        self.sample_positions[:count] = batch.sample_positions

    def sample(
        self,
        plan: StepPlan,
        logit_rows: int,
        prompt_outputs: PromptOutputs | None,
        forward_failures: Mapping[int, BatchingError],
    ) -> None:
        """Launch sampling on the first `logit_rows` of the inputs. The last two arguments go into the result."""
        processed = self._processors.apply(plan, self._advance_constraints)
        self.launch_kernel(logit_rows)
        processed.restore_logits(self.logits)
        logprobs = SampledLogprobs(plan.work, self.logits, self._sampled, self._device)
        tokens = self._device.fetch(self._sampled[:logit_rows])
        end = self._device.record_event()
        self._in_flight.append(
            _InFlightStep(plan, tokens, logprobs, prompt_outputs, processed, forward_failures, self._step_start, end)
        )

    def launch_kernel(self, logit_rows: int) -> None:
        self._graphs.run(logit_rows, partial(self._run_kernel, logit_rows))

    def collect(self) -> StepResult:
        """Wait for the oldest step."""
        step = self._in_flight.popleft()
        elapsed_s = self._device.wait_between(step.start, step.end)
        tokens = step.new_tokens()
        step.processed.advance_constraints(tokens)
        for index in step.forward_failures:  # even for a prefill chunk that samples nothing
            tokens[index] = (NO_TOKEN,)

        prompt_logprobs = step.prompt_outputs.read_logprobs() if step.prompt_outputs else {}
        embeddings = step.prompt_outputs.read_embeddings() if step.prompt_outputs else {}
        failures = {**step.processed.failures, **step.forward_failures}
        return StepResult(tuple(tokens), step.logprobs.read(), elapsed_s, prompt_logprobs, embeddings, failures)

    def _run_kernel(self, count: int) -> None:
        rows = self.sample_rows[:count]
        positions = self.sample_positions[:count]
        self._kernels.sample(self.logits[:count], rows, positions, self.rows.state, self._sampled)

    def _advance_constraints(self) -> None:
        """The next forward pass is already launched, so the device stays busy while the host makes its masks."""
        for step in self._in_flight:
            if step.processed.awaiting_tokens:
                self._device.wait_between(step.start, step.end)
                step.processed.advance_constraints(step.new_tokens())
