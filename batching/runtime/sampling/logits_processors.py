"""Changes the logits of the sequences that have a constraint or an extra sampler, just before the sampling kernel."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
from torch import Tensor

from batching.errors import BatchingError, InvalidRequest, ModelError, is_out_of_memory
from batching.ops.reference.sampling import SamplerState
from batching.runtime.device import Device
from batching.runtime.sampling.constraint import ConstraintState
from batching.runtime.sampling.extra_samplers import Truncation, apply_penalties, truncation_mask
from batching.types.request import Request
from batching.types.step import MODEL_DRAFT, Admission, StepPlan

log = logging.getLogger(__name__)

_ROWS_PER_SORT = 8  # a row takes about 60 bytes for each token of the vocabulary


@dataclass(slots=True)
class _SequenceState:
    """A SequenceState is what the logits processors keep of one running sequence."""

    request: Request
    row: int
    length: int  # as the device will have it after the last step that was launched
    constraint: ConstraintState | None = None
    dry_breakers: Tensor | None = None  # a flag for each token id; set if it has any extra sampler
    failure: BatchingError | None = None

    @property
    def changes_logits(self) -> bool:
        is_constrained = self.constraint is not None and not self.constraint.is_dormant
        return is_constrained or self.dry_breakers is not None or self.failure is not None

    @property
    def reply_length(self) -> int:
        return self.length - len(self.request.prompt)

    @contextmanager
    def catching_failures(self) -> Iterator[None]:
        """What goes wrong in one request's own code ends that request, and not the step."""
        try:
            yield
        except InvalidRequest as error:
            self.failure = InvalidRequest(str(error))
        except BaseException as error:  # a panic in llguidance is no Exception
            if is_out_of_memory(error):
                raise
            log.exception("A request's sampler or grammar failed.")
            self.failure = ModelError(f"This request's sampler or grammar failed: {type(error).__name__}: {error}")
        if self.failure:
            self.constraint = None
            self.dry_breakers = None


_Sequences = dict[int, _SequenceState]  # by the index in the step's plan
_Draws = dict[int, _SequenceState]  # by the row of the logits
_Masks = dict[int, int]  # a bit for each allowed token, by the row of the logits


@dataclass(slots=True)
class ProcessedStep:
    """A ProcessedStep is what the logits processors leave to be done after a step's first round of sampling."""

    sampling: _Sequences = field(default_factory=dict)
    awaiting_tokens: _Sequences = field(default_factory=dict)  # whose constraints need the sampled tokens
    failures: dict[int, BatchingError] = field(default_factory=dict)  # by the index in the plan
    rejected_rows: list[int] = field(default_factory=list)  # of the logits after a draft token, which have no mask
    raw_logits: dict[int, Tensor] = field(default_factory=dict)  # a sequence's rows, by the first

    def restore_logits(self, logits: Tensor) -> None:
        """Logprobs are the model's own."""
        while self.raw_logits:
            first_row, raw = self.raw_logits.popitem()
            logits[first_row : first_row + len(raw)] = raw

    def advance_constraints(self, new_tokens: Sequence[tuple[int, ...]]) -> None:
        while self.awaiting_tokens:
            index, sequence = self.awaiting_tokens.popitem()
            if sequence.constraint:
                with sequence.catching_failures():
                    for token in new_tokens[index]:
                        sequence.constraint.advance(token)


