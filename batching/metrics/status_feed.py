"""Samples the engine once a second, and makes one message for each tenant that listens."""

import asyncio
import json
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import cache, partial
from typing import Any

from batching.engine.status import Status
from batching.metrics.request_log import RequestLog, RequestRecord
from batching.types.caller import Caller, current_caller

log = logging.getLogger(__name__)

JobsProgress = Callable[[], list[dict[str, Any]]]  # of the fine-tuning jobs that the current caller may see
INTERVAL_S = 1.0
HISTORY_SAMPLES = 300
_RECORD_FIELDS = (
    "number",
    "arrived",
    "tenant",
    "model",
    "outcome",
    "queued_s",
    "first_token_s",
    "total_s",
    "tokens_per_s",
)
_TOKEN_FIELDS = ("prompt_tokens", "cached_tokens", "completion_tokens")


def health(status: Status, ready: asyncio.Event) -> str:
    return "lost" if status.lost else "stuck" if status.stuck else "ready" if ready.is_set() else "loading"


class Feed:
    """It keeps the charts' history. `status` lists every model, so while nobody listens it samples `activity`."""

    def __init__(
        self,
        status: Callable[[], Awaitable[Status]],
        activity: Callable[[], Awaitable[Status]],
        requests: RequestLog,
        ready: asyncio.Event,
        jobs: JobsProgress = list,
    ) -> None:
        self._status, self._requests, self._ready, self._jobs = status, requests, ready, jobs
        self._activity, self._listeners = activity, 0
        self._history: dict[tuple[str, str], deque[tuple[float, float | None]]]
        self._history = defaultdict(lambda: deque(maxlen=HISTORY_SAMPLES))
        self._totals, self._answered = Counter[str](), Counter[str]()  # since the start, and since the last sample
        self._sampled_at, self._generated_tokens = time.monotonic(), 0
        self._message: Callable[[Caller], str] | None = None  # written only if somebody listens, and then once
        self._replaced = asyncio.Event()
        requests.readers.append(self._count)

    async def run(self) -> None:
        while True:
            is_followed = self._listeners > 0
            try:
                status = await (self._status() if is_followed else self._activity())
                self._sample(status)
            except Exception:
                log.exception("The status could not be sampled.")
            else:
                if is_followed and self._listeners:
                    self._publish(status)
            await asyncio.sleep(INTERVAL_S)

    async def follow(self, send: Callable[[str], Awaitable[None]]) -> None:
        """Starts with a message at once. Each holds the whole history, so a slow reader can skip some."""
        self._listeners += 1
        try:
            if not self._message:
                status = await self._status()
                if not self._history:
                    self._sample(status)
                self._publish(status)
            while True:
                replaced = self._replaced
                if self._message:
                    await send(self._message(current_caller()))
                await replaced.wait()
        finally:
            self._listeners -= 1
            if not self._listeners:
                self._message = None

    def _publish(self, status: Status) -> None:
        self._message = cache(partial(self._write, status, list(self._requests.recent)))
        self._replaced.set()
        self._replaced = asyncio.Event()

    def _count(self, record: RequestRecord) -> None:
        if record.first_token_s is not None:
            tokens = {name: getattr(record, name) for name in _TOKEN_FIELDS}
            self._totals.update(requests=1, **tokens)
            self._answered.update(requests=1, first_token_ms=round(record.first_token_s * 1000), **tokens)

    def _sample(self, status: Status) -> None:
        now, unix_s, answered = time.monotonic(), round(time.time(), 1), self._answered
        values = {
            ("queues", "run"): sum(model.running for model in status.models),
            ("queues", "wait"): sum(model.waiting for model in status.models),
            ("rates", "tok/s"): _ratio(status.generated_tokens - self._generated_tokens, now - self._sampled_at) or 0,
            ("first_tokens", "ms"): _ratio(answered["first_token_ms"], answered["requests"]),
            ("cache_hits", "%"): _ratio(100 * answered["cached_tokens"], answered["prompt_tokens"]),
        }
        for device in status.devices:
            used_bytes = device.weight_bytes + device.cache_bytes + device.workspace_bytes
            values["mems", device.label] = _ratio(used_bytes, 1 << 30)
        self._sampled_at, self._generated_tokens, self._answered = now, status.generated_tokens, Counter()
        for series, value in values.items():
            self._history[series].append((unix_s, value))

    def _write(self, status: Status, recent: list[RequestRecord], caller: Caller) -> str:
        status, recent = status.seen_by(caller), [record for record in recent if caller.may_see(record.tenant)]
        charts = defaultdict(list)
        for (chart, name), points in self._history.items():
            charts[chart].append({"name": name, "x": [x for x, _ in points], "y": [y for _, y in points]})
        message = {
            "model": _headline(status),
            **charts,
            **asdict(status),
            "admin": caller.is_admin,
            "status": health(status, self._ready),
            "jobs": self._jobs(),
            "totals": {name: self._totals[name] for name in ("requests", *_TOKEN_FIELDS)},
            "requests": [{name: getattr(record, name) for name in _RECORD_FIELDS + _TOKEN_FIELDS} for record in recent],
        }
        return json.dumps(message, separators=(",", ":"))


def _ratio(amount: float, per: float) -> float | None:
    return round(amount / per, 3) if per else None


def _headline(status: Status) -> str | None:
    loading = [f"{model.name} {model.progress:.1%}" for model in status.models if model.state == "loading"]
    return next(iter(loading + [model.name for model in status.models if model.state == "loaded"]), None)
