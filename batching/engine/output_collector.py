"""Carries one request's tokens from the engine's loop to its reader, as throttled deltas."""

import asyncio
import math
from collections.abc import Sequence

from batching.budget import Claim
from batching.errors import BatchingError
from batching.scheduling.sequence import SequenceState
from batching.types.request import Delta, FinishReason, Logprobs, Request

_FLUSH_AFTER_INTERVALS = 3  # past its due time, a delta no longer waits for another token
_BYTES_PER_LOGPROB = 128


class OutputCollector:
    """An OutputCollector gathers a request's tokens into one delta until that is due and has been read.

    So a slow reader costs no more memory than its reply.
    """

    def __init__(self, request: Request, interval_s: float, memory: Claim) -> None:
        self.request = request
        self.was_admitted = False  # a step has been scheduled for it
        self.has_first_token = False  # it has its first token
        self.interrupted: SequenceState | None = None  # how far it had come when it had to leave its runner
        self.computed_before = 0  # the most tokens that an earlier runner had computed
        self._memory = memory  # for logprobs that have not been read
        self._interval_s = interval_s
        self._loop = asyncio.get_running_loop()
        self._arrived_at = self._loop.time()

        # The next delta.
        self._tokens: list[int] = []
        self._logprobs: list[Logprobs] = []
        self._prompt_logprobs: tuple[Logprobs, ...] = ()
        self._vector = b""
        self._accepted_draft_tokens = 0
        self._rejected_draft_tokens = 0
        self._cached_tokens = 0
        self._queued_s = 0.0
        self._finish: FinishReason | None = None
        self._error: Exception | None = None

        self._is_due = False
        self._due_at = -math.inf
        self._reader: asyncio.Future[None] | None = None
        self._flush_timer: asyncio.TimerHandle | None = None

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def record_admission(self, cached_tokens: int) -> None:
        """Called at each admission. Only the first counts."""
        if not self.was_admitted:
            self.was_admitted = True
            self._queued_s = self._loop.time() - self._arrived_at
            self._cached_tokens = cached_tokens

    def report_prompt(self, logprobs: Sequence[Logprobs], vector: bytes) -> None:
        """These go out with the first token."""
        self._prompt_logprobs = tuple(logprobs)
        self._vector = vector

    def count_draft_tokens(self, accepted: int, rejected: int) -> None:
        self._accepted_draft_tokens += accepted
        self._rejected_draft_tokens += rejected

    def push(self, token: int, logprobs: Logprobs | None) -> None:
        self.has_first_token = True
        self._tokens.append(token)
        if logprobs is not None:
            self._logprobs.append(logprobs)
            self._claim_memory(logprobs)
        self._flush_if_due()

    def finish(self, reason: FinishReason) -> None:
        self._finish = reason
        self._wake_reader()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._wake_reader()

    async def read(self) -> Delta:
        """Waits for the next delta. A failure is raised only after the tokens before it have been read."""
        if not self._is_due:
            self._reader = self._loop.create_future()
            await self._reader
        if self._error is None:
            self._is_due = False
        elif not self._tokens:
            raise self._error
        delta = Delta(
            tuple(self._tokens),
            tuple(self._logprobs),
            self._cached_tokens,
            self._finish,
            self._queued_s,
            self._prompt_logprobs,
            self._vector,
            self._accepted_draft_tokens,
            self._rejected_draft_tokens,
        )
        self._accepted_draft_tokens = self._rejected_draft_tokens = 0
        self._tokens.clear()
        self._logprobs.clear()
        self._prompt_logprobs = ()
        self._vector = b""
        if delta.logprobs:
            self._memory.release()
        self._due_at = self._loop.time() + self._interval_s
        return delta

    def _claim_memory(self, logprobs: Logprobs) -> None:
        try:
            self._memory.take(_BYTES_PER_LOGPROB * (1 + len(logprobs.top)))
        except BatchingError as error:
            self.fail(error)

    def _flush_if_due(self) -> None:
        """A delta goes with the first token that comes when it is due. The timer is for streams that pause."""
        if self._loop.time() >= self._due_at:
            self._wake_reader()
        elif not self._flush_timer:
            flush_at = self._due_at + _FLUSH_AFTER_INTERVALS * self._interval_s
            self._flush_timer = self._loop.call_at(flush_at, self._on_flush_timer)

    def _on_flush_timer(self) -> None:
        self._flush_timer = None
        if self._tokens:
            self._flush_if_due()

    def _wake_reader(self) -> None:
        self._is_due = True
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