class LogitsProcessors:
    """LogitsProcessors apply what the sampling kernel lacks: extra penalties, constraints, then extra truncation."""

    def __init__(self, logits: Tensor, state: SamplerState, device: Device) -> None:
        self._logits = logits
        self._state = state
        self._device = device
        self._by_row: dict[int, _SequenceState] = {}
        bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
        self._bias_of_mask_byte = torch.where(bits > 0, 0, -math.inf).to(logits)

    def apply(
        self, plan: StepPlan, advance_constraints: Callable[[], None], read_drafts: Callable[[], list[int]]
    ) -> ProcessedStep:
        """Prepares the logits for the first round of sampling, and masks those after draft tokens.

        `advance_constraints` waits for the steps in flight, and gives their tokens to the constraints. `read_drafts`
        waits for the draft model, and returns the draft token that each row of the logits comes after.
        """
        self._update_rows(plan)
        processed = ProcessedStep()
        if not self._by_row:
            return processed

        sampling = processed.sampling
        for index, work in enumerate(plan.work):
            sequence = self._by_row.get(work.row)
            if sequence and work.samples:
                sequence.length = work.start + work.tokens
                sampling[index] = sequence
        if any(sequence.constraint and sequence.constraint.needs_tokens for sequence in sampling.values()):
            advance_constraints()

        first_rows = plan.first_logit_rows
        draws: _Draws = {}
        for index, sequence in sampling.items():
            work = plan.work[index]
            row = first_rows[index]
            if sequence.constraint and sequence.constraint.follows_tokens:
                processed.awaiting_tokens[index] = sequence
            if sequence.changes_logits:
                draws[row] = sequence
            if work.top_logprobs is not None and (sequence.changes_logits or work.draft):
                processed.raw_logits[row] = self._logits[row : row + 1 + len(work.draft)].clone()

        self._apply_penalties(draws, draft_tokens=0)
        masks = self._constrain(draws)
        if plan.speculates:
            _constrain_drafts(plan, processed, masks, cache(read_drafts))
        if masks:
            self._apply_masks(masks)
        self._apply_truncation(draws, draft_tokens=0)
        self._apply_failures(plan, processed, draft_tokens=0)
        return processed

    def apply_after_draft(self, plan: StepPlan, processed: ProcessedStep, draft_tokens: int) -> None:
        """Prepares a further round. The extra samplers read the tokens and penalties that the earlier ones left."""
        if not processed.sampling:
            return
        first_rows = plan.first_logit_rows
        draws = {
            first_rows[index] + draft_tokens: sequence
            for index, sequence in processed.sampling.items()
            if draft_tokens <= len(plan.work[index].draft)
        }
        self._apply_penalties(draws, draft_tokens)
        self._apply_truncation(draws, draft_tokens)
        self._apply_failures(plan, processed, draft_tokens)

    def _update_rows(self, plan: StepPlan) -> None:
        for row in plan.vacated_rows:
            self._by_row.pop(row, None)
        for admission in plan.admissions:
            self._by_row.pop(admission.row, None)
            if admission.request.constraint or admission.request.sampling.needs_extra_samplers:
                self._admit(admission)

    def _admit(self, admission: Admission) -> None:
        request = admission.request
        sequence = _SequenceState(request, admission.row, admission.computed_tokens)
        self._by_row[admission.row] = sequence
        with sequence.catching_failures():
            if request.constraint:
                sequence.constraint = ConstraintState(request, request.constraint)
                for token in admission.tokens[len(request.prompt) :]:
                    sequence.constraint.advance(token)
            if request.sampling.needs_extra_samplers:
                flags = np.zeros(self._logits.shape[1], bool)
                flags[[token for token in request.dry_breakers if token < len(flags)]] = True
                sequence.dry_breakers = self._device.upload(flags)

    def _apply_penalties(self, draws: _Draws, draft_tokens: int) -> None:
        for index, sequence in draws.items():
            if sequence.dry_breakers is not None:
                tokens = self._state.tokens[sequence.row, : sequence.length + draft_tokens]
                with sequence.catching_failures():
                    apply_penalties(self._logits[index], tokens, sequence.request.sampling, sequence.dry_breakers)

    def _constrain(self, draws: _Draws) -> _Masks:
        masks: _Masks = {}
        for index, sequence in draws.items():
            constraint = sequence.constraint
            if not constraint:
                continue
            with sequence.catching_failures():
                allowed = constraint.allowed_tokens(sequence.reply_length)
                if allowed is not None:
                    masks[index] = allowed
                opener = constraint.reasoning_only_token()
                if opener is not None:
                    # Or a model that likes none of the format's first tokens would be pushed into reasoning.
                    self._ban_unless_likeliest(self._logits[index], opener, sequence.request)
        return masks

    def _ban_unless_likeliest(self, logits: Tensor, token: int, request: Request) -> None:
        if suppressed := request.model.suppressed_tokens:
            logits.index_fill_(0, self._device.upload(np.array(list(suppressed))), -math.inf)
        logits[token].masked_fill_(logits[token] < logits.max(), -math.inf)

    def _apply_masks(self, masks: _Masks) -> None:
        """This takes one copy and two launches, however many rows there are."""
        count = len(masks)
        row_bytes = -(-self._logits.shape[1] // 8)
        mask_bytes = np.frombuffer(b"".join(mask.to_bytes(row_bytes, "little") for mask in masks.values()), np.uint8)
        uploaded = self._device.upload(np.concatenate((list(masks), mask_bytes), dtype=np.int32))
        biases = self._bias_of_mask_byte.index_select(0, uploaded[count:]).view(count, -1)
        self._logits.index_add_(0, uploaded[:count], biases[:, : self._logits.shape[1]])

    def _apply_truncation(self, draws: _Draws, draft_tokens: int) -> None:
        truncations: dict[int, Truncation] = {}
        rows_per_sort = _ROWS_PER_SORT if self._device.is_gpu else 1
        for index, sequence in draws.items():
            request = sequence.request
            if request.sampling.has_extra_truncation and not sequence.failure:
                with sequence.catching_failures():
                    truncations[index] = Truncation.at(request.sampling, request.seed, sequence.length + draft_tokens)
                if request.model.weights.settings.deterministic:  # torch's order of summation goes by the count of rows
                    rows_per_sort = 1
        indices = list(truncations)
        for start in range(0, len(indices), rows_per_sort):
            group = indices[start : start + rows_per_sort]
            self._truncate(group, [draws[index].row for index in group], [truncations[index] for index in group])

    def _apply_failures(self, plan: StepPlan, processed: ProcessedStep, draft_tokens: int) -> None:
        for index, sequence in processed.sampling.items():
            if sequence.failure and draft_tokens <= len(plan.work[index].draft):
                self._logits[plan.first_logit_rows[index] + draft_tokens] = -math.inf  # so the kernel samples NO_TOKEN
                processed.failures[index] = sequence.failure

    def _truncate(self, indices: list[int], rows: list[int], truncations: list[Truncation]) -> None:
        device_indices, device_rows = self._device.upload(np.array([indices, rows]))
        parameters = self._device.upload(np.array(truncations, np.float32))
        has_typical_p = any(truncation.typical_p < 1 for truncation in truncations)
        logits = self._logits[device_indices]
        removed = truncation_mask(logits + self._state.offsets[device_rows], parameters, has_typical_p)
        self._logits[device_indices] = logits.masked_fill_(removed, -math.inf)


def _constrain_drafts(
    plan: StepPlan, processed: ProcessedStep, masks: _Masks, read_drafts: Callable[[], list[int]]
) -> None:
    """The logits after each draft token get the mask that they would have had if that token had been sampled."""
    first_rows = plan.first_logit_rows
    for index, sequence in processed.sampling.items():
        draft: Sequence[int] = plan.work[index].draft
        if not (draft and sequence.constraint):
            continue
        rows = range(first_rows[index] + 1, first_rows[index] + 1 + len(draft))
        if draft[0] == MODEL_DRAFT:
            draft = read_drafts()[rows.start : rows.stop]
        draft_masks = []
        with sequence.catching_failures():
            draft_masks = _draft_masks(sequence.constraint, masks.get(first_rows[index]), draft, sequence.reply_length)
        masks.update((row, mask) for row, mask in zip(rows, draft_masks, strict=False) if mask is not None)
        if len(draft_masks) < len(draft):
            processed.rejected_rows.append(rows[len(draft_masks)])


def _draft_masks(
    constraint: ConstraintState, allowed: int | None, draft: Sequence[int], reply_length: int
) -> list[int | None]:
    """The mask after each draft token, up to the first that is forbidden. `allowed` is the mask before them."""
    fork = constraint.fork()
    masks: list[int | None] = []
    with suppress(InvalidRequest):  # a dead end counts only if the reply really comes to it
        for length, token in enumerate(draft, reply_length + 1):
            if allowed is not None and not allowed >> token & 1:
                break
            fork.advance(token)
            allowed = fork.allowed_tokens(length)
            masks.append(allowed)
    return masks
