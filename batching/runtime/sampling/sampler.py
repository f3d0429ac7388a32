"""The part of a step that comes after the logits."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.errors import BatchingError
from batching.layers.forward_batch import ForwardBatch
from batching.ops.kernels import Kernels
from batching.ops.reference.sampling import SamplerState, SamplingControls
from batching.runtime.cuda_graphs import GraphCache
from batching.runtime.device import Device
from batching.runtime.prompt_outputs import PromptOutputs
from batching.runtime.sampling.draft_verification import DraftVerifier, verified_tokens
from batching.runtime.sampling.logits_processors import LogitsProcessors, ProcessedStep
from batching.runtime.sampling.logprobs import SampledLogprobs
from batching.runtime.sampling.sequence_states import SequenceStates
from batching.types.memory import Capacity
from batching.types.step import NO_TOKEN, StepPlan, StepResult

_ADJUSTED = SamplingControls._fields.index("adjusted")


class _StagedDrafts(NamedTuple):
    """_StagedDrafts are a step's draft tokens, by the row of the logits. They may be read after the event `ready`."""

    tokens: Tensor
    ready: Any
    previous_end: Any  # the event of the step before


@dataclass(frozen=True, slots=True)
class _InFlightStep:
    """An InFlightStep has been launched. Its results may be read once its `end` event has been waited for."""

    plan: StepPlan
    tokens: Tensor
    logprobs: SampledLogprobs
    prompt_outputs: PromptOutputs | None
    processed: ProcessedStep
    forward_failures: Mapping[int, BatchingError]
    drafts: _StagedDrafts | None
    start: Any
    end: Any

    def new_tokens(self) -> list[tuple[int, ...]]:
        """Each sequence's: any draft tokens that it accepts, and the one sampled after them."""
        sampled = self.tokens.tolist()
        if self.drafts:
            return verified_tokens(self.plan, sampled)
        return [(token,) if work.samples else () for work, token in zip(self.plan.work, sampled, strict=False)]


