"""Changes the logits of the sequences that have a constraint or an extra sampler, just before the sampling kernel."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from batching.errors import BatchingError, InvalidRequest, ModelError, is_out_of_memory
from batching.ops.reference.sampling import SamplerState
from batching.runtime.device import Device
from batching.runtime.sampling.constraint import ConstraintState
from batching.runtime.sampling.extra_samplers import Truncation, apply_penalties, truncation_mask
from batching.types.request import Request
from batching.types.step import Admission, StepPlan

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


_Sequences = dict[int, _SequenceState]  # by the index in the step's plan, which is also the row of the logits
_Masks = dict[int, int]  # a bit for each allowed token, by the row of the logits


@dataclass(slots=True)
class ProcessedStep:
    """A ProcessedStep is what the logits processors leave to be done after sampling, by the index in the plan."""

    awaiting_tokens: _Sequences = field(default_factory=dict)  # whose constraints need the sampled tokens
    masked_draft_tokens: dict[int, int] = field(default_factory=dict)  # only so many may be accepted
    failures: dict[int, BatchingError] = field(default_factory=dict)
    raw_logits: dict[int, Tensor] = field(default_factory=dict)

    def restore_logits(self, logits: Tensor) -> None:
        """Logprobs are the model's own."""
        while self.raw_logits:
            index, raw = self.raw_logits.popitem()
            logits[index] = raw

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

    def apply(self, plan: StepPlan, advance_constraints: Callable[[], None]) -> ProcessedStep:
        """`advance_constraints` waits for the steps in flight, and gives their tokens to the constraints."""
        self._update_rows(plan)
        processed = ProcessedStep()
        if not self._by_row:
            return processed

        sampling: _Sequences = {}
        for index, work in enumerate(plan.work):
            sequence = self._by_row.get(work.row)
            if sequence and work.samples:
                sequence.length = work.start + work.tokens
                sampling[index] = sequence
        if any(sequence.constraint and sequence.constraint.needs_tokens for sequence in sampling.values()):
            advance_constraints()

        sequences: _Sequences = {}
        for index, sequence in sampling.items():
            if sequence.constraint and sequence.constraint.follows_tokens:
                processed.awaiting_tokens[index] = sequence
            if sequence.changes_logits:
                sequences[index] = sequence
                if plan.work[index].top_logprobs is not None:
                    processed.raw_logits[index] = self._logits[index].clone()

        self._apply_penalties(sequences)
        masks = self._constrain(sequences)
        if plan.verifies_drafts:
            masks |= _constrain_drafts(plan, sampling, processed)
        if masks:
            self._apply_masks(masks)
        self._apply_truncation(sequences)
        for index, sequence in sequences.items():
            if sequence.failure:
                self._logits[index] = -math.inf  # so the kernel samples NO_TOKEN
                processed.failures[index] = sequence.failure
        return processed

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

    def _apply_penalties(self, sequences: _Sequences) -> None:
        for index, sequence in sequences.items():
            if sequence.dry_breakers is not None:
                tokens = self._state.tokens[sequence.row, : sequence.length]
                with sequence.catching_failures():
                    apply_penalties(self._logits[index], tokens, sequence.request.sampling, sequence.dry_breakers)

    def _constrain(self, sequences: _Sequences) -> _Masks:
        masks: _Masks = {}
        for index, sequence in sequences.items():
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

    def _apply_truncation(self, sequences: _Sequences) -> None:
        truncations: dict[int, Truncation] = {}
        for index, sequence in sequences.items():
            request = sequence.request
            if request.sampling.has_extra_truncation and not sequence.failure:
                with sequence.catching_failures():
                    truncations[index] = Truncation.at(request.sampling, request.seed, sequence.length)
        indices = list(truncations)
        for start in range(0, len(indices), _ROWS_PER_SORT):
            group = indices[start : start + _ROWS_PER_SORT]
            self._truncate(group, [sequences[index].row for index in group], [truncations[index] for index in group])

    def _truncate(self, indices: list[int], rows: list[int], truncations: list[Truncation]) -> None:
        device_indices, device_rows = self._device.upload(np.array([indices, rows]))
        parameters = self._device.upload(np.array(truncations, np.float32))
        has_typical_p = any(truncation.typical_p < 1 for truncation in truncations)
        logits = self._logits[device_indices]
        removed = truncation_mask(logits + self._state.offsets[device_rows], parameters, has_typical_p)
        self._logits[device_indices] = logits.masked_fill_(removed, -math.inf)


def _constrain_drafts(plan: StepPlan, sequences: _Sequences, processed: ProcessedStep) -> _Masks:
    """The logits after each draft token get the mask that they would have had if that token had been sampled."""
    masks: _Masks = {}
    first_row = len(plan.work)  # the draft tokens' logits come after all sequences' own
    for index, work in enumerate(plan.work):
        sequence = sequences.get(index)
        if work.draft and sequence and sequence.constraint:
            processed.masked_draft_tokens[index] = 0
            with sequence.catching_failures():
                draft_masks = _draft_masks(sequence.constraint, work.draft, sequence.reply_length)
                processed.masked_draft_tokens[index] = len(draft_masks)
                masks |= {row: mask for row, mask in enumerate(draft_masks, first_row) if mask is not None}
        first_row += len(work.draft)
    return masks


def _draft_masks(constraint: ConstraintState, draft: tuple[int, ...], reply_length: int) -> list[int | None]:
    """The mask after each draft token, up to the first token that the constraint forbids."""
    fork = constraint.fork()
    masks: list[int | None] = []
    with suppress(InvalidRequest):  # a dead end counts only if the reply really comes to it
        allowed = fork.allowed_tokens(reply_length)
        for length, token in enumerate(draft, reply_length + 1):
            if allowed is not None and not allowed >> token & 1:
                break
            fork.advance(token)
            allowed = fork.allowed_tokens(length)
            masks.append(allowed)
    return masks
