"""One record for each request, however it ends. The log, the status page and the metrics all read these."""

import logging
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from batching.errors import BatchingError
from batching.types.caller import current_caller
from batching.types.request import Delta, FinishReason

log = logging.getLogger(__name__)

RECENT_REQUESTS = 50
_NAME_CHARACTERS = 100


@dataclass(slots=True)
class RequestRecord:
    """Times count from the request's arrival, and stay None if it never got that far."""

    number: int
    model: str  # the client's own words, until `known`
    tenant: str = field(default_factory=lambda: current_caller().tenant)
    known: bool = False
    choices: int = 0
    finishes: list[FinishReason] = field(default_factory=list)
    outcome: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    queued_s: float | None = None
    first_token_s: float | None = None
    total_s: float = 0.0
    arrived: float = field(default_factory=time.time)  # Unix seconds
    _began: float = field(default_factory=time.monotonic)
    _first_tokens: int = 0

    def begin_prompt(self, first: Delta) -> None:
        self.cached_tokens += first.cached_tokens
        if self.first_token_s is None and first.tokens:
            self.queued_s, self.first_token_s = first.queued_s, time.monotonic() - self._began
            self._first_tokens = len(first.tokens)

    def end(self, error: Exception | None) -> None:
        self.total_s = time.monotonic() - self._began
        if isinstance(error, BatchingError):
            self.outcome = re.sub(r"\B([A-Z])", r"_\1", type(error).__name__).lower()
        elif error:
            self.outcome = "server_error"
        elif self.finishes and len(self.finishes) == self.choices:
            self.outcome = min(self.finishes, key=("canceled", "length", "stop").index)
        else:
            self.outcome = "disconnected"

    @property
    def tokens_per_s(self) -> float | None:
        """After the first token, over all choices."""
        later_tokens = self.completion_tokens - self._first_tokens
        if self.first_token_s is None or later_tokens <= 0 or self.total_s <= self.first_token_s:
            return None
        return later_tokens / (self.total_s - self.first_token_s)


class RequestLog:
    def __init__(self) -> None:
        self.recent: deque[RequestRecord] = deque(maxlen=RECENT_REQUESTS)  # the last to end comes first
        self.readers: list[Callable[[RequestRecord], None]] = [self.recent.appendleft, _write_line]
        self._numbers = count(1)

    @contextmanager
    def recording(self, name: str | None) -> Iterator[RequestRecord]:
        record = RequestRecord(next(self._numbers), (name or "")[:_NAME_CHARACTERS])
        try:
            yield record
        except BaseException as error:
            record.end(error if isinstance(error, Exception) else None)  # the others come when the client leaves
            raise
        else:
            record.end(None)
        finally:
            for reader in self.readers:
                reader(record)


def _write_line(record: RequestRecord) -> None:
    """The name is escaped, so that it cannot start a line. An error's message is left out: it may quote the prompt."""
    seconds = {"queued": record.queued_s, "first_token": record.first_token_s, "total": record.total_s}
    figures = f"prompt={record.prompt_tokens} cached={record.cached_tokens} completion={record.completion_tokens}"
    figures += "".join(f" {name}={value:.3f}s" for name, value in seconds.items() if value is not None)
    figures += f" tok/s={record.tokens_per_s:.1f}" if record.tokens_per_s else ""
    figures += f" tenant={record.tenant}" if record.tenant else ""
    log.info("Request %d: model=%r outcome=%s %s", record.number, record.model, record.outcome, figures)
