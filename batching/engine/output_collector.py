"""Carries one request's tokens from the loop to its reader."""

import asyncio
import math
from collections.abc import Sequence

from batching.budget import Claim
from batching.errors import BatchingError
from batching.scheduling.sequence import SequenceState as Progress
from batching.types.request import Delta, FinishReason, Logprobs, Request

_PAUSE_INTERVALS = 3
_BYTES_A_LOGPROB = 128


class OutputCollector:
    """Tokens pile up in one delta until it is due and read, so a slow reader costs no more than its reply."""

    def __init__(self, request: Request, interval_s: float, memory: Claim) -> None:
        self.request, self._memory = request, memory  # for logprobs that have not been read
        self.has_begun = self.started = False  # a step has computed some of it; it has a token
        self.interrupted: Progress | None = None  # how far it had come when it had to leave its runner
        self.computed_before = 0  # the most tokens that an earlier runner had computed
        self._loop = asyncio.get_running_loop()
        self._arrived_at, self._queued_s, self._cached_tokens = self._loop.time(), 0.0, 0
        self._interval_s = interval_s
        self._tokens: list[int] = []
        self._logprobs: list[Logprobs] = []
        self._of_prompt: tuple[tuple[Logprobs, ...], bytes] = (), b""
        self._finish: FinishReason | None = None
        self._error: Exception | None = None
        self._is_due, self._due_at = False, -math.inf
        self._reading: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def begin(self, cached_tokens: int) -> None:
        if not self.has_begun:
            self.has_begun, self._queued_s, self._cached_tokens = (
                True,
                self._loop.time() - self._arrived_at,
                cached_tokens,
            )

    def report_prompt(self, logprobs: Sequence[Logprobs], vector: bytes) -> None:
        self._of_prompt = tuple(logprobs), vector

    def push(self, token: int, logprobs: Logprobs | None) -> None:
        self.started = True
        self._tokens.append(token)
        if logprobs is not None:
            self._logprobs.append(logprobs)
            self._count(logprobs)
        self._offer()

    def finish(self, reason: FinishReason) -> None:
        self._finish = reason
        self._wake()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._wake()

    async def read(self) -> Delta:
        if not self._is_due:
            self._reading = self._loop.create_future()
            await self._reading
        if self._error is None:
            self._is_due = False
        elif not self._tokens:
            raise self._error
        tokens, logprobs = tuple(self._tokens), tuple(self._logprobs)
        delta = Delta(tokens, logprobs, self._cached_tokens, self._finish, self._queued_s, *self._of_prompt)
        self._of_prompt = (), b""
        self._tokens.clear()
        self._logprobs.clear()
        if logprobs:
            self._memory.release()
        self._due_at = self._loop.time() + self._interval_s
        return delta

    def _count(self, logprobs: Logprobs) -> None:
        try:
            self._memory.take(_BYTES_A_LOGPROB * (1 + len(logprobs.top)))
        except BatchingError as error:
            self.fail(error)

    def _offer(self) -> None:
        """A delta goes with the first token that comes when it is due. The timer is for streams that pause."""
        if self._loop.time() >= self._due_at:
            self._wake()
        elif not self._timer:
            self._timer = self._loop.call_at(self._due_at + _PAUSE_INTERVALS * self._interval_s, self._offer_again)

    def _offer_again(self) -> None:
        self._timer = None
        if self._tokens:
            self._offer()

    def _wake(self) -> None:
        self._is_due = True
        if self._reading and not self._reading.done():
            self._reading.set_result(None)