class Sampler:
    """A Sampler turns a runner's logits into a StepResult, and keeps every running sequence's tokens on the device.

    For each step a runner calls `begin_step`, fills the three input buffers, and calls `sample` and later `collect`.
    If the step speculates, it calls `stage_drafts` before the forward pass.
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
        self._verifier = DraftVerifier(self.rows.state.tokens, self.sample_rows, self._sampled, device)
        self._in_flight: deque[_InFlightStep] = deque()
        self._step_start: Any = None
        self._step_end: Any = None
        self._drafts: _StagedDrafts | None = None

    def begin_step(self, plan: StepPlan) -> None:
        """Start the step's clock, and copy the newly admitted sequences to the device."""
        self._step_start = self._device.record_event()
        self._drafts = None
        for admission in plan.admissions:
            self.rows.admit(admission)

    def stage_drafts(self, plan: StepPlan) -> None:
        tokens = self._verifier.stage(plan)
        self._drafts = _StagedDrafts(tokens, self._device.record_event(), self._step_end or self._step_start)

    def tokens_of(self, batch: ForwardBatch) -> Tensor:
        """The host may not have seen a batch's newest tokens yet, so their ids come from the state on the device."""
        return self.rows.state.tokens.view(-1).index_select(0, batch.token_indices)

    def set_logits(self, logits: Tensor, batch: ForwardBatch) -> None:
        """Fill the inputs. This runs inside the graph of the forward pass."""
        self.logits[: len(batch.sample_rows)] = logits
        self._set_places(batch)

    def set_draft_logits(self, logits: Tensor, token_ids: Tensor | None, batch: ForwardBatch) -> None:
        """Likewise for a draft model, which scores only the `token_ids`, or the vocabulary's first."""
        spread = self.logits[: len(batch.sample_rows)]
        spread.fill_(-math.inf)
        if token_ids is None:
            spread[:, : logits.shape[1]] = logits
        else:
            spread.index_copy_(1, token_ids, logits.to(spread.dtype))
        self._set_places(batch)

    def sample_draft_tokens(self, logit_rows: int) -> None:
        """Launch sampling from a draft model's logits. It has the noise of the real draw, so the two often agree."""
        self._graphs.run(("draft sampler", logit_rows), partial(self._run_draft_kernel, logit_rows))

    def sample(
        self,
        plan: StepPlan,
        logit_rows: int,
        prompt_outputs: PromptOutputs | None,
        forward_failures: Mapping[int, BatchingError],
    ) -> None:
        """Launch sampling on the first `logit_rows` of the inputs. The last two arguments go into the result."""
        processed = self._processors.apply(plan, self._advance_constraints, self._read_drafts)
        self.launch_kernel(logit_rows)
        for logit_row in processed.rejected_rows:
            self._verifier.reject(logit_row)
        rounds = max(len(work.draft) for work in plan.work) if plan.speculates else 0
        for draft_tokens in range(1, rounds + 1):
            self._processors.apply_after_draft(plan, processed, draft_tokens)
            self.launch_next_round(logit_rows)
        processed.restore_logits(self.logits)

        logprobs = SampledLogprobs(plan, self.logits, self._sampled, self._device)
        tokens = self._device.fetch(self._sampled[:logit_rows])
        self._step_end = self._device.record_event()
        events = self._step_start, self._step_end
        self._in_flight.append(
            _InFlightStep(plan, tokens, logprobs, prompt_outputs, processed, forward_failures, self._drafts, *events)
        )

    def launch_kernel(self, logit_rows: int) -> None:
        self._graphs.run(logit_rows, partial(self._run_kernel, logit_rows, self.rows.state))

    def launch_next_round(self, logit_rows: int) -> None:
        self._graphs.run(("next round", logit_rows), partial(self._run_next_round, logit_rows))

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
        result = StepResult(tuple(tokens), step.logprobs.read(), elapsed_s, prompt_logprobs, embeddings, failures)
        if not step.drafts:
            return result
        draft_model_s = self._device.wait_between(step.start, step.drafts.ready)
        waited_s = self._device.wait_between(step.drafts.previous_end, step.start)
        return replace(result, draft_model_s=draft_model_s, waited_s=waited_s)

    def _set_places(self, batch: ForwardBatch) -> None:
        count = len(batch.sample_rows)
        self.sample_rows[:count] = batch.sample_rows
        self.sample_positions[:count] = batch.sample_positions

    def _run_kernel(self, count: int, state: SamplerState) -> None:
        rows = self.sample_rows[:count]
        positions = self.sample_positions[:count]
        self._kernels.sample(self.logits[:count], rows, positions, state, self._sampled)

    def _run_next_round(self, count: int) -> None:
        self._verifier.choose_next_round(count)
        self._run_kernel(count, self.rows.state)

    def _run_draft_kernel(self, count: int) -> None:
        """A draft gets the bias and the penalties so far, but must not add to them, as the kernel would."""
        state = self.rows.state
        rows = self.sample_rows[:count].clamp(min=0)
        is_adjusted = state.controls.index_select(0, rows)[:, _ADJUSTED, None] != 0
        self.logits[:count] += torch.where(is_adjusted, state.offsets.index_select(0, rows), 0)
        controls = state.controls.clone()
        controls[:, _ADJUSTED].zero_()
        self._run_kernel(count, state._replace(controls=controls))

    def _read_drafts(self) -> list[int]:
        """The forward pass is already launched, so the device stays busy while the host makes the drafts' masks."""
        assert self._drafts
        self._device.wait_between(self._step_start, self._drafts.ready)
        return self._drafts.tokens.tolist()

    def _advance_constraints(self) -> None:
        """The next forward pass is already launched, so the device stays busy while the host makes its masks."""
        for step in self._in_flight:
            if step.processed.awaiting_tokens:
                self._device.wait_between(step.start, step.end)
                step.processed.advance_constraints(step.new_tokens())
