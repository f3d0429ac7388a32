"""Changes the logits of the rows that have a guide or a rare sampler, just before the sampler's kernel reads them."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batching.errors import BatchingError, InvalidRequest, ModelError, is_out_of_memory
from batching.ops.reference.sampling import SamplerState
from batching.runtime.device import Device
from batching.runtime.sampling.constraint import ConstraintState
from batching.runtime.sampling.extra_samplers import Cuts, dropped, penalize
from batching.types.request import Request
from batching.types.step import Admission, StepPlan

log = logging.getLogger(__name__)

_ROWS_PER_SORT = 8  # a row takes about 60 bytes for each token of the vocabulary


@dataclass(slots=True)
class _Row:
    request: Request
    length: int  # as the device will have it after the last step that was launched
    follower: ConstraintState | None = None
    breakers: Tensor | None = None  # set if it has a rare sampler
    failure: BatchingError | None = None

    @contextmanager
    def guarded(self) -> Iterator[None]:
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
            self.follower = self.breakers = None


@dataclass(slots=True)
class Steered:
    """What was done to a step, by index of the Work."""

    followers: dict[int, _Row] = field(default_factory=dict)  # those that wait for its tokens
    failures: dict[int, BatchingError] = field(default_factory=dict)
    own_logits: dict[int, Tensor] = field(default_factory=dict)

    def restore(self, logits: Tensor) -> None:
        """Logprobs are the model's own."""
        while self.own_logits:
            index, own = self.own_logits.popitem()
            logits[index] = own

    def follow(self, tokens: Sequence[int]) -> None:
        while self.followers:
            index, row = self.followers.popitem()
            if row.follower:
                with row.guarded():
                    row.follower.take(tokens[index])


class LogitsProcessors:
    def __init__(self, logits: Tensor, state: SamplerState, device: Device) -> None:
        self._logits, self._state, self._device = logits, state, device
        self._rows: dict[int, _Row] = {}
        bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
        self._offsets_of_byte = torch.where(bits > 0, 0, -math.inf).to(logits)

    def apply(self, plan: StepPlan, catch_up: Callable[[], None]) -> Steered:
        """`catch_up` waits for the steps in flight, and has them `follow` their tokens."""
        self._seat(plan)
        work, steered, rows = plan.work, Steered(), dict[int, _Row]()
        for index, each in enumerate(work if self._rows else ()):
            if row := self._rows.get(each.row):
                row.length = each.start + each.tokens
                if each.samples:
                    rows[index] = row
                    if each.top_logprobs is not None:
                        steered.own_logits[index] = self._logits[index].clone()
                    if row.breakers is not None:
                        tokens = self._state.tokens[each.row, : row.length]
                        with row.guarded():
                            penalize(self._logits[index], tokens, row.request.sampling, row.breakers)
        if any(row.follower and row.follower.needs_tokens for row in rows.values()):
            catch_up()
        self._mask(rows, steered)
        cut = {}
        for index, row in rows.items():
            if row.request.sampling.has_extra_truncation and not row.failure:
                with row.guarded():
                    cut[index, work[index].row] = Cuts.at(row.request.sampling, row.request.seed, row.length)
            if row.failure:
                self._logits[index], steered.failures[index] = -math.inf, row.failure  # the kernel samples NO_TOKEN
        for start in range(0, len(cut), _ROWS_PER_SORT):
            self._cut(*zip(*list(cut.items())[start : start + _ROWS_PER_SORT], strict=True))
        return steered

    def _seat(self, plan: StepPlan) -> None:
        for number in (*plan.vacated_rows, *(admission.row for admission in plan.admissions)):
            self._rows.pop(number, None)
        for admission in plan.admissions:
            if admission.request.constraint or admission.request.sampling.needs_extra_samplers:
                row = self._rows[admission.row] = _Row(admission.request, admission.computed_tokens)
                with row.guarded():
                    self._admit(row, admission)

    def _admit(self, row: _Row, admission: Admission) -> None:
        request = admission.request
        if request.constraint:
            row.follower = ConstraintState(request, request.constraint)
            for token in admission.tokens[len(request.prompt) :]:
                row.follower.take(token)
        if request.sampling.needs_extra_samplers:
            flags = np.zeros(self._logits.shape[1], bool)
            flags[[token for token in request.dry_breakers if token < len(flags)]] = True
            row.breakers = self._upload(flags)

    def _mask(self, rows: dict[int, _Row], steered: Steered) -> None:
        """The masks take one copy and two launches, however many rows there are."""
        vocabulary, masks = self._logits.shape[1], dict[int, bytes]()
        for index, row in rows.items():
            if not row.follower:
                continue
            if row.follower.needs_tokens:
                steered.followers[index] = row
            with row.guarded():
                if (allowed := row.follower.allowed(row.length - len(row.request.prompt))) is not None:
                    masks[index] = allowed.to_bytes(-(-vocabulary // 8), "little")
                if (opening := row.follower.mere_opening()) is not None:
                    # Or a model that likes none of the format's first tokens would be pushed into a thought.
                    logits = self._logits[index]
                    if suppressed := row.request.model.suppressed_tokens:
                        logits.index_fill_(0, self._upload(np.array(list(suppressed))), -math.inf)
                    logits[opening].masked_fill_(logits[opening] < logits.max(), -math.inf)
        if count := len(masks):
            bits = np.frombuffer(b"".join(masks.values()), np.uint8)
            sent = self._upload(np.concatenate((list(masks), bits), dtype=np.int32))
            offsets = self._offsets_of_byte.index_select(0, sent[count:]).view(count, -1)
            self._logits.index_add_(0, sent[:count], offsets[:, :vocabulary])

    def _cut(self, places: Sequence[tuple[int, int]], cuts: Sequence[Cuts]) -> None:
        """`places` pair the index of a Work with its row."""
        indices, rows = self._upload(np.array(places)).T
        logits, typical = self._logits[indices], any(each.typical_p < 1 for each in cuts)
        gone = dropped(logits + self._state.offsets[rows], self._upload(np.array(cuts, np.float32)), typical)
        self._logits[indices] = logits.masked_fill_(gone, -math.inf)

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return self._device.stage(array).to(self._device.torch, non_blocking=True)
